"""The `local` scheduler. A supervisor does the work; all that is known of it is read from disk."""

from __future__ import annotations

import asyncio
import os
import shutil
import threading
import time
import warnings
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from asyncjobx.builtin.local import inotify, store
from asyncjobx.builtin.local.changes import Changes
from asyncjobx.builtin.local.client import Client
from asyncjobx.builtin.local.disk import Disk
from asyncjobx.builtin.local.logs import LogReader, sources_of
from asyncjobx.builtin.local.outputs import RunOutputs, SharedSnapshot, copy_snapshots, write_inputs
from asyncjobx.builtin.local.records import journal, layout, owners
from asyncjobx.builtin.local.records.state import Record, State
from asyncjobx.builtin.local.request import LocalOptions, Machine, may_queue, render, snapshots_of
from asyncjobx.builtin.local.sweep import Sweep
from asyncjobx.home.layout import home_errors
from asyncjobx.model.app import AppDef, RetryPolicy
from asyncjobx.model.errors import (
    AppExistsError,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    HomeError,
    PlanWarning,
    SubmitUnknownError,
    UnknownAppError,
    UnsupportedError,
    UsageError,
    WorkspaceError,
)
from asyncjobx.model.mounts import BindMount
from asyncjobx.model.serial import app_from_dict
from asyncjobx.model.status import AppState, AppStatus, Reason
from asyncjobx.plugins.contracts.logs import LogItem, LogRequest, LogSource
from asyncjobx.plugins.contracts.outputs import Outputs
from asyncjobx.plugins.contracts.scheduler import (
    Capabilities,
    Scheduler,
    SchedulerContext,
    Submission,
    new_uid,
)

if TYPE_CHECKING:
    from asyncjobx.plugins.contracts.exec import ExecRequest

_Replies = dict[str, AppStatus | AsyncJobXError]
_APPS_PER_TRIP = 200
_LONG_CALLS = 2  # copies, or deletes, at a time: the loop's threads are shared with other work
_CLEAN_UP_INTERVAL = 3600


class LocalScheduler(Scheduler[LocalOptions]):
    """Runs apps as processes of this machine. `Scheduler` describes its methods."""

    Options = LocalOptions
    capabilities = Capabilities(
        id_pattern=r"[A-Za-z0-9_][A-Za-z0-9_.,:+=-]*",
        id_rule="letters, digits and '_.,:+=-', starting with a letter, a digit or '_'",
        max_id_length=200,
        mounts=(BindMount,),
        after=True,
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        time_limit=True,
        workspace="dir",
        in_place=True,
        remote=False,
        keeps_records=True,
        uids=True,
        outputs="own",
        inputs=True,
        secrets=True,
        sidecars=True,
        checkpoints=True,
        limits=True,
        reasons=True,
        stderr_tail=True,
        poll_interval=30.0,  # only a fallback, as `changes` reports every change
        max_poll_interval=60.0,
        max_poll_batch=1000,
        max_concurrent_submits=128,
    )

    def __init__(self, context: SchedulerContext[LocalOptions]) -> None:
        super().__init__(context)
        if context.directory is None:
            raise UnsupportedError("local keeps its apps in the home, so it needs one")
        self._directory = directory = str(context.directory)
        self._here = owners.this_host()
        self._machine = Machine()
        self._disk = disk = Disk(directory)
        self._client = Client(directory, disk)
        polling = os.environ.get("ASYNCJOBX_LOCAL_POLL") == "1"
        self._events = events = inotify.Inotify(None if polling else inotify.load_libc())
        self._files = Sweep(disk, pause=0.05, share=0.02)
        self._supervisors = Sweep(disk, pause=1.0, share=0.003)
        self._changes = Changes(directory, self._here, events, self._files, self._supervisors)
        self._logs = LogReader(disk, events, self._files)
        self._copying = asyncio.Semaphore(_LONG_CALLS)
        self._deleting = asyncio.Semaphore(_LONG_CALLS)
        self._next_clean_up = 0.0

    def plan(self, submission: Submission[LocalOptions]) -> dict[str, Any]:
        return render(submission, self._machine, self._directory)

    async def submit(self, submission: Submission[LocalOptions], request: Any) -> str:
        if not ((snapshots := snapshots_of(submission)) or submission.inputs):
            return await self._send(submission, request)
        if earlier := await self._state(submission.app_id):  # so there is nothing to copy
            if earlier.app["fingerprint"] != submission.fingerprint:
                raise AppExistsError(submission.handle)
            return earlier.token
        parts = {"draft": snapshots, "inputs": submission.inputs}
        names = {kind: journal.DRAFT + new_uid() for kind, part in parts.items() if part}
        drafts = {kind: layout.workspace_folder(self._directory, names[kind]) for kind in names}
        try:
            if snapshots:
                await self._copy(snapshots, drafts["draft"])
            if submission.inputs:
                with home_errors("store the app's inputs"):
                    await asyncio.to_thread(write_inputs, submission.inputs, drafts["inputs"])
            uid = await self._send(submission, request, **names)
        except SubmitUnknownError:
            raise  # a supervisor may yet take the drafts; if not, a later clean-up removes them
        except AsyncJobXError:
            await _remove(drafts.values())
            raise
        if uid != submission.uid or not submission.id_is_new:  # a repeat leaves them
            await _remove(drafts.values())
        return uid

    async def _copy(self, snapshots: Sequence[str], draft: str) -> None:
        cancelled = threading.Event()
        try:
            async with self._copying:
                await asyncio.to_thread(copy_snapshots, snapshots, draft, cancelled)
        except OSError as error:
            raise WorkspaceError(f"cannot copy the workspace to {draft}: {error}") from error
        finally:
            cancelled.set()

    async def _send(self, submission: Submission[LocalOptions], request: Any, **more: str) -> str:
        app, handle = submission.app, submission.handle
        record = {
            "event": "app",
            "id": submission.app_id,
            "uid": submission.uid,
            **more,
            "name": app.name,
            "metadata": {k: v for k, v in app.metadata.items() if isinstance(v, str)},
            "fingerprint": submission.fingerprint,
            "definition": submission.definition,
            "provenance": submission.provenance,
            "request": request,
        }
        try:
            message = journal.encode(record)
        except journal.MALFORMED as error:
            raise UsageError(f"the request must be JSON: {error}") from None
        answer = await self._client.submit(
            message,
            submission.secret_values,
            submission.environment,
            in_order=may_queue(submission),
        )
        if answer is None:
            raise SubmitUnknownError(handle, "the supervisor ended before it answered")
        match answer.get("problem"):
            case "exists":
                raise AppExistsError(handle)
            case "dependency":
                raise UnknownAppError(handle.removesuffix(submission.app_id) + answer["detail"])
            case "usage":
                raise UsageError(answer["detail"])
            case "unsupported":
                raise UnsupportedError(answer["detail"])
            case "refused":
                raise BackendRefusedError(answer["detail"])
            case "disk":
                raise HomeError(
                    f"cannot record {handle} in {self._directory}, so it was not started: "
                    f"{answer['detail']}"
                )
        if "warning" in answer and self._machine.has_gpu(submission):  # else the plan has said so
            warnings.warn(answer["warning"], PlanWarning, stacklevel=1)
        return answer.get("uid", submission.uid)

    async def poll(self, app_ids: Sequence[str]) -> _Replies:
        self._changes.before_poll()
        replies, unfinished = await self._read(app_ids)
        gone = {
            key: await self._disk.read(f"{self._directory}/", owners.is_gone, owner, self._here)
            for key, owner in {owner["id"]: owner for owner in unfinished.values()}.items()
        }
        abandoned = [app_id for app_id, owner in unfinished.items() if gone[owner["id"]]]
        return replies | await self._rescue(abandoned) if abandoned else replies

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        if (state := await self._state(app_id, uid)) and not state.end:
            await self._disk.in_thread(store.request_cancel, self._directory, state, self._here)

    async def list(self) -> Mapping[str, AppStatus]:
        replies = await self.poll(await self._disk.in_thread(store.app_ids, self._directory))
        return {
            app_id: r if isinstance(r, AppStatus) else AppStatus(AppState.UNKNOWN, msg=str(r))
            for app_id, r in replies.items()
        }

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        if uid is None:  # an id is claimed in one step, so an interrupted submit holds none
            return None
        async with self._deleting:
            kept = await asyncio.to_thread(store.delete, self._directory, app_id, uid)
        if time.monotonic() >= self._next_clean_up:
            self._next_clean_up = time.monotonic() + _CLEAN_UP_INTERVAL
            await asyncio.to_thread(store.clean_up, self._directory)
        return kept

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        state, why = await self._disk.in_thread(layout.deleted_outcome, self._directory, uid)
        if state not in AppState.__members__:
            return None
        msg, reason = "the app was deleted", Reason.__members__.get(why)
        return AppStatus(AppState[state], msg=msg, uid=uid, native_id=uid, reason=reason)

    def outputs(self, app_id: str, status: AppStatus) -> Outputs:
        uid = status.uid or ""
        if status.output_dir and not status.output_dir.endswith(uid):  # as a run's own folder does
            return SharedSnapshot(app_id, status.output_dir)
        return RunOutputs(self._directory, app_id, uid)

    async def describe(self, app_id: str) -> AppDef | None:
        state = await self._state(app_id)
        return app_from_dict(state.app.get("definition")) if state else None

    async def provenance(self, app_id: str, uid: str | None) -> dict[str, Any] | None:
        state = await self._state(app_id, uid)
        return state.app.get("provenance") if state else None

    def changes(self) -> AsyncGenerator[Collection[str], None]:
        return self._changes.stream()

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        if not (state := await self._state(app_id, status.uid)):
            return []
        here = owners.is_here(state.owner, self._here)
        return sources_of(state, f"{self._directory}/{app_id}", written_here=here)

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._logs.read(request)

    async def exec(self, request: ExecRequest) -> int:
        from asyncjobx.builtin.local.exec import replica_context, run_beside

        place = self._directory, request.app_id, request.status.uid, request.role, request.replica
        env, cwd = await asyncio.to_thread(replica_context, *place)
        return await run_beside(request.console, request.command, env, cwd)

    async def close(self) -> None:
        for part in (self._client, self._files, self._supervisors, self._events, self._disk):
            await part.close()

    async def _entry(self, app_id: str) -> store.Entry | None:
        folder = f"{self._directory}/{app_id}"
        try:
            return await self._disk.read(folder, store.read_entry, self._disk.is_quick(folder))
        except store.LongJournalError:
            return await self._disk.in_thread(store.read_entry, folder)

    async def _state(self, app_id: str, uid: str | None = None) -> State | None:
        """None if the app is unknown or damaged, or if another run than `uid` has the id."""
        entry = await self._entry(app_id)
        return entry.state if entry and uid in (None, entry.status.uid) else None

    async def _read(self, app_ids: Sequence[str]) -> tuple[_Replies, dict[str, Record]]:
        """The apps' statuses, and the owner of each that has not ended."""
        replies: _Replies = {}
        unfinished = {}

        async def read(app_id: str) -> None:
            try:
                if not (entry := await self._entry(app_id)):
                    return
            except HomeError as error:
                replies[app_id] = error
                return
            replies[app_id], state, progress = entry
            if state and state.end:
                self._changes.ended(app_id, state.owner)
            elif state:
                self._changes.running(app_id, state.owner, progress)
                unfinished[app_id] = state.owner

        if self._disk.is_quick(f"{self._directory}/"):
            for app_id in app_ids:
                await read(app_id)
        else:  # together, so that they share trips to the thread
            for start in range(0, len(app_ids), _APPS_PER_TRIP):
                await asyncio.gather(*map(read, app_ids[start : start + _APPS_PER_TRIP]))
        return replies, unfinished

    async def _rescue(self, app_ids: Sequence[str]) -> _Replies:
        """Have our supervisor adopt apps that lost theirs, and read what it found."""
        # A supervisor exits after its last app's end, which may have come since the first read.
        replies, lost = await self._read(app_ids)
        if not lost:
            return replies
        try:
            answer = await self._client.adopt([*lost])
        except AsyncJobXError as error:
            answer = {"detail": str(error)}
        if answer == {}:
            return replies | (await self._read([*lost]))[0]
        why = answer["detail"] if answer else "it ended too"
        problem = BackendUnavailableError(f"the supervisor is gone, and a new one failed: {why}")
        return replies | dict.fromkeys(lost, problem)


async def _remove(folders: Iterable[str]) -> None:
    for folder in folders:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
