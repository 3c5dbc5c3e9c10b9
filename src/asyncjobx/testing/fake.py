"""A backend in memory, whose jobs do what a test tells them to."""

from __future__ import annotations

import asyncio
import contextlib
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppStatus,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    RetryPolicy,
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
    hookimpl,
    option,
)
from asyncjobx.testing.fake_job import FakeJob
from asyncjobx.testing.fake_waits import Waits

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
_HINTS = 0  # the key of the wait for changes; that of the wait for a job's logs is its `id()`
_SECOND = 1_000_000_000


@dataclass(frozen=True)
class _Options:
    cluster: str = option("", help="The location in handles.", connection=True)
    queue: str | None = option(None, help="Has no effect.")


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
        """The hook that offers this scheduler to a Runner, under `name`."""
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
        """The next submits start nothing, and raise `BackendRefusedError` with this message."""
        self._submit_faults += [message] * count

    def break_logs(self) -> None:
        """Cut every log stream that is open."""
        self._cuts += 1
        self._wake_readers(*self.jobs.values())

    def forget(self, handle_or_id: str) -> None:
        """Drop a job without a trace, as backends do after a while."""
        app_id = self[handle_or_id]._id
        del self.jobs[app_id]
        self._changed(app_id)

    def _changed(self, *app_ids: str) -> None:
        for connection in list(self._connections):
            if connection.listening:
                connection.hints.update(app_ids)
                connection.waits.wake(_HINTS)

    def _wake_readers(self, *jobs: FakeJob) -> None:
        for connection in list(self._connections):
            for job in jobs:
                connection.waits.wake(id(job))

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
        self.listening = False
        self.waits = Waits()
        self.fake._connections.add(self)

    async def close(self) -> None:
        self.fake._connections.discard(self)

    @classmethod
    def locate(cls, options: _Options) -> str:
        return options.cluster

    def plan(self, submission: Submission[_Options]) -> dict[str, Any]:
        return {"id": submission.app_id, "queue": submission.options.queue}

    async def submit(self, submission: Submission[_Options], request: Any) -> str | None:
        fake = self.fake
        fake._call("submit")
        fault = fake._submit_faults.pop(0) if fake._submit_faults else ""
        if fault:
            raise BackendRefusedError(fault)
        if (job := fake.jobs.get(submission.app_id)) is None:
            job = fake.jobs[submission.app_id] = FakeJob(submission, request, fake)
            if not self.capabilities.uids:
                job._fields["uid"] = None
            fake.calls["start"] += 1
            if len(fake.jobs) > _KEPT_WHOLE:
                job._pack()
            if fake.on_submit:
                fake.on_submit(job)
        if fault is None:
            raise SubmitUnknownError(submission.handle, "the reply was lost")
        if job._fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return cast(str | None, job._fields["uid"])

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
        self.listening = True
        try:
            while True:
                await self.waits.until(_HINTS, lambda: self.hints)
                yield [self.hints.pop() for _ in range(len(self.hints))]
        finally:
            self.listening = False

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
                await self.waits.until(id(job), has_news)
            elif request.follow and not has_news():
                yield LogIdle(self.waits.when(id(job), has_news))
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
        return job if job and uid in (None, job._fields["uid"]) else None

    async def _statuses(self, app_ids: Sequence[str]) -> dict[str, AppStatus]:
        statuses = {}
        for count, app_id in enumerate(app_ids, 1):
            if job := self.fake.jobs.get(app_id):
                statuses[app_id] = job._status()
            if count % 200 == 0:
                await asyncio.sleep(0)
        return statuses
