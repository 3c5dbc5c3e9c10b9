"""Reads a component's arguments from a command line or a mapping.

This is not argparse, which takes a value such as `-1e-3` for a flag and cannot tell the value of
a switch from the job's first argument.
"""

from __future__ import annotations

import re
import shlex
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from asyncjobx.components.signature import Component, Parameter
from asyncjobx.model.errors import ComponentError, suggestion
from asyncjobx.model.grammar import parse_bool
from asyncjobx.model.values import convert, is_repeatable, is_switch

_LOOKS_LIKE_A_FLAG = re.compile(r"--?[^\W\d]")
_LAUNCH_FLAGS = ("--dryrun", "--dry-run", "-d", "-s", "--scheduler", "-cfg", "--id", "--wait")


class HelpWanted(ComponentError):
    """Its message is the component's help."""


def read_flags(component: Component, args: Sequence[str]) -> dict[str, Any]:
    """`*args` takes all from `--`, or from the first word that is no flag."""
    values: dict[str, Any] = {}
    left = deque(args)
    while left and _LOOKS_LIKE_A_FLAG.match(left[0]):
        parameter, flag, text = _next_flag(component, args, left)
        value = converted(component, parameter, text, flag)
        if parameter.name not in values:
            values[parameter.name] = value
        elif is_repeatable(parameter.type) and None not in (value, values[parameter.name]):
            earlier = values[parameter.name]
            values[parameter.name] = (
                earlier + value if isinstance(value, list | tuple) else earlier | value
            )
        else:
            raise ComponentError(f"{component.name}: {flag} is given twice")
    if left and left[0] == "--":
        left.popleft()
    if left and component.rest is None:
        raise ComponentError(
            f"{component.name} takes only flags, not {left[0]!r}; see {component.name} --help"
        )
    if left and component.rest:
        values[component.rest.name] = converted(component, component.rest, list(left))
    return values


def read_mapping(component: Component, args: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in args.items():
        parameter = component.parameters.get(str(key).replace("-", "_"))
        if parameter is None:
            hint = suggestion(str(key), component.parameters)
            raise ComponentError(f"{component.name} has no parameter {key!r}{hint}")
        words = value.split() if parameter is component.rest and isinstance(value, str) else value
        values[parameter.name] = converted(component, parameter, words)
    return values


def converted(component: Component, parameter: Parameter, value: object, flag: str = "") -> Any:
    try:
        return convert(value, parameter.type)
    except ValueError as error:
        raise ComponentError(f"{component.name}: {flag or parameter.name}: {error}") from None


def _next_flag(
    component: Component, args: Sequence[str], left: deque[str]
) -> tuple[Parameter, str, str]:
    word = left.popleft()
    flag, equals, text = word.partition("=")
    if parameter := _find(component, flag):
        return parameter, flag, text if equals else _value(component, parameter, flag, left)
    if word in ("--help", "-h"):
        from asyncjobx.components.usage import help_text

        raise HelpWanted(help_text(component))
    negated = _find(component, f"--{word[5:]}") if word[:5] in ("--no-", "--no_") else None
    if negated and is_switch(negated.type):
        return negated, word, "false"
    # `-j2x2`, but not `-max_steps`, which is a flag of the job's.
    if word[2:3].isdigit() and (parameter := component.by_flag.get(word[:2])):
        return parameter, word[:2], word[2:]
    message = f"{component.name} has no flag {flag}{suggestion(flag, component.by_flag)}"
    if flag in _LAUNCH_FLAGS:
        message += f"\nIf it is meant for asyncjobx, put it before {component.name}"
    if component.rest:
        at = len(args) - len(left) - 1
        working = shlex.join([component.name, *args[:at], "--", *args[at:]])
        message += f"\nIf it is meant for the job, put -- before it: {working}"
    raise ComponentError(message)


def _find(component: Component, flag: str) -> Parameter | None:
    return component.by_flag.get(flag) or component.by_flag.get(
        flag[:2] + flag[2:].replace("-", "_")
    )


def _value(component: Component, parameter: Parameter, flag: str, left: deque[str]) -> str:
    ended = not left or left[0] in ("--", "--help") or _find(component, left[0].partition("=")[0])
    if not is_switch(parameter.type):
        if ended:
            raise ComponentError(f"{component.name}: {flag} needs a value")
        return left.popleft()
    if ended or _LOOKS_LIKE_A_FLAG.match(left[0]):
        return "true"
    try:
        parse_bool(left[0])
    except ValueError:
        if component.rest:
            return "true"
    return left.popleft()
