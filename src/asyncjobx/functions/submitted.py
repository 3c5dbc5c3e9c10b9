"""The user's modules as they were at the submit, for a job that starts after an edit.

The input has a line of JSON, with each module's file and digest by its name. The modules' text may
follow, also by name, marshalled and compressed. `job` reads it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import marshal
import os
import zlib

from asyncjobx.functions.sources import SourceFile

_MAX_TEXT = 1 << 20  # every job stores a copy, and an editable library can be far larger


@functools.lru_cache(4)  # so that the calls of a sweep share one object
def pack_modules(*modules: tuple[str, SourceFile]) -> bytes:
    texts, sources = {}, {name: file for name, file in modules if file.path.endswith(".py")}
    with contextlib.suppress(OSError):  # for a module without its text, an edit fails the job
        if sum(os.path.getsize(file.path) for file in sources.values()) <= _MAX_TEXT:
            for name, (path, digest) in sources.items():
                with open(path, "rb") as file:
                    if hashlib.sha256(text := file.read()).hexdigest() == digest:
                        texts[name] = text
    return json.dumps(dict(modules)).encode() + b"\n" + zlib.compress(marshal.dumps(texts))


def without_text(packed: bytes) -> bytes:
    return packed.partition(b"\n")[0]
