"""Polls any number of apps with one listing of the queue, and at most one of the history."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel

from asyncjobx import (
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
)
from asyncjobx_hpc.contract import BatchSystem, Job
from asyncjobx_hpc.status import (
    build_status,
    infer_outcome,
    is_final,
    lost,
    status_of,
    with_full_disk,
)
from asyncjobx_hpc.storage.cluster import Cluster, Logins, foreign_error, unplaced_error
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.storage.records import ENDED, Record, read_records, verdict_line
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import Result

_YIELD_EVERY = 1000  # apps, so that a large poll does not hold up the event loop
_LOG_HEADER = re.compile(r"^==> (\S+)/batch\.log <==$", re.MULTILINE)


@dataclass
class PollResult:
    records: dict[str, Record] = field(default_factory=dict)
    statuses: dict[str, AppStatus | AsyncJobXError] = field(default_factory=dict)
    queue_error: BackendError | None = None
    over: dict[str, Job | None] = field(default_factory=dict)
    """Apps whose job has ended or is gone, with no outcome on record."""


class _Queued(NamedTuple):
    record: Record
    job: Job
    status: AppStatus


class Poller:
    def __init__(
        self, system: BatchSystem[Any], folders: JobFolders, cluster: Cluster, location: Location
    ) -> None:
        self._system = system
        self._folders = folders
        self._cluster = cluster
        self._location = location
        self._live: set[str] = set()  # the apps whose job was unfinished in their last poll
        # While the queue says the same of a waiting job, its folder need not be read.
        self._queued: dict[str, _Queued] = {}

    async def poll(self, app_ids: Sequence[str] | None) -> PollResult:
        """With None, poll every app that has a folder."""
        known = {i: self._queued[i] for i in app_ids or () if i in self._queued}
        wanted = ["'*'"] if app_ids is None else [shlex.quote(i) for i in app_ids if i not in known]
        # Read the records first, so that every job they name is submitted before the listing.
        results = self._folders.results(_reading(wanted), "list_jobs")
        async with contextlib.aclosing(results):
            records = await self._parse(await anext(results))  # while the queue is being listed
            [queue] = [result async for result in results]
        if queue is None:
            return await self._without_folders(app_ids or ())
        polled, jobs = PollResult(), self._jobs(queue)
        if jobs is None:
            polled.queue_error = failure(self._system, queue, may_refuse=False)
            jobs = {}
        self._queued = {
            i: q for i, q in self._queued.items() if jobs.get(q.record.job or "") == q.job
        }
        for app_id in known.keys() & self._queued.keys():
            polled.records[app_id], _, polled.statuses[app_id] = known.pop(app_id)
        await self._join(polled, records, jobs, {})
        if known:
            [changed] = await self._folders.run(_reading(list(map(shlex.quote, known))))
            await self._join(polled, await self._parse(changed), jobs, known)
        await self._refuse_foreign(polled)
        if polled.over:
            await self._settle(polled)
        return polled

    def forget(self, app_id: str) -> None:
        self._queued.pop(app_id, None)
        self._live.discard(app_id)

    async def refuse_unplaced(self, app_id: str) -> None:
        """For a cancel, which may follow a stale status. Here the job's number may be another's."""
        if app_id in self._live:
            return
        polled = await self.poll([app_id])
        record, status = polled.records.get(app_id), polled.statuses.get(app_id)
        if record and isinstance(status, AsyncJobXError) and not self._is_placed(record):
            raise status

    async def deleted_status(self, app_id: str, uid: str) -> AppStatus | None:
        """Read a deleted run's trace. The run had ended, or was cancelled, before the delete."""
        name = f"{app_id}-{uid}"
        [trace] = await self._folders.run(_reading_traces([name]))
        record = read_records(trace.text).get(name) if trace else None
        if record is None or record.error:
            return None
        record.output_dir, record.sending = f"{self._folders.job_dir}/outputs/{name}", None
        outcome = infer_outcome(record, None, {}) or lost(record)
        return status_of(record, None) or build_status(record, *outcome, record.cancelled)

    async def _parse(self, files: Result | None) -> dict[str, Record]:
        if not (files and files.output):
            return {}
        return await anyio.to_thread.run_sync(read_records, files.text, self._folders.job_dir)

    def _jobs(self, queue: Result) -> Mapping[str, Job] | None:
        return None if queue.code else self._system.read_queue(queue.text)

    async def _without_folders(self, app_ids: Sequence[str]) -> PollResult:
        """Either nothing was ever submitted here, or the file system is away."""
        if not app_ids:
            return PollResult()
        queue = await self._folders.run_outside("list_jobs")
        if (jobs := self._jobs(queue)) is None:
            raise failure(self._system, queue, may_refuse=False)
        unfinished = [job for job in jobs.values() if job.state not in ENDED]
        names = {name for job in unfinished for name in (job.name, job.directory.split("/")[-1])}
        sweeps = tuple({f"{job.name}-" for job in unfinished if job.task})
        queued = [app_id for app_id in app_ids if app_id in names or app_id.startswith(sweeps)]
        return PollResult(statuses=dict.fromkeys(queued, self._folders.gone()))

    async def _join(
        self,
        polled: PollResult,
        records: Mapping[str, Record],
        jobs: Mapping[str, Job],
        earlier: Mapping[str, _Queued],
    ) -> None:
        """Match records with jobs. `earlier` has the apps that were read after the listing."""
        polled.records |= records
        for count, (app_id, record) in enumerate(records.items(), 1):
            job = jobs.get(record.job) if record.job else _unfinished(jobs, app_id, record)
            if job and not _is_of(job, app_id, record):
                job = None
            if job and job.state not in ENDED and not record.end:
                self._live.add(app_id)
            else:
                self._live.discard(app_id)
            status = record.error or status_of(record, job) or polled.queue_error
            if not status and app_id in earlier and not _is_same(record, earlier[app_id].record):
                status = build_status(record, AppState.SUBMITTED, "")
            if status is None:
                polled.over[app_id] = job
                continue
            polled.statuses[app_id] = status
            # A job that was requeued during this poll may have recorded why since it was read.
            if (
                isinstance(status, AppStatus)
                and status.state is AppState.PENDING
                and job
                and (record.requeued_because or not record.began)
            ):
                self._queued[app_id] = _Queued(record, job, status)
            if count % _YIELD_EVERY == 0:
                await anyio.lowlevel.checkpoint()

    async def _refuse_foreign(self, polled: PollResult) -> None:
        """A job of another cluster is missing from this queue, but that does not end it."""
        if not (named := {i: name for i in polled.over if (name := polled.records[i].cluster)}):
            return
        errors: dict[str, BackendError]
        try:
            ours = await self._cluster.name()
            errors = {i: foreign_error(i, name, ours) for i, name in named.items() if name != ours}
        except BackendUnavailableError as error:
            errors = dict.fromkeys(named, error)
        for app_id in errors:
            del polled.over[app_id]
        polled.statuses |= errors

    def _is_placed(self, record: Record) -> bool:
        """Whether a record with our cluster's name, or none, shows by itself that it is ours."""
        return record.cluster is not None and self._cluster.has_mark_of(record)

    async def _settle(self, polled: PollResult) -> None:
        """Decide the outcome of jobs that have ended with none on record.

        The records are read again, as a job may have written its outcome since the first read.
        """
        system, over = self._system, polled.over
        before = [polled.records[app_id] for app_id in over]
        unlisted = [app_id for app_id, job in over.items() if not job]
        forgotten = [number for app_id in unlisted if (number := polled.records[app_id].job)]
        traces = {f"{i}-{uid}" for r in before for i, uid in r.after_uids.items()}
        released = [app_id for app_id in unlisted if polled.records[app_id].cluster is None]
        again, deleted, disk, history, logs, handles = await self._folders.run(
            f"read_records {shlex.join({*over, *(i for r in before for i in r.after)})}",
            _reading_traces([*traces]),
            ":" if all(r.cancelled for r in before) else "! disk_is_full .",
            f"list_history {' '.join(forgotten)}" if forgotten else ":",
            f"read_log_ends {shlex.join(unlisted)}" if unlisted else ":",
            f"read_handles {shlex.join(released)}" if released else ":",
        )
        _, *parts = _LOG_HEADER.split(logs.text if logs else "")
        farewells = dict(zip(parts[::2], parts[1::2], strict=True))
        records = read_records(again.text, self._folders.job_dir) if again else {}
        others = records | (read_records(deleted.text) if deleted else {})
        past = system.read_history(history.text) if history and forgotten else {}
        history_is_down = history and history.code and _is_temporary(system, history)
        history_is_whole = system.keeps_all_history and history and not history.code
        logins = Logins(handles.text if handles else "", self._location)
        commands = []
        for (app_id, job), earlier in zip(over.items(), before, strict=True):
            if (record := records.get(app_id)) is None:
                continue  # deleted meanwhile
            polled.records[app_id] = record
            status = record.error or status_of(record, None)
            if not status and not _is_same(record, earlier):
                status = build_status(record, AppState.SUBMITTED, "")
            if not status and not (record.job or record.cancelled):
                continue  # a claim whose submit never reached the queue
            if status:
                polled.statuses[app_id] = status
                continue
            job = job or _own(past, app_id, record)
            is_ours = bool(job or record.cancelled) or self._is_placed(record)
            # One login node may serve two clusters, so a whole history counts for more.
            is_ours = is_ours or (not history_is_whole and logins.is_this(app_id))
            job = job if job and job.state in ENDED else None
            if not job and record.stopped:
                job = system.read_farewell(farewells.get(app_id, ""))
            is_ours = is_ours or bool(job and is_final(job))  # any cluster would say the same
            outcome = infer_outcome(record, job, others) if is_ours else None
            if not outcome and history and history_is_down:
                polled.statuses[app_id] = BackendUnavailableError(history.complaint)
                continue
            if not is_ours:
                polled.statuses[app_id] = unplaced_error(app_id, logins.of(app_id, record))
                continue
            state, msg = outcome or lost(record, has_log=app_id in farewells)
            if disk and disk.code and state is AppState.FAILED and not record.cancelled:
                msg = with_full_disk(msg, record)
            end_time = record.last_seen if record.stopped else record.cancelled
            end_time = end_time or datetime.now(UTC).replace(microsecond=0)
            polled.statuses[app_id] = build_status(record, state, msg, outcome and end_time)
            if outcome or record.has_secrets:
                verdict = verdict_line(state, msg, end_time) if outcome else ""
                commands.append(f"settle {shlex.join([app_id, record.uid, verdict])}")
        if commands:  # Store the verdicts, as the batch system forgets, and remove the secrets.
            with contextlib.suppress(BackendUnavailableError):
                await self._folders.run("\n".join(commands))


def failure(system: BatchSystem[Any], result: Result, *, may_refuse: bool = True) -> BackendError:
    """The error for a failed command. Pass `may_refuse=False` for one that is always valid."""
    if re.search(r": line \d+: (exec: )?\S+ (command )?not found", result.text):
        hint = "set the option `host` to a login node, or put them on its PATH"
        return BackendRefusedError(f"the {system.name} commands are not installed there: {hint}")
    if not may_refuse or _is_temporary(system, result):
        return BackendUnavailableError(result.complaint)
    return BackendRefusedError(result.complaint)


def _is_temporary(system: BatchSystem[Any], result: Result) -> bool:
    was_killed = 128 < result.code < 160
    return was_killed or bool(re.search(f"{system.unavailable}|{system.in_doubt}", result.text))


def _reading(words: Sequence[str]) -> str:
    return f"read_records {' '.join(words)}" if words else ":"


def _reading_traces(names: Sequence[str]) -> str:
    return f"[ ! -d .ended ] || {{ cd .ended && {_reading([*map(shlex.quote, names)])}; }}"


def _is_same(record: Record, earlier: Record) -> bool:
    return (record.uid, record.job) == (earlier.uid, earlier.job)


def _is_of(job: Job, app_id: str, record: Record) -> bool:
    """Job numbers wrap around, so check the name, or the folder in case the job was renamed."""
    if job.task:
        return job.task in record.tasks
    return job.name == app_id or job.directory.endswith(f"/{app_id}")


def _unfinished(jobs: Mapping[str, Job], name: str, record: Record) -> Job | None:
    """For an app with no number on record, as when its submit lost the batch system's reply."""
    own = (j for j in jobs.values() if (j.task in record.tasks if j.task else j.name == name))
    return next((job for job in own if job.state not in ENDED), None)


def _own(history: Mapping[str, Job], app_id: str, record: Record) -> Job | None:
    job = history.get(record.job or "")
    return job if job and _is_of(job, app_id, record) else None
