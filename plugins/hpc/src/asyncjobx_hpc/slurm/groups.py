"""Submits many trials of one sweep together.

One request finds the trials that were submitted before. Another claims the folders of the rest and
sends them, under the group's lock, so that it is finished even if the connection is cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncjobx import AsyncJobXError, BackendUnavailableError
from asyncjobx.plugins import Group, copy_environment
from asyncjobx_hpc.batch import IN_DOUBT, NO_UPLOAD, UPLOAD_TRIES
from asyncjobx_hpc.contract import BatchSystem
from asyncjobx_hpc.polling import failure
from asyncjobx_hpc.scripts.rendering import snapshots_of
from asyncjobx_hpc.slurm import arrays
from asyncjobx_hpc.slurm.arrays import Trial
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.transport.shells import ReplyLostError, Result

_UNSENT = 49  # stands for a trial that `survey` in claims.sh does not report
Results = dict[str, Result | AsyncJobXError]


class GroupSender:
    def __init__(self, system: BatchSystem[Any], folders: JobFolders) -> None:
        self._system = system
        self._folders = folders

    async def send(self, trials: Sequence[Trial], group: Group, inputs: Inputs) -> Results:
        """By id, what `submit` in login.sh would have answered for each."""
        size = await self._max_array_size() if len(trials) > 1 else 1
        results = await self._run(arrays.survey_script(trials, group.name), trials, _UNSENT)
        unsent = _with_code(trials, results, _UNSENT)
        error: AsyncJobXError = BackendUnavailableError(
            "the uploaded workspace keeps being removed"
        )
        try:
            for _ in range(UPLOAD_TRIES):
                if unsent:
                    results |= await self._send(unsent, group, size, inputs)
                    unsent = _with_code(unsent, results, NO_UPLOAD)
        except AsyncJobXError as raised:
            error = raised
        return results | {trial.submission.app_id: error for trial in unsent}

    async def _max_array_size(self) -> int:
        config = await self._folders.run_outside("scontrol show config")
        if config.code and isinstance(e := failure(self._system, config), BackendUnavailableError):
            raise e
        return arrays.max_array_size(config.text)

    async def _send(
        self, trials: Sequence[Trial], group: Group, size: int, inputs: Inputs
    ) -> Results:
        await inputs.upload()
        snapshots = {d: path for t in trials for d, path in snapshots_of(t.submission).items()}
        for digest, directory in snapshots.items():
            await self._folders.upload(digest, directory)
        sending = arrays.Sending(trials, group, size, inputs)
        async with Inputs(self._folders, sending.files.values()) as carrier:
            await carrier.upload("the trials' scripts")
            script = sending.script(carrier, (self._system.in_doubt, self._system.accepted))
            return await self._run(script, trials, IN_DOUBT)

    async def _run(self, script: str, trials: Sequence[Trial], unreported: int) -> Results:
        """`unreported` is the code of the trials that a script which succeeds says nothing of."""
        environment = trials[0].submission.environment or copy_environment()
        try:
            result = await self._folders.create_and_run(script, environment)
        except ReplyLostError as error:
            result = Result(IN_DOUBT, str(error).encode())
        # Code 1 with no report means that it failed before it came to any trial.
        has_begun = result.code != 1 or b"\0" in result.output
        otherwise = (IN_DOUBT if has_begun else 1) if result.code else unreported
        return {**arrays.read_reports(result, trials, otherwise)}


def _with_code(trials: Sequence[Trial], results: Results, code: int) -> list[Trial]:
    answers = ((trial, results[trial.submission.app_id]) for trial in trials)
    return [t for t, result in answers if isinstance(result, Result) and result.code == code]
