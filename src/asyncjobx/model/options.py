"""Typed options. A plugin declares a dataclass; text and files are converted to its types."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from asyncjobx.model import grammar
from asyncjobx.model.errors import InvalidOptionError, suggestion
from asyncjobx.model.values import convert, type_name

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
    """Declare a field of an options dataclass.

    Args:
        default: Without one, the option is required. A list or a dict is copied for each use.
        help: A sentence for `asyncjobx runopts`.
        name: The key that users write, where that differs from the field's name.
        aliases: More keys that mean this option.
        connection: It is needed to reach the backend at all, and so also for status and logs.
        secret: Its value is never stored or shown.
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
        return re.sub(r"\[.*\]", "", type_name(self.type))

    def convert(self, value: object) -> Any:
        try:
            converted = convert(value, self.type)
            if isinstance(converted, float) and not math.isfinite(converted):
                raise ValueError(f"expected a finite number, not {value!r}")
        except ValueError as error:
            problem = f"expected {self.type_name}" if self.secret else error
            raise InvalidOptionError(self.key, f"option {self.key}: {problem}") from None
        return converted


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
