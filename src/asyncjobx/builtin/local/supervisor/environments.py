"""Keeps environments and secrets in a file that only the supervisor and its standby have."""

from __future__ import annotations

import json
import os

from asyncjobx.builtin.local.records.state import Record


class Environments:
    """The file has no name, because environments hold secrets. A key is `[offset, length]`."""

    def __init__(self) -> None:
        self.in_memory = False
        try:
            self._descriptor = _memory_file()
            self.in_memory = True
        except (AttributeError, ImportError, OSError):
            import tempfile

            self._descriptor, path = tempfile.mkstemp()
            os.unlink(path)
        self._size = 0
        self._loaded: dict[int, Record] = {}

    def store(self, environment: Record) -> list[int] | None:
        data = json.dumps(environment).encode()
        try:
            if os.pwrite(self._descriptor, data, self._size) < len(data):
                return None
        except OSError:
            return None
        self._size += len(data)
        return [self._size - len(data), len(data)]

    def load(self, key: list[int] | None) -> Record | None:
        if key is None:
            return None
        offset, length = key
        if offset not in self._loaded:
            self._loaded[offset] = json.loads(os.pread(self._descriptor, length, offset))
        return self._loaded[offset]

    def erase(self, key: list[int]) -> None:
        offset, length = key
        self._loaded.pop(offset, None)
        os.pwrite(self._descriptor, bytes(length), offset)


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("environments")
    import ctypes  # conda's Pythons are built for an old C library, and most run on a newer one

    descriptor: int = ctypes.CDLL(None).memfd_create(b"environments", 0)
    os.set_inheritable(descriptor, False)  # raises if the call has failed
    return descriptor
