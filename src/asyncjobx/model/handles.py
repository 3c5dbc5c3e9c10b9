"""Handles: `SCHEDULER[@DISTRIBUTION]://LOCATION/APP_ID`."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from asyncjobx.model.errors import InvalidHandleError

# Safe as a file name and as a bare shell word. Schedulers narrow it further.
_APP_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.,:+=-]{0,199}")
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
_HANDLE = re.compile(rf"({_NAME})(?:@({_NAME}))?://([A-Za-z0-9_.~%:@-]*)/({_APP_ID.pattern})")
_SUFFIX_LENGTH = 10
_SUFFIX_LETTERS = bytes(b"bcdfghjklmnpqrstvwxz0123456789"[byte % 30] for byte in range(256))


class Handle(NamedTuple):
    """The parts of a handle. `str()` joins them again; `location` is not encoded here."""

    scheduler: str
    location: str
    app_id: str
    distribution: str | None = None

    def __str__(self) -> str:
        provider = f"{self.scheduler}@{self.distribution}" if self.distribution else self.scheduler
        return f"{provider}://{quote(self.location, safe=':@')}/{self.app_id}"


def parse_handle(handle: str) -> Handle:
    """Split a handle into its parts. Raises `InvalidHandleError` if it is not one."""
    parts = _HANDLE.fullmatch(handle) if isinstance(handle, str) else None
    if not parts:
        raise InvalidHandleError(
            f"{handle!r} is not a handle; one looks like local:///ID or slurm://HOST/ID"
        )
    scheduler, distribution, location, app_id = parts.groups()
    return Handle(scheduler, unquote(location), app_id, distribution)


def is_app_id(text: object) -> bool:
    return isinstance(text, str) and bool(_APP_ID.fullmatch(text))


def generate_app_id(name: str, max_length: int) -> str:
    """`name` and a random suffix, as a DNS label, which every backend accepts."""
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"app-{stem}"
    stem = stem[: max(1, min(max_length, 40) - _SUFFIX_LENGTH - 1)].rstrip("-")
    return f"{stem}-{os.urandom(_SUFFIX_LENGTH).translate(_SUFFIX_LETTERS).decode()}"
