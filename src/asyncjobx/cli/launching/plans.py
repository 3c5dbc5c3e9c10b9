"""Prints a dry run, and the line about a workspace."""

from __future__ import annotations

import dataclasses
import enum
import shlex
from collections.abc import Mapping
from typing import Any

from asyncjobx.cli.output import one_line, printable, say, show, to_yaml, warn
from asyncjobx.cli.values import plural
from asyncjobx.model.app import Plan
from asyncjobx.model.serial import app_to_dict
from asyncjobx.model.status import masked_options

_NAMES_SHOWN = 5


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "handle": plan.handle,
        "app": app_to_dict(plan.app),
        "cfg": _plain(masked_options(plan.cfg)),
        "request": _masked(_plain(plan.request), plan),
        "warnings": plan.warnings,
        "files": plan.files,
        "left_out": plan.left_out,
    }


class WorkspaceLines:
    """Says what each workspace holds and leaves out, once however many plans share it."""

    def __init__(self) -> None:
        self._seen: set[str | None] = set()

    def __call__(self, plan: Plan) -> None:
        for role in plan.app.roles:
            digest = None if role.workspace is None else role.workspace.digest
            if role.name in plan.files and digest not in self._seen:
                self._seen.add(digest)
                say(one_line(_workspace_line(plan, role.name)))


def _workspace_line(plan: Plan, role: str) -> str:
    from asyncjobx.plugins.kit.ignore import BYTECODE, ENV_FILE

    size, left_out = plan.sizes.get(role), plan.left_out.get(role, {})
    line = f"Workspace: {plural(len(plan.files[role]), 'file')}"
    line += "." if size is None else f", {_size(size)}."
    # What a job is most likely to miss comes first, and bytecode last and only once.
    paths = sorted(
        left_out, key=lambda path: (left_out[path] != ENV_FILE, path.strip("/").count("/"))
    )
    names = [path for path in paths if left_out[path] != BYTECODE]
    names += ["__pycache__/"] if len(names) < len(paths) else []
    shown = [_left_out_name(name, plan.files[role]) for name in names[:_NAMES_SHOWN]]
    if more := names[_NAMES_SHOWN:]:
        shown.append(f"and {len(more):,} more (--dryrun lists them)")
    return f"{line} Left out: {', '.join(shown) or 'nothing'}"


def _left_out_name(path: str, files: list[str]) -> str:
    in_part = path.endswith("/") and any(file.startswith(path) for file in files)
    return f"part of {path}" if in_part else path


def _size(size: float) -> str:
    units = ["B", "kB", "MB", "GB", "TB"]
    while size >= 999.5 and units[1:]:
        size, units = size / 1000, units[1:]
    return f"{size:.3g} {units[0]}"


def print_plan(plan: Plan) -> None:
    data = plan_json(plan)
    request = plan.request
    has_own_text = any("__str__" in vars(cls) for cls in type(request).__mro__[:-1])
    sections = {
        "APPLICATION": to_yaml(data["app"]),
        "SCHEDULER OPTIONS": to_yaml({k: v for k, v in data["cfg"].items() if v is not None}),
        "SCHEDULER REQUEST": _masked(str(request), plan)
        if has_own_text
        else to_yaml(data["request"]),
    }
    for role, files in plan.files.items():
        sections[f"WORKSPACE OF {role} ({plural(len(files), 'file')})"] = "\n".join(files)
        if left_out := plan.left_out.get(role):
            lines = (f"{_left_out_name(path, files)}  ({rule})" for path, rule in left_out.items())
            sections[f"LEFT OUT OF THE WORKSPACE OF {role}"] = "\n".join(lines)
    show(printable("\n\n".join(f"=== {title} ===\n{text}" for title, text in sections.items())))
    for warning in plan.warnings:
        warn(warning)


def _masked(request: Any, plan: Plan) -> Any:
    """Mask the `setup` lines in the request too, as they are masked in the options."""
    if not isinstance(lines := plan.cfg.get("setup"), list | tuple) or not lines:
        return request
    if isinstance(request, dict):
        return {key: _masked(value, plan) for key, value in request.items()}
    if isinstance(request, list):
        return [_masked(value, plan) for value in request]
    if isinstance(request, str):
        pairs = zip(map(str, lines), masked_options(plan.cfg)["setup"], strict=True)
        for line, shown in sorted(pairs, key=lambda pair: -len(pair[0])):
            request = request.replace(shlex.quote(line), shlex.quote(shown)).replace(line, shown)
    return request


def _plain(value: object) -> Any:
    """In JSON's types, whatever a scheduler builds its request of."""
    if dataclasses.is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float | None) else f"{value}"
