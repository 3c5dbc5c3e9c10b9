"""A backend in memory, whose jobs do what a test tells them to."""

from __future__ import annotations

import asyncio
import contextlib
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    Reason,
    ReplicaStatus,
    RetryPolicy,
    RoleStatus,
    Stream,
    SubmitUnknownError,
    UnknownAppError,
    VolumeMount,
)
from asyncjobx.plugins import (
    Capabilities,
    LogChunk,
    LogIdle,
    LogItem,
    LogRequest,
    LogSource,
    Provider,
    Scheduler,
    SchedulerContext,
    Submission,
    app_from_dict,
    describe_exit,
    hookimpl,
    option,
)

_CAPABILITIES = Capabilities(
    mounts=(BindMount, VolumeMount, DeviceMount),
    after=True,
    retry_policies=tuple(RetryPolicy),
    elastic=True,
    time_limit=True,
    sidecars=True,
    interruptions=True,
    checkpoints=True,
    reasons=True,
    workspace="dir",
    overlays="fake",
    secrets=True,
    uids=True,
    outputs="root",
    max_poll_interval=60,
    log_poll_interval=0.01,
)
_SECOND = 1_000_000_000
_record_end = itemgetter(2)


@dataclass(frozen=True)
class _Options:
    cluster: str = option("", help="The location in handles.", connection=True)
    queue: str | None = option(None, help="Has no effect.")


class _Signal:
    """Wakes waiters on any loop, so that a test may script from another thread."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def when(self, ready: Callable[[], object]) -> asyncio.Future[None]:
        """Done if `ready` holds, or else at the next `fire`."""
        self._waiters.add(waiter := asyncio.get_running_loop().create_future())
        waiter.add_done_callback(self._waiters.discard)
        if ready():
            waiter.set_result(None)
        return waiter

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self.when(ready)

    def fire(self) -> None:
        while self._waiters:
            with contextlib.suppress(KeyError, RuntimeError):  # taken meanwhile; loop closed
                waiter = self._waiters.pop()
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class FakeJob:
    """One submitted app. It stays PENDING until told otherwise, and runs no command."""

    def __init__(
        self, submission: Submission[Any], request: Any, changed: Callable[[str], None]
    ) -> None:
        self.submission = submission
        self.request = request
        self.secrets = submission.secret_values
        """The values that the job was given, by role and variable."""
        self.state = AppState.PENDING
        self.attempt = 0
        self._has_uid = True
        self._changed = changed
        self._failure: tuple[str, int, int] | None = None
        self._reason: Reason | None = None
        self._times: dict[str, Any] = {"submit_time": datetime.now(UTC)}
        self._logs: dict[str, list[tuple[int, bytes, int]]] = {}  # time, data, end offset
        self._written = _Signal()

    def start(self) -> None:
        self._times.setdefault("start_time", datetime.now(UTC))
        self._enter(AppState.RUNNING)

    def write(
        self,
        data: str | bytes,
        *,
        role: str | None = None,
        replica: int = 0,
        stream: str = "stdout",
        time_ns: int | None = None,
    ) -> None:
        """Add to a log, newlines included. A job that has not started does so first."""
        if self.state is AppState.PENDING:
            self.start()
        key = f"{role or self.submission.app.roles[0].name}/{replica}/{self.attempt}/{stream}"
        records = self._logs.setdefault(key, [])
        data = data.encode() if isinstance(data, str) else data
        start = _record_end(records[-1]) if records else 0
        records.append((time_ns or time.time_ns(), data, start + len(data)))
        self._written.fire()

    def requeue(self) -> None:
        """Go back to PENDING for another attempt, as after a preemption. Logs are kept."""
        self.attempt += 1
        self._enter(AppState.PENDING)

    def finish(
        self,
        exit_code: int = 0,
        *,
        role: str | None = None,
        replica: int = 0,
        reason: Reason = Reason.ERROR,
    ) -> None:
        if exit_code:
            self._reason = reason
            self._failure = role or self.submission.app.roles[0].name, replica, exit_code
        self._end(AppState.FAILED if exit_code else AppState.SUCCEEDED)

    def cancel(self) -> None:
        if "end_time" not in self._times:
            self._reason = Reason.CANCELLED
            self._end(AppState.CANCELLED)

    def _end(self, state: AppState) -> None:
        self._times["end_time"] = datetime.now(UTC)
        self._enter(state)

    def _enter(self, state: AppState) -> None:
        self.state = state
        self._changed(self.submission.app_id)

    def _status(self) -> AppStatus:
        app, failure = self.submission.app, self._failure

        def replica(role: str, index: int) -> ReplicaStatus:
            state, code = self.state, 0 if self.state is AppState.SUCCEEDED else None
            if failure and failure[:2] == (role, index):
                code = failure[2]
            elif failure:
                state = AppState.CANCELLED
            return ReplicaStatus(index, state, role, exit_code=code, attempt=self.attempt)

        return AppStatus(
            self.state,
            num_restarts=self.attempt,
            msg=describe_exit(*failure) if failure else "",
            roles=[
                RoleStatus(role.name, [replica(role.name, k) for k in range(role.num_replicas)])
                for role in app.roles
            ],
            name=app.name,
            metadata={key: v for key, v in app.metadata.items() if isinstance(v, str)},
            uid=self.submission.uid if self._has_uid else None,
            output_dir=self.submission.output_dir,
            reason=self._reason,
            **self._times,
        )

    def _sources(self) -> list[LogSource]:
        started = self.attempt + (self.state is not AppState.PENDING)
        return [
            LogSource(f"{role.name}/{k}/{attempt}/{stream}", role.name, k, attempt, stream)
            for role in self.submission.app.roles
            for k in range(role.num_replicas)
            for attempt in range(started)
            for stream in (Stream.STDOUT, Stream.STDERR)
        ]


class FakeScheduler:
    """A plugin for `Runner(plugins=[fake])`. All Runners that are given it share its jobs.

        fake = FakeScheduler(on_submit=lambda job: job.finish())

    With `timestamps`, logs are placed by time and resume only at whole seconds, as on
    Kubernetes. Further keywords replace `Capabilities`.
    """

    distribution = "asyncjobx-fake"

    def __init__(
        self,
        name: str = "fake",
        *,
        on_submit: Callable[[FakeJob], object] | None = None,
        timestamps: bool = False,
        **capabilities: Any,
    ) -> None:
        self.name = name
        self.on_submit = on_submit
        self.jobs: dict[str, FakeJob] = {}
        self.calls: Counter[str] = Counter()
        """How often each method of the contract was called; `start` counts the jobs made."""
        self._timestamps = timestamps
        self._down = False
        self._cuts = 0
        self._submit_faults: list[str | None] = []
        self._connections: set[_Connection] = set()
        attributes = {"fake": self, "capabilities": replace(_CAPABILITIES, **capabilities)}
        self._scheduler = type("Fake", (_Connection,), attributes)

    @hookimpl
    def asyncjobx_schedulers(self) -> list[Provider]:
        return [Provider(self.name, self._scheduler, help="A scripted backend for tests")]

    def __getitem__(self, handle_or_id: str) -> FakeJob:
        return self.jobs[handle_or_id.rpartition("/")[2]]

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Inside the block every call fails, and jobs can still be scripted."""
        self._down = True
        self.break_logs()
        try:
            self._changed(*self.jobs)
            yield
        finally:
            self._down = False
            self._changed(*self.jobs)

    def lose_submit_replies(self, count: int = 1) -> None:
        """The next submits take effect, and their replies never come."""
        self._submit_faults += [None] * count

    def refuse_submits(self, count: int = 1, message: str = "quota exceeded") -> None:
        self._submit_faults += [message] * count

    def break_logs(self) -> None:
        """Cut every log stream that is open."""
        self._cuts += 1
        for job in list(self.jobs.values()):
            job._written.fire()

    def forget(self, handle_or_id: str) -> None:
        """Drop a job without a trace, as backends do after a while."""
        app_id = self[handle_or_id].submission.app_id
        del self.jobs[app_id]
        self._changed(app_id)

    def _changed(self, *app_ids: str) -> None:
        for connection in list(self._connections):
            connection.hints.update(app_ids)
            connection.hinted.fire()

    def _call(self, method: str) -> None:
        self.calls[method] += 1
        if self._down:
            raise BackendUnavailableError(f"{self.name} is down")


class _Connection(Scheduler[_Options]):
    """What one Runner sees of a `FakeScheduler`."""

    Options = _Options
    fake: FakeScheduler

    def __init__(self, context: SchedulerContext[_Options]) -> None:
        super().__init__(context)
        self.hints: set[str] = set()
        self.hinted = _Signal()

    @classmethod
    def locate(cls, options: _Options) -> str:
        return options.cluster

    def plan(self, submission: Submission[_Options]) -> dict[str, Any]:
        return {"id": submission.app_id, "queue": submission.options.queue}

    async def submit(self, submission: Submission[_Options], request: Any) -> str:
        fake = self.fake
        fake._call("submit")
        fault = fake._submit_faults.pop(0) if fake._submit_faults else ""
        if fault:
            raise BackendRefusedError(fault)
        if (job := fake.jobs.get(submission.app_id)) is None:
            job = fake.jobs[submission.app_id] = FakeJob(submission, request, fake._changed)
            job._has_uid = self.capabilities.uids
            fake.calls["start"] += 1
            if fake.on_submit:
                fake.on_submit(job)
        if fault is None:
            raise SubmitUnknownError(submission.handle, "the reply was lost")
        if job.submission.fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return job.submission.uid

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus]:
        self.fake._call("poll")
        return await self._statuses(app_ids)

    async def list(self) -> Mapping[str, AppStatus]:
        self.fake._call("list")
        return await self._statuses([*self.fake.jobs])

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        self.fake._call("cancel")
        if job := self._job(app_id, uid):
            job.cancel()

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        self.fake._call("delete")
        if (uid or not self.capabilities.uids) and self._job(app_id, uid):
            self.fake.forget(app_id)

    async def describe(self, app_id: str) -> AppDef | None:
        self.fake._call("describe")
        job = self.fake.jobs.get(app_id)
        return app_from_dict(job.submission.definition) if job else None

    async def changes(self) -> AsyncGenerator[Collection[str], None]:
        self.fake._connections.add(self)
        try:
            while True:
                await self.hinted.until(lambda: self.hints)
                yield [self.hints.pop() for _ in range(len(self.hints))]
        finally:
            self.fake._connections.discard(self)

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        self.fake._call("log_sources")
        job = self._job(app_id, status.uid)
        return job._sources() if job else []

    async def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        fake = self.fake
        fake._call("logs")
        if (job := self._job(request.app_id, request.uid)) is None:
            if request.app_id in fake.jobs:
                raise UnknownAppError(request.app_id)
            return
        cuts, since = fake._cuts, (request.since_ns or 0) // _SECOND * _SECOND
        records = job._logs.setdefault(request.source.key, [])
        sent = 0 if fake._timestamps else bisect_right(records, request.offset, key=_record_end)

        def has_news() -> bool:
            return sent < len(records) or fake._cuts != cuts

        while True:
            if request.follow and fake._timestamps:
                await job._written.until(has_news)
            elif request.follow and not has_news():
                yield LogIdle(job._written.when(has_news))
                return
            if fake._cuts != cuts:
                raise BackendUnavailableError("the log stream broke")
            if sent == len(records):
                return
            time_ns, data, end = records[sent]
            if not fake._timestamps:
                yield LogChunk(data, offset=end - len(data))
            elif time_ns >= since:
                yield LogChunk(data, time_ns=time_ns)
            sent += 1

    def _job(self, app_id: str, uid: str | None) -> FakeJob | None:
        job = self.fake.jobs.get(app_id)
        return job if job and uid in (None, job.submission.uid) else None

    async def _statuses(self, app_ids: Sequence[str]) -> dict[str, AppStatus]:
        statuses = {}
        for count, app_id in enumerate(app_ids, 1):
            if job := self.fake.jobs.get(app_id):
                statuses[app_id] = job._status()
            if count % 200 == 0:
                await asyncio.sleep(0)
        return statuses
