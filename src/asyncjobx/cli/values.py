"""Counts, durations and times, as people type and read them."""

from __future__ import annotations

import re
import time
from argparse import ArgumentTypeError
from datetime import UTC, datetime, timedelta

from asyncjobx.model.app import Checkpoint
from asyncjobx.model.grammar import parse_duration
from asyncjobx.model.status import AppStatus


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def checkpoint(text: str) -> Checkpoint:
    """`USR1@120`, where either part may be left out."""
    signal, _, before = text.partition("@")
    default = Checkpoint()
    return Checkpoint(signal or default.signal, duration(before) if before else default.before)


def moment(text: str) -> datetime:
    """An ISO time, local unless it names a zone, or a duration that means so long ago."""
    try:
        try:
            return datetime.fromisoformat(text).astimezone(UTC)
        except ValueError:
            return datetime.now(UTC) - timedelta(seconds=duration(text))
    except (ArgumentTypeError, OverflowError):
        problem = f"expected an age such as 10m, or a time such as 2025-01-31T14:00, not {text!r}"
        raise ArgumentTypeError(problem) from None


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_time(when: datetime | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when.timestamp())) if when else ""


def run_time(status: AppStatus) -> str:
    """How long the app ran or has been running, where that is known."""
    if status.start_time is None or (status.is_terminal() and status.end_time is None):
        return ""
    end = status.end_time.timestamp() if status.end_time else time.time()
    return format_duration(end - status.start_time.timestamp())


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
