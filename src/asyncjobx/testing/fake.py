"""A backend in memory, whose jobs do what a test tells them to."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import struct
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, cast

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
    max_poll_batch=1000,
    log_poll_interval=0.01,
)
_KEPT_WHOLE = 100  # the submissions of later jobs are pickled until a test looks at them
_SECOND = 1_000_000_000
_RECORD = struct.Struct("qq")  # when it was written, and the offset of its end


@dataclass(frozen=True)
class _Options:
    cluster: str = option("", help="The location in handles.", connection=True)
    queue: str | None = option(None, help="Has no effect.")


class _Signal(list[asyncio.Future[None]]):
    """Wakes waiters on any loop, so that a test may script from another thread."""

    __slots__ = ()

    def when(self, ready: Callable[[], object]) -> asyncio.Future[None]:
        """Done if `ready` holds, or else at the next `fire`."""
        for abandoned in [waiter for waiter in self.copy() if waiter.done()]:
            with contextlib.suppress(ValueError):  # taken meanwhile
                self.remove(abandoned)
        self.append(waiter := asyncio.get_running_loop().create_future())
        if ready():
            waiter.set_result(None)
        return waiter

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self.when(ready)

    def fire(self) -> None:
        while self:
            with contextlib.suppress(IndexError, RuntimeError):  # taken meanwhile; loop closed
                waiter = self.pop()
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class FakeJob:
    """One submitted app. It stays PENDING until told otherwise, and runs no command."""

    # Its parts are text and bytes where they can be. The garbage collector does not visit those,
    # so a test with 100,000 jobs measures the program, and not the fake.

    def __init__(
        self, submission: Submission[Any], request: Any, changed: Callable[[str], None]
    ) -> None:
        self.request = request
        self.secrets = submission.secret_values
        """The values that the job was given, by role and variable."""
        self.attempt = 0
        self.state = AppState.PENDING
        self._submission: Submission[Any] | bytes = submission
        app = submission.app
        self._id, self._uid, self._name = submission.app_id, submission.uid, app.name
        self._fingerprint, self._output_dir = submission.fingerprint, submission.output_dir
        self._replicas = {role.name: role.num_replicas for role in app.roles}
        self._metadata = {key: v for key, v in app.metadata.items() if isinstance(v, str)}
        self._has_uid = True
        self._changed = changed
        self._failure: tuple[str, int, int] | None = None
        self._reason: Reason | None = None
        self._times: dict[str, Any] = {"submit_time": datetime.now(UTC)}
        self._logs: dict[str, bytearray] = {}
        self._records: dict[str, bytearray] = {}  # a `_RECORD` for each write to the log
        self._written = _Signal()

    @property
    def submission(self) -> Submission[Any]:
        if isinstance(self._submission, bytes):
            self._submission = pickle.loads(self._submission)
        return cast(Submission[Any], self._submission)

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
        key = f"{role or next(iter(self._replicas))}/{replica}/{self.attempt}/{stream}"
        log = self._logs.setdefault(key, bytearray())
        records = self._records.setdefault(key, bytearray())
        log += data.encode() if isinstance(data, str) else data
        records += _RECORD.pack(time_ns or time.time_ns(), len(log))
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
            self._failure = role or next(iter(self._replicas)), replica, exit_code
        self._end(AppState.FAILED if exit_code else AppState.SUCCEEDED)

    def cancel(self) -> None:
        if "end_time" not in self._times:
            self._reason = Reason.CANCELLED
            self._end(AppState.CANCELLED)

    def _pack(self) -> None:
        with contextlib.suppress(Exception):  # a test's own classes may not be picklable
            self._submission = pickle.dumps(replace(self.submission, secret_values={}, inputs={}))

    def _end(self, state: AppState) -> None:
        self._times["end_time"] = datetime.now(UTC)
        self._enter(state)

    def _enter(self, state: AppState) -> None:
        self.state = state
        self._changed(self._id)

    def _status(self) -> AppStatus:
        failure = self._failure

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
                RoleStatus(role, [replica(role, k) for k in range(count)])
                for role, count in self._replicas.items()
            ],
            name=self._name,
            metadata=dict(self._metadata),
            uid=self._uid if self._has_uid else None,
            output_dir=self._output_dir,
            reason=self._reason,
            **self._times,
        )

    def _count(self, key: str) -> int:
        return len(self._records.get(key, b"")) // _RECORD.size

    def _record(self, key: str, index: int) -> tuple[int, int]:
        at = index * _RECORD.size
        return _RECORD.unpack(self._records[key][at : at + _RECORD.size])

    def _sources(self) -> list[LogSource]:
        started = self.attempt + (self.state is not AppState.PENDING)
        return [
            LogSource(f"{role}/{k}/{attempt}/{stream}", role, k, attempt, stream)
            for role, count in self._replicas.items()
            for k in range(count)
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
        self._changed = self._push  # one bound method for all jobs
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
        app_id = self[handle_or_id]._id
        del self.jobs[app_id]
        self._changed(app_id)

    def _push(self, *app_ids: str) -> None:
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
            if len(fake.jobs) > _KEPT_WHOLE:
                job._pack()
            if fake.on_submit:
                fake.on_submit(job)
        if fault is None:
            raise SubmitUnknownError(submission.handle, "the reply was lost")
        if job._fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return job._uid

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
        key = request.source.key
        sent = bisect_right(
            range(0 if fake._timestamps else job._count(key)),
            request.offset,
            key=lambda index: job._record(key, index)[1],
        )

        def has_news() -> bool:
            return sent < job._count(key) or fake._cuts != cuts

        while True:
            if request.follow and fake._timestamps:
                await job._written.until(has_news)
            elif request.follow and not has_news():
                yield LogIdle(job._written.when(has_news))
                return
            if fake._cuts != cuts:
                raise BackendUnavailableError("the log stream broke")
            if sent == job._count(key):
                return
            start = job._record(key, sent - 1)[1] if sent else 0
            time_ns, end = job._record(key, sent)
            data = bytes(job._logs[key][start:end])
            if not fake._timestamps:
                yield LogChunk(data, offset=start)
            elif time_ns >= since:
                yield LogChunk(data, time_ns=time_ns)
            sent += 1

    def _job(self, app_id: str, uid: str | None) -> FakeJob | None:
        job = self.fake.jobs.get(app_id)
        return job if job and uid in (None, job._uid) else None

    async def _statuses(self, app_ids: Sequence[str]) -> dict[str, AppStatus]:
        statuses = {}
        for count, app_id in enumerate(app_ids, 1):
            if job := self.fake.jobs.get(app_id):
                statuses[app_id] = job._status()
            if count % 200 == 0:
                await asyncio.sleep(0)
        return statuses
