"""The messages between a launcher and its agent. Both run the same code, so there is no version.

A frame is two lengths, a JSON list `[call number, kind, value]`, and raw bytes. A launcher sends a
method's name with its arguments, of which any raw bytes are the last, and `CREDIT` and `STOP`. An
agent sends the other kinds.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import struct
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from enum import Enum
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

import asyncjobx.local
import asyncjobx.plugins
from asyncjobx import AsyncJobXError

CREDIT, STOP = "credit", "stop"
ITEM, RESULT, ERROR, WARNING, ALIVE = "item", "result", "error", "warning", "alive"
WINDOW = 1 << 18
"""How far, in `Message.cost`, a stream runs ahead of its reader."""
_LENGTHS = struct.Struct("!II")
_LONGEST = 1 << 28
_FEWEST_ROWS = 10
_PLAIN = frozenset([type(None), bool, str, int, float])


class Message(NamedTuple):
    call: int
    kind: str
    value: Any = None
    data: bytes = b""

    @property
    def cost(self) -> int:
        return len(self.data) + 256

    def encode(self) -> bytes:
        text = json.dumps([self.call, self.kind, _pack(self.value)]).encode()
        return _LENGTHS.pack(len(text), len(self.data)) + text + self.data


async def receive(read_exactly: Callable[[int], Awaitable[bytes]]) -> Message:
    """Raises `ValueError` for bytes that are no message."""
    head = await read_exactly(_LENGTHS.size)
    size, data_size = _LENGTHS.unpack(head)
    if size + data_size > _LONGEST:
        raise ValueError(repr(head))
    text, data = await read_exactly(size), await read_exactly(data_size)
    try:
        call, kind, value = _DECODER.decode(text.decode())
        return Message(int(call), kind, value, data)
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _pack(value: Any) -> Any:
    """JSON's types, in which every object has a `type` and a `value`."""
    cls: type = type(value)
    if cls in _PLAIN:
        return value
    kind, content = cls.__name__, value
    if isinstance(value, Enum):
        content = value.value
    elif isinstance(value, str | int | float):
        return value
    elif (names := _field_names(cls)) is not None:
        content = [_pack(getattr(value, name)) for name in names]
    elif isinstance(value, list | tuple):
        return _pack_items(value)
    elif isinstance(value, Mapping):
        kind, content = "dict", _pack(list(value.items()))
    elif isinstance(value, bytes):
        content = base64.b64encode(value).decode()
    elif isinstance(value, datetime):
        content = value.isoformat()
    elif isinstance(value, AsyncJobXError):
        content = _pack([str(value), vars(value)])
    else:
        raise TypeError(f"{kind} is not a type of JSON's")
    if kind not in ("dict", "bytes", "datetime"):
        _public_class(kind)
    return {"type": kind, "value": content}


def _pack_items(items: Sequence[Any]) -> Any:
    """Many of one dataclass, such as a run's files, go as columns, which is far quicker."""
    classes: set[type] = set(map(type, items))
    if classes <= _PLAIN:
        return items
    cls = classes.pop()
    if classes or len(items) < _FEWEST_ROWS or not _is_positional(cls):
        return [_pack(item) for item in items]
    _public_class(cls.__name__)
    columns = [_pack_items([*map(attrgetter(name), items)]) for name in _field_names(cls) or ()]
    return {"type": "table", "value": [cls.__name__, *columns]}


def _unpack(packed: dict[str, Any]) -> Any:
    """A handle's host can be anyone's, so this makes nothing but our own plain values."""
    kind, content = packed["type"], packed["value"]
    if kind == "dict":
        return dict(content)
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "datetime":
        return datetime.fromisoformat(content)
    if kind == "table":
        name, *columns = content
        if not _is_positional(cls := _public_class(name)):
            raise TypeError(f"{name} makes no table")
        return [*starmap(cls, zip(*columns, strict=True))]
    cls = _public_class(kind)
    if issubclass(cls, Enum):
        return cls(content)
    if issubclass(cls, AsyncJobXError):  # their constructors build a message from other arguments
        error = cls.__new__(cls)
        error.args = (content[0],)
        vars(error).update(content[1])
        return error
    return cls(**dict(zip(_field_names(cls) or (), content, strict=True)))


@functools.cache
def _field_names(cls: type) -> list[str] | None:
    is_dataclass = dataclasses.is_dataclass(cls)
    return [field.name for field in dataclasses.fields(cls)] if is_dataclass else None


def _is_positional(cls: Any) -> bool:
    """Whether it is a dataclass that takes all of its fields by position."""
    names = _field_names(cls)
    return bool(names) and names == [*cls.__match_args__]


@functools.cache
def _public_class(name: str) -> Any:
    for module in (asyncjobx, asyncjobx.plugins, asyncjobx.local):
        if name in module.__all__:
            return getattr(module, name)
    raise TypeError(f"{name} is not a type of JSON's")


_DECODER = json.JSONDecoder(object_hook=_unpack)
