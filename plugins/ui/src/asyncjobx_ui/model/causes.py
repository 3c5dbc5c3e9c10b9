"""Tells which failures have the same cause, though their messages differ."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncjobx import AppStatus
from asyncjobx_ui.model.text import plain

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


class Cause(NamedTuple):
    key: str
    """Equal for failures of the same cause."""
    parts: Sequence[str]
    """The message in pieces. Those at odd places may differ between failures of one cause."""


def cause_of(status: AppStatus) -> Cause:
    """An error line decides where there is one, and otherwise the exit code or the signal."""
    message = _REPLICA.sub("", plain(status.msg[:500]))
    if found := _EXIT.match(message):
        message = message[found.end() :]
    elif message.startswith("was killed by "):  # what it printed last says nothing of the cause
        message = message.partition(": ")[0].removeprefix("was ")
    if re.fullmatch(r"exited with code \d+|killed by .*", message):
        return Cause(f"{status.reason} {message}", [message])
    values, prefix = _VALUES, status.handle.rpartition("/")[2] + "-"
    if prefix in message:  # pods and containers are named after their app
        values = rf"{_VALUES}|(?<!{_WORD}){re.escape(prefix)}[\w-]+"
    if sentence := _SENTENCE.match(message):  # the rest is advice and figures
        message = sentence[1]
    name = found[0] if (found := _EXCEPTION.match(message)) else ""  # as in S3UploadFailedError
    parts = re.split(
        f"({values})", message.removeprefix(name) if message else "no reason was given"
    )
    parts[0] = name + parts[0]
    return Cause(f"{status.reason} {'…'.join(parts[::2])}", parts)


def common_title(causes: Sequence[Cause]) -> str:
    """The message of failures with one key, with `…` wherever they differ."""
    pieces = zip(*(cause.parts for cause in causes), strict=False)
    return "".join(each[0] if len(set(each)) == 1 else "…" for each in pieces)
