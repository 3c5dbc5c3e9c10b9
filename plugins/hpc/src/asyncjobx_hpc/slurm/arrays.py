"""Sorts a sweep's trials into job arrays, and writes calls to claims.sh and arrays.sh. No I/O."""

from __future__ import annotations

import bisect
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from asyncjobx.plugins import Submission
from asyncjobx_hpc.scripts.rendering import hide_secrets, secret_writes, snapshots_of
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.transport.shells import Result

_LOG_FLAGS = {
    "--output=batch.log": "--output=%a/batch.log",
    "--error=batch.log": "--error=%a/batch.log",
}
_DEPENDENCY = "--dependency="
_LONG_ENDING = 300  # characters: for fewer, opening each file again costs more than it saves
_REPORT = re.compile(rb"\0([!-~]+) (\d{1,9}) ([^\0]*)\0")


@dataclass
class Trial:
    submission: Submission[Any]
    command: Sequence[str]
    files: dict[str, str]


def max_array_size(config: str) -> int:
    """From the output of `scontrol show config`. It is 0 where arrays are turned off."""
    size = re.search(r"^MaxArraySize *= *(\d{1,18})", config, re.MULTILINE)
    tasks = re.search(r"\bmax_array_tasks=(\d{1,18})", config)
    return min(int(size[1]) if size else 0, int(tasks[1]) if tasks else sys.maxsize)


def prepare_script(trials: Sequence[Trial], group: str, inputs: Inputs) -> str:
    """Most of a job's files is the same for all, and the request has that text once."""
    endings = _shared_endings(trials)
    # A function for each trial, as bash would copy one long `case` at every call.
    lines, words = [], [group]
    for trial in trials:
        s, writes = trial.submission, [inputs.writes(trial.submission)]
        for path, text in trial.files.items():
            if (start := text.removesuffix(endings.get(path, ""))) or path not in endings:
                writes.append(f"printf %s {shlex.quote(start)} >{shlex.quote(path)}")
        lines.append(f"write_files_{s.uid}() {{ {' && '.join(writes)}; }}")
        words.append("/".join([s.app_id, s.fingerprint, s.uid, " ".join(snapshots_of(s))]))
    appends = "".join(f" && append_to_all {shlex.join(ending)}" for ending in endings.items())
    return "\n".join([*lines, f"write_endings() {{ :{appends}; }}", f"prepare {shlex.join(words)}"])


def send_script(
    trials: Sequence[Trial], group: str, limit: int | None, size: int, patterns: Sequence[str]
) -> str:
    """`size` is that of the largest array. `patterns` are those that `send_trials` takes."""
    lines = [f"open_group {group} {min(limit or 0, 10**9)}"]
    for command, members in _units(trials, group, size):
        submissions = [trial.submission for trial in members]
        # Slurm heeds only the last of these flags, so the script merges this with its own.
        after = "".join(w.removeprefix(_DEPENDENCY) for w in command if w.startswith(_DEPENDENCY))
        program, *flags = (word for word in command if not word.startswith(_DEPENDENCY))
        folder = f"{group}.{os.urandom(6).hex()}" if len(members) > 1 else ""
        runs = [f"{s.app_id}/{s.fingerprint}/{s.uid}" for s in submissions]
        lines += [
            *map(_secrets_function, submissions),
            f"send() {{ {hide_secrets(submissions)}"
            f'exec {shlex.quote(program)} "$@" {shlex.join(flags)}; }}',
            f"send_trials {shlex.join([folder, after, *patterns, *runs])}",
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
    changes = {**_LOG_FLAGS, f"--job-name={trial.submission.app_id}": f"--job-name={group}"}
    if ":" in trial.command or changes.keys() - trial.command:
        return None
    if "\n#SBATCH" in trial.files.get("batch.sh", ""):
        return None
    return tuple(changes.get(word, word) for word in trial.command)


def _secrets_function(submission: Submission[Any]) -> str:
    body = f"(umask 077; {secret_writes(submission)})" if submission.secret_values else "{ :; }"
    return f"write_secrets_{submission.uid}() {body}"


def _shared_endings(trials: Sequence[Trial]) -> dict[str, str]:
    """By path, the text that all trials' files end with, where it is whole or long."""
    endings = {}
    for path, ending in trials[0].files.items():
        texts = [trial.files[path] for trial in trials if path in trial.files]
        for text in texts:
            ending = ending if text.endswith(ending) else _shortened(ending, text)
        is_worthwhile = len(ending) >= _LONG_ENDING or all(text == ending for text in texts)
        if is_worthwhile and len(texts) == len(trials):
            endings[path] = ending
    return endings


def _shortened(ending: str, text: str) -> str:
    """The longest end of `ending` that `text` ends with."""
    starts = range(len(ending))
    return ending[bisect.bisect_left(starts, True, key=lambda n: text.endswith(ending[n:])) :]
