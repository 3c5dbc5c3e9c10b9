"""The flags for resources, replicas and retries. A sweep may vary them, so they are text."""

from __future__ import annotations

import argparse
import math
import re
from dataclasses import replace
from typing import Any

from asyncjobx.cli import values
from asyncjobx.model.app import AppDef, Resource
from asyncjobx.model.errors import UsageError
from asyncjobx.plugins.loading.registry import Registry, use_registry

SIZE_FLAGS = ("gpus", "cpus", "mem", "resource", "replicas", "retries")
_MEGABYTES = {"": 1, "M": 1, "G": 1024, "T": 1024**2}


def apply_sizes(app: AppDef, args: argparse.Namespace, registry: Registry) -> None:
    """Sidecars stay as they are: they must not take the trainers' GPUs."""
    given = {"gpu": _count(args, "gpus"), "cpu": _count(args, "cpus"), "memMB": _memory(args.mem)}
    numbers: dict[str, Any] = {key: number for key, number in given.items() if number is not None}
    replicas, retries = _count(args, "replicas"), _count(args, "retries")
    if replicas is not None and args.words[:2] != ["--", app.roles[0].entrypoint]:
        # A component's arguments, such as torchrun's, often repeat the number.
        raise UsageError("--replicas is for `-- COMMAND`; a component or an app file sets its own")
    for role in (role for role in app.roles if not role.sidecar):
        if args.resource:
            from asyncjobx.specs import resource

            with use_registry(registry):
                role.resource = resource(h=args.resource)
        if numbers:
            role.resource = replace(role.resource or Resource(-1, 0, -1), **numbers)
        role.num_replicas = role.num_replicas if replicas is None else replicas
        role.max_retries = role.max_retries if retries is None else retries


def _count(args: argparse.Namespace, flag: str) -> int | None:
    try:
        return None if (text := getattr(args, flag)) is None else values.count(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--{flag}: {error}") from None


def _memory(text: str | None) -> int | None:
    if text is None:
        return None
    if not (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])I?B?)?", text.strip().upper())):
        raise UsageError(f"--mem: expected a size such as 512M or 16G, not {text!r}")
    return math.ceil(float(size[1]) * _MEGABYTES[size[2] or ""])
