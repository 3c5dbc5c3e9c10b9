"""Reads an app from a YAML or JSON file."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from asyncjobx.config.documents import load_nodes
from asyncjobx.config.nodes import Node
from asyncjobx.config.text import fault
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import InvalidAppError
from asyncjobx.model.grammar import parse_bool
from asyncjobx.model.serial import app_from_dict


def _text(node: Node) -> Any:
    """A scalar as it was typed: even `~` and `null` reach the job as text."""
    return node.value if node.text is None else node.text


def _name(node: Node) -> Any:
    return None if node.value is None else node.text


def _number(node: Node) -> Any:
    for kind in (int, float):  # `010` is ten, and "2" is two
        with contextlib.suppress(ValueError):
            number = kind(node.text or "")
            return int(number) if isinstance(number, float) and number.is_integer() else number
    return node.value


def _switch(node: Node) -> Any:
    with contextlib.suppress(ValueError):
        return parse_bool(node.text or "")
    return node.value


# Shapes for `Node.plain`. Where there is none, scalars keep YAML's own types.
_MOUNT = {"": _text, "read_only": _switch, "*": _name}
_ROLE = {
    **dict.fromkeys(("name", "image", "entrypoint", "retry_policy"), _name),
    **dict.fromkeys(("num_replicas", "min_replicas", "max_retries"), _number),
    "sidecar": _switch,
    "args": {"*": _text},
    "env": {"*": {"": _text, "*": _name}},
    "port_map": {"*": _number},
    "resource": {**dict.fromkeys(("cpu", "gpu", "memMB"), _number), "devices": {"*": _number}},
    "mounts": {"*": _MOUNT},
    "workspace": {"": _name, "projects": {"*": lambda node: _name(node) or ""}, "*": _name},
}
_APP = {
    "name": _name,
    **dict.fromkeys(("time_limit", "max_interruptions"), _number),
    "checkpoint": {"signal": _name, "*": _number},
    "metadata": {"*": _text},
    "roles": {"*": _ROLE},
}


def load_app(path: str | os.PathLike[str]) -> AppDef:
    """The checked app. Blocks, and raises `ConfigError` with the file and the line."""
    source = os.fspath(path)
    root = load_nodes(source)
    if root.value is None:
        raise fault(source, 1, "is empty; an app has a name and roles")
    try:
        return app_from_dict(root.plain(_APP))
    except InvalidAppError as error:
        raise fault(source, _line_of(error.field, root), error) from None


def _line_of(field: str, node: Node) -> int | None:
    """The line of `roles[0].env.SEED`, or of as much of that path as the file has."""
    rest = f".{field}"
    while True:
        if isinstance(node.value, dict):
            steps = {f".{key}": item for key, item in node.value.items()}
        elif isinstance(node.value, list | tuple):
            steps = {f"[{index}]": item for index, item in enumerate(node.value)}
        else:
            return node.line
        # A key may itself hold dots, so the longest that fits is the one.
        fits = [s for s in steps if rest.startswith(s) and rest[len(s) : len(s) + 1] in ".[,"]
        if not fits:
            return node.line
        step = max(fits, key=len)
        node, rest = steps[step], rest[len(step) :]
