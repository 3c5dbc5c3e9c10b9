"""How a scheduler hands over a run's outputs. Choosing, skipping and writing are the Runner's."""

from __future__ import annotations

import abc
import posixpath
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

OUTPUT_ENV = "ASYNCJOBX_OUTPUT_DIR"
"""The variable that holds the run's output folder."""

INPUTS_FOLDER = ".asyncjobx"
"""In the output folder: the app's inputs, and other files of the launcher. A pull leaves it out."""


@dataclass(frozen=True, slots=True)
class OutputFile:
    """A file or a link. `path` is relative to the output folder, or to the workspace's root."""

    path: str
    size: int = 0
    mtime: float | None = None
    """Unix time, as exact as the storage tells it. Without it, every pull copies the file."""
    mode: int = 0o644
    target: str | None = None
    """Where a link points. Links are never followed."""
    ref: Any = field(default=None, compare=False)
    """For the scheduler's own use."""

    @property
    def is_internal(self) -> bool:
        """Whether it is in `INPUTS_FOLDER`, and so none of the job's own outputs."""
        return self.path.startswith(f"{INPUTS_FOLDER}/")


Piece = tuple[OutputFile, bytes]


class Outputs(abc.ABC):
    """The outputs of one run. Trouble with the storage is an `OutputError`."""

    @abc.abstractmethod
    async def list(self) -> Sequence[OutputFile]:
        """What is in the output folder, and then what the job created or changed in its workspace.

        Paths may repeat. Bytecode that Python wrote into the workspace is no output.
        """

    @abc.abstractmethod
    def read(self, files: Sequence[OutputFile]) -> AsyncGenerator[Piece, None]:
        """The content of these files, which are no links: one after another, in pieces.

        An empty file has one empty piece, and a file that is gone has none. A file may have
        changed since it was listed. Tell files apart by `ref`, as `path` may have been renamed.
        """

    @abc.abstractmethod
    async def remove(self) -> None:
        """Remove them all. The run has ended, and may or may not have been deleted."""


def place_outputs(files: Iterable[OutputFile]) -> list[OutputFile]:
    """Return the files, in order, with the paths that `pull` gives them in one folder.

    A name that is taken becomes `NAME~2`.
    """
    is_folder: dict[str, bool] = {}
    placed = []
    for file in files:
        parent = file.path.rpartition("/")[0]
        if is_folder.get(parent) and file.path not in is_folder:  # the usual case, made quick
            is_folder[file.path] = False
            placed.append(file)
            continue
        path, names = "", file.path.split("/")
        for depth, name in enumerate(names, 1):
            folder, number = depth < len(names), 1
            candidate = first = posixpath.join(path, name)
            while candidate in is_folder and not (folder and is_folder[candidate]):
                number += 1
                candidate = f"{first}~{number}"
            path, is_folder[candidate] = candidate, folder
        placed.append(file if path == file.path else replace(file, path=path))
    return placed
