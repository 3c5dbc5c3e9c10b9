"""The record of a command's unfinished sweep, by which a restarted launcher finds its trials.

It is a journal of JSON lines: a `Header`, and then `Entry`s, of which each trial's last counts.
Its launcher holds a lock on it, and removes it when the sweep is over.
"""

import fcntl
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO, Any, TypeVar

from asyncjobx import HomeError

_FORMAT = 1


@dataclass
class Header:
    id: str
    folder: str
    """The sweep dir."""
    times: str
    config: str
    sources: dict[str, str]
    format: int = _FORMAT


@dataclass
class Entry:
    num: int
    key: str
    """Its key in `Runner.map`."""
    overrides: str
    config: str
    """This and `overrides` are digests: the values may be secret."""
    sweep_dir: str
    subdir: str
    collected: str | None = None
    """The uid of the run whose outputs are in the sweep dir."""

    @property
    def folder(self) -> Path:
        return Path(self.sweep_dir, self.subdir)


class Record:
    """Without the lock it lives in memory only."""

    def __init__(self, path: Path) -> None:
        self.header: Header | None = None
        self.entries: dict[int, Entry] = {}
        self._path = path
        self._file: IO[bytes] | None = None

    def open(self) -> bool:
        """Take the lock, and read or restore the record. False if another launcher has it."""
        while self._file is None:
            file = open(self._path, "a+b")  # noqa: SIM115
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                return False
            if not os.fstat(file.fileno()).st_nlink:  # its launcher has just finished
                file.close()
                continue
            self._file = file
            if self.header:
                self.begin(self.header, *self.entries.values())
            else:
                self._read(file)
        return True

    def begin(self, header: Header, *entries: Entry) -> None:
        self.header, self.entries = header, {}
        if self._file:
            self._file.truncate(0)
        self._append(header)
        self.save(*entries)

    def save(self, *entries: Entry) -> None:
        self.entries |= {entry.num: entry for entry in entries}
        self._append(*entries)

    def close(self, *, finished: bool) -> None:
        file, self._file = self._file, None
        if file:
            with file:
                if finished:
                    self._path.unlink(missing_ok=True)

    def _append(self, *lines: Header | Entry) -> None:
        if self._file:
            # The newline in front keeps a torn line from swallowing the next.
            self._file.write("".join(f"\n{json.dumps(asdict(line))}" for line in lines).encode())
            self._file.flush()

    def _read(self, file: IO[bytes]) -> None:
        file.seek(0)
        for line in file:
            with suppress(ValueError, TypeError):  # a torn line
                values = json.loads(line)
                if values.get("format", _FORMAT) > _FORMAT:
                    raise HomeError(f"a newer release wrote {self._path}; upgrade asyncjobx-hydra")
                if "format" in values:
                    self.header = _build(Header, values)
                else:
                    self.entries[values["num"]] = _build(Entry, values)


T = TypeVar("T", Header, Entry)


def _build(kind: type[T], values: dict[str, Any]) -> T:
    """A later release may add keys without a new format."""
    return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})
