"""Print a row for each trial of a sweep, or for each app: its state, values and metrics.

  asyncjobx results lr --sort loss

Metrics are what a job gave to `add_metadata`, and the keys of metrics.json in its outputs.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import csv
import json
from typing import Any

from asyncjobx.cli.output import add_json_flag, one_line, print_json, print_table, printable, stdout
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.cli.versions import note_mixed_code, version_of
from asyncjobx.model.errors import AsyncJobXError, UnknownAppError, UsageError, suggestion
from asyncjobx.plugins.kit.sorting import sort_by_value

Row = dict[str, Any]
_AT_ONCE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    parser.add_argument("--sort", metavar="KEY", help="a metric or a value; lowest first")
    parser.add_argument("--descending", action="store_true", help="highest first")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV")
    add_json_flag(form, "print one line a trial")


async def run(args: argparse.Namespace) -> int:
    if args.descending and not args.sort:
        raise UsageError("--descending needs --sort")
    async with open_session(args) as (runner, _):
        selection, slots = await Selection.of(runner, args.apps), asyncio.Semaphore(_AT_ONCE)
        await selection.read_home()

        async def read(handle: str) -> Row:
            status, metrics = await runner.status(handle), {}
            try:
                async with slots:
                    with contextlib.suppress(UnknownAppError):  # a trial that was never submitted
                        metrics = await runner.metrics(handle)
            except AsyncJobXError as error:  # the trial keeps its row
                selection.fail(error)
            values = selection.values.get(handle, {})
            return {
                "handle": handle,
                "state": status.state.name,
                "values": values,
                "metrics": metrics,
                "source": status.source and status.source.to_json(),
            }

        rows = [row async for _, row in selection.each(read)]
    own = ["code", "state", "handle"] if note_mixed_code(rows) else ["state", "handle"]
    columns = _columns(rows, own)
    if args.sort and rows:
        rows = _sorted(rows, columns, args.sort, descending=args.descending)
    headers = [*columns, *(own if args.csv else map(str.upper, own))]
    table = [
        [row[group].get(key) for group, key in columns.values()]
        + [version_of(row) if title == "code" else row[title] for title in own]
        for row in rows
    ]
    if args.json:
        for row in rows:
            print_json(row)
    elif args.csv:
        csv.writer(stdout()).writerows([*map(_csv_cell, line)] for line in [headers, *table])
    elif rows:
        print_table([*map(one_line, headers)], ([*map(_cell, line)] for line in table))
    return selection.exit_code


def _columns(rows: list[Row], own: list[str]) -> dict[str, tuple[str, str]]:
    """Where each title's cells are in a row. A title that is taken gets its group in front."""
    columns: dict[str, tuple[str, str]] = {}
    for group in ("values", "metrics"):
        for key in dict.fromkeys(key for row in rows for key in row[group]):
            title = key
            while title in columns or title in own:
                title = f"{group}.{title}"
            columns[title] = group, key
    return columns


def _sorted(
    rows: list[Row], columns: dict[str, tuple[str, str]], title: str, *, descending: bool
) -> list[Row]:
    if title not in columns:
        hint = suggestion(title, columns) or f"; there are: {', '.join(columns) or 'none'}"
        raise UsageError(f"--sort: no trial has {title!r}{hint}")
    group, key = columns[title]
    return sort_by_value(rows, lambda row: row[group].get(key), descending=descending)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return None


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else _text(value)


def _csv_cell(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = printable(_text(value)) if stdout().isatty() else _text(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and _number(text) is None
    return f"'{text}" if is_formula else text
