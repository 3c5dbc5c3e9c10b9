"""Which job of a TorchX scheduler each of our ids stands for. Every function here blocks.

The scheduler chooses its own id, and only after our handle has been given out. An app's file is
JSON lines, each adding fields to its entry; the first is written before the scheduler is called.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from asyncjobx import HomeError

_FORMAT = 1


@dataclass
class Entry:
    fingerprint: str = ""
    name: str = ""
    roles: dict[str, int] = field(default_factory=dict)
    """The number of replicas, by role."""
    submitted: float | None = None
    job_id: str | None = None
    """None until the scheduler has answered."""
    cancelled: bool = False
    uid: str | None = None
    output_dir: str | None = None

    @property
    def run_uid(self) -> str | None:
        """A job with no stored uid gets one from the scheduler's own id."""
        return self.job_id and (self.uid or hashlib.sha256(self.job_id.encode()).hexdigest()[:16])


class Ledger:
    """Without a folder it keeps the entries in `memory`."""

    def __init__(self, folder: Path | None, memory: dict[str, dict[str, Any]]) -> None:
        self._folder = folder
        self._memory = memory

    def read(self, app_id: str) -> Entry | None:
        found: dict[str, Any] = {}
        if self._folder is None:
            found = self._memory.get(app_id, found)
        else:
            with _home_errors(), contextlib.suppress(FileNotFoundError):
                for line in (self._folder / app_id).read_bytes().splitlines():
                    with contextlib.suppress(ValueError, TypeError):  # torn by a crash
                        found |= json.loads(line)
        if found.get("format", _FORMAT) > _FORMAT:
            raise HomeError(f"a newer release of asyncjobx-torchx recorded {app_id}")
        known = {f.name: found[f.name] for f in fields(Entry) if f.name in found}
        return Entry(**known) if known else None

    def entries(self) -> dict[str, Entry]:
        app_ids = [*self._memory]
        if self._folder:
            with _home_errors():
                app_ids = os.listdir(self._folder) if self._folder.is_dir() else []
        return {app_id: entry for app_id in app_ids if (entry := self.read(app_id))}

    def add(self, app_id: str, **values: object) -> None:
        if self._folder is None:
            self._memory[app_id] = self._memory.get(app_id, {}) | values
            return
        with _home_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(self._folder / app_id, "a") as file:
                file.write(f"\n{json.dumps({'format': _FORMAT, **values})}")

    def remove(self, app_id: str) -> None:
        if self._folder is None:
            self._memory.pop(app_id, None)
            return
        with _home_errors():
            (self._folder / app_id).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self, app_id: str) -> Iterator[None]:
        """Waits while another process is changing this id's entry."""
        with contextlib.ExitStack() as stack:
            while self._folder:
                with _home_errors():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context(open(self._folder / app_id, "a"))
                    fcntl.flock(file, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child has it too
                    if os.fstat(file.fileno()).st_nlink:  # else the lock's holder removed it
                        stack.callback(self._remove_if_empty, app_id, file.fileno())
                        break
            yield

    def _remove_if_empty(self, app_id: str, descriptor: int) -> None:
        info = os.fstat(descriptor)
        if info.st_nlink and not info.st_size:
            self.remove(app_id)


@contextlib.contextmanager
def _home_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HomeError(f"cannot use the record of a TorchX job: {error}") from error
