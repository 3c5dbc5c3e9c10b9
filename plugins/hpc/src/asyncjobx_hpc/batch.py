"""What all batch systems share: claims, job folders, scripts, exit records and logs."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import ClassVar

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    AsyncJobXError,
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
    LogItem,
    LogRequest,
    LogSource,
    Outputs,
    SchedulerContext,
    Submission,
    app_from_dict,
    copy_environment,
    parse_json,
)
from asyncjobx_hpc import scripts
from asyncjobx_hpc.contract import BatchOptions, BatchRequest, BatchSystem, OptionsT
from asyncjobx_hpc.polling import Poller, PollResult, failure
from asyncjobx_hpc.scripts.rendering import job_files, snapshots_of, submit_functions
from asyncjobx_hpc.scripts.sources import with_source
from asyncjobx_hpc.status import never_started
from asyncjobx_hpc.storage.cluster import Cluster
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.storage.logs import LogFiles, sources_of
from asyncjobx_hpc.storage.outputs import ClusterOutputs
from asyncjobx_hpc.storage.records import app_line
from asyncjobx_hpc.transport import choose_transport
from asyncjobx_hpc.transport.location import Location, locate
from asyncjobx_hpc.transport.shells import ReplyLostError, Result, Shells

_TAKEN, IN_DOUBT, _REFUSED, NO_UPLOAD = 45, 46, 47, 48  # see `submit` in scripts/login.sh
UPLOAD_TRIES = 5  # a delete may remove an upload before the submit has taken hold of it
# Load only the profile's variables: its functions and shell options could break our scripts.
_LOAD_PROFILE = """eval "$(bash -lc 'export -p >&3' 3>&1 >/dev/null)\""""


class BatchScheduler(BatchSystem[OptionsT]):
    """A batch system behind a login node. A subclass defines the members of `BatchSystem`."""

    Options: ClassVar[type] = BatchOptions
    capabilities = Capabilities(
        mounts=(BindMount, VolumeMount, DeviceMount),
        after=True,
        secrets=True,
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        time_limit=True,
        sidecars=True,
        interruptions=True,
        reasons=True,
        stderr_tail=True,
        workspace="dir",
        max_concurrent_submits=3,  # leaves a shell for polls and logs
    )

    def __init_subclass__(cls) -> None:
        # The job folders need these, also where a subclass declares capabilities of its own.
        super().__init_subclass__()
        cls.capabilities = dataclasses.replace(cls.capabilities, uids=True, outputs="own")

    def __init__(self, context: SchedulerContext[OptionsT]) -> None:
        super().__init__(context)
        options, self._location = context.options, Location.parse(context.location)
        self._is_here = self._location.is_here(options)
        self._profile = f"command -v {shlex.quote(self.program)} || {_LOAD_PROFILE}"
        self._transport = choose_transport(self._location, options)
        preamble = "\n".join([self._profile, scripts.LOGIN, self.commands])
        self._shells = Shells(self._transport, preamble)
        self._folders = JobFolders(self._shells, self._location, self.name)
        self._outage = f"{self.unavailable}|{self.in_doubt}"
        self._cluster = Cluster(self._folders, self._outage)
        self._poller = Poller(self, self._folders, self._cluster, self._location)
        self._logs = LogFiles(self._folders, min(0.5, options.poll_interval / 2))
        self.capabilities = dataclasses.replace(
            self.capabilities,
            poll_interval=options.poll_interval,
            max_poll_interval=options.poll_interval * 6,
            min_poll_gap=min(0.5, options.poll_interval / 10),
        )

    @classmethod
    def locate(cls, options: OptionsT) -> str:
        return locate(options)

    def plan(self, submission: Submission[OptionsT]) -> BatchRequest:
        launch = self.launch(submission)
        files = job_files(
            submission,
            launch,
            folder=self._location.path(self.name, submission.app_id),
            cwd=shlex.quote(os.getcwd()) if self._is_here else '"$HOME"',
            outage=self._outage,
        )
        if self._is_here:
            files = with_source(files, submission, launch.containers, os.getcwd())
        return BatchRequest([*launch.command], files)

    async def submit(self, submission: Submission[OptionsT], request: BatchRequest) -> str:
        request = self._completed(submission, request, await self._poll_dependencies([submission]))
        async with Inputs(self._folders, submission.inputs.values()) as inputs:
            return self._uid(submission, await self._send(submission, request, inputs))

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        return (await self._poller.poll(app_ids)).statuses

    async def list(self) -> dict[str, AppStatus]:
        polled = await self._poller.poll(None)
        if polled.queue_error:
            raise polled.queue_error
        named = {app_id: r.cluster for app_id, r in polled.records.items() if r.cluster}
        ours = await self._cluster.name() if named else ""
        return {
            app_id: s if isinstance(s, AppStatus) else AppStatus(AppState.UNKNOWN, msg=str(s))
            for app_id, s in polled.statuses.items()
            if not ours or named.get(app_id, ours) == ours
        }

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        await self._cluster.name()
        await self._poller.refuse_unplaced(app_id)
        [result] = await self._folders.run(f"cancel {shlex.join([app_id, uid or ''])}")
        if result and result.code:
            raise failure(self, result)

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        await self._cluster.name()
        self._poller.forget(app_id)
        if uid is None:
            [result] = await self._folders.run(f"delete_claim {shlex.quote(app_id)}")
            if result and result.code:
                raise failure(self, result, may_refuse=False)
            return None
        said = await self._folders.do(f"delete {shlex.join([app_id, uid])}")
        return " and ".join((said or "").split("\0")[1:-1]) or None

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        return await self._poller.deleted_status(app_id, uid)

    def outputs(self, app_id: str, status: AppStatus) -> Outputs:
        return ClusterOutputs(self._folders, self._cluster, app_id, status.uid or "")

    async def describe(self, app_id: str) -> AppDef | None:
        folder = shlex.quote(app_id)
        text = await self._folders.do(f"! cd {folder} 2>/dev/null || print_definition")
        if text and parse_json(text) is None:
            raise BackendRefusedError(f"the job folder of {app_id} is damaged")
        return app_from_dict(parse_json(text)) if text else None

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        return sources_of(status)

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._logs.read(request)

    async def close(self) -> None:
        await self._cluster.close()
        await self._logs.close()
        await self._shells.close()

    async def _send(
        self, submission: Submission[OptionsT], request: BatchRequest, inputs: Inputs
    ) -> Result:
        """Run `submit` on the login node, and upload workspaces and inputs if it asks for them."""
        snapshots = snapshots_of(submission)
        arguments = [submission.app_id, submission.fingerprint, self.accepted, self.in_doubt]
        writes = inputs.writes(submission)
        functions = submit_functions(submission, request.command, request.files, writes)
        script = f"{functions}\nsubmit {shlex.join([*arguments, submission.uid, *snapshots])}"
        environment = submission.environment or copy_environment()
        for _ in range(UPLOAD_TRIES):
            try:
                result = await self._folders.create_and_run(script, environment)
            except ReplyLostError as error:
                raise SubmitUnknownError(submission.handle, str(error)) from error
            if result.code != NO_UPLOAD:
                return result
            await inputs.upload()
            for digest, directory in snapshots.items():
                await self._folders.upload(digest, directory)
        raise BackendUnavailableError("the uploaded workspace keeps being removed")

    def _uid(self, submission: Submission[OptionsT], result: Result) -> str:
        """Reads the answer of `submit` in login.sh."""
        if result.code == _TAKEN:
            raise AppExistsError(submission.handle)
        if result.code == IN_DOUBT or result.code > 128:
            raise SubmitUnknownError(submission.handle, result.complaint)
        if result.code == _REFUSED:
            raise failure(self, result)
        if result.code:
            raise BackendRefusedError(f"cannot make the job's folder: {result.complaint}")
        return result.text.rpartition("\n")[2]

    async def _poll_dependencies(self, submissions: Sequence[Submission[OptionsT]]) -> PollResult:
        """Learn what `_completed` needs from the cluster, which includes its name."""
        await self._cluster.name()
        app_ids = {i for s in submissions if s.after for i in (*s.after, s.app_id)}
        return await self._poller.poll([*app_ids]) if app_ids else PollResult()

    def _completed(
        self, submission: Submission[OptionsT], request: BatchRequest, polled: PollResult
    ) -> BatchRequest:
        """The request with its records and its dependencies."""
        files = {
            **request.files,
            "fingerprint": f"{submission.fingerprint}\n",
            "app.json": json.dumps(submission.definition),
            "state/batch": "",
        }
        command, after_uids = self._with_dependencies(submission, request.command, files, polled)
        cluster, marks = self._folders.cluster, self._folders.marks
        line = app_line(submission, cluster, marks, after_uids, time.time())
        files["state/app"] = f"{line}\n"
        return BatchRequest([*command], files)

    def _with_dependencies(
        self,
        submission: Submission[OptionsT],
        command: Sequence[str],
        files: dict[str, str],
        polled: PollResult,
    ) -> tuple[Sequence[str], Sequence[str]]:
        """The command with its dependencies, and their uids.

        The queue may have forgotten an app that has ended, so those are settled here.
        """
        if not submission.after:
            return command, []
        if (own := polled.records.get(submission.app_id)) and (own.job or own.end):
            # A repeated submit sends nothing. If the run is deleted meanwhile, it must fail
            # rather than start without its dependencies.
            return ["sh", "-c", "echo 'it was deleted meanwhile: submit it again'; exit 1"], []
        jobs, tasks = [], []
        for app_id in submission.after:
            status = polled.statuses.get(app_id)
            if not isinstance(status, AppStatus):
                raise status or UnknownAppError(submission.handle.rpartition("/")[0] + f"/{app_id}")
            if status.state in (AppState.FAILED, AppState.CANCELLED):
                files["state/batch"] = f"{time.time():.0f} end cancelled {never_started(app_id)}\n"
            elif status.state is not AppState.SUCCEEDED:
                if not (job := polled.records[app_id].job):
                    raise BackendUnavailableError(f"{app_id} is still being submitted")
                jobs.append(job)
                if polled.records[app_id].tasks:
                    tasks.append(f"{app_id}-{polled.records[app_id].uid}")
        if tasks:  # see `check_awaited` in batch.sh
            files["state/awaits"] = " ".join(tasks) + "\n"
        uids = [polled.records[app_id].uid for app_id in submission.after]
        return [command[0], *(self.after_flags(jobs) if jobs else ()), *command[1:]], uids
