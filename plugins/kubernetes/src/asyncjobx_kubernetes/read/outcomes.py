"""A final status as the text of an annotation."""

from __future__ import annotations

import json

from asyncjobx import AppStatus
from asyncjobx.plugins import int_at, parse_json, status_from_json
from asyncjobx_kubernetes import schema

_MAX_LENGTH = 64 * 1024  # a quarter of what an object's annotations may hold


def write_outcome(status: AppStatus) -> str:
    """A status that is too long loses its replicas, and if need be its metadata too.

    A workload has the metadata in its summary as well, so a listing always has it.
    """
    whole: schema.Json = {"format": schema.FORMAT, **status.to_json()}
    short: schema.Json = whole | {"roles": []}
    shortest: schema.Json = short | {"metadata": {}}
    for kept in (whole, short, shortest):
        if len(stored := json.dumps(kept, separators=(",", ":"))) <= _MAX_LENGTH:
            break
    return stored


def read_outcome(stored: str) -> AppStatus | None:
    """None if there is none, or if it is damaged or of a newer format."""
    if int_at(data := parse_json(stored), "format") != schema.FORMAT:
        return None
    try:
        status = status_from_json(data)
    except (LookupError, TypeError, ValueError):
        return None
    return status if status.is_terminal() else None
