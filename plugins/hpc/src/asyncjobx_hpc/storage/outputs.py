"""A run's outputs: listed by one request, and read from one `tar`. See scripts/outputs.sh."""

from __future__ import annotations

import os
import re
import shlex
import tarfile
from collections.abc import AsyncGenerator, Sequence

import anyio

from asyncjobx import OutputError
from asyncjobx.plugins import OutputFile, Outputs
from asyncjobx_hpc.storage.cluster import Cluster
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.transport.shells import CHUNK, Reply

_BLOCK = tarfile.BLOCKSIZE
_MAX_NAME = 1 << 16
_ENTRY = re.compile(r"([0-7]+) ([fl]) (\d+) (-?[\d.]+) /(.+?)//(.*)", re.DOTALL | re.ASCII)
# The name, the size and the type. A size of 8 GiB or more is binary.
_HEADER = re.compile(
    rb"(.{100}).{24}(?:([0-7]{11})\0|\x80(.{11})).{20}(.).{100}ustar  \0", re.DOTALL
)
# A running job may remove a file or write to it. One that shrinks is padded, and so is an error.
_HARMLESS = re.compile(
    r": (Cannot \w+: (No such file or directory|Not a directory)|file changed as we read it"
    r"|File removed before we read it|Exiting with failure status due to previous errors)$"
)


class ClusterOutputs(Outputs):
    """Each `ref` is a path on the cluster: absolute, or relative to the run's job folder."""

    def __init__(self, folders: JobFolders, cluster: Cluster, app_id: str, uid: str) -> None:
        self._folders = folders
        self._cluster = cluster
        self._run = shlex.join([app_id, uid])

    async def list(self) -> Sequence[OutputFile]:
        listing = await self._do("list", f"list_outputs {self._run}")
        return await anyio.to_thread.run_sync(read_listing, listing)

    async def read(
        self, files: Sequence[OutputFile]
    ) -> AsyncGenerator[tuple[OutputFile, bytes], None]:
        if not files:
            return
        wanted = {os.fsencode(file.ref): file for file in files}
        names = b"".join(name + b"\0" for name in wanted)
        async with self._folders.stream(f"send_outputs {self._run} {len(names)}", names) as reply:
            while header := await _next_header(reply):
                name, kind, size = header
                file, left = wanted.get(name) if kind == tarfile.REGTYPE else None, size
                if file and not left:
                    yield file, b""
                while left:
                    data = await reply.receive(min(left, CHUNK))
                    left -= len(data)
                    if file:
                        yield file, data
                await reply.receive_exactly(-size % _BLOCK)
            said = (await reply.result()).text.lstrip("\0")
        if problems := [line for line in said.split("\n") if line and not _HARMLESS.search(line)]:
            raise OutputError(f"cannot read the outputs: {problems[0].removeprefix('tar: ')}")

    async def remove(self) -> None:
        await self._cluster.name()
        await self._do("remove", f"remove_outputs {self._run}")

    async def _do(self, action: str, command: str) -> bytes:
        # Complaints come after the data, so that they cannot be taken for part of a name.
        [result] = await self._folders.run(
            f'{{ said=$({command} 2>&1 >&3); }} 3>&1 || {{ printf "\\0%s" "$said"; exit 1; }}'
        )
        if result and result.code:
            cause = result.text.rpartition("\0")[2].partition("\n")[0]
            raise OutputError(f"cannot {action} the outputs: {cause}")
        return result.output if result else b""


def read_listing(listing: bytes) -> list[OutputFile]:
    """From the output of `list_outputs`."""
    folders: dict[str, list[OutputFile]] = {}
    folder = ""
    for record in os.fsdecode(listing).split("\0")[:-1]:
        if not (entry := _ENTRY.fullmatch(record)):
            folder = record
            continue
        mode, kind, size, mtime, path, target = entry.groups()
        link, ref = target if kind == "l" else None, f"{folder}/{path}"
        file = OutputFile(path, int(size), float(mtime), int(mode, 8) & 0o777, link, ref)
        folders.setdefault(folder, []).append(file)
    return [file for files in folders.values() for file in sorted(files, key=lambda f: f.path)]


async def _next_header(reply: Reply) -> tuple[bytes, bytes, int] | None:
    """A member's name, type and size, or None at the archive's end."""
    long_name = None
    while any(block := await reply.receive_exactly(_BLOCK)):
        name, kind, size = read_header(block)
        if kind not in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
            return long_name or name, kind, size
        if size > _MAX_NAME:
            raise OutputError("cannot read the outputs: tar sent a name that is too long")
        text = (await reply.receive_exactly(size + -size % _BLOCK)).rstrip(b"\0")
        long_name = text if kind == tarfile.GNUTYPE_LONGNAME else long_name
    return None


def read_header(block: bytes) -> tuple[bytes, bytes, int]:
    """The name, type and size in a GNU tar header. `tarfile` is too slow for many small files."""
    if not (header := _HEADER.match(block)):
        raise OutputError("cannot read the outputs: tar sent no archive")
    name, octal, binary, kind = header.groups()
    return name.partition(b"\0")[0], kind, int(octal, 8) if octal else int.from_bytes(binary)
