"""`run --stdin`: TorchX's JSON form of a `run` command line."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from asyncjobx.model.errors import UsageError, suggestion

_LIMIT = 1024 * 1024
_FIELDS: dict[str, type] = {
    "component_name": str,
    "component_args": dict,
    "component_args_str": list,
    "scheduler": str,
    "scheduler_args": dict,
    "scheduler_cfg": dict,
    "workspace": str,
    "parent_run_id": str,
    "dryrun": bool,
    "wait": bool,
    "log": bool,
    "tee_logs": bool,
}
_TYPE_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


def read_request(args: argparse.Namespace) -> tuple[str, list[str] | dict[str, Any]]:
    """The component and its arguments. The other fields go into `args`, unless a flag set them."""
    if args.words:
        raise UsageError(f"--stdin names the component, so {args.words[0]!r} cannot follow")
    request = _read()
    if not request.get("component_name"):
        raise UsageError("--stdin: component_name is missing")
    if request.get("component_args") and request.get("component_args_str"):
        raise UsageError("--stdin: give component_args or component_args_str, not both")
    words = request.get("component_args_str", [])
    if not all(isinstance(word, str) for word in words):
        raise UsageError("--stdin: component_args_str must be a list of strings")
    for key in ("scheduler", "workspace", "parent_run_id", "dryrun", "wait", "log"):
        if request.get(key) and getattr(args, key) in (None, False):
            setattr(args, key, request[key])
    args.log = args.log or request.get("tee_logs", False)
    args.cfg = [request.get("scheduler_cfg"), request.get("scheduler_args"), *args.cfg]
    return request["component_name"], request.get("component_args") or words


def _read() -> dict[str, Any]:
    data = sys.stdin.buffer.read(_LIMIT + 1)
    if len(data) > _LIMIT:
        raise UsageError("--stdin: the request is larger than 1 MiB")
    try:
        request = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--stdin: expected a JSON object: {error}") from None
    if not isinstance(request, dict):
        raise UsageError("--stdin: expected a JSON object")
    for key, value in request.items():
        if key not in _FIELDS:
            raise UsageError(f"--stdin: unknown field {key!r}{suggestion(key, _FIELDS)}")
        if value is not None and not isinstance(value, _FIELDS[key]):
            raise UsageError(f"--stdin: {key} must be {_TYPE_NAMES[_FIELDS[key]]}")
    return {key: value for key, value in request.items() if value is not None}
