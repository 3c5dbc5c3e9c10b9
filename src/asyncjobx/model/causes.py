"""Tells which failures have the same cause, though their messages differ."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from asyncjobx.model.status import AppState, AppStatus, Reason

_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_REPLICA = re.compile(r"^(?:\S+\[\d+\] )?(?:\[rank\d+\]: )?")
_EXIT = re.compile(r"(?:exited with code \d+|failed): (?:\[rank\d+\]: ?)?")
_SENTENCE = re.compile(r"(.{20,}?)\. ")
_WORD = r"[^\s'\"`,;:=()\[\]{}<>]"
# A path, or a word with a digit in it: a number, an address, a host or an id.
_VALUE = (
    rf"(?<!{_WORD})(?:(?={_WORD}*[\d/]){_WORD}+|-?(?:nan|inf)\b)"
    r"(?: (?:[KMGT]i?B|bytes)\b)?"
)
_VALUES = rf"{_VALUE}(?:, ?{_VALUE})*"
_EXCEPTION = re.compile(r"[\w.]+(?:Error|Exception)\b")


class FailureGroup(NamedTuple):
    """Failures that have one cause."""

    key: str
    """The same for this cause in every call, whichever failures are given."""
    reason: Reason | None
    title: str
    """Their message, with `…` wherever they differ. It is a job's text, so escape it to show it."""
    statuses: list[AppStatus]


def group_failures(statuses: Iterable[AppStatus]) -> list[FailureGroup]:
    """The failed apps by cause, the most frequent first.

    Failures have one cause if their reason and the first sentence of their error are equal, apart
    from replicas, paths and words with a digit. Without an error, the exit code or signal decides.
    """
    failures: dict[str, list[tuple[AppStatus, tuple[str, ...]]]] = {}
    for status in statuses:
        if status.state is AppState.FAILED:
            message, prefix = status.msg[:500], status.handle.rpartition("/")[2] + "-"
            parts = _split(message, prefix if prefix in message else "")
            key = f"{status.reason} {'…'.join(parts[::2])}"
            failures.setdefault(key, []).append((status, parts))
    groups = []
    for key, members in failures.items():
        pieces = zip(*(parts for _, parts in members), strict=False)
        title = "".join(each[0] if len(set(each)) == 1 else "…" for each in pieces)
        groups.append(FailureGroup(key, members[0][0].reason, title, [s for s, _ in members]))
    return sorted(groups, key=lambda group: (-len(group.statuses), group.key))


@functools.lru_cache(maxsize=16384)  # a live view groups the same failures again and again
def _split(message: str, prefix: str) -> tuple[str, ...]:
    """The message in pieces. Those at odd places may differ between failures of one cause.

    Pods and containers are named after their app, so words that start with `prefix` may differ.
    """
    message = _REPLICA.sub("", _COLOUR.sub("", message).replace("\n", " "))
    if found := _EXIT.match(message):
        message = message[found.end() :]
    elif message.startswith("was killed by "):  # what it printed last says nothing of the cause
        message = message.partition(": ")[0].removeprefix("was ")
    if re.fullmatch(r"exited with code \d+|killed by .*", message):
        return (message,)
    values = rf"{_VALUES}|(?<!{_WORD}){re.escape(prefix)}[\w-]+" if prefix else _VALUES
    if sentence := _SENTENCE.match(message):  # the rest is advice and figures
        message = sentence[1]
    name = found[0] if (found := _EXCEPTION.match(message)) else ""  # as in S3UploadFailedError
    first, *others = re.split(
        f"({values})", message.removeprefix(name) if message else "no reason was given"
    )
    return (name + first, *others)
