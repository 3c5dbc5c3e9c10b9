"""Reads a component's live signature, and calls it."""

from __future__ import annotations

import builtins
import collections.abc
import functools
import inspect
import pathlib
import re
import sys
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

from asyncjobx.model.errors import ComponentError
from asyncjobx.model.values import Unresolved

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")
_EMPTY = inspect.Parameter.empty
# What annotations often name though it is imported under TYPE_CHECKING alone.
_USUAL_NAMES = (vars(builtins), vars(collections.abc), vars(typing), {"Path": pathlib.Path})


@dataclass(frozen=True)
class Parameter:
    """`*args` is a parameter too: it has no flags, and its type is a list."""

    name: str
    type: Any
    default: Any
    flags: tuple[str, ...]
    keyword_only: bool

    @property
    def required(self) -> bool:
        return self.default is _EMPTY


class Component:
    """A function under the name by which it was asked for. `**kwargs` gets nothing."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        try:
            declared = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise ComponentError(f"{name} is {function!r:.80}, not a function") from None
        scope = _scope(self.definition)
        self.parameters = {
            p.name: _parameter(p, scope) for p in declared if p.kind != p.VAR_KEYWORD
        }
        self.rest = next((p for p in self.parameters.values() if not p.flags), None)
        self.by_flag: dict[str, Parameter] = {}
        for parameter in self.parameters.values():
            for flag in parameter.flags:
                other = self.by_flag.setdefault(flag, parameter)
                if other is not parameter:
                    both = f"{other.name} and {parameter.name}"
                    raise ComponentError(f"{name}: {both} both have the flag {flag}")

    @property
    def definition(self) -> Any:
        """The function beneath its decorators and partials."""
        function = inspect.unwrap(self.function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        return function

    def call(self, values: Mapping[str, Any]) -> Any:
        arguments: list[Any] = []
        keywords = {}
        for name, parameter in self.parameters.items():
            if parameter is self.rest:
                arguments += values.get(name, ())
            elif not parameter.keyword_only:
                arguments.append(values.get(name, parameter.default))
            elif name in values:
                keywords[name] = values[name]
        made = self.function(*arguments, **keywords)
        return made.build() if inspect.isclass(self.function) and hasattr(made, "build") else made


def _scope(function: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(function, "__globals__", None) or getattr(module, "__dict__", {})


def _parameter(declared: inspect.Parameter, scope: dict[str, Any]) -> Parameter:
    name, annotation = declared.name, _annotation(declared, scope)
    if declared.kind == declared.VAR_POSITIONAL:
        return Parameter(name, list[annotation], [], (), keyword_only=False)  # type: ignore[valid-type]
    flags = [f"-{name}"] if len(name) == 1 else []
    for part in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(part) is Annotated:
            flags += [f for f in part.__metadata__ if isinstance(f, str) and _FLAG.fullmatch(f)]
    keyword_only = declared.kind == declared.KEYWORD_ONLY
    flags.append(f"--{name}")
    return Parameter(name, annotation, declared.default, tuple(dict.fromkeys(flags)), keyword_only)


def _annotation(declared: inspect.Parameter, scope: dict[str, Any]) -> Any:
    """Evaluated one by one, so that a name that is missing spoils only its own parameter."""
    if declared.annotation is _EMPTY:
        known = declared.default is not _EMPTY and declared.default is not None
        return type(declared.default) if known else Any
    holder = SimpleNamespace(__annotations__={"it": declared.annotation})
    try:
        names = ChainMap(scope, *_USUAL_NAMES)
        annotation = typing.get_type_hints(holder, scope, names, include_extras=True)["it"]
    except Exception as error:
        return Unresolved(str(declared.annotation), str(error))
    return typing.Optional[annotation] if declared.default is None else annotation  # noqa: UP045
