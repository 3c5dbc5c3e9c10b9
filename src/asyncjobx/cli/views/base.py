"""What all views share: taking in a stream, naming lines, and the exit code."""

from __future__ import annotations

import abc
import contextlib
import time
from typing import Any

from asyncjobx.cli.output import one_line
from asyncjobx.cli.selection import app_id
from asyncjobx.model.events import Notice, StatusChange
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.runner.logs.lines import Lines
from asyncjobx.runner.streams.base import LineStream, batches

_LAST_NOTICES = {"unknown": 2, "error": 3}  # they end an app's events, with these exit codes
_REPEAT_AFTER = 60


class View(contextlib.AbstractContextManager["View"]):
    """Use it with `with`, inside the event loop."""

    def __init__(self) -> None:
        self.exit_code = 0
        self._states: dict[str, tuple[object, ...]] = {}
        self._outages: dict[str, float] = {}

    def __exit__(self, *exc_info: object) -> None:
        pass

    async def show(self, stream: LineStream[Any]) -> None:
        """Show the stream to its end. Cancelling this and calling it again loses nothing."""
        async for item in batches(stream):
            if isinstance(item, StatusChange):
                self._take_status(item.status)
            elif isinstance(item, Notice):
                self.exit_code = max(self.exit_code, _LAST_NOTICES.get(item.kind, 0))
                self.notice(item)
            else:
                self.lines(item)

    def expect(self, status: AppStatus) -> None:
        """Show an app early: the stream reports an ended app only after all its lines."""

    @abc.abstractmethod
    def lines(self, lines: Lines) -> None: ...

    @abc.abstractmethod
    def status(self, status: AppStatus, *, is_news: bool) -> None:
        """`is_news` is false when only replicas have changed."""

    @abc.abstractmethod
    def notice(self, notice: Notice) -> None: ...

    def notice_text(self, notice: Notice) -> str | None:
        """None for an outage that was just reported for another app."""
        if notice.kind == "unavailable":
            now = time.monotonic()
            self._outages = {text: until for text, until in self._outages.items() if until > now}
            if notice.message in self._outages:
                return None
            self._outages[notice.message] = now + _REPEAT_AFTER
        name = "" if notice.handle in notice.message else f"{app_id(notice.handle)}: "
        return one_line(name + notice.message)

    def _take_status(self, status: AppStatus) -> None:
        waits_for = status.msg if status.state is AppState.PENDING else ""
        state = (status.state, status.stale, status.num_restarts, waits_for)
        is_news = self._states.pop(status.handle, None) != state
        if not status.is_terminal():
            self._states[status.handle] = state
        elif status.state is not AppState.SUCCEEDED:
            self.exit_code = max(self.exit_code, 1)
        self.status(status, is_news=is_news)


def is_last(notice: Notice) -> bool:
    return notice.kind in _LAST_NOTICES


def source_name(source: LogSource) -> str:
    """`worker/0`, or `worker/0#2` for its second retry; less where the backend tells less."""
    name = "/".join(str(part) for part in (source.role, source.replica) if part is not None)
    return one_line(name) + (f"#{source.attempt}" if source.attempt else "")


def state_text(status: AppStatus) -> str:
    text = f"{status.state}{' (stale)' if status.stale else ''}"
    if status.num_restarts and not status.is_terminal():
        text += f" (restart {status.num_restarts})"
    return f"{text}: {one_line(status.msg)}" if status.msg else text
