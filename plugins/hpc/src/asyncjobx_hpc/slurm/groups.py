"""Submits many trials of one sweep together.

First each trial's folder is claimed, a hundred in a request. Then one request sends them all
under the group's lock, so that it is finished even if the connection is cut.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from asyncjobx import AsyncJobXError, BackendUnavailableError
from asyncjobx.plugins import Group
from asyncjobx_hpc.batch import IN_DOUBT, NO_UPLOAD, UPLOAD_TRIES
from asyncjobx_hpc.contract import BatchSystem
from asyncjobx_hpc.polling import failure
from asyncjobx_hpc.scripts.rendering import snapshots_of
from asyncjobx_hpc.slurm import arrays
from asyncjobx_hpc.slurm.arrays import Trial
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.transport.shells import ReplyLostError, Result

_UNSENT = 49  # see `prepare` in claims.sh
_CLAIMED_AT_ONCE = 100  # `tee` opens one file of each at once


class GroupSender:
    def __init__(self, system: BatchSystem[Any], folders: JobFolders) -> None:
        self._system = system
        self._folders = folders
        self._shells = asyncio.Semaphore(system.capabilities.max_concurrent_submits)

    async def send(
        self, trials: Sequence[Trial], group: Group, inputs: Inputs
    ) -> dict[str, Result | AsyncJobXError]:
        """By id, what `submit` in login.sh would have answered for each."""
        size = await self._max_array_size() if len(trials) > 1 else 1
        results: dict[str, Result | AsyncJobXError] = {}
        parts = (trials[n : n + _CLAIMED_AT_ONCE] for n in range(0, len(trials), _CLAIMED_AT_ONCE))
        for prepared in await asyncio.gather(*(self._prepare(p, group, inputs) for p in parts)):
            results |= prepared
        if unsent := [t for t in trials if _has_code(results[t.submission.app_id], _UNSENT)]:
            patterns = self._system.in_doubt, self._system.accepted
            script = arrays.send_script(unsent, group.name, group.limit, size, patterns)
            results |= await self._run(script, unsent)
        return results

    async def _max_array_size(self) -> int:
        config = await self._folders.run_outside("scontrol show config")
        if config.code and isinstance(e := failure(self._system, config), BackendUnavailableError):
            raise e
        return arrays.max_array_size(config.text)

    async def _prepare(
        self, trials: Sequence[Trial], group: Group, inputs: Inputs
    ) -> dict[str, Result | AsyncJobXError]:
        results: dict[str, Result | AsyncJobXError] = {}
        error: AsyncJobXError = BackendUnavailableError(
            "the uploaded workspace keeps being removed"
        )
        try:
            async with self._shells:
                for _ in range(UPLOAD_TRIES):
                    script = arrays.prepare_script(trials, group.name, inputs)
                    results |= await self._run(script, trials)
                    trials = [
                        t for t in trials if _has_code(results[t.submission.app_id], NO_UPLOAD)
                    ]
                    if not trials:
                        break
                    await inputs.upload()
                    missing = {d: p for t in trials for d, p in snapshots_of(t.submission).items()}
                    for digest, directory in missing.items():
                        await self._folders.upload(digest, directory)
        except AsyncJobXError as raised:
            error = raised
        return results | {trial.submission.app_id: error for trial in trials}

    async def _run(self, script: str, trials: Sequence[Trial]) -> dict[str, Result]:
        try:
            result = await self._folders.create_and_run(script)
        except ReplyLostError as error:
            result = Result(IN_DOUBT, str(error).encode())
        # Code 1 with no report means that the folder of all jobs could not be entered.
        has_begun = result.code != 1 or b"\0" in result.output
        return arrays.read_reports(result, trials, IN_DOUBT if has_begun else 1)


def _has_code(result: Result | AsyncJobXError, code: int) -> bool:
    return isinstance(result, Result) and result.code == code
