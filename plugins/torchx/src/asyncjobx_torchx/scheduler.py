"""Adapts a TorchX scheduler to our contract. A submit warns of what it cannot guarantee."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from asyncjobx import (
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    RetryPolicy,
    Stream,
    UnknownAppError,
    UnsupportedError,
    VolumeMount,
)
from asyncjobx.plugins import (
    Capabilities,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
)
from asyncjobx_torchx.apps import Request, make_output_dir_first, to_torchx
from asyncjobx_torchx.ledger import Entry, Ledger
from asyncjobx_torchx.logs import read_log, streams_of
from asyncjobx_torchx.native import Native, is_outage
from asyncjobx_torchx.options import options_class, to_cfg
from asyncjobx_torchx.status import read_status, replica_counts
from asyncjobx_torchx.submitting import submit_once, warn_of_limits
from asyncjobx_torchx.threads import DaemonPool

T = TypeVar("T")
_POLL_BUDGET = 30.0  # seconds; TorchX describes one app at a time
_ERROR_GRACE = 120.0  # seconds after a good describe in which any error counts as an outage


@functools.cache
def scheduler_class(factory: Callable[..., Any], name: str) -> type[BridgedScheduler]:
    native = Native(factory, name)
    has_own_outputs = native.run_opts.keys() & {"output_root", "output_url"}
    capabilities = Capabilities(
        # All of these are passed on, with a warning that the scheduler decides.
        mounts=(BindMount, VolumeMount, DeviceMount),
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        secret_advice=(
            "TorchX passes variables as plain text, so use the secret store of the system behind "
            "it (see docs/migration.md)"
        ),
        workspace="dir" if native.takes_workspace else None,
        remote=not native.is_local,
        undeclared_overlays=True,
        uids=True,
        outputs=None if has_own_outputs else "root",
        poll_interval=0.5 if native.is_local else 2.0,
        max_poll_interval=2.0 if native.is_local else 15.0,
        listing_lag=0.0 if native.is_local else 30.0,
        log_poll_interval=0.5 if native.is_local else 2.0,
        max_concurrent_submits=1,
    )
    members = {"native": native, "Options": options_class(native), "capabilities": capabilities}
    return type(f"Bridged{type(native.scheduler).__name__}", (BridgedScheduler,), members)


class BridgedScheduler(Scheduler[Any]):
    """An id that is not in the ledger is taken as a native id, so TorchX's own jobs show too."""

    native: ClassVar[Native]

    def __init__(self, context: SchedulerContext[Any]) -> None:
        super().__init__(context)
        folder = context.directory and context.directory / ".torchx"
        self._ledger = Ledger(folder, self.native.memory)
        self._skipped: set[str] = set()
        self._described_at: dict[str, float] = {}
        self._streams: tuple[str, ...] = ()

    def plan(self, submission: Submission[Any]) -> Request:
        warn_of_limits(self.native, submission, has_home=self.context.directory is not None)
        cfg = copy.deepcopy(to_cfg(self.native, submission.options))
        app = to_torchx(submission.app, submission.app_id)
        if submission.output_dir:
            make_output_dir_first(app)
        return Request(app, cfg)

    async def submit(self, submission: Submission[Any], request: Request) -> str | None:
        native = self.native
        return await native.submits(submit_once, native, self._ledger, submission, request)

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        # Those that the last poll had no time for go first.
        waiting = iter(sorted(app_ids, key=lambda app_id: app_id not in self._skipped))
        replies: dict[str, AppStatus | AsyncJobXError | None] = {}
        recently = time.monotonic() - _ERROR_GRACE
        self._described_at = {i: at for i, at in self._described_at.items() if at > recently}

        async def ask() -> None:
            for app_id in waiting:
                self._skipped.discard(app_id)
                try:
                    replies[app_id] = await self._call("describe", self._describe, app_id)
                    self._described_at[app_id] = time.monotonic()
                except BackendRefusedError as error:
                    # A refusal would end every wait, but it may be just one failed `sacct`.
                    passing = app_id in self._described_at
                    replies[app_id] = BackendUnavailableError(str(error)) if passing else error
                except AsyncJobXError as error:
                    replies[app_id] = error

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_BUDGET):
                await asyncio.gather(*(ask() for _ in range(3)))  # a thread is left for cancels
        self._skipped.update(waiting)
        late = BackendUnavailableError(f"TorchX scheduler {self.native.name} is slow to answer")
        return {i: reply for i in app_ids if (reply := replies.get(i, late)) is not None}

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        await self._call("cancel", self._cancel, app_id, uid)

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        await self._call("delete", self._delete, app_id, uid)

    async def list(self) -> Mapping[str, AppStatus]:
        return await self._call("list", self._list)

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        return await self._call("list", self._list, metadata)

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        if not self.native.overrides("log_iter"):
            raise UnsupportedError(f"TorchX scheduler {self.native.name} has no logs")
        if status.state in (AppState.SUBMITTED, AppState.PENDING):
            return []
        pool = self.native.logs
        return await self._call("find the logs", self._sources, app_id, status, pool=pool)

    async def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        try:
            async with contextlib.aclosing(read_log(self.native, request)) as items:
                async for item in items:
                    yield item
        except Exception as error:
            failure = self.native.translate(error, "read a log")
            if request.follow:  # The replica may not have started. The last read reports errors.
                failure = BackendUnavailableError(str(failure))
            raise failure from error

    async def _call(
        self,
        doing: str,
        function: Callable[..., T],
        *arguments: object,
        pool: DaemonPool | None = None,
    ) -> T:
        try:
            return await (pool or self.native.queries)(function, *arguments)
        except Exception as error:
            raise self.native.translate(error, doing) from error

    # The rest runs on threads.

    def _entry(self, app_id: str) -> Entry:
        if entry := self._ledger.read(app_id):
            return entry
        # A handle alone must not choose the host that gets the user's token.
        return Entry(job_id=None if self.native.ids_hold_hosts else app_id)

    def _describe(self, app_id: str) -> AppStatus | None:
        if not (job_id := self._entry(app_id).job_id):
            return None
        try:
            reply = self.native.describe(job_id)
        except Exception as error:
            # TorchX 0.7's Slurm scheduler cannot describe a job "CANCELLED by 1000", but lists it.
            if self._entry(app_id).cancelled and not is_outage(error):
                with contextlib.suppress(Exception):
                    return self._list()[app_id]
            raise
        # Read again: a cancel or a delete may have come in between.
        if (entry := self._entry(app_id)).job_id != job_id:
            return self._describe(app_id)
        return reply and read_status(reply, entry)

    def _cancel(self, app_id: str, uid: str | None) -> None:
        with self._ledger.locked(app_id):
            entry = self._entry(app_id)
            if not (job_id := entry.job_id) or uid not in (None, entry.run_uid):
                return
            self._ledger.add(app_id, job_id=job_id, cancelled=True)
        try:
            self.native.scheduler.cancel(job_id)
        except Exception:
            with self._ledger.locked(app_id):
                if self._entry(app_id).job_id == job_id:
                    self._ledger.add(app_id, cancelled=False)
            raise

    def _delete(self, app_id: str, uid: str | None) -> None:
        entry = self._entry(app_id)
        if uid is None:
            # Only a submit that was cut short, or a job that the scheduler has forgotten, may go.
            is_new = time.time() - (entry.submitted or 0) < self.capabilities.listing_lag
            if entry.job_id and (is_new or self.native.describe(entry.job_id)):
                return
        elif entry.job_id and uid == entry.run_uid:
            self.native.delete(entry.job_id)
        else:
            return
        with self._ledger.locked(app_id):
            present = self._entry(app_id)
            if (present.job_id, present.record.uid) == (entry.job_id, entry.record.uid):
                self._ledger.remove(app_id)

    def _list(self, metadata: Mapping[str, str] | None = None) -> Mapping[str, AppStatus]:
        entries = sorted(
            self._ledger.entries().items(), key=lambda item: item[1].record.fingerprint
        )
        by_job = {entry.job_id: (app_id, entry) for app_id, entry in entries}
        statuses = {}
        for job in self.native.list_jobs(to_cfg(self.native, self.context.options)):
            app_id, entry = by_job.get(job.app_id) or (job.app_id, Entry(job_id=job.app_id))
            status = statuses[app_id] = read_status(job, entry)
            matches = not metadata or metadata.items() <= status.metadata.items()
            if not (matches or entry.record.fingerprint):
                # Only its submitter's home has its metadata. With no name, the Runner says so.
                status.name, status.metadata = "", {}
        return statuses

    def _sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        entry = self._entry(app_id)
        if status.uid not in (None, entry.run_uid):
            raise UnknownAppError(status.handle)
        if not (job_id := entry.job_id):
            return []
        counts: dict[str, int] | None = entry.record.roles
        if not counts:
            reply = self.native.describe(job_id)
            if not (counts := reply and replica_counts(reply)):
                raise UnsupportedError(f"{self.native.name} does not tell this job's replicas")
        self._streams = self._streams or streams_of(self.native, job_id, next(iter(counts)))
        return [
            LogSource(
                f"{role}.{k}.{stream}", role=role, replica=k, stream=Stream(stream), ref=job_id
            )
            for role, count in counts.items()
            for k in range(count)
            for stream in self._streams
        ]
