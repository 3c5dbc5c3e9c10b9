"""Which cluster the login node belongs to. Several may share one `job_dir`, as in a home folder.

Each app's record names its cluster, since only that one's queue can tell what became of the job.
"""

from __future__ import annotations

import re

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import SharedConnection
from asyncjobx_hpc.storage.folders import JobFolders


class Cluster:
    def __init__(self, folders: JobFolders, outage: str) -> None:
        """`outage` matches what the batch system's commands say when it cannot be reached."""
        self._folders = folders
        self._outage = outage
        # Calls that come together share a failure too, which takes seconds in an outage.
        self._has_answered = SharedConnection(self._ask, is_usable=bool)

    async def name(self) -> str:
        """Empty if the batch system does not tell. Call it before `is_foreign` in login.sh."""
        await self._has_answered.get()
        return self._folders.cluster

    async def close(self) -> None:
        await self._has_answered.release()

    async def _ask(self) -> bool:
        said = await self._folders.run_outside("cluster_name")
        if not said.code:  # the name must need no escape in JSON, as the scripts read it too
            self._folders.cluster = re.sub(r"[^A-Za-z0-9_.-]", "_", said.text.strip())
        elif 128 < said.code < 160 or re.search(self._outage, said.text):
            raise BackendUnavailableError(said.complaint)
        return not said.code


def foreign_error(app_id: str, theirs: str, ours: str) -> BackendRefusedError:
    """The same as `refuse_foreign` in login.sh says."""
    return BackendRefusedError(
        f"{app_id} belongs to the cluster {theirs}, and this is {ours or 'one with no known name'}"
        ": use a login node there"
    )
