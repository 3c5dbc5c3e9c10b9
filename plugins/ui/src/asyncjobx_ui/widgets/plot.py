"""A scatter plot of a metric against a value, in characters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from asyncjobx.plugins import natural_key
from asyncjobx_ui.model.results import Cell, Result
from asyncjobx_ui.widgets.look import BLUE, DIM, FAINT, YELLOW


class Axis(NamedTuple):
    places: dict[Cell, float]
    """From 0 to 1."""
    is_log: bool = False


def make_axis(cells: set[Cell]) -> Axis:
    """Numbers that span two powers of ten get a log scale, and text is spaced evenly."""
    numbers = {cell: cell.number for cell in cells if cell.number is not None}
    is_log = False
    if len(numbers) < len(cells):
        ordered = sorted(cells, key=lambda cell: natural_key(cell.text))
        numbers = {cell: rank for rank, cell in enumerate(ordered)}
    elif is_log := 0 < min(numbers.values()) * 100 <= max(numbers.values()):
        numbers = {cell: math.log(number) for cell, number in numbers.items()}
    # Halved, since the distance between two huge numbers may overflow.
    low, high = min(numbers.values()) / 2, max(numbers.values()) / 2
    places = {c: (n / 2 - low) / (high - low) if high > low else 0.5 for c, n in numbers.items()}
    return Axis(places, is_log)


def scatter(
    results: Sequence[Result], x: str, y: str, marked: str | None, width: int, height: int
) -> Text:
    """The trial whose handle is `marked` stands out."""
    points = [
        (result.cells[x], result.cells[y], result.key)
        for result in results
        if x in result.cells and y in result.cells and result.cells[y].number is not None
    ]
    if not points:
        return Text("No trial has reported a number to plot.", DIM)
    across, up = make_axis({p[0] for p in points}), make_axis({p[1] for p in points})
    rows = max(2, height - 3)
    labels = {}
    for cell in (
        min(up.places, key=up.places.__getitem__),
        max(up.places, key=up.places.__getitem__),
    ):
        labels[round((1 - up.places[cell]) * (rows - 1))] = f"{cell.number:.4g}"
    margin = max(map(len, labels.values()))
    columns = max(6, width - margin - 2)

    def column_of(cell: Cell) -> int:
        return 1 + round(across.places[cell] * (columns - 3))

    dots: dict[tuple[int, int], tuple[str, str]] = {}
    for across_cell, up_cell, key in sorted(points, key=lambda point: point[2] == marked):
        place = round((1 - up.places[up_cell]) * (rows - 1)), column_of(across_cell)
        dots[place] = ("◆", YELLOW) if key == marked else ("●", BLUE)

    lines = [
        Text.assemble(
            (y, "bold"),
            (f"{' (log)' if up.is_log else ''} against ", DIM),
            (x, "bold"),
            (" (log)" if across.is_log else "", DIM),
        )
    ]
    for row in range(rows):
        edge = (labels.get(row, "").rjust(margin), DIM), (" ┤" if row in labels else " │", FAINT)
        lines.append(Text.assemble(*edge, *(dots.get((row, c), " ") for c in range(columns))))
    rule, ticks = ["─"] * columns, ""
    for cell in sorted(across.places, key=across.places.__getitem__):
        label, at = cell.text[:12], column_of(cell)
        start = max(0, min(at - cell_len(label) // 2, columns - cell_len(label)))
        if start > cell_len(ticks) + 1 or not ticks:  # a label that would touch another is left out
            rule[at] = "┬"
            ticks += " " * (start - cell_len(ticks)) + label
    lines.append(Text(f"{' ' * margin} └{''.join(rule)}", FAINT))
    lines.append(Text(f"{' ' * margin}  {ticks}", DIM))
    return Text("\n", no_wrap=True, overflow="crop").join(lines)
