"""Runs one batch of trials to its end, and brings back each one's value and outputs."""

import asyncio
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendError,
    OutputError,
    Runner,
    Workspace,
)
from asyncjobx_hydra import folders
from asyncjobx_hydra.code import FirstCode
from asyncjobx_hydra.options import LauncherOptions
from asyncjobx_hydra.record import Record
from asyncjobx_hydra.report import Report
from asyncjobx_hydra.trials import Trial

_COLLECTING_AT_ONCE = 8


class Batch:
    """`values` has the swept values of each trial, by its key."""

    def __init__(
        self,
        runner: Runner,
        sweep_id: str,
        record: Record,
        report: Report,
        trials: Sequence[Trial],
        values: Mapping[str, Mapping[str, str]],
    ) -> None:
        self.returns: dict[int, JobReturn] = {}
        self.errors: dict[int, str] = {}
        """Why a trial could not be submitted or collected. Such a trial has not failed."""
        self._runner, self._sweep_id, self._record, self._report = runner, sweep_id, record, report
        self._trials = {trial.entry.key: trial for trial in trials}
        self._values = values
        self._collecting = asyncio.Semaphore(_COLLECTING_AT_ONCE)

    async def run(
        self,
        apps: Mapping[str, AppDef],
        options: LauncherOptions,
        earlier: Mapping[str, AppStatus],
        code: FirstCode,
    ) -> None:
        """Of the `earlier` runs, the cancelled ones start again, and the failed ones do not."""
        states = {key: earlier[key].state for key in apps if key in earlier}
        failed = {key for key, state in states.items() if state is AppState.FAILED}
        await asyncio.gather(*(self._collect(key, earlier[key]) for key in failed))
        await self._give_workspaces(apps.values(), options, code)
        results = self._runner.map(
            {key: app for key, app in apps.items() if key not in failed},
            options.scheduler,
            options.cfg,
            limit=options.limit,
            id_prefix=self._sweep_id,
            rerun_failed=AppState.CANCELLED in states.values(),
        )
        results.values = self._values
        results.how_to_resume = "run the same Hydra command again"
        async with results, asyncio.TaskGroup() as tasks:
            async for key, result in results:
                if isinstance(result, AppStatus):
                    code.note_run(result)
                tasks.create_task(self._collect(key, result))

    async def _give_workspaces(
        self, apps: Iterable[AppDef], options: LauncherOptions, code: FirstCode
    ) -> None:
        where, workspace = (options.scheduler, options.cfg), options.workspace
        if workspace is None:
            workspace = await self._runner.default_workspace(*where)
        by_image: dict[str | None, list[AppDef]] = {}
        for app in apps:
            [role] = app.roles
            role.workspace = Workspace.from_str(workspace) if workspace else None
            by_image.setdefault(role.image, []).append(app)
        for alike in by_image.values():
            plan = await self._runner.dryrun(alike[0], *where)
            # The plan is reported ahead of the submit, since stderr may be a file in the workspace,
            # such as nohup.out, and a file that changes while it is copied fails the submit.
            self._report.plan(plan)
            code.keep_workspace(alike, plan)

    async def _collect(self, key: str, result: AppStatus | AsyncJobXError) -> None:
        trial = self._trials[key]
        shown = [f"{name}={value}" for name, value in self._values[key].items()]
        label = " ".join([f"#{trial.num}", *shown])
        try:
            if isinstance(result, AppExistsError):  # `resume=true`, after a change of its options
                result = await self._runner.wait(result.handle)
            if isinstance(result, AsyncJobXError):
                raise result
            async with self._collecting:
                await self._bring_outputs(trial, result)
                status, value = await self._outcome(result)
        except (AsyncJobXError, OSError) as error:
            self.errors[trial.num] = str(error)
            self._report.ended(f"{label}: error: {error}", ok=False)
            return
        self.returns[trial.num] = trial.job_return(status, value)
        if status is JobStatus.COMPLETED:
            self._report.ended(f"{label}: succeeded", ok=True)
        else:
            cause = f"{type(value).__name__}: {value}".splitlines()[0][:200]
            hint = f"asyncjobx log {result.handle}"
            self._report.ended(f"{label}: failed: {cause} (see `{hint}`)", ok=False)

    async def _outcome(self, status: AppStatus) -> tuple[JobStatus, object]:
        try:
            return JobStatus.COMPLETED, await self._runner.result(status.handle, uid=status.uid)
        except Exception as error:
            if isinstance(error, BackendError | OutputError):
                raise
            return JobStatus.FAILED, error

    async def _bring_outputs(self, trial: Trial, status: AppStatus) -> None:
        entry = trial.entry
        if not status.output_dir or (entry.collected == status.uid and entry.folder.is_dir()):
            return
        # A folder of its own, as a pull would not replace what a killed launcher left half moved.
        marker = folders.prepare(Path(entry.sweep_dir), self._sweep_id)
        arrivals = tempfile.mkdtemp(dir=marker)
        try:
            pulled = await self._runner.pull(status.handle, arrivals, uid=status.uid)
            for path in await asyncio.to_thread(folders.place_outputs, pulled, entry):
                self._report.say_once(
                    f"warning: each trial has its own {path}; "
                    f"the earlier ones are kept as {path.name}~2 and so on"
                )
        finally:
            shutil.rmtree(arrivals, ignore_errors=True)
        self._record.save(replace(entry, collected=status.uid))
