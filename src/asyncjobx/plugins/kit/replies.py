"""Read a backend's JSON, in which anything may be absent or of another type.

Each accessor follows a path of keys, as in `text_at(pod, "status", "phase")`, and never raises.
With no path, it checks the value itself.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from asyncjobx.model.errors import AsyncJobXError, BackendError, BackendUnavailableError

_EPOCH = datetime.fromtimestamp(0, UTC)
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.A)
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


@contextlib.contextmanager
def reading_reply(
    what: str, raises: type[BackendError] = BackendUnavailableError
) -> Iterator[None]:
    """Wrap code that indexes a reply directly, so that a reply of the wrong shape is our own error.

    Args:
        what: The reply's name in the message, which is "cannot read WHAT: CAUSE".
        raises: The error that replaces a `KeyError`, a `TypeError` or the like. Pass
            `BackendRefusedError` if asking again would give the same reply.
    """
    try:
        yield
    except AsyncJobXError:
        raise
    except _WRONG_SHAPE as error:
        raise raises(f"cannot read {what}: {error!r:.200}") from error


def parse_json(text: str | bytes) -> Any:
    """The value, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def value_at(data: object, *path: str) -> Any:
    """The value, whatever its type, or None."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def text_at(data: object, *path: str) -> str:
    """The string, or an empty one."""
    return value if type(value := value_at(data, *path)) is str else ""


def int_at(data: object, *path: str) -> int | None:
    """The integer, or None. `true` is not an integer."""
    return value if type(value := value_at(data, *path)) is int else None


def list_at(data: object, *path: str) -> list[Any]:
    """The list, or an empty one."""
    return value if isinstance(value := value_at(data, *path), list) else []


def dict_at(data: object, *path: str) -> dict[str, Any]:
    """The object, or an empty one."""
    return value if isinstance(value := value_at(data, *path), dict) else {}


def time_at(data: object, *path: str) -> datetime | None:
    """The time in UTC, from ISO 8601 text, a datetime, or milliseconds since 1970.

    None for anything else, and for times up to 1970, which backends write for "never".
    """
    value = value_at(data, *path)
    try:
        if type(value) in (int, float):
            value = _EPOCH + timedelta(milliseconds=value)
        elif isinstance(value, str):
            value = datetime.fromisoformat(value)
        time = value.astimezone(UTC) if isinstance(value, datetime) else _EPOCH
    except (ValueError, OverflowError, OSError):
        return None
    return time if time > _EPOCH else None


def parse_time_ns(text: str) -> int | None:
    """An RFC 3339 time in nanoseconds since 1970, or None. Fast enough for every line of a log."""
    parts = _RFC_3339.fullmatch(text)
    if not parts or (seconds := _seconds(parts[1] + parts[3])) is None:
        return None
    return seconds * 10**9 + int((parts[2] or "").ljust(9, "0"))


@functools.lru_cache(maxsize=64)
def _seconds(text: str) -> int | None:
    try:
        return int(datetime.fromisoformat(text).timestamp())
    except ValueError:
        return None
