"""The `fifo` scheduler: apps take turns on this machine, in the order of their submits."""

import asyncio
import subprocess
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppStatus,
    AsyncJobXError,
    BackendRefusedError,
    HomeError,
    Stream,
    SubmitUnknownError,
    UnknownAppError,
)
from asyncjobx.plugins import (
    Capabilities,
    LogChunk,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
    app_from_dict,
)
from asyncjobx_example import resources
from asyncjobx_example.fifo import backend
from asyncjobx_example.fifo.outputs import RunOutputs
from asyncjobx_example.fifo.translate import FifoOptions, to_request, to_status


class FifoScheduler(Scheduler[FifoOptions]):
    Options = FifoOptions
    # What is not claimed here, the Runner refuses (mounts, `after`) or warns of (retries).
    capabilities = Capabilities(
        secrets=True,
        time_limit=True,
        sidecars=True,
        reasons=True,
        stderr_tail=True,
        workspace="dir",
        in_place=True,
        remote=False,
        keeps_records=True,
        uids=True,
        outputs="own",
        poll_interval=0.1,
        max_poll_interval=1.0,
        log_poll_interval=0.1,
        max_concurrent_submits=4,  # each one starts an interpreter
    )

    def __init__(self, context: SchedulerContext[FifoOptions]) -> None:
        super().__init__(context)
        assert context.directory, "with keeps_records, the Runner insists on a home"
        self._queue = context.directory
        self._machine = resources.whole()  # here, as `plan` does no I/O

    @classmethod
    def locate(cls, options: FifoOptions) -> str:
        return options.queue

    def plan(self, submission: Submission[FifoOptions]) -> dict[str, Any]:
        outputs = RunOutputs(self._queue, submission.app_id, submission.uid)
        return to_request(submission, self._machine, outputs)

    async def submit(self, submission: Submission[FifoOptions], request: Any) -> str:
        job = {
            "request": request,
            "fingerprint": submission.fingerprint,
            "definition": submission.definition,
            "uid": submission.uid,
            "output_dir": str(RunOutputs(self._queue, submission.app_id, submission.uid).folder),
        }
        # The job is stored, so the values of secrets go beside it.
        secrets = {role: dict(values) for role, values in submission.secret_values.items()}
        try:
            await asyncio.to_thread(backend.enqueue, self._queue / submission.app_id, job, secrets)
        except OSError as error:
            raise BackendRefusedError(f"cannot start a supervisor: {error}") from error
        except subprocess.CalledProcessError as error:
            problem = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SubmitUnknownError(submission.handle, problem or str(error)) from error
        # The id may have been taken before. The stored fingerprint tells by what.
        record = await asyncio.to_thread(self._read, submission.app_id)
        if record and record["fingerprint"] != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return backend.uid_of(record or job)

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        return await asyncio.to_thread(self._statuses, app_ids)

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        await asyncio.to_thread(backend.cancel, self._queue / app_id, uid)

    async def list(self) -> Mapping[str, AppStatus]:
        app_ids = await asyncio.to_thread(lambda: [p.name for p in self._queue.glob("[!.]*")])
        replies = await self.poll(app_ids)
        return {app_id: reply for app_id, reply in replies.items() if isinstance(reply, AppStatus)}

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        # The outputs come first, so that a delete that is cut short can be repeated.
        kept = await asyncio.to_thread(RunOutputs(self._queue, app_id, uid).gather) if uid else None
        await asyncio.to_thread(backend.delete, self._queue / app_id, uid)
        return kept

    def outputs(self, app_id: str, status: AppStatus) -> RunOutputs:
        return RunOutputs(self._queue, app_id, str(status.uid))

    async def describe(self, app_id: str) -> AppDef | None:
        record = await asyncio.to_thread(self._read, app_id)
        return app_from_dict(record["definition"]) if record else None

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        replicas = [replica for role in status.roles for replica in role.replicas]
        return [
            LogSource(f"{index}.{stream}", role=r.role, replica=r.id, attempt=0, stream=stream)
            for index, r in enumerate(replicas if status.start_time else [])
            for stream in (Stream.STDOUT, Stream.STDERR)
        ]

    async def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        # It gives what is there now. To follow, the Runner calls again.
        offset = request.offset
        while data := await asyncio.to_thread(self._read_log, request, offset):
            yield [LogChunk(data, offset=offset)]
            offset += len(data)

    def _read(self, app_id: str) -> backend.Record | None:
        try:
            return backend.read(self._queue / app_id)
        except (OSError, ValueError) as error:
            raise HomeError(f"cannot read {self._queue / app_id}: {error}") from error

    def _read_log(self, request: LogRequest, offset: int) -> bytes:
        data = _read_at(self._queue / request.app_id / request.source.key, offset)
        # Checked after the read: if the run still has its id, then the bytes are its own.
        record = self._read(request.app_id)
        if not record or request.uid not in (None, backend.uid_of(record)):
            raise UnknownAppError(request.app_id)
        return data

    def _statuses(self, app_ids: Sequence[str]) -> dict[str, AppStatus | AsyncJobXError]:
        replies: dict[str, AppStatus | AsyncJobXError] = {}
        for app_id in app_ids:
            try:
                if record := self._read(app_id):
                    replies[app_id] = to_status(record)
            except HomeError as error:  # one app's trouble must not hide the others
                replies[app_id] = error
        return replies


def _read_at(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(256 * 1024)
    except FileNotFoundError:
        return b""
