"""Decode the API server's replies, and read the fields that all kinds of object share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from asyncjobx import BackendUnavailableError
from asyncjobx.plugins import dict_at, int_at, list_at, parse_json, text_at, value_at
from asyncjobx_kubernetes.schema import Json

_DECODER = json.JSONDecoder()
_ITEMS = re.compile(r'"items"\s*:\s*\[\s*')
_COMMA = re.compile(r"\s*,?\s*")
_BATCH = 50


def decode(data: bytes) -> Json:
    if not isinstance(value := parse_json(data), dict):
        raise BackendUnavailableError(f"the API server sent {data[:200]!r} in place of an object")
    return value


def decode_list(data: bytes) -> Iterator[Json]:
    """Decode a list in small pages, so that the caller can yield to the event loop between them and
    few objects are in memory at once. The last page has the metadata."""
    source, batch = _without_managed_fields(data).decode(errors="replace"), []
    start = at = opening.end() if (opening := _ITEMS.search(source)) else 0
    try:
        while opening and not source.startswith("]", at):
            item, at = _DECODER.raw_decode(source, at)
            at = comma.end() if (comma := _COMMA.match(source, at)) else at
            batch.append(item)
            if len(batch) == _BATCH:
                yield {"items": batch}
                batch = []
    except (ValueError, RecursionError):
        raise BackendUnavailableError("the API server sent a damaged list") from None
    rest = decode((source[:start] + source[at:]).encode())
    if rest.get("items", False) not in ([], None):
        raise BackendUnavailableError(f"the API server sent {data[:200]!r} in place of a list")
    yield {**rest, "items": batch}


def _without_managed_fields(data: bytes) -> bytes:
    """Cut `managedFields`, which are half of a Job or a pod, before parsing. Both markers hold bare
    quotes, so neither can be inside a string. A list with another layout is left unchanged."""
    first, *others = data.split(b',"managedFields":[{"manager":')
    ends = [part.find(b'}]},"spec":{') for part in others]
    if -1 in ends:
        return data
    return b"".join([first, *(part[end + 2 :] for part, end in zip(others, ends, strict=True))])


def count_at(data: object, *path: str) -> int:
    """The server leaves out numbers that are 0."""
    return int_at(data, *path) or 0


def flag_at(data: object, *path: str) -> bool:
    return value_at(data, *path) is True


def annotated_number(data: object, key: str) -> int | None:
    """A number that is kept as text, as in an annotation."""
    digits = text_at(data, key)
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 11 else None


def condition(status: object, *types: str) -> Json:
    """The first condition of these types that holds."""
    for entry in list_at(status, "conditions"):
        if text_at(entry, "type") in types and text_at(entry, "status") == "True":
            return dict_at(entry)
    return {}


def explanation(data: object) -> str:
    """An object's `reason` and `message` in one line."""
    parts = (text_at(data, "reason"), " ".join(text_at(data, "message")[:1000].split()))
    return ": ".join(filter(None, parts))
