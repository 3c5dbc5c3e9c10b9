"""Sorts a sweep's trials into job arrays, and writes calls to claims.sh and sending.sh. No I/O."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncjobx.plugins import Group, Submission
from asyncjobx_hpc.scripts.rendering import file_writes, secret_writes, send_function, snapshots_of
from asyncjobx_hpc.slurm import packs
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.transport.shells import Result

_LOG_FLAGS = {
    "--output=batch.log": "--output=%a/batch.log",
    "--error=batch.log": "--error=%a/batch.log",
}
_DEPENDENCY = "--dependency="
_REPORT = re.compile(rb"\0([!-~]+) (\d{1,9}) ([^\0]*)\0")


@dataclass
class Trial:
    submission: Submission[Any]
    command: Sequence[str]
    files: dict[str, str]


class _Unit(NamedTuple):
    """What one `sbatch` sends. `folder` is the array's, and empty for an ordinary job."""

    command: Sequence[str]
    members: Sequence[Trial]
    folder: str
    first_row: int


def max_array_size(config: str) -> int:
    """From the output of `scontrol show config`. It is 0 where arrays are turned off."""
    size = re.search(r"^MaxArraySize *= *(\d{1,18})", config, re.MULTILINE)
    tasks = re.search(r"\bmax_array_tasks=(\d{1,18})", config)
    return min(int(size[1]) if size else 0, int(tasks[1]) if tasks else sys.maxsize)


def survey_script(trials: Sequence[Trial], group: str) -> str:
    return f"survey {group} {_words(trials)}"


class Sending:
    """The request that claims the trials' folders and submits their jobs."""

    def __init__(self, trials: Sequence[Trial], group: Group, size: int, inputs: Inputs) -> None:
        """`size` is that of the largest array."""
        self._group = group
        self._units: list[_Unit] = []
        self._tables = ["declare -A queued=() own_files=() secret_files=()"]
        rows: list[packs.Files] = []
        records = []
        for command, members in _units(trials, group.name, size):
            folder = f"{group.name}.{os.urandom(6).hex()}" if len(members) > 1 else ""
            self._units.append(_Unit(command, members, folder, len(rows)))
            for index, trial in enumerate(members):
                if folder:
                    task = f"{folder}/{index}"
                    app, own, packed = packs.split_files(trial.files, task, len(rows))
                else:  # `claim_job` writes all of its files from the pack at once
                    app, own, packed = "", {}, trial.files
                records.append(app.replace("\\", "\\\\").replace("\n", "\\n") + "\n")
                rows.append(packed)
                self._tables += _table_entries(trial.submission, own, inputs)
        self.files = {".pack": packs.pack(rows), ".records": "".join(records).encode()}
        """What `receive` writes: see sending.sh."""

    def script(self, carrier: Inputs, patterns: Sequence[str]) -> str:
        """`carrier` brings `files`. `patterns` are those that `send_trials` takes."""
        writes = " && ".join(carrier.write(data, path) for path, data in self.files.items())
        lines = [
            "unset queued own_files secret_files",
            *self._tables,
            f"receive() {{ {writes}; }}",
            f"open_group {self._group.name} {min(self._group.limit or 0, 10**9)}",
            "open_drafts",
        ]
        for command, members, folder, first in self._units:
            # Slurm heeds only the last of these flags, so the script merges this with its own.
            after = [w.removeprefix(_DEPENDENCY) for w in command if w.startswith(_DEPENDENCY)]
            sbatch = [word for word in command if not word.startswith(_DEPENDENCY)]
            arguments = shlex.join([folder, str(first), "".join(after), *patterns])
            lines += [
                send_function((trial.submission for trial in members), sbatch),
                f"send_trials {arguments} {_words(members)}",
            ]
        return "\n".join(lines)


def read_reports(result: Result, trials: Sequence[Trial], otherwise: int) -> dict[str, Result]:
    """By id. A trial that the script did not get to has the code `otherwise`."""
    reports = {i.decode(): Result(int(c), text) for i, c, text in _REPORT.findall(result.output)}
    rest = Result(otherwise, _REPORT.sub(b"", result.output).strip(b"."))
    return {t.submission.app_id: reports.get(t.submission.app_id, rest) for t in trials}


def _units(
    trials: Sequence[Trial], group: str, size: int
) -> Iterator[tuple[Sequence[str], Sequence[Trial]]]:
    """The command of each `sbatch`, with its trials. A trial that is alone is an ordinary job."""
    alike: dict[tuple[str, ...] | str, list[Trial]] = {}
    for trial in trials:
        command = _array_command(trial, group) if size > 1 else None
        alike.setdefault(command or trial.submission.app_id, []).append(trial)
    step = max(size, 1)
    for key, members in alike.items():
        for start in range(0, len(members), step):
            part = members[start : start + step]
            yield key if len(part) > 1 else part[0].command, part


def _array_command(trial: Trial, group: str) -> tuple[str, ...] | None:
    """None for a heterogeneous job, and for a request that was edited beyond recognition."""
    if trial.files["state/batch"]:  # a dependency has failed, so it only gets a folder
        return None
    changes = {**_LOG_FLAGS, f"--job-name={trial.submission.app_id}": f"--job-name={group}"}
    if ":" in trial.command or changes.keys() - trial.command:
        return None
    if "\n#SBATCH" in trial.files.get("batch.sh", ""):
        return None
    return tuple(changes.get(word, word) for word in trial.command)


def _words(trials: Sequence[Trial]) -> str:
    """Each as a TRIAL in claims.sh."""
    return shlex.join(
        f"{s.app_id}/{s.fingerprint}/{s.uid}/{' '.join(snapshots_of(s))}"
        for s in (trial.submission for trial in trials)
    )


def _table_entries(submission: Submission[Any], files: packs.Files, inputs: Inputs) -> list[str]:
    entries = {}
    if files or submission.inputs:
        entries["own_files"] = f"{inputs.writes(submission)} && {file_writes(files) or ':'}"
    if submission.secret_values:
        entries["secret_files"] = f"(umask 077; {secret_writes(submission)})"
    return [f"{table}[{submission.uid}]={shlex.quote(code)}" for table, code in entries.items()]
