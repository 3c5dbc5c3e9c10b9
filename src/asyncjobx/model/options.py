"""Typed options. A plugin declares a dataclass; text and files are converted to its types."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from asyncjobx.model import grammar
from asyncjobx.model.errors import InvalidOptionError, suggestion

Cfg = Mapping[str, Any] | str | None


@dataclass(frozen=True)
class NoOptions:
    """The options of a plugin that has none."""


def option(
    default: Any = MISSING,
    *,
    help: str,
    name: str | None = None,
    aliases: tuple[str, ...] = (),
    connection: bool = False,
    secret: bool = False,
) -> Any:
    """Declare a field of an options dataclass. Without a default it is required.

    `name` is the key that users write, where that differs from the field's. `connection` marks
    what is needed to reach the backend at all, and so also for status and logs. A `secret` is
    never stored or shown.
    """
    notes = {
        "help": help,
        "name": name,
        "aliases": aliases,
        "connection": connection,
        "secret": secret,
    }
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=notes, kw_only=True)
    return dataclasses.field(default=default, metadata=notes, kw_only=True)


@dataclass(frozen=True)
class Option:
    """One option, as help and templates show it."""

    key: str
    field: str
    type: Any
    default: Any
    required: bool
    help: str = ""
    aliases: tuple[str, ...] = ()
    connection: bool = False
    secret: bool = False

    @property
    def type_name(self) -> str:
        return type_name(self.type)

    def convert(self, value: object) -> Any:
        try:
            return convert(value, self.type)
        except ValueError as error:
            problem = f"expected {self.type_name}" if self.secret else error
            raise InvalidOptionError(self.key, f"option {self.key}: {problem}") from None


class OptionSet:
    """The options of one dataclass. Keys match whatever their case, dashes and underscores."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        hints = typing.get_type_hints(cls)
        self.options = [_describe(f, hints[f.name]) for f in dataclasses.fields(cls) if f.init]
        self._by_key = {_fold(key): o for o in self.options for key in (o.key, *o.aliases)}

    def find(self, key: str) -> Option | None:
        return self._by_key.get(_fold(key))

    def build(self, values: Mapping[str, Any], *, partial: bool = False) -> Any:
        """Make the dataclass from converted values, of which others' keys are passed over.

        With `partial`, a required option that is missing is None.
        """
        arguments = {}
        for spec in self.options:
            if spec.key in values:
                arguments[spec.field] = values[spec.key]
            elif spec.required and partial:
                arguments[spec.field] = None
            elif spec.required:
                message = f"option {spec.key} is required ({spec.help.rstrip('.') or 'no default'})"
                raise InvalidOptionError(spec.key, message)
        return self._cls(**arguments)

    def dump(self, options: object) -> dict[str, Any]:
        """The values by key, with secrets masked."""
        values = ((spec, getattr(options, spec.field)) for spec in self.options)
        return {spec.key: "***" if spec.secret and v else v for spec, v in values}


option_set: Callable[[type], OptionSet] = functools.lru_cache(maxsize=256)(OptionSet)


def read_cfg(cfg: Cfg) -> Mapping[str, Any]:
    """`cfg` as a mapping, whether it is one or is text in the `-cfg` grammar."""
    if isinstance(cfg, str):
        try:
            return grammar.parse_pairs(cfg)
        except ValueError as error:
            raise InvalidOptionError("", f"cfg: {error}") from None
    if cfg is not None and not isinstance(cfg, Mapping):
        raise InvalidOptionError("", f"cfg must be a mapping or text, not {type(cfg).__name__}")
    return cfg or {}


def find_option(key: str, sets: list[OptionSet], owner: str) -> Option:
    """The option called `key` in the first set that has it."""
    for options in sets:
        if spec := options.find(str(key)):
            return spec
    known = [spec.key for options in sets for spec in options.options]
    hint = suggestion(str(key), known) or f"; it has: {', '.join(known)}"
    raise InvalidOptionError(key, f"{owner} has no option {key!r}{hint}")


def convert(value: object, annotation: Any) -> Any:
    """`value` as `annotation`, read from text where needed. Raises `ValueError`."""
    origin: Any = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if annotation in (Any, object):
        return value
    if origin in (types.UnionType, typing.Union):
        return _convert_union(value, annotation)
    if origin is Literal:
        for choice in arguments:
            if value == choice or value == str(choice):
                return choice
    elif origin in (list, dict):
        return _convert_container(value, origin, arguments)
    elif origin is bool:
        if isinstance(value, str | int):
            return grammar.parse_bool(str(value))
    elif origin is str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, str | int | float | os.PathLike):
            return str(value)
    elif origin in (int, float) and isinstance(value, str | int | float):
        try:
            number = origin(str(value))
            if math.isfinite(number):
                return number
        except (ValueError, OverflowError):
            pass
    raise ValueError(f"expected {type_name(annotation)}, not {value!r}")


def _convert_union(value: object, annotation: Any) -> Any:
    members = [member for member in typing.get_args(annotation) if member is not types.NoneType]
    if value is None and len(members) < len(typing.get_args(annotation)):
        return None
    if len(members) == 1:
        return convert(value, members[0])
    # The member that the value already is comes first, so that `int | str` keeps "007".
    members.sort(key=lambda member: type(value) not in (member, typing.get_origin(member)))
    for member in members:
        try:
            return convert(value, member)
        except ValueError:
            continue
    raise ValueError(f"expected {type_name(annotation)}, not {value!r}")


def _convert_container(value: object, kind: type, arguments: tuple[Any, ...]) -> Any:
    item = arguments[-1] if arguments else Any
    if isinstance(value, str):
        parsed = _from_json(value, kind)
        if parsed is None:
            parsed = grammar.parse_list(value) if kind is list else grammar.parse_dict(value)
        value = parsed
    if kind is list and isinstance(value, list | tuple):
        return [convert(v, item) for v in value]
    if kind is dict and isinstance(value, Mapping):
        return {str(k): convert(v, item) for k, v in value.items()}
    raise ValueError(f"expected a {'list' if kind is list else 'mapping'}, not {value!r}")


def _from_json(text: str, kind: type) -> object:
    """JSON spells what the grammar cannot, such as a list of mappings."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, kind) else None


def type_name(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(type_name(a) for a in arguments if a is not types.NoneType)
    if origin is Literal:
        return " or ".join(map(str, arguments))
    return str(getattr(origin or annotation, "__name__", annotation))


def _describe(field: dataclasses.Field[Any], annotation: Any) -> Option:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    notes = field.metadata
    return Option(
        key=notes.get("name") or field.name,
        field=field.name,
        type=annotation,
        default=None if default is MISSING else default,
        required=default is MISSING,
        help=notes.get("help", ""),
        aliases=notes.get("aliases", ()),
        connection=notes.get("connection", False),
        secret=notes.get("secret", False),
    )


def _fold(key: str) -> str:
    return key.strip().lower().replace("-", "").replace("_", "")
