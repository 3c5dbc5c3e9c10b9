"""A run's outputs: its output volume, and what it changed in its working directories."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncjobx import BackendRefusedError, BackendUnavailableError, OutputError
from asyncjobx.plugins import OutputFile, Outputs, place_outputs
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.daemon import Daemon, NotFoundError
from asyncjobx_docker.api.formats import parse_time, reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps.state import Container
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.outputs.changes import (
    UNREADABLE,
    as_reported,
    changed_trees,
    is_bytecode,
    volume_trees,
)
from asyncjobx_docker.outputs.volumes import (
    END_MARK,
    OUTPUT_DIR,
    UNCHANGED,
    Volume,
    Volumes,
    output_volume,
    workspace_volume,
)

_ANONYMOUS = re.compile("[0-9a-f]{64}")  # the name of a volume that nobody named
_COPIES = "copies.json"  # beside the output folder; see `keep`
_FETCHED_APART = 2  # for more files of one tree, the whole tree is fetched
_JUST_WRITTEN = 2  # seconds


class _Origin(NamedTuple):
    """The `ref` of a file."""

    source: Volume | str
    """A volume, or a container's id."""
    tree: str
    path: str


class RunOutputs(Outputs):
    def __init__(
        self, daemon: Daemon, store: Store, volumes: Volumes, app_id: str, uid: str
    ) -> None:
        self._daemon = daemon
        self._store = store
        self._volumes = volumes
        self._app_id = app_id
        self._uid = uid
        self._outputs = output_volume(app_id, uid)
        self._workspaces = workspace_volume(app_id, uid)

    async def list(self) -> Sequence[OutputFile]:
        with _errors("list"):
            app = await self._store.read_one(self._app_id, self._uid)
            live, recently = bool(app and app.running()), self._daemon.now() - _JUST_WRITTEN
            changed = await self._changed(app.containers if app else (), live=live)
            files = [*await self._own(changed, live=live), *changed]
        if live:
            # Times are whole seconds, so a file that was just written may change again unnoticed.
            return [replace(f, mtime=None) if (f.mtime or 0) > recently else f for f in files]
        return files

    async def read(
        self, files: Sequence[OutputFile]
    ) -> AsyncGenerator[tuple[OutputFile, bytes], None]:
        with _errors("read"):
            async with contextlib.aclosing(self._members(files)) as members:
                async for file, member in members:
                    if not member.info.size:
                        yield file, b""
                    async for data in member.chunks():
                        yield file, data

    async def remove(self) -> None:
        """The containers go too: they hold outputs themselves, and keep the volumes in use."""
        with _errors("remove"):
            if app := await self._store.read_one(self._app_id, self._uid):
                await self._store.remove_containers(app.containers)
            await self.remove_volumes(keep_outputs=False)

    async def remove_volumes(self, *, keep_outputs: bool) -> None:
        await self._volumes.remove(self._workspaces)
        if not keep_outputs:
            await self._volumes.remove(self._outputs)

    async def place(self) -> str | None:
        exists = await self._volumes.exists(self._outputs)
        return f"the Docker volume {self._outputs.name}" if exists else None

    async def keep(self, containers: Sequence[Container]) -> bool:
        """Copy what the stopped run changed into its output folder. Returns whether that has files.

        The names of the copies are stored first, so that after an interruption they are not taken
        for files that the job put there.
        """
        if not (changed := await self._changed(containers)):
            return await self._has_files()
        own = await self._own(changed)
        copies = place_outputs([*own, *changed])[len(own) :]
        names = json.dumps({file.path: str(file.ref.source) for file in copies}).encode()
        index = [archive.header(_COPIES, size=len(names)), names, archive.padding(len(names))]
        async with self._volumes.mounted(self._outputs) as container:
            for tar in archive.in_one_piece(*index), self._tar(copies):
                await archive.upload(self._daemon, container, self._outputs.path, tar)
        # The originals are about to go, and Podman may report success for a copy that failed.
        sizes = {file.path: file.size for file in await self._own(())}
        if missing := [file.path for file in copies if sizes.get(file.path) != file.size]:
            raise BackendRefusedError(f"{missing[0]} was not copied; is the daemon's disk full?")
        return True

    async def _has_files(self) -> bool:
        if await self._volumes.exists(self._outputs):
            async with (
                self._volumes.mounted(self._outputs) as container,
                archive.download(self._daemon, container, OUTPUT_DIR) as members,
            ):
                async for member in members:
                    if not member.info.isdir():
                        return True
        return False

    async def _own(
        self, changed: Sequence[OutputFile], *, live: bool = False
    ) -> Sequence[OutputFile]:
        """What is in the output folder, apart from copies of `changed`."""
        if not await self._volumes.exists(self._outputs):
            return []
        async with self._volumes.mounted(self._outputs) as container:
            files = await self._in_volume(container, self._outputs, OUTPUT_DIR, live)
            copies = await self._copies(container) if changed else {}
        sources = {str(file.ref.source) for file in changed}
        return [file for file in files if copies.get(file.path) not in sources]

    async def _copies(self, container: str) -> dict[str, str]:
        path = f"{self._outputs.path}/{_COPIES}"
        async with archive.download(self._daemon, container, path) as members:
            text = b"".join([data async for member in members async for data in member.chunks()])
        with contextlib.suppress(ValueError):  # it is missing, or its writer was interrupted
            return dict(json.loads(text))
        return {}

    async def _changed(
        self, containers: Sequence[Container], *, live: bool = False
    ) -> Sequence[OutputFile]:
        """The latest attempt of the first replica comes first, and so keeps the plain names."""
        files = []
        if await self._volumes.exists(volume := self._workspaces):
            async with self._volumes.mounted(volume) as mounting:
                found = await self._in_volume(mounting, volume, volume.path, live)
            files += [
                replace(file, path=file.path.partition("/")[2] or file.path)
                for file in found
                if file.mtime != UNCHANGED and not is_bytecode(file.path)
            ]
        for container in sorted(containers, key=lambda c: (-c.attempt, c.replica, c.role)):
            files += await self._changed_in(container.id)
        return files

    async def _changed_in(self, container: str) -> Sequence[OutputFile]:
        daemon, path = self._daemon, f"containers/{container}"
        inspection = await daemon.call("GET", f"{path}/json")
        # As a stream, since it lasts for a large image.
        text = b"".join([data async for data in daemon.stream("GET", f"{path}/changes")])
        with reading("a container"):
            changes = json.loads(text)
            folder = posixpath.normpath(inspection["Config"].get("WorkingDir") or "/")
            mounts = {posixpath.normpath(m["Destination"]): m for m in inspection["Mounts"] or ()}
            anonymous = [
                at for at, m in mounts.items() if _ANONYMOUS.fullmatch(m.get("Name") or "")
            ]
            created = parse_time(inspection["Created"]) // 10**9
        if folder != "/":
            folder = await archive.resolve(daemon, container, folder)
        files: list[OutputFile] = []
        # The daemon reports no changes in an image's own VOLUME, which goes with the container.
        for tree in volume_trees(folder, anonymous):
            found, _ = await self._scan(container, container, tree, folder)
            files += [f for f in found if (f.mtime or 0) >= created and not is_bytecode(f.path)]
        trees = [*changed_trees(changes, folder, mounts).items()]
        for start in range(0, len(trees), 4):
            for found in await all_of(
                self._in_tree(container, tree, folder, only)
                for tree, only in trees[start : start + 4]
            ):
                files += found
        return files

    async def _in_volume(
        self, container: str, volume: Volume, folder: str, live: bool
    ) -> Sequence[OutputFile]:
        files, seen = await self._scan(container, volume, volume.path, folder)
        if live and f"{volume.path}/{END_MARK}" not in seen:
            name = files[-1].path if files else "a file"
            raise BackendUnavailableError(
                f"the daemon stopped at {name}, which is being written; try again when that is done"
            )
        return files

    async def _in_tree(
        self, container: str, tree: str, folder: str, only: set[str]
    ) -> Sequence[OutputFile]:
        files, seen = await self._scan(container, container, tree, folder, only)
        if UNREADABLE in tree and not seen:
            raise BackendRefusedError(f"the daemon cannot send {tree}, whose name is not UTF-8")
        for path in sorted(only - {tree, *map(as_reported, seen)}):
            files = [*files, *await self._in_tree(container, path, folder, {path})]
        return files

    async def _scan(
        self,
        container: str,
        source: Volume | str,
        tree: str,
        folder: str,
        only: Collection[str] | None = None,
    ) -> tuple[Sequence[OutputFile], Collection[str]]:
        """The files of `tree` that lie in `folder`, and every path that the daemon sent.

        The API lists no file without sending it. Podman ends, with no error, at one that grows.
        """
        files = []
        sizes: dict[str, int] = {}
        async with archive.download(self._daemon, container, tree) as members:
            async for member in members:
                info, inside = member.info, member.path.startswith(posixpath.join(folder, ""))
                wanted = inside and (only is None or as_reported(member.path) in only)
                size = sizes.get(info.linkname, 0) if info.islnk() else info.size
                sizes[member.path] = size
                if info.isdir() and only == {tree}:
                    break  # a folder in which nothing is new
                if wanted and (info.isreg() or info.islnk() or info.issym()):
                    file = OutputFile(
                        posixpath.relpath(member.path, folder),
                        0 if info.issym() else size,
                        info.mtime,
                        info.mode & 0o777,
                        info.linkname if info.issym() else None,
                        _Origin(source, tree, member.path),
                    )
                    files.append(file)
        return files, sizes

    async def _members(
        self, files: Sequence[OutputFile]
    ) -> AsyncGenerator[tuple[OutputFile, archive.Member], None]:
        trees: dict[tuple[Volume | str, str], dict[str, OutputFile]] = {}
        for file in files:
            trees.setdefault(file.ref[:2], {})[file.ref.path] = file
        for (source, tree), wanted in trees.items():
            async with self._opened(source) as container:
                # Each file that the tree did not bring, such as a hard link, is asked for alone.
                apart = [path for path in wanted if as_reported(path) == path]
                needs_tree = len(wanted) > min(len(apart), _FETCHED_APART)
                for path in [tree, *apart] if needs_tree else apart:
                    if path != tree and path not in wanted:
                        continue
                    async with archive.download(self._daemon, container, path) as members:
                        async for member in members:
                            if member.info.isreg() and member.path in wanted:
                                yield wanted.pop(member.path), member
                            if not wanted or path != tree:
                                break

    @contextlib.asynccontextmanager
    async def _opened(self, source: Volume | str) -> AsyncIterator[str]:
        if isinstance(source, str):
            yield source
        elif not await self._volumes.exists(source):  # mounting would make it anew
            raise NotFoundError(f"no such volume: {source.name}")
        else:
            async with self._volumes.mounted(source) as container:
                yield container

    async def _tar(self, files: Sequence[OutputFile]) -> AsyncIterator[bytes]:
        def header(file: OutputFile, **fields: object) -> bytes:
            name = f"{posixpath.basename(OUTPUT_DIR)}/{file.path}"
            return archive.header(name, mode=file.mode, mtime=file.mtime, **fields)

        for link in (file for file in files if file.target is not None):
            yield header(link, type=tarfile.SYMTYPE, linkname=link.target)
        regular = [file for file in files if file.target is None]
        async with contextlib.aclosing(self._members(regular)) as members:
            async for file, member in members:
                yield header(file, size=member.info.size)
                async for data in member.chunks():
                    yield data
                if padding := archive.padding(member.info.size):
                    yield padding
        yield archive.END


@contextlib.contextmanager
def _errors(action: str) -> Iterator[None]:
    """`BackendUnavailableError` passes, so that the Runner tries again."""
    try:
        yield
    except NotFoundError as error:
        problem = f"the app was deleted meanwhile, so try again ({error})"
        raise OutputError(f"cannot {action} the outputs: {problem}") from error
    except BackendRefusedError as error:
        raise OutputError(f"cannot {action} the outputs: {error}") from error
