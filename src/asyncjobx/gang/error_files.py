"""The file in which a failing replica leaves its traceback, as torchelastic does."""

from __future__ import annotations

import json
import os
import stat

ERROR_FILE_ENV = "TORCHELASTIC_ERROR_FILE"
"""The variable that names the file. A role's own value is respected."""
MAX_ERROR_BYTES = 256 * 1024
"""How much of the file is read. Give it to `shorten_error`."""
_MAX_KEPT = 32_000  # characters; the text goes into the app's record, and so into every listing


def read_error_file(path: str) -> tuple[str, float]:
    """The text for `structured_error_msg` and the time of writing; empty if there is no file."""
    try:
        # The job may have put a pipe there, which must not make its supervisor wait.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            data = file.read(MAX_ERROR_BYTES) if stat.S_ISREG(info.st_mode) else b""
    except (OSError, ValueError):
        return "", 0.0
    return shorten_error(data), info.st_mtime


def shorten_error(data: bytes) -> str:
    """An error file's text. A long one loses its middle, and JSON stays JSON."""
    text = data[:MAX_ERROR_BYTES].decode(errors="replace").strip()
    if len(text) <= _MAX_KEPT:
        return text
    try:
        shorter = json.dumps(_cut_texts(json.loads(text)), ensure_ascii=False)
    except (ValueError, RecursionError):
        shorter = text
    return _cut(shorter, _MAX_KEPT)


def _cut_texts(value: object) -> object:
    if isinstance(value, dict):
        return {key: _cut_texts(item) for key, item in value.items()}
    return _cut(value, _MAX_KEPT // 3) if isinstance(value, str) else value


def _cut(text: str, length: int) -> str:
    """A traceback's first lines say where it began, and its last ones what was raised."""
    half = length // 2 - 4
    return text if len(text) <= length else f"{text[:half]}\n[...]\n{text[-half:]}"
