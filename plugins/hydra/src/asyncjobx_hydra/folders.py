"""Keeps the sweep dir: marks it as the launcher's own, and fills it with what trials wrote."""

import filecmp
import itertools
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asyncjobx_hydra.job import REMOTE_SWEEP_DIR
from asyncjobx_hydra.record import Entry

_OURS = ".asyncjobx-sweeps"
_SWEEPER_FILE = "multirun.yaml"
_placing = threading.Lock()  # two trials may bring the same file, or the same parent folder


def prepare(sweep_dir: Path, sweep_id: str) -> Path:
    """Make the folder by which a job recognizes the sweep dir, and in which pulls arrive."""
    sweep_dir.mkdir(parents=True, exist_ok=True)
    if _is_unused(sweep_dir):
        # Otherwise each later workspace would take this sweep's checkpoints to the cluster.
        (sweep_dir / ".gitignore").write_text("# Keeps results out of asyncjobx workspaces.\n*\n")
    marker = sweep_dir / _OURS / sweep_id
    marker.mkdir(parents=True, exist_ok=True)
    return marker


def is_prepared(sweep_dir: Path, sweep_id: str) -> bool:
    """False once the sweep dir was removed, even if a sweeper has made it again."""
    return (sweep_dir / _OURS / sweep_id).is_dir()


def redirect(new: Path, old: Path) -> None:
    """Make the sweep dir that Hydra chose at a restart a link to the resumed sweep's.

    A sweeper writes its summary there at the end, so it cannot simply be removed.
    """
    new.mkdir(parents=True, exist_ok=True)  # not every sweeper has made it
    with suppress(OSError):
        if not new.samefile(old) and _is_unused(new):
            shutil.rmtree(new)
            new.symlink_to(os.path.relpath(old.resolve(), new.parent.resolve()))


def place_outputs(pulled: Path, entry: Entry) -> list[Path]:
    """Move what a job wrote to its own sweep dir into ours, and the rest to the trial's folder.

    Returns the paths outside that folder which had another file. That one is now `NAME~2`.
    """
    names = os.listdir(pulled) if pulled.is_dir() else []
    taken: list[Path] = []
    with _placing:
        for name in sorted(names, key=lambda name: name == REMOTE_SWEEP_DIR):
            target = Path(entry.sweep_dir) if name == REMOTE_SWEEP_DIR else entry.folder / name
            taken += _merge(pulled / name, target, entry.folder)
    return taken


def _is_unused(sweep_dir: Path) -> bool:
    return set(os.listdir(sweep_dir)) <= {_SWEEPER_FILE} and not sweep_dir.samefile(".")


def _merge(source: Path, target: Path, own_folder: Path) -> Iterator[Path]:
    """In the trial's own folder a file replaces an earlier one, as if it had been written here."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        for child in source.iterdir():
            yield from _merge(child, target / child.name, own_folder)
        return
    is_shared = target.is_file() and not target.is_relative_to(own_folder)
    if is_shared and not (source.is_file() and filecmp.cmp(source, target, shallow=False)):
        spare = (f"{target}~{number}" for number in itertools.count(2))
        target.rename(next(name for name in spare if not os.path.lexists(name)))
        yield target
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.move(source, target)
