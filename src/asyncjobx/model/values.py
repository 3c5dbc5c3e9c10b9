"""Converts text or a Python value to a declared type: a component's parameter, or an option."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import datetime
import enum
import functools
import json
import numbers
import operator
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from asyncjobx.model import grammar

_UNIONS = (types.UnionType, typing.Union)
_CONCRETE: dict[object, type] = {
    collections.abc.Iterable: list,
    collections.abc.Collection: list,
    collections.abc.Sequence: list,
    collections.abc.MutableSequence: list,
    collections.abc.Set: set,
    collections.abc.MutableSet: set,
    collections.abc.Mapping: dict,
    collections.abc.MutableMapping: dict,
    os.PathLike: Path,
}
_COLLECTIONS = (list, tuple, set, frozenset)


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """Stands for a string annotation that cannot be evaluated."""

    text: str
    cause: str


def convert(value: object, annotation: Any) -> Any:
    """Raises `ValueError`, and the caller says which argument or option was meant."""
    kind, arguments = _parts(annotation)
    if isinstance(kind, Unresolved):
        if isinstance(value, str):
            raise ValueError(f"its annotation {kind.text!r} cannot be evaluated: {kind.cause}")
        return value
    if kind in (Any, object) or isinstance(kind, typing.TypeVar):
        return value
    if kind in _UNIONS:
        return _union(value, annotation)
    if typing.is_typeddict(kind):
        return _fields(_mapping(value), kind)
    if kind is dict:
        key, item = arguments or (Any, Any)
        return {convert(k, key): _item(v, item) for k, v in _mapping(value).items()}
    if kind in _COLLECTIONS:
        return _collection(value, kind, arguments)
    with contextlib.suppress(ValueError, TypeError, ArithmeticError):
        return _single(value, kind, arguments)
    raise ValueError(f"expected {type_name(annotation)}, not {value!r}")


def type_name(annotation: Any) -> str:
    kind, arguments = _parts(annotation)
    if isinstance(kind, Unresolved):
        return kind.text
    if kind in _UNIONS:
        return " or ".join(map(type_name, _members(annotation)))
    if choices := _choices(kind, arguments):
        return " or ".join(map(spelling, choices))
    name = str(getattr(kind, "__name__", "..." if kind is ... else kind))
    return f"{name}[{', '.join(map(type_name, arguments))}]" if arguments else name


def spelling(value: object) -> str:
    """A value as one would type it."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.15g}s"
    if isinstance(value, Mapping):
        return ",".join(f"{spelling(key)}={spelling(item)}" for key, item in value.items())
    if isinstance(value, _COLLECTIONS):
        return ",".join(map(spelling, value))
    return str(value)


def is_switch(annotation: Any) -> bool:
    """Whether its flag may stand without a value."""
    return [_parts(member)[0] for member in _members(annotation)] == [bool]


def is_repeatable(annotation: Any) -> bool:
    """Whether the values of several flags add up."""
    first, *others = _members(annotation) or [Any]
    kind, arguments = _parts(first)
    adds_up = kind in (dict, *_COLLECTIONS) or typing.is_typeddict(kind)
    return not others and adds_up and not _is_record(kind, arguments)


def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The class and the type arguments, seen through `Annotated`, `NewType` and aliases."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return _parts(annotation.__origin__)
    if isinstance(annotation, typing.NewType):
        return _parts(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return _parts(annotation.__value__)
    kind = origin or annotation
    return _CONCRETE.get(kind, kind), typing.get_args(annotation)


def _members(annotation: Any) -> list[Any]:
    kind, arguments = _parts(annotation)
    return [a for a in (arguments if kind in _UNIONS else [annotation]) if a is not types.NoneType]


def _choices(kind: Any, arguments: tuple[Any, ...]) -> list[Any]:
    if isinstance(kind, enum.EnumType):
        return list(kind)
    return list(arguments) if kind is Literal else []


def _is_record(kind: Any, arguments: tuple[Any, ...]) -> bool:
    return kind is tuple and bool(arguments) and arguments[-1] is not ...


def _union(value: object, annotation: Any) -> Any:
    members = _members(annotation)
    optional = types.NoneType in _parts(annotation)[1]
    if optional and value is None:
        return None

    def precedence(member: Any) -> tuple[int, bool]:
        kind = _parts(member)[0]
        if not isinstance(value, str):
            return kind is not type(value), kind is str
        # Any text is a str, a Path and a list of one, and "1" is a bool: those come last.
        if kind in (dict, *_COLLECTIONS):
            return (2 if set(value) & set("=:" if kind is dict else ",;[") else 5), False
        return {bool: 1, str: 3, Path: 4}.get(kind, 0), False

    problem = f"expected {type_name(annotation)}, not {value!r}"
    for member in sorted(members, key=precedence):
        try:
            return convert(value, member)
        except ValueError as error:
            problem = str(error) if len(members) == 1 else problem
    if optional and value == "None":
        return None
    raise ValueError(problem)


def _json(text: str, kind: type) -> Any:
    """JSON spells what the grammar cannot, such as a list of lists."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    return None


def _mapping(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, str):
        raise ValueError(f"expected a mapping, not {value!r}")
    if (parsed := _json(value, dict)) is not None:
        return dict(parsed)
    # The first separator decides, as a value may hold the other: `a=x:y`, or `A:x=y`.
    colons = ":" in value.partition("=")[0]
    return grammar.parse_dict(value) if colons else grammar.parse_pairs(value)


def _collection(value: object, kind: Any, arguments: tuple[Any, ...]) -> Any:
    if isinstance(value, str):
        parsed = _json(value, list)
        items = grammar.parse_list(value) if parsed is None else parsed
    elif isinstance(value, collections.abc.Iterable) and not isinstance(value, Mapping):
        items = list(value)
    else:
        items = [value]
    if not _is_record(kind, arguments):
        return kind(_item(item, arguments[0] if arguments else Any) for item in items)
    if len(items) != len(arguments):
        raise ValueError(f"expected {len(arguments)} items, not {value!r}")
    return tuple(map(convert, items, arguments))


def _item(value: object, annotation: Any) -> Any:
    """Text inside a collection is not split again where it may stay text: nesting takes JSON."""
    members = _members(annotation)
    if isinstance(value, str) and str in members:
        flat = [member for member in members if _parts(member)[0] not in (dict, *_COLLECTIONS)]
        annotation = functools.reduce(operator.or_, flat)
    return convert(value, annotation)


def _single(value: Any, kind: Any, arguments: tuple[Any, ...]) -> Any:
    if choices := _choices(kind, arguments):
        return _choice(value, choices)
    if kind in (str, bool, int, float):
        return _scalar(value, kind)
    if not isinstance(kind, type) or value is None:
        raise TypeError
    if isinstance(value, kind):
        return value
    if dataclasses.is_dataclass(kind):
        return kind(**_fields(_mapping(value), kind))
    if issubclass(kind, tuple) and (names := getattr(kind, "_fields", None)):
        items = _collection(value, list, ())
        return kind(**_fields(dict(zip(names[: len(items)], items, strict=True)), kind))
    if kind is datetime.timedelta:
        return kind(seconds=grammar.parse_duration(str(value)))
    if issubclass(kind, datetime.date | datetime.time):
        return kind.fromisoformat(value)
    make: Any = os.fsencode if kind is bytes else kind
    return make(value)


def _scalar(value: object, kind: Any) -> Any:
    if not isinstance(value, str | os.PathLike | numbers.Number):
        raise TypeError
    if kind is str:
        return str(value).lower() if isinstance(value, bool) else str(value)
    return grammar.parse_bool(str(value)) if kind is bool else kind(str(value))


def _fields(values: Mapping[Any, Any], kind: type) -> dict[Any, Any]:
    try:
        hints = typing.get_type_hints(kind)
    except NameError:
        hints = {}
    return {name: convert(value, hints.get(name, Any)) for name, value in values.items()}


def _choice(value: object, choices: list[Any]) -> Any:
    def spellings(choice: Any) -> list[str]:
        return [str(choice.value), choice.name] if isinstance(choice, enum.Enum) else [str(choice)]

    matches = [
        *(c for c in choices if type(c) is type(value) and c == value),
        *(c for c in choices if str(value) in spellings(c)),
        *(c for c in choices if str(value).lower() in map(str.lower, spellings(c))),
    ]
    if not matches:
        raise ValueError
    return matches[0]
