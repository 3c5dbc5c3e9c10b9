"""All that is known of the selected app, or a summary of a group."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import ClassVar

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from asyncjobx import AppDef, AsyncJobXError, Role
from asyncjobx.plugins import error_text
from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.rows import Group, by_cause
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import duration, plain_lines, plural
from asyncjobx_ui.widgets.look import BLUE, COLOURS, DIM, RED, SIGNS, tally

_MAX_LISTED = 50
_MAX_TEXT = 8000


class DetailsPane(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up"),
        Binding("j", "scroll_down"),
    ]

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(id="details")
        self._fleet = fleet
        self._body = Static(markup=False)
        self._item: Run | Group | None = None
        self._definition: AppDef | None = None

    def compose(self) -> ComposeResult:
        yield self._body

    def show(self, item: Run | Group | None) -> None:
        before, self._item = self._item, item
        if item is before:
            return
        if _identity(item) != _identity(before):
            self._definition = None
            self.workers.cancel_group(self, "describe")
            self.scroll_home(animate=False)
            if isinstance(item, Run):
                self.run_worker(self._describe, group="describe")  # type: ignore[arg-type]
        self._draw()

    async def _describe(self) -> None:
        await asyncio.sleep(0.1)  # the user may only be passing by
        if isinstance(self._item, Run):
            with contextlib.suppress(AsyncJobXError):  # the status is worth showing without it
                self._definition = await self._fleet.runner.describe(self._item.handle)
                self._draw()

    def _draw(self) -> None:
        if isinstance(self._item, Run):
            self._body.update(Stack(*self._of_run(self._item)))
        else:
            self._body.update(Stack(*_of_group(self._item)) if self._item else "")

    def _of_run(self, run: Run) -> Iterator[RenderableType]:
        status, trial = run.status, self._fleet.trials.get(run.handle)
        state = f"{SIGNS[run.phase]} {run.state}" + (f" ({status.reason})" if status.reason else "")
        seconds = run.seconds() if run.ended else None
        yield _grid(
            ("State", Text(state, COLOURS[run.phase])),
            ("Message", status.msg),
            ("Handle", run.handle),
            ("Name", status.name),
            ("Sweep", trial and f"{trial.sweep}: {trial.label}"),
            ("Submitted", _time(status.submit_time)),
            ("Started", _time(status.start_time)),
            ("Ended", _time(status.end_time)),
            ("Run time", seconds and duration(seconds)),
            ("Restarts", status.num_restarts),
            ("Code", status.source and status.source.version and status.source),
            ("Folder", status.source and status.source.directory),
            ("Outputs", status.output_dir),
            ("Link", status.ui_url),
            ("Run", status.uid),
            ("Native id", status.native_id != status.uid and status.native_id),
            ("Metadata", _pairs(status.metadata.items())),
            ("Options", _pairs((status.options or {}).items())),
        )
        if error := error_text(status.structured_error_msg):
            yield _heading("Error")
            yield Text(plain_lines(error[-_MAX_TEXT:]), RED)
        roles = {role.name: role for role in self._definition.roles} if self._definition else {}
        replicas = {role.role: role.replicas for role in status.roles}
        for name in {**replicas, **roles}:
            yield _heading(f"Role {name}")
            # Failed replicas come first, as a large role is cut short.
            listed = sorted(replicas.get(name, []), key=lambda each: each.state.name != "FAILED")
            rows = [*_of_role(roles[name])] if name in roles else []
            for replica in listed[:_MAX_LISTED]:
                facts = [
                    replica.state.name.lower(),
                    replica.exit_code is not None and f"exit code {replica.exit_code}",
                    replica.attempt and f"attempt {replica.attempt}",
                    replica.hostname and f"on {replica.hostname}",
                ]
                rows.append((f"Replica {replica.id}", ", ".join(str(f) for f in facts if f)))
            yield _grid(*rows, ("", _more(len(listed))))


def _of_role(role: Role) -> Iterator[tuple[str, object]]:
    yield "Command", shlex.join([role.entrypoint, *role.args])
    yield "Image", role.image
    if resource := role.resource:
        amounts = ((resource.cpu, "CPU"), (resource.gpu, "GPU"), (resource.memMB, "MB"))
        yield "Resources", ", ".join(f"{count:,} {unit}" for count, unit in amounts if count > 0)
    yield "Variables", ", ".join(role.env)  # no values, on a screen that stays open all day


def _of_group(group: Group) -> Iterator[RenderableType]:
    if group.kind == "cause":
        newest = group.newest
        yield _grid(
            ("Cause", Text(group.title, RED)),
            ("Reason", newest.status.reason),
            ("Apps", f"{len(group.runs):,}"),
            ("Newest", newest.handle),
            ("Message", newest.status.msg),
        )
        if error := error_text(newest.status.structured_error_msg):
            yield _heading(f"Error of {newest.id}")
            yield Text(plain_lines(error[-_MAX_TEXT:]), RED)
        return
    yield _grid(
        ("Sweep", group.title),
        ("Trials", tally(group.counts, words=True)),
        ("Replaced", group.replaced and plural(len(group.replaced), "failed run")),
    )
    if causes := by_cause(group.runs):
        yield _heading("Failures by cause")
        counted = ((plural(len(each.runs), "trial"), each.title) for each in causes[:_MAX_LISTED])
        yield _grid(*counted, ("", _more(len(causes))))


def _grid(*rows: tuple[str, object]) -> Grid:
    """Labels and values. A row with no value is left out."""
    grid = Grid.grid(padding=(0, 1))
    grid.add_column(style=DIM, min_width=10, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        if value:
            text = value if isinstance(value, Text) else Text(plain_lines(str(value)[:_MAX_TEXT]))
            grid.add_row(Text(label), text)
    return grid


def _heading(title: str) -> Text:
    return Text(f"\n{plain_lines(title)}", f"bold {BLUE}")


def _identity(item: Run | Group | None) -> object:
    return item.identity if isinstance(item, Run) else item and item.key


def _pairs(pairs: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{key}={value}" for key, value in pairs)


def _time(when: datetime | None) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S}" if when else ""


def _more(count: int) -> str:
    return f"and {count - _MAX_LISTED:,} more" if count > _MAX_LISTED else ""
