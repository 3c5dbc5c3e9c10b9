"""A run's outputs: its output volume, and what it changed in its working directories."""

from __future__ import annotations

import contextlib
import io
import json
import posixpath
import re
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import replace

from asyncjobx import BackendRefusedError, OutputError
from asyncjobx.plugins import INPUTS_FOLDER, OutputFile, Outputs, dict_at, parse_json, place_outputs
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.daemon import NotFoundError
from asyncjobx_docker.api.formats import parse_time, reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps.containers import Container
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.outputs import volumes
from asyncjobx_docker.outputs.changes import UNADDRESSABLE, changed_trees, is_bytecode, volume_trees
from asyncjobx_docker.outputs.listing import Listing
from asyncjobx_docker.outputs.volumes import OUTPUT_DIR, UNCHANGED, Volume, mounted

_ANONYMOUS = re.compile("[0-9a-f]{64}")  # the name that the daemon gives an anonymous volume
_COPIES = "copies.json"  # beside the output folder; see `keep`
_FETCHED_APART = 2  # for more files of one tree, the whole tree is fetched
_JUST_WRITTEN = 2  # seconds


class RunOutputs(Outputs):
    def __init__(self, store: Store, app_id: str, uid: str) -> None:
        self._store = store
        self._daemon = store.daemon
        self._app_id = app_id
        self._uid = uid
        self._outputs = volumes.output_volume(app_id, uid)
        self._workspaces = volumes.workspace_volume(app_id, uid)

    async def list(self) -> Sequence[OutputFile]:
        with _errors("list"):
            app = await self._store.read_one(self._app_id, self._uid)
            containers, recently = app.containers if app else (), self._daemon.now() - _JUST_WRITTEN
            changed = await self._changed(containers)
            files = [*await self._own(containers, changed), *changed]
        if app and app.running():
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
        await volumes.remove(self._daemon, self._workspaces)
        if not keep_outputs:
            await volumes.remove(self._daemon, self._outputs)

    async def place(self) -> str | None:
        exists = await self._exists(self._outputs)
        return f"the Docker volume {self._outputs.name}" if exists else None

    async def keep(self, containers: Sequence[Container], *, launched: bool) -> bool:
        """Copy what the stopped run changed into its output folder. Returns whether that has files.

        The names of the copies are stored first, so that after an interruption they are not taken
        for files that the job put there. The inputs of a run that was never launched do not count.
        """
        containers = [replace(c, ended=True) for c in containers]  # listed before their stop
        if not (changed := await self._changed(containers)):
            return await self._has_files(launched)
        own = await self._own(containers, changed)
        copies = place_outputs([*own, *changed])[len(own) :]
        names = json.dumps({file.path: str(file.ref.source) for file in copies}).encode()
        async with mounted(self._daemon, self._outputs) as container:
            for tar in io.BytesIO(archive.entry(_COPIES, names) + archive.END), self._tar(copies):
                await archive.upload(self._daemon, container, self._outputs.path, tar)
        # The originals are about to go, and Podman may report success for a copy that failed.
        sizes = {file.path: file.size for file in await self._own(containers, ())}
        if missing := [file.path for file in copies if sizes.get(file.path) != file.size]:
            raise BackendRefusedError(f"{missing[0]} was not copied; is the daemon's disk full?")
        return True

    async def _exists(self, volume: Volume) -> bool:
        return await self._daemon.volume(volume.name) is not None

    async def _has_files(self, count_inputs: bool) -> bool:
        if await self._exists(self._outputs):
            async with (
                mounted(self._daemon, self._outputs) as container,
                archive.download(self._daemon, container, OUTPUT_DIR) as members,
            ):
                async for member in members:
                    is_input = member.path.startswith(f"{OUTPUT_DIR}/{INPUTS_FOLDER}/")
                    if not member.info.isdir() and (count_inputs or not is_input):
                        return True
        return False

    async def _own(
        self, containers: Sequence[Container], changed: Sequence[OutputFile]
    ) -> Sequence[OutputFile]:
        """What is in the output folder, apart from copies of `changed`."""
        if not await self._exists(volume := self._outputs):
            return []
        async with mounted(self._daemon, volume) as container:
            listing = Listing(self._daemon, container, volume, OUTPUT_DIR)
            files = await listing.of_volume(volume.path, [volume], containers)
            path = f"{volume.path}/{_COPIES}"
            index = await archive.read(self._daemon, container, path) if changed else b""
        copies = dict_at(parse_json(index))  # it may be missing, or cut short
        sources = {str(file.ref.source) for file in changed}
        return [file for file in files if copies.get(file.path) not in sources]

    async def _changed(self, containers: Sequence[Container]) -> Sequence[OutputFile]:
        """The latest attempt of the first replica comes first, and so keeps the plain names."""
        files = []
        if await self._exists(volume := self._workspaces):
            async with mounted(self._daemon, volume) as mounting:
                listing = Listing(self._daemon, mounting, volume, volume.path)
                files += [
                    replace(file, path=file.path.partition("/")[2] or file.path)
                    for file in await listing.of_volume(volume.path, [volume], containers)
                    if file.mtime != UNCHANGED and not is_bytecode(file.path)
                ]
        for container in sorted(containers, key=lambda c: (-c.attempt, c.replica, c.role)):
            files += await self._changed_in(container)
        return files

    async def _changed_in(self, container: Container) -> Sequence[OutputFile]:
        inspection = await self._daemon.inspect(container.id)
        async with self._daemon.request("GET", f"containers/{container.id}/changes") as response:
            changes = json.loads(await response.read())
        with reading("a container"):
            folder = posixpath.normpath(inspection["Config"].get("WorkingDir") or "/")
            mounts = {posixpath.normpath(m["Destination"]): m for m in inspection["Mounts"] or ()}
            named = (Volume(mount.get("Name") or "", at) for at, mount in mounts.items())
            anonymous = [volume for volume in named if _ANONYMOUS.fullmatch(volume.name)]
            created = parse_time(inspection["Created"]) // 10**9
        if folder != "/":
            folder = await archive.resolve(self._daemon, container.id, folder)
        listing = Listing(self._daemon, container.id, container.id, folder)
        files: list[OutputFile] = []
        # The daemon reports no changes in an image's own VOLUME, which goes with the container.
        for tree in volume_trees(folder, [volume.path for volume in anonymous]):
            found = await listing.of_volume(tree, anonymous, [container])
            files += [f for f in found if (f.mtime or 0) >= created and not is_bytecode(f.path)]
        trees = changed_trees(changes, folder, mounts).items()
        for found in await all_of((listing.of_paths(*tree) for tree in trees), at_once=4):
            files += found
        return files

    async def _members(
        self, files: Sequence[OutputFile]
    ) -> AsyncGenerator[tuple[OutputFile, archive.Member], None]:
        trees: dict[tuple[Volume | str, str, str], dict[str, OutputFile]] = {}
        for file in files:
            trees.setdefault(file.ref[:3], {})[file.ref.path] = file
        for (source, tree, _), wanted in trees.items():
            async with self._opened(source) as container:
                # Each file that the tree did not bring, such as a hard link, is asked for alone.
                apart = [path for path in wanted if not UNADDRESSABLE.search(path)]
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
        elif not await self._exists(source):  # mounting would make it anew
            raise NotFoundError(f"no such volume: {source.name}")
        else:
            async with mounted(self._daemon, source) as container:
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
