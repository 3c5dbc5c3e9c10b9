"""Finds the outputs of a run: through its scheduler, or under the option `output_url`."""

from __future__ import annotations

import contextlib
import io
import posixpath
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncjobx.model.errors import AsyncJobXError, OutputError, UnknownAppError, UnsupportedError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.outputs import OutputFile, Outputs, Piece
from asyncjobx.plugins.kit.folder_outputs import FolderOutputs
from asyncjobx.plugins.kit.pacing import retrying
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.tasks import plugin_errors


@dataclass
class RunOutputs:
    backend: Backend
    app_id: str
    status: AppStatus
    connection: dict[str, Any]
    """The options that the home has recorded for the run."""

    @classmethod
    async def latest(cls, backend: Backend, app_id: str, uid: str | None = None) -> RunOutputs:
        """Of the run `uid`, or of the one that has the id, or of the last one that had it."""
        try:
            status = await backend.status(app_id, uid)
        except UnknownAppError:
            # What an earlier run of the id has left is not an unsubmitted trial's.
            is_trial = uid is None and await backend.records.trials([app_id])
            if is_trial or not (kept := await backend.records.outputs(app_id, uid)):
                raise
            status, handle = kept[0].status, backend.prefix + app_id
            if uid is None and kept[0].is_superseded:
                raise UnknownAppError(
                    handle,
                    f"the last run of {handle} was deleted, and left nothing. To read what an "
                    f"earlier run left, give its uid: {status.uid}",
                ) from None
        if uid not in (None, status.uid):  # a scheduler without uids ignores it
            raise UnknownAppError(backend.prefix + app_id)
        return await cls.of(backend, app_id, status)

    @classmethod
    async def of(cls, backend: Backend, app_id: str, status: AppStatus) -> RunOutputs:
        """Of the run that `status` describes, whether it has been deleted or not."""
        kept = await backend.records.outputs(app_id, status.uid) if status.uid else []
        record = kept[0] if kept else await backend.record(app_id, status.uid)
        return cls(backend, app_id, status, record.connection if record else {})

    @property
    def handle(self) -> str:
        return self.backend.prefix + self.app_id

    async def list(self) -> Sequence[OutputFile]:
        return await self.backend.call(lambda: self._storage().list())

    async def read(self, files: Sequence[OutputFile]) -> AsyncGenerator[Piece, None]:
        with plugin_errors(self.backend.prefix):
            async with contextlib.aclosing(self._storage().read(files)) as pieces:
                async for piece in pieces:
                    yield piece

    async def has_inputs(self) -> bool:
        """Whether the app was given any, as far as its record tells. It lists no files."""
        backend = self.backend
        if record := await backend.record(self.app_id, self.status.uid):
            return "inputs" in record.definition
        with contextlib.suppress(AsyncJobXError):
            app = await backend.call(backend.scheduler.describe, self.app_id)
            return bool(app and app.inputs)
        return False

    async def inputs(self) -> dict[str, OutputFile]:
        """The files of `INPUTS_FOLDER`, by name."""
        files: dict[str, OutputFile] = {}
        for file in await self.list():
            if file.is_internal and file.target is None:
                # The output folder's comes before the workspace's.
                files.setdefault(file.path.partition("/")[2], file)
        return files

    async def content(
        self, file: OutputFile, is_wanted: Callable[[bytes], bool] = lambda start: True
    ) -> io.BytesIO:
        """The whole file, or only its first piece if `is_wanted` says no to that."""

        async def download() -> io.BytesIO:
            content = io.BytesIO()
            async with contextlib.aclosing(self.read([file])) as pieces:
                async for _, data in pieces:
                    is_first = not content.tell()
                    content.write(data)
                    if is_first and not is_wanted(data):
                        break
            content.seek(0)
            return content

        return await retrying(download)

    async def remove(self) -> None:
        if self.backend.capabilities.outputs == "own" or self.status.output_dir:
            await self.backend.call(lambda: self._storage().remove())

    def _storage(self) -> Outputs:
        kind = self.backend.capabilities.outputs
        if kind == "own":
            return self.backend.scheduler.outputs(self.app_id, self.status)
        if kind is None:
            raise UnsupportedError(f"{self.handle}: this scheduler keeps no outputs")
        return FolderOutputs(self.url())

    def url(self) -> str:
        """With `outputs="root"`: where this machine reads the run's folder."""
        if not (folder := self.status.output_dir):
            raise UnsupportedError(
                f"{self.handle} has no output folder, so its files cannot be fetched. Submit it "
                "with the options output_root, a folder on storage that the jobs have mounted, "
                "and output_url, the path or URL at which this machine reads that folder"
            )
        root, name = posixpath.split(folder)
        # The backend tells the name, and it must not lead a removal to any other folder.
        if not re.fullmatch(rf"{re.escape(self.app_id)}-[0-9a-f]{{16}}", name):
            raise OutputError(f"{self.handle} names {folder}, which is not a run's output folder")
        urls = self.backend.output_urls
        url = self.connection.get("output_url") or urls.get(
            posixpath.normpath(root), urls.get(None)
        )
        if not url:
            raise OutputError(
                f"the outputs of {self.handle} are in {folder}. To reach them from here, set "
                f'output_root = "{root}" and output_url, the path or URL at which this machine '
                f"reads that folder, under [schedulers.{self.handle.partition('://')[0]}]"
            )
        return f"{url.rstrip('/')}/{name}"
