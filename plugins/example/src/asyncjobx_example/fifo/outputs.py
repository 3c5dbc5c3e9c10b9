"""A run's outputs: its output folder, and what it changed in its copies of workspaces."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from asyncjobx.plugins import FolderOutputs, OutputFile, place_outputs
from asyncjobx_example.fifo.backend import COPY_MTIME, locked


class RunOutputs(FolderOutputs):
    """Both folders are named by the uid, so a later run of the same id never meets them."""

    def __init__(self, queue: Path, app_id: str, uid: str) -> None:
        self.folder = queue / ".outputs" / f"{app_id}-{uid}"
        self.workspaces = queue / ".workspaces" / uid
        self._queue = queue
        super().__init__(self.folder)

    def files(self) -> Iterator[OutputFile]:
        yield from super().files()
        for copy in sorted(self.workspaces.glob("*")):
            for file in FolderOutputs(copy).files():
                if file.mtime != COPY_MTIME and "__pycache__" not in file.path.split("/"):
                    yield file

    async def remove(self) -> None:
        await super().remove()
        await FolderOutputs(self.workspaces).remove()

    def gather(self) -> str | None:
        """Leaves the outputs as one folder, which it returns, or nothing if there are none."""
        with locked(self._queue):  # a second delete would miss the files that are being moved
            files = place_outputs(self.files())
            for file in files:
                (self.folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                os.rename(file.ref, self.folder / file.path)
            shutil.rmtree(self.workspaces, ignore_errors=True)
            if not files:
                shutil.rmtree(self.folder, ignore_errors=True)
        return str(self.folder) if files else None
