"""Packs the files of many trials into one, so that a trial costs little until it starts. No I/O.

A pack is bash. Its first line holds the text that all trials' files end with. Then each trial has
a line, its ROW, with the rest of its files. `read_pack` in packs.sh runs those two lines.

The folder of a packed trial holds only `state/app`, with a second line in place of other records:

    packed FOLDER/INDEX ROW FINGERPRINT [SOURCE]

Its first line has format 2, as a reader of format 1 would not find the task and take it for lost.
"""

from __future__ import annotations

import bisect
import os
import shlex
from collections.abc import Mapping, Sequence

from asyncjobx_hpc.storage.records import FORMAT, PACKED_FORMAT

Files = Mapping[str, str]


def split_files(files: Files, task: str, row: int) -> tuple[str, Files, Files]:
    """An array task's two lines of `state/app`, its other records, and the files to pack."""
    rest = dict(files)
    app, fingerprint = rest.pop("state/app"), rest.pop("fingerprint").strip()
    app = app.replace(f'"format":{FORMAT}', f'"format":{PACKED_FORMAT}', 1)
    source = rest.pop("state/source", "").strip()
    # Of the other records, only `awaits` has any text yet.
    records = {path: text for path, text in rest.items() if path.startswith("state/") and text}
    packed = {path: text for path, text in rest.items() if not path.startswith("state/")}
    return f"{app}packed {task} {row} {fingerprint} {source}\n", records, packed


def pack(rows: Sequence[Files]) -> bytes:
    endings = _shared_endings(rows)
    words = {path: f'"${{endings[{number}]}}"' for number, path in enumerate(endings)}
    lines = [f"endings=({shlex.join(endings.values())})"]
    for files in rows:
        calls = (
            f"$put {shlex.quote(path)} "
            f"{shlex.quote(files[path].removesuffix(endings.get(path, '')))}{words.get(path, '')}"
            for path in sorted(files, key="batch.sh".__eq__)  # see `unpack` in packs.sh
        )
        lines.append(" && ".join(calls))
    # Text with a line feed is always in single quotes.
    return os.fsencode("".join(line.replace("\n", r"'$'\n''") + "\n" for line in lines))


def _shared_endings(rows: Sequence[Files]) -> dict[str, str]:
    """By path, the text that all files with that path end with."""
    endings: dict[str, str] = {}
    for files in rows:
        for path, text in files.items():
            if not text.endswith(ending := endings.setdefault(path, text)):
                endings[path] = _shortened(ending, text)
    return endings


def _shortened(ending: str, text: str) -> str:
    """The longest end of `ending` that `text` ends with."""
    starts = range(len(ending))
    return ending[bisect.bisect_left(starts, True, key=lambda n: text.endswith(ending[n:])) :]
