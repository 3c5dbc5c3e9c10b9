"""The trials of a sweep: their values, their keys, and putting the values in place."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from asyncjobx.model import grammar
from asyncjobx.model.errors import UsageError

Values = Mapping[str, str]
MAX_TRIALS = 100_000
ONE_AXIS = "give each axis its own --over, as in --over lr=0.1,0.01 --over seed=1,2"
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}")  # `${name}` is a macro, or the shell's
_READABLE = 12


def trials(axes: list[str]) -> dict[str, Values]:
    """Every combination of the `NAME=A,B` texts, by key."""
    grid: dict[str, list[str]] = {}
    for axis in axes:
        name, _, listed = axis.partition("=")
        if not (re.fullmatch(_NAME, name) and listed):
            raise UsageError(f"--over: expected NAME=VALUE,VALUE,..., not {axis!r}")
        try:
            choices = grammar.parse_choices(listed)
        except ValueError as error:
            example = f'--over \'{name}="A","B"\''
            raise UsageError(
                f"--over {name}: {error}. To get quotes past the shell, write {example}"
            ) from None
        if name in grid:
            raise UsageError(f"--over {name} is given twice; list its values in one")
        grid[name] = list(dict.fromkeys(choices))
    if (size := math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise UsageError(f"a sweep has at most {MAX_TRIALS:,} trials, not {size:,}")
    combinations = (dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values()))
    return {trial_key(values): values for values in combinations}


def check_axes(values: Values, used: set[str]) -> None:
    """Refuse a trial whose values do not fit the placeholders that `fill` has found."""
    for name, value in values.items():
        if name not in used:
            raise UsageError(f"--over {name} changes nothing: WHAT has no {{{name}}}")
        other, equals, _ = value.partition("=")
        if equals and other in used and other not in values:  # as in `--over lr=1,2,seed=1,2`
            raise UsageError(f"--over {name} takes {value!r} for a value; {ONE_AXIS}")


def trial_key(values: Values) -> str:
    """A part of a DNS label that depends on the values alone, not on their place in the grid.

    Sweeps are resumed by it, so it may never change.
    """
    pairs = sorted(values.items())
    digest = base64.b32encode(hashlib.sha256(json.dumps(pairs).encode()).digest())
    readable = re.sub(r"[^a-z0-9]+", "-", "-".join(value for _, value in pairs).lower())
    return f"{readable.strip('-')[:_READABLE].strip('-')}-{digest[:8].decode().lower()}".lstrip("-")


def fill(data: Any, values: Values, used: set[str]) -> Any:
    """`data` with `{name}` replaced in all its text. The names that were found go into `used`."""
    if isinstance(data, dict):
        return {key: fill(item, values, used) for key, item in data.items()}
    if isinstance(data, list):
        return [fill(item, values, used) for item in data]
    if not (isinstance(data, str) and "{" in data):
        return data
    used.update(_PLACEHOLDER.findall(data))
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), data)
