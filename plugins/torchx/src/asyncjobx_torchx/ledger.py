"""Which job of a TorchX scheduler each of our ids stands for. Every function here blocks.

The scheduler chooses its own id, and only after our handle has been given out. An app's file is
JSON lines, each adding fields to its entry; the first is written before the scheduler is called.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncjobx import HomeError
from asyncjobx.plugins import JobRecord, dict_at, parse_json

_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    record: JobRecord = field(default_factory=JobRecord)
    submitted: float | None = None
    job_id: str | None = None
    """None until the scheduler has answered."""
    cancelled: bool = False

    @property
    def run_uid(self) -> str | None:
        return self.job_id and self.record.run_uid(self.job_id)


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
                    found |= dict_at(parse_json(line))  # a line may be torn by a crash
        if found.get("format", _FORMAT) > _FORMAT:
            raise HomeError(f"a newer release of asyncjobx-torchx recorded {app_id}")
        own = {key: found[key] for key in ("submitted", "job_id", "cancelled") if key in found}
        return Entry(JobRecord.from_dict(found), **own) if own or "fingerprint" in found else None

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
