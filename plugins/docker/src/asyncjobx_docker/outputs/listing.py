"""Lists files through an API that can only send them, as tar streams.

A stream is left once it has cost more than asking for the remaining paths one by one. That takes
their names, which the daemon tells for a container's own changes and `find` does for a volume.
"""

from __future__ import annotations

import math
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncjobx import BackendUnavailableError
from asyncjobx.plugins import OutputFile
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps.containers import Container
from asyncjobx_docker.outputs.changes import UNADDRESSABLE, as_reported
from asyncjobx_docker.outputs.volumes import END_MARK, Volume, find_files

_REQUEST_COST = 16 << 20  # the bytes that arrive in about the time of one more request


class Origin(NamedTuple):
    """The `ref` of a file."""

    source: Volume | str
    """One of the run's volumes, or a container's id."""
    tree: str
    link: str
    """Set for a hard link that cannot be asked for. It is read through `path`, its other name."""
    path: str


@dataclass
class Listing:
    """Files below `folder`, as `container` has them."""

    daemon: Daemon
    container: str
    source: Volume | str
    folder: str

    async def of_paths(self, tree: str, paths: set[str]) -> list[OutputFile]:
        """Those of `paths` that are files. All lie in `tree`, spelled as `as_reported` does."""
        parts: dict[str, set[str]] = {}
        for path in paths - {tree}:
            name = posixpath.relpath(path, tree).partition("/")[0]
            parts.setdefault(posixpath.join(tree, name), set()).add(path)
        files, sizes, _ = await self._scan(tree, paths, _REQUEST_COST * len(parts))
        seen = set(map(as_reported, sizes))
        for part in sorted(parts):
            if missing := parts[part] - seen:
                files += await self.of_paths(part, missing)
        return files

    async def of_volume(
        self, tree: str, volumes: Sequence[Volume], writers: Sequence[Container]
    ) -> list[OutputFile]:
        """All files of `tree`, which lies in `volumes`."""
        live, end = any(writer.running for writer in writers), f"{tree}/{END_MARK}"
        files, sizes, too_large = await self._scan(tree, None, _REQUEST_COST if writers else None)
        # Podman ends a stream, with no error, at a file that grows while it is sent.
        if too_large or (live and end not in sizes):
            paths = await find_files(self.daemon, writers[0].image_id, tree, volumes)
            if paths is not None:
                return await self.of_paths(tree, set(map(as_reported, paths)))
        if too_large:
            files, sizes, _ = await self._scan(tree, None, None)
        if live and sizes and end not in sizes:
            last, size = sizes.popitem()
            _, again, _ = await self._scan(last, {last}, 0)
            # An image's own VOLUME has no end mark, but there the last file shows the growth.
            if isinstance(self.source, Volume) or again.get(last) != size:
                name = posixpath.relpath(last, self.folder)
                raise BackendUnavailableError(
                    f"the daemon stopped at {name}, which is being written; try again later"
                )
        return files

    async def _scan(
        self, tree: str, only: Collection[str] | None, budget: float | None
    ) -> tuple[list[OutputFile], dict[str, int], bool]:
        """The wanted files, the size of each path that was sent, and whether the budget ran out."""
        if UNADDRESSABLE.search(tree):
            raise BackendUnavailableError(f"the daemon did not send {tree} with its folder")
        files, cost = [], 0
        sizes: dict[str, int] = {}
        left = math.inf if only is None else len(only)
        if budget is None or any(map(UNADDRESSABLE.search, only or ())):
            left = budget = math.inf  # read it all: the rest cannot be asked for singly
        async with archive.download(self.daemon, self.container, tree) as members:
            async for member in members:
                info, path = member.info, member.path
                size = sizes[path] = sizes.get(info.linkname, 0) if info.islnk() else info.size
                wanted = only is None or as_reported(path) in only
                inside = path.startswith(posixpath.join(self.folder, ""))
                if wanted and inside and (info.isreg() or info.islnk() or info.issym()):
                    indirect = info.islnk() and UNADDRESSABLE.search(path)
                    names = (path, info.linkname) if indirect else ("", path)
                    file = OutputFile(
                        posixpath.relpath(path, self.folder),
                        size,
                        info.mtime,
                        info.mode & 0o777,
                        info.linkname if info.issym() else None,
                        Origin(self.source, tree, *names),
                    )
                    files.append(file)
                left, cost = left - wanted, cost + info.size
                if not left or cost > budget:
                    break
        return files, sizes, cost > budget
