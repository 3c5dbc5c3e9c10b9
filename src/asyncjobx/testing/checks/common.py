"""The scripts and helpers that several checks use."""

from __future__ import annotations

from typing import Any

from asyncjobx import LogLine

LONG = "echo started; sleep 900"
ONCE = "echo run $(od -An -N8 -tx1 /dev/urandom)"  # a second run would print another line
SAY_RUN = "echo run $ASYNCJOBX_ROLE $ASYNCJOBX_REPLICA_ID $ASYNCJOBX_ATTEMPT"


def texts_of(items: list[Any]) -> list[str]:
    return [item.text for item in items if isinstance(item, LogLine)]
