"""Outputs that lie in a folder, on this machine or at an fsspec URL."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import stat
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from datetime import datetime
from typing import IO, Any

from asyncjobx.model.errors import OutputError
from asyncjobx.plugins.contracts.outputs import OutputFile, Outputs, Piece

_CHUNK = 1 << 20
_PIECES_PER_TRIP = 256  # small files share one trip to a thread


class FolderOutputs(Outputs):
    """The files under a local folder or an fsspec URL. Each `ref` is the file's full path.

    A subclass may add files of the same file system to `files`.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._url = os.fspath(url).removeprefix("file://")
        self._is_local = "://" not in self._url

    async def list(self) -> Sequence[OutputFile]:
        """Return the folder's files and links, at any depth. A missing folder has none.

        Raises:
            OutputError: The folder cannot be listed.
        """
        with self._errors("list"):
            return await asyncio.to_thread(lambda: [*self.files()])

    async def read(self, files: Sequence[OutputFile]) -> AsyncGenerator[Piece, None]:
        """Yield the files' content, as [`Outputs.read`][asyncjobx.plugins.Outputs.read] says.

        Args:
            files: Files that `list` returned, but no links.

        Raises:
            OutputError: A file cannot be read.
        """
        pieces = self._pieces(files)
        with self._errors("read"):
            while batch := await asyncio.to_thread(_next_batch, pieces):
                for piece in batch:
                    yield piece

    async def remove(self) -> None:
        """Remove the folder and all that is in it. A missing folder is no error.

        Raises:
            OutputError: Something in it cannot be removed.
        """
        with self._errors("remove"), contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(self._remove)

    def files(self) -> Iterator[OutputFile]:
        """What `list` returns. It blocks."""
        if self._is_local:
            yield from _walk(os.path.expanduser(self._url), "")
            return
        filesystem, root = self._filesystem()
        for name, info in sorted(filesystem.find(root, detail=True).items()):
            if not name.endswith("/") and info["type"] != "directory":  # a bucket's folder marker
                path = posixpath.relpath(f"/{name}", f"/{root}")
                yield OutputFile(path, info["size"], _modified(info), ref=name)

    def _pieces(self, files: Sequence[OutputFile]) -> Generator[Piece, None, None]:
        opener: Any = _open_regular if self._is_local else self._filesystem()[0].open
        for file in files:
            with contextlib.suppress(FileNotFoundError), opener(file.ref) as content:
                yield file, _first_chunk(content, file.size)
                # A file that keeps growing must not keep the pull going.
                while content.tell() < file.size and (data := content.read(_CHUNK)):
                    yield file, data

    def _remove(self) -> None:
        if self._is_local:
            _remove_tree(os.path.expanduser(self._url))
        else:
            filesystem, root = self._filesystem()
            filesystem.rm(root, recursive=True)

    def _filesystem(self) -> tuple[Any, str]:
        import fsspec

        filesystem, root = fsspec.url_to_fs(self._url)
        filesystem.invalidate_cache()  # fsspec shares instances, and they keep listings
        return filesystem, root

    @contextlib.contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each fsspec backend has errors of its own
            raise OutputError(f"cannot {action} the outputs: {error}") from error


def _walk(folder: str, prefix: str) -> Iterator[OutputFile]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except FileNotFoundError:
        return
    for entry in entries:
        try:
            info, path = entry.stat(follow_symlinks=False), prefix + entry.name
            if stat.S_ISDIR(info.st_mode):
                yield from _walk(entry.path, f"{path}/")
            elif stat.S_ISLNK(info.st_mode):
                yield OutputFile(path, 0, info.st_mtime, 0o777, os.readlink(entry), entry.path)
            elif stat.S_ISREG(info.st_mode):
                mode = info.st_mode & 0o777
                yield OutputFile(path, info.st_size, info.st_mtime, mode, None, entry.path)
        except FileNotFoundError:  # the job is still at work
            continue


def _open_regular(path: str) -> Any:
    """Since the listing, the job may have put a link or a pipe in the file's place."""
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0)


def _first_chunk(content: IO[bytes], listed_size: int) -> bytes:
    """Making room for a whole chunk takes longer than reading a small file."""
    data = content.read(min(listed_size + 1, _CHUNK))
    return data + content.read(_CHUNK - len(data)) if len(data) > listed_size else data


def _remove_tree(root: str) -> None:
    import shutil

    try:
        shutil.rmtree(root)
    except PermissionError:  # some tools make their folders read-only
        for folder, names, _ in os.walk(root):
            for path in (os.path.join(folder, name) for name in [".", *names]):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(root)


def _next_batch(pieces: Iterator[Piece]) -> list[Piece]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[1])
        if size >= _CHUNK or len(batch) == _PIECES_PER_TRIP:
            break
    return batch


def _modified(info: dict[str, Any]) -> float | None:
    for key in ("mtime", "LastModified", "last_modified"):  # fsspec has no common name for it
        if isinstance(time := info.get(key), datetime):
            return time.timestamp()
        if isinstance(time, int | float):
            return time
    return None
