"""Linux's inotify on the event loop: one descriptor, however many files are watched."""

from __future__ import annotations

import asyncio
import os
import struct
from collections.abc import Callable
from typing import Any

MODIFY, ATTRIB, MOVED_FROM, CREATE, DELETE = 0x2, 0x4, 0x40, 0x100, 0x200
_OVERFLOW, _REMOVED, _ONCE = 0x4000, 0x8000, 0x80000000
_EVENT = struct.Struct("iIII")

Listener = Callable[[bytes | None], None]
"""Takes the name of the entry that changed; None if events were lost or the watch has ended."""


def load_libc() -> Any:
    """The C library, if it has inotify. Blocks."""
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        libc.inotify_add_watch.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_uint32]
    except (ImportError, OSError, AttributeError):
        return None
    return libc


class NextEvent(asyncio.Future[None]):
    """Cancelling it removes its watch."""

    __slots__ = ("inotify", "watch")
    inotify: Inotify
    watch: int

    def wake(self, name: bytes | None = None) -> None:
        if name is None:  # after an event, the kernel has removed the watch itself
            self.inotify.unwatch(self.watch, self)
        if not self.done():
            self.set_result(None)

    __call__ = wake  # it is its own listener, which saves an object for each quiet log

    def cancel(self, msg: object = None) -> bool:
        self.inotify.unwatch(self.watch, self)
        return super().cancel(msg)


class Inotify:
    def __init__(self, libc: Any) -> None:
        self._libc = libc
        self._descriptor = -1
        self._listeners: dict[int, list[Listener]] = {}

    def watch(self, path: str, mask: int, listener: Listener) -> int | None:
        """None if the path is missing, or the system has no inotify or none to spare."""
        if self._descriptor < 0:
            if self._libc:
                self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor < 0:
                return None
            asyncio.get_running_loop().add_reader(self._descriptor, self._dispatch)
        watch: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
        if watch < 0:
            return None
        self._listeners.setdefault(watch, []).append(listener)
        return watch

    def next_event(self, path: str, mask: int) -> NextEvent | None:
        """The watch fires once, so a job that prints while its reader is busy makes no events."""
        event = NextEvent()
        if (watch := self.watch(path, mask | _ONCE, event)) is None:
            return None
        event.inotify, event.watch = self, watch
        return event

    def unwatch(self, watch: int, listener: Listener) -> None:
        listeners = self._listeners.get(watch, [])
        if listener in listeners:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[watch]
                self._libc.inotify_rm_watch(self._descriptor, watch)

    async def close(self) -> None:
        descriptor, self._descriptor, self._libc = self._descriptor, -1, None
        self._listeners.clear()
        if descriptor >= 0:
            asyncio.get_running_loop().remove_reader(descriptor)
            await asyncio.to_thread(os.close, descriptor)  # the kernel takes milliseconds

    def _dispatch(self) -> None:
        try:
            data, at = os.read(self._descriptor, 32 * 1024), 0
        except BlockingIOError:
            return
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name: bytes | None = None
            if mask & _OVERFLOW:
                listeners = [each for group in self._listeners.values() for each in group]
            elif mask & _REMOVED:
                listeners = self._listeners.pop(watch, [])
            else:
                listeners = self._listeners.get(watch, [])
                name = data[at - length : at].rstrip(b"\0")
            for listener in listeners:
                listener(name)
