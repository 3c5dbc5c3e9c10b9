"""The order in which tables show apps and results."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_NUMBER = re.compile(r"0*([0-9]+)")


def natural_key(name: str) -> str:
    """Return a sort key that puts `job-2` before `job-10`."""
    return _NUMBER.sub(lambda number: f"{len(number[1]):03}{number[1]}", name)


def sort_by_value(
    rows: Iterable[T], value_of: Callable[[T], Any], *, descending: bool = False
) -> list[T]:
    """Sort rows as `results --sort` does: numbers first, and then text in natural order.

    Args:
        rows: What to sort, such as a sweep's trials.
        value_of: Gives a row's value. Text such as `1e-3` counts as a number. Lists of numbers,
            as a tensor becomes, are compared item by item, so `[0.5]` ranks as 0.5 does.
        descending: Whether the highest number, and the last text, come first.

    Returns:
        The rows. Those whose value is NaN or None are last in either order.
    """
    numbers, texts, rest = [], [], []
    for row in rows:
        value = value_of(row)
        try:
            number = _numbers(value)
        except (ValueError, TypeError, OverflowError):
            texts.append((natural_key(str(value)), row))
            continue
        if not number or any(map(math.isnan, number)):
            rest.append(row)
        else:
            numbers.append((number, row))
    numbers.sort(key=lambda pair: pair[0], reverse=descending)
    texts.sort(key=lambda pair: pair[0], reverse=descending)
    return [row for _, row in [*numbers, *texts]] + rest


def _numbers(value: Any) -> list[float]:
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    return [math.nan if value is None else float(value)]
