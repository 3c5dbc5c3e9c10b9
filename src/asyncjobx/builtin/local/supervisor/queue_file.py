"""The file in which a host's supervisors keep their queue. Each reads only what is new in it."""

from __future__ import annotations

import errno
import fcntl
import os

from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import Record
from asyncjobx.builtin.local.supervisor.allocation import Ledger

_SLACK = 1000  # outdated records that are not worth a rewrite
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class QueueFile:
    """Inside a `with` block the file is locked, and `ledger` is up to date.

    The lock is `lockf`'s, which ends with this process. A forked relay could keep `flock`'s alive.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.ledger = Ledger()
        """It is another object once the file has been replaced."""
        self._descriptor = -1
        self._offset = 0

    def __enter__(self) -> None:
        while True:
            if self._descriptor < 0:
                folder = os.path.dirname(self.path)
                if os.path.isdir(os.path.dirname(folder)):  # a home that was removed stays so
                    os.makedirs(folder, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
                self.ledger, self._offset = Ledger(), 0
            try:
                self._lock(fcntl.LOCK_EX)
                if self._is_current():
                    return self._read()
            except OSError:
                self._close()
                raise
            self._close()

    def __exit__(self, *_: object) -> None:
        if self._descriptor >= 0:
            self._lock(fcntl.LOCK_UN)

    def append(self, records: list[Record]) -> None:
        """The ledger gets just what the file has, also where a full disk lets in only a part."""
        if not records:
            return
        try:
            end = self._offset + _write(self._descriptor, records)
        except OSError:
            self._read()
            raise
        if os.lseek(self._descriptor, 0, os.SEEK_CUR) == end:
            self._offset = end
            self._apply(records)
        else:  # without locks, another supervisor may have written too
            self._read()

    def compact(self) -> None:
        """Remove the file if it is empty, or rewrite it if it is mostly history. Call this last."""
        if not self.ledger.tickets:
            os.unlink(self.path)
        elif self.ledger.records > 4 * len(self.ledger.tickets) + _SLACK:
            try:
                with open(
                    os.open(f"{self.path}.new", os.O_WRONLY | os.O_CREAT, 0o600), "wb"
                ) as new:
                    new.truncate()
                    _write(new.fileno(), self.ledger.snapshot())
                os.rename(f"{self.path}.new", self.path)
            except OSError:
                return  # the long file is as good

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False

    def _read(self) -> None:
        size = os.fstat(self._descriptor).st_size
        if size > self._offset:
            data = os.pread(self._descriptor, size - self._offset, self._offset)
            self._offset += len(data)
            self._apply(journal.decode(data))

    def _apply(self, records: list[Record]) -> None:
        for record in records:
            try:
                self.ledger.apply(record)
            except journal.MALFORMED:
                continue

    def _lock(self, operation: int) -> None:
        try:
            fcntl.lockf(self._descriptor, operation)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


def _write(descriptor: int, records: list[Record]) -> int:
    rest = data = b"\n" + b"".join(map(journal.encode, records))  # the newline ends a torn record
    while rest:
        rest = rest[os.write(descriptor, rest) :]
    return len(data)
