"""What `Runner.logs` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from operator import length_hint

from asyncjobx.model.errors import UnknownAppError, UsageError, suggestion
from asyncjobx.model.events import LogLine, Notice
from asyncjobx.model.handles import parse_handle
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.logs.app_logs import DELETED_LOGS, AppLogs
from asyncjobx.runner.logs.cursors import Cursor, decode_cursor, encode_cursor, run_mark
from asyncjobx.runner.logs.lines import Lines, LogQuery
from asyncjobx.runner.statuses.sightings import Sighting, addressed
from asyncjobx.runner.streams.base import LineStream, Opener


class LogStream(LineStream[Notice]):
    """The log lines of one app, and notices about them."""

    def __init__(
        self,
        opener: Opener,
        handle: str,
        query: LogQuery,
        *,
        follow: bool,
        cursor: str | None,
        uid: str | None,
    ) -> None:
        super().__init__(opener, query)
        self._handle = handle
        self._app_id = parse_handle(handle).app_id
        self._follow = follow
        self._uid = uid
        self._own_since_ns = query.since_ns
        start = decode_cursor(self._app_id, cursor) if cursor else Cursor({}, last=query.last)
        self._positions, self._run, query.last = start.positions, start.run, start.last
        query.since_ns = query.since_ns or start.since_ns
        self._current: tuple[Lines, Iterator[str]] | None = None
        self._logs: AppLogs | None = None
        self._stopped = True  # until it has started
        self._unsubscribe: Callable[[], None] = lambda: None

    @property
    def cursor(self) -> str:
        """Just after the last line yielded. Pass it to `Runner.logs`, in any process."""
        positions = self._positions
        if self._current:
            lines, unread = self._current
            if read := len(lines.texts) - length_hint(unread):
                positions = {**positions, lines.source.key: lines.position(read - 1, after=True)}
        last = (self._logs or self._query).last
        return encode_cursor(self._app_id, Cursor(positions, self._run, last, self._query.since_ns))

    def _unpack(self, lines: Lines) -> Iterator[LogLine]:
        if self._current:
            finished = self._current[0]
            self._positions[finished.source.key] = finished.end()
        self._current = lines, iter(lines.texts)
        return lines.objects(self._current[1])

    async def _start(self, engine: Engine) -> None:
        backend, app_id = await engine.router.route(self._handle)
        status, first = await backend.sight(app_id, self._uid, unsubmitted=self._follow)
        self._opener.app = status
        _check_selection(addressed(status, self._handle), self._query)

        def subscriber(sighting: Sighting) -> None:
            if sighting.deleted:
                self._outbox.put(Notice(self._handle, "gap", DELETED_LOGS))
                self._stop()
            elif sighting.status and not sighting.unsubmitted:
                self._update(backend, addressed(sighting.status, self._handle))
            elif isinstance(sighting.error, UnknownAppError):
                self._outbox.put(Notice(self._handle, "unknown", str(sighting.error)))
                self._stop()
            elif sighting.unsubmitted and sighting.is_last():
                self._stop()

        if self._closed:  # the Runner was closed while this stream was starting
            return
        if first.unsubmitted:  # all its lines are still to come
            self._query.last = None
        self._stopped = False
        subscriber(first)
        if self._follow and not first.is_last():
            self._unsubscribe = functools.partial(backend.observer.unsubscribe, app_id, subscriber)
            backend.observer.subscribe(app_id, subscriber, status.uid)
        # Until the tails are found, a cursor could not tell them from the lines that come later.
        while self._logs and self._logs.is_seeking and not self._stopped:
            await self._outbox.changed()

    def _update(self, backend: Backend, status: AppStatus) -> None:
        if self._logs is None:
            self._check_cursor(status)
            reading = self._reading(backend, self._app_id, self._handle, status.uid)
            self._logs = AppLogs(
                reading, self._stop, follow=self._follow, positions=self._positions
            )
        self._run = self._run or run_mark(status)
        self._logs.update(status)

    def _check_cursor(self, status: AppStatus) -> None:
        if Cursor(self._positions, self._run).is_of_another_run(status):
            message = "the cursor is from an earlier app with this id; reading from the start"
            self._outbox.put(Notice(self._handle, "gap", message))
            self._positions.clear()
            self._query.last, self._query.since_ns = None, self._own_since_ns
        self._run = run_mark(status) or self._run

    def _is_complete(self) -> bool:
        return self._stopped

    def _stop(self) -> None:
        self._stopped = True
        self._unsubscribe()
        if self._logs:
            self._logs.close()
        self._outbox.wake()


def _check_selection(status: AppStatus, query: LogQuery) -> None:
    """Refuse a role or a replica that the app does not have, where its status tells."""
    roles = {role.role: role for role in status.roles}
    if roles and query.role is not None and query.role not in roles:
        hint = suggestion(query.role, roles) or f"; it has: {', '.join(roles)}"
        raise UsageError(f"{status.handle} has no role {query.role!r}{hint}")
    chosen = [role for name, role in roles.items() if query.role in (None, name)]
    known = {replica.id for role in chosen for replica in role.replicas}
    if known and (unknown := set(query.replicas or ()) - known):
        raise UsageError(f"{status.handle} has no replica {min(unknown)}")
