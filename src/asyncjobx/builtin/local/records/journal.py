"""An app's folder and its journal: JSON records, one a line, appended by one writer at a time."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Callable

from asyncjobx.builtin.local.records.state import Record, State

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

FORMAT = 1
JOURNAL = "journal"
CANCELS = ".cancel"
DRAFT = ".new-"
UNWRITTEN = "unwritten"
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


class DamagedError(Exception):
    """The journal does not say what app it belongs to."""


class NewerFormatError(DamagedError):
    """A later release wrote the journal."""


def encode(record: object) -> bytes:
    return _encode(record).encode() + b"\n"


def read_file(path: str, reader: Callable[[int], T], dir_fd: int | None = None) -> T | None:
    """Call `reader` with a descriptor, which is quicker than `open`. None if there is no file."""
    try:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return reader(descriptor)
    finally:
        os.close(descriptor)


def read(folder: str) -> bytes | None:
    """The journal's bytes, or None if there is no such app."""
    return read_file(f"{folder}/{JOURNAL}", lambda file: os.read(file, os.fstat(file).st_size))


def read_token(folder: str, dir_fd: int | None = None) -> str | None:
    """The token of the run that has the folder now, or None if there is no such app."""
    return read_file(f"{folder}/{JOURNAL}", token_in, dir_fd)


def token_in(descriptor: int) -> str:
    """Reads only the start of a journal. One whose token is damaged is named by its inode."""
    token = os.pread(descriptor, 128, 0).partition(b'"token":')[2].lstrip(b' "').partition(b'"')[0]
    if token.replace(b"-", b"").isalnum():
        return token.decode()
    return f"damaged-{os.fstat(descriptor).st_ino}"


def read_unwritten(folder: str) -> str | None:
    """What `Writer.summarize` left."""
    try:
        return os.readlink(f"{folder}/{UNWRITTEN}")
    except OSError:
        return None


def replay(data: bytes) -> State:
    """Skips torn records, and those that make no sense."""
    records = decode(data)
    try:
        version = records[0]["format"]
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this release reads {FORMAT}")
        state = State(records[0], records[1])
    except MALFORMED:
        raise DamagedError("its journal is damaged") from None
    for record in records[2:]:
        try:
            state.apply(record)
        except MALFORMED:
            continue
    return state


def load(folder: str) -> State | None:
    data = read(folder)
    return None if data is None else replay(data)


def decode(data: bytes) -> list[Record]:
    """Skips torn lines."""
    lines = [line for line in data.decode("latin-1").split("\n") if line]
    records: list[Record] = []
    try:
        records = _decode(f"[{','.join(lines)}]")  # one call is several times quicker
    except MALFORMED:
        for line in lines:
            try:
                records.append(_decode(line))
            except MALFORMED:
                continue
    return records


class Writer:
    """Appends to one journal. What a full disk refuses stays in `backlog` for the next flush."""

    def __init__(self, folder: str, token: str) -> None:
        self.folder = folder
        self.backlog = b""
        self._token = token
        self._errno = 0
        self._summary = ""

    def add(self, record: Record) -> None:
        # The extra newline ends whatever an earlier writer left torn.
        self.backlog = (self.backlog or b"\n") + encode(record)

    def claim(self, head: bytes, owner_id: str) -> bool:
        """Make the folder appear, whole, unless the id is taken."""
        draft = f"{self.folder.rpartition('/')[0]}/{DRAFT}{owner_id}-{self._token}"
        self.backlog = head + self.backlog
        os.mkdir(draft)
        try:
            descriptor = os.open(f"{draft}/{JOURNAL}", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                self._write(descriptor)
            finally:
                os.close(descriptor)
            os.rename(draft, self.folder)  # never replaces a folder that holds anything
        except OSError as error:
            discard_draft(draft)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        return True

    def flush(self, *, announce: bool = True) -> bool:
        """Returns whether all is written. `announce` touches the folder, which wakes watchers."""
        if not self.backlog:
            return True
        try:
            descriptor = os.open(f"{self.folder}/{JOURNAL}", os.O_RDWR | os.O_APPEND)
            try:
                if token_in(descriptor) != self._token:
                    raise FileNotFoundError  # the folder was removed, and its id used again
                self._write(descriptor)
            finally:
                os.close(descriptor)
            if self._summary:
                self._summary, announce = "", True
                remove(f"{self.folder}/{UNWRITTEN}")
            if announce:
                os.utime(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            self.backlog = b""
        except OSError as error:
            self._errno = error.errno or errno.EIO
        return not self.backlog

    def summarize(self, *outcome: object) -> None:
        """After a failed flush, tell readers why, and the outcome if the app has ended.

        The text is the target of a link, as a short link fits even on a full disk.
        """
        if (summary := _encode([self._errno, *outcome])) == self._summary:
            return
        try:
            remove(f"{self.folder}/{UNWRITTEN}")
            os.symlink(summary, f"{self.folder}/{UNWRITTEN}")
            self._summary = summary
            os.utime(self.folder)
        except OSError:
            return

    def _write(self, descriptor: int) -> None:
        while self.backlog:
            self.backlog = self.backlog[os.write(descriptor, self.backlog) :]


def discard_draft(draft: str) -> None:
    remove(f"{draft}/{JOURNAL}")
    try:
        os.rmdir(draft)
    except OSError:
        return


def remove(path: str) -> None:
    """Remove a file that does no harm if it stays."""
    try:
        os.unlink(path)
    except OSError:
        return


def names(folder: str) -> list[str]:
    """The entries of a folder; none if it cannot be read now."""
    try:
        return os.listdir(folder)
    except OSError:
        return []
