"""Reads and writes a container's files, which the daemon carries as tar streams."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import posixpath
import tarfile
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import anyio

from asyncjobx import BackendUnavailableError, WorkspaceError
from asyncjobx_docker.api.daemon import Daemon, NotFoundError

if TYPE_CHECKING:
    import aiohttp

Tar = bytes | IO[bytes] | AsyncIterator[bytes]
END = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK = 1 << 20
_STAT_HEADER = "X-Docker-Container-Path-Stat"
_LINK_MODE = 1 << 27  # Go's fs.ModeSymlink
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class Member:
    """One entry of a stream. Its content can be read until the next entry is asked for."""

    def __init__(self, path: str, info: tarfile.TarInfo, stream: aiohttp.StreamReader) -> None:
        self.path = path
        """Absolute, in the container."""
        self.info = info
        self._stream = stream
        self._left = info.size if info.isreg() else 0

    async def chunks(self) -> AsyncIterator[bytes]:
        while self._left:
            data = await self._stream.readexactly(min(self._left, _CHUNK))
            self._left -= len(data)
            if not self._left:
                await self._stream.readexactly(len(padding(self.info.size)))
            yield data


@contextlib.asynccontextmanager
async def download(
    daemon: Daemon, container: str, path: str
) -> AsyncIterator[AsyncGenerator[Member, None]]:
    """`path` and all below it; nothing if it does not exist. Links are not followed.

    `/` is the container's export, which unlike its archive leaves out the mounts.
    """
    endpoint = "export" if path == "/" else "archive"
    async with contextlib.AsyncExitStack() as stack:
        try:
            # dockerd would gzip the archive, which is slower than sending it.
            plain, url = {"Accept-Encoding": "identity"}, f"containers/{container}/{endpoint}"
            request = daemon.request("GET", url, path=path, headers=plain)
            response = await stack.enter_async_context(request)
        except NotFoundError:
            await daemon.inspect(container)  # raises if the container is what is missing
            response = None
        try:
            yield await stack.enter_async_context(contextlib.aclosing(_members(path, response)))
        except (EOFError, tarfile.TarError) as error:
            raise BackendUnavailableError(f"Docker's copy of {path} was cut short") from error


async def read(daemon: Daemon, container: str, path: str, limit: float = math.inf) -> bytes:
    """A regular file's content, until it has reached `limit`. Empty if there is no such file."""
    content = bytearray()
    async with download(daemon, container, path) as members:
        if member := await anext(members, None):
            async for data in member.chunks():
                content += data
                if len(content) >= limit:
                    break
    return bytes(content)


async def upload(daemon: Daemon, container: str, folder: str, tar: Tar) -> None:
    async with daemon.client() as api:
        await api.containers.container(container).put_archive(folder, tar)


async def resolve(daemon: Daemon, container: str, path: str) -> str:
    """Where `path` leads, if it is a link."""
    return str((await stat(daemon, container, path) or {}).get("linkTarget") or path)


async def stat(daemon: Daemon, container: str, path: str) -> dict[str, Any] | None:
    with contextlib.suppress(NotFoundError):
        async with daemon.request("HEAD", f"containers/{container}/archive", path=path) as reply:
            return _stat(reply)
    return None


def header(name: str, **fields: Any) -> bytes:
    info = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def entry(name: str, content: bytes) -> bytes:
    return header(name, size=len(content)) + content + padding(len(content))


def pieces(content: bytes) -> Iterator[bytes]:
    """A file's part of a stream, cut so that sending it makes no whole copy."""
    yield from (content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK))
    yield from filter(None, [padding(len(content))])


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


@contextlib.asynccontextmanager
async def packed(write: Callable[[IO[bytes]], object]) -> AsyncIterator[IO[bytes]]:
    """A temporary file that `write` has filled with a workspace, in a worker thread."""
    try:  # around the `with`, because on a full disk closing the file fails too
        with tempfile.TemporaryFile() as file:
            await anyio.to_thread.run_sync(write, file)
            file.seek(0)
            yield file
    except OSError as error:
        raise WorkspaceError(f"cannot pack the workspace: {error}") from error


async def _members(
    root: str, response: aiohttp.ClientResponse | None
) -> AsyncGenerator[Member, None]:
    if response is None or not (first := await _next_header(response.content)):
        return
    stream = response.content
    # An archive's first entry is `root`, which Podman names `/` if it is a mount point.
    top, about = ("", {}) if root == "/" else (first.name, _stat(response))
    if about.get("mode", 0) & _LINK_MODE and not first.issym():  # Podman follows the link
        first.type, first.size = tarfile.SYMTYPE, 0
        first.linkname = posixpath.relpath(about["linkTarget"], posixpath.dirname(root))
        yield Member(root, first, stream)
        return

    def absolute(name: str) -> str:
        return posixpath.normpath(posixpath.join(root, posixpath.relpath(f"/{name}", f"/{top}")))

    info: tarfile.TarInfo | None = first
    while info:
        if info.islnk():
            info.linkname = absolute(info.linkname)
        member = Member(absolute(info.name), info, stream)
        yield member
        async for _ in member.chunks():
            pass
        info = await _next_header(stream)


async def _next_header(stream: aiohttp.StreamReader) -> tarfile.TarInfo | None:
    """`tarfile` reads only blocking files, so it is given the blocks of one header at a time."""
    blocks = b""
    while any(block := await stream.readexactly(tarfile.BLOCKSIZE)):
        blocks += block
        info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if info.type not in _EXTENSIONS:
            with tarfile.TarFile(fileobj=io.BytesIO(blocks), encoding="utf-8") as tar:
                return tar.next()
        if len(blocks) + info.size > _CHUNK:
            raise tarfile.ReadError("a header has no end")
        blocks += await stream.readexactly(info.size + len(padding(info.size)))
    return None


def _stat(response: aiohttp.ClientResponse) -> dict[str, Any]:
    # Podman uses the URL-safe alphabet, and Docker the usual one. This reads both.
    return dict(json.loads(base64.urlsafe_b64decode(response.headers[_STAT_HEADER])))
