"""A window on one log, of bounded size however long the log is."""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from asyncjobx import AsyncJobXError, LogLine, LogStream, Runner
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain

MAX_LINES = 5000
MAX_WIDTH = 2000  # characters that are kept of a line
TAIL = 1000  # lines of each stream to begin with
# With so many lines in so many seconds, nobody can read along, and it skips to the end.
_FLOOD, _FLOOD_SECONDS = 20_000, 4
_FLOOD_PAUSE = 1.0


class Choice(NamedTuple):
    """Which part of an app's log to show. None means all."""

    role: str | None = None
    replica: int | None = None
    attempt: int | None = None


@dataclass(slots=True)
class Line:
    source: str
    text: str
    is_notice: bool = False


def first_choice(run: Run) -> Choice:
    """The replica that made the app fail, whose last words the others' lines would bury."""
    replicas = [replica for role in run.status.roles for replica in role.replicas]
    if run.phase == "failed" and len(replicas) > 1:
        for replica in replicas:
            if run.status.msg.startswith(f"{replica.role}[{replica.id}] "):
                return Choice(replica.role, replica.id)
    return Choice()


def search_pattern(text: str) -> re.Pattern[str] | None:
    """Literal text, in any case unless it has a capital."""
    return re.compile(re.escape(text), 0 if text != text.lower() else re.I) if text else None


class LogWindow:
    """Lines are numbered from the first one read, and the oldest are dropped.

    It begins at the log's end, or else `from_start`. With `only`, it holds just the matching lines.
    """

    def __init__(
        self,
        runner: Runner,
        run: Run,
        choice: Choice,
        *,
        from_start: bool = False,
        only: re.Pattern[str] | None = None,
    ) -> None:
        self.lines: deque[Line] = deque()
        self.first = 0
        """The number of `lines[0]`."""
        self.version = 0
        self.from_start = from_start or only is not None
        self.only = only
        self.state = "searching" if only else "reading"
        """Then `ended`. A search that has caught up with a running app is `reading`."""
        self.paused = self.has_skipped = False
        self._runner, self._run, self._choice = runner, run, choice
        self._kept_from: int | None = None
        self._moved = asyncio.Event()
        self._unfinished: dict[object, Line] = {}
        self._replicas = sum(len(role.replicas) for role in run.status.roles)

    @property
    def end(self) -> int:
        return self.first + len(self.lines)

    def keep_from(self, number: int | None) -> None:
        """Pause the reading rather than drop this line, which the user is looking at."""
        self._kept_from = number
        self._moved.set()

    async def read(self) -> None:
        try:
            if self.only:
                # Two reads, since only one that does not follow tells when it has caught up.
                await self._take(stream := self._open(follow=False))
                self.state = "reading"
                self.version += 1
                await self._take(self._open(follow=True, cursor=stream.cursor))
            else:
                while not await self._take(self._open(follow=True)):  # noqa: ASYNC110
                    await asyncio.sleep(_FLOOD_PAUSE)
        except AsyncJobXError as error:
            self._add(Line("", plain(str(error)), is_notice=True))
        self.state = "ended"
        self.version += 1

    def _open(self, *, follow: bool, cursor: str | None = None) -> LogStream:
        role, replica, attempt = self._choice
        streams = 2 * (1 if replica is not None else max(1, self._replicas))
        return self._runner.logs(
            self._run.handle,
            uid=self._run.status.uid,
            role=role,
            replica=replica,
            attempt=attempt,
            follow=follow,
            regex=self.only,
            last=None if self.from_start else max(1, min(TAIL, MAX_LINES // streams)),
            cursor=cursor,
        )

    async def _take(self, stream: LogStream) -> bool:
        """Read the stream to its end, or give up with False when it is far behind the job."""
        count, since = 0, time.monotonic()
        outdated = self.has_skipped
        async with stream:
            async for item in stream:
                if outdated:  # the new tail may overlap these lines, which stayed until it came
                    self.first, outdated = self.end, False
                    self.lines.clear()
                    self._unfinished.clear()
                if not isinstance(item, LogLine):
                    self._add(Line("", plain(item.message), is_notice=True))
                    continue
                if len(self.lines) >= MAX_LINES and self._kept_from is not None:
                    await self._wait_for_room()
                self._add_line(item)
                count += 1
                if count % 200 == 0:
                    await asyncio.sleep(0)
                if count == _FLOOD:
                    if time.monotonic() - since < _FLOOD_SECONDS and self._may_skip():
                        self.has_skipped = True
                        return False
                    count, since = 0, time.monotonic()
        return True

    def _may_skip(self) -> bool:
        return not self.from_start and self._kept_from is None

    async def _wait_for_room(self) -> None:
        # Half of the window stays above the user's place, for scrolling back.
        while self._kept_from is not None and self._kept_from - self.first < MAX_LINES // 2:
            self.paused = True
            self.version += 1
            self._moved.clear()
            await self._moved.wait()
        self.paused = False

    def _add_line(self, item: LogLine) -> None:
        text = item.text
        if len(text) > MAX_WIDTH:
            found = self.only and self.only.search(text)
            start = found.start() - 100 if found and found.end() > MAX_WIDTH else 0
            text = f"{'…' if start > 0 else ''}{text[max(0, start) :][:MAX_WIDTH]}…"
        text = plain(text)[: MAX_WIDTH + 2]
        key = item.role, item.replica, item.attempt, item.stream
        # A progress bar redraws its line.
        if line := self._unfinished.pop(key, None):
            line.text = text or line.text
            self.version += 1
        elif text or item.end != "\r":
            self._add(line := Line(self._source(item), text))
        if line and item.end == "\r":
            self._unfinished[key] = line

    def _source(self, item: LogLine) -> str:
        """A line's prefix, such as `worker/1#2`, without the parts that all shown lines share."""
        name = ""
        if self._choice.replica is None and (self._replicas != 1 or item.replica):
            name = "/".join(str(part) for part in (item.role, item.replica) if part is not None)
        if self._choice.attempt is None and item.attempt:
            name += f"#{item.attempt}"
        return plain(name)

    def _add(self, line: Line) -> None:
        self.lines.append(line)
        if len(self.lines) > MAX_LINES:
            dropped = self.lines.popleft()
            self.first += 1
            for key in [key for key, bar in self._unfinished.items() if bar is dropped]:
                del self._unfinished[key]
        self.version += 1
