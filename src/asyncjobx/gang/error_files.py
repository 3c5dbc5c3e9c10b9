"""What a failed replica leaves behind: an error file, as torchelastic writes it, or its stderr."""

from __future__ import annotations

import itertools
import json
import os
import re
import stat
from collections.abc import Collection

ERROR_FILE_ENV = "TORCHELASTIC_ERROR_FILE"
"""The variable that names the file. A role's own value is respected."""
MAX_ERROR_BYTES = 256 * 1024
"""How much of the file is read. Give it to `shorten_error`."""
_MAX_KEPT = 32_000  # characters; the text goes into the app's record, and so into every listing
STDERR_TAIL_BYTES = 4000
"""How much of the end of stderr is read. Give it to `error_from_stderr`."""
_MAX_LINE = 300
_MIN_HIDDEN = 4  # hiding `1` or `{` would garble the text, and the gaps would give it away
# These are not compiled here, as most apps never fail.
_COLOURS = r"\x1b\[[0-9;?]*[A-Za-z]"
# A program often logs trouble that it has got over, such as a batch that was too large.
_NO_ERROR = r"^.{0,60}?(\b(WARN|WARNING|INFO|DEBUG)\b|Warning:|warning:|\[[WI][\]\d ])"
_ERROR_LINES = (
    r"^(\[\w+\]: ?)*[\w.]*(Error|Exception)(:|$)",
    r"(?i)^\S.*(not found|no such|denied|out of memory)|^(?=\S).*\b(error|fatal|panic|killed)",
    r"\S",
)


def secret_forms(secrets: Collection[str]) -> list[bytes]:
    """How these values may look in an error, longest first. Each form is within one line."""
    if not secrets:
        return []
    from urllib.parse import quote, quote_plus  # slow to import, and seldom needed

    forms = {line.strip() for value in secrets for line in re.split("[\r\n]", value)}
    for line in [line for line in forms if len(line) >= _MIN_HIDDEN]:
        data = line.encode(errors="surrogateescape")
        forms |= {quote(data), quote(data, safe=""), quote_plus(data)}
        # Whether `repr` escapes a quote depends on the text around the value.
        forms |= {repr(line)[1:-1], repr(f'"{line}')[2:-1], repr(data)[2:-1]}
    forms |= {json.dumps(form, ensure_ascii=a)[1:-1] for form in forms for a in (True, False)}
    encoded = (form.encode(errors="surrogateescape") for form in forms if len(form) >= _MIN_HIDDEN)
    return sorted(encoded, key=lambda form: (-len(form), form))


def hide_secrets(
    data: bytes, secrets: Collection[str], *, cut_start: bool = False, cut_end: bool = False
) -> bytes:
    """What a job wrote, with *** for these values. Where it was cut, a part of one may be left, so
    as much as the longest could fill is dropped from that line."""
    if not (forms := secret_forms(secrets)):
        return data
    data = re.sub(_COLOURS.encode(), b"", data)  # a value may be highlighted in part
    for form in forms:
        data = data.replace(form, b"***")
    lines, longest = data.split(b"\n"), len(forms[0])
    if cut_start:
        lines[0] = lines[0][longest:]
    if cut_end:
        lines[-1] = lines[-1][:-longest]
    return b"\n".join(lines)


def read_error_file(path: str, secrets: Collection[str] = ()) -> tuple[str, float]:
    """The text for `structured_error_msg` and the time of writing; empty if there is no file."""
    try:
        # The job may have put a pipe there, which must not make its supervisor wait.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            data = file.read(MAX_ERROR_BYTES) if stat.S_ISREG(info.st_mode) else b""
    except (OSError, ValueError):
        return "", 0.0
    return shorten_error(data, secrets), info.st_mtime


def read_stderr_tail(path: str, secrets: Collection[str] = ()) -> str:
    """`error_from_stderr` of a log file; empty if there is none."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - STDERR_TAIL_BYTES))
            return error_from_stderr(file.read(STDERR_TAIL_BYTES), secrets)
    except OSError:
        return ""


def error_from_stderr(data: bytes, secrets: Collection[str] = ()) -> str:
    """For `structured_error_msg`, where there is no error file: the end of stderr in that format.

    Its message is the last line that tells of an error, since warnings often follow that line.
    """
    cut = len(data) >= STDERR_TAIL_BYTES
    tail = hide_secrets(data[-STDERR_TAIL_BYTES:], secrets, cut_start=cut)
    text = re.sub(_COLOURS, "", tail.decode(errors="replace"))
    # A progress bar redraws its line after each carriage return.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n")]
    if cut and len(lines) > 1:
        del lines[0]
    last = lines[::-1][:10]
    serious = [line for line in last if not re.search(_NO_ERROR, line)]
    errors = (line for pattern in _ERROR_LINES for line in serious if re.search(pattern, line))
    found = itertools.chain(errors, filter(str.strip, last))
    if not (message := next(found, "").strip()[:_MAX_LINE]):
        return ""
    report = {"message": message, "extraInfo": {"py_callstack": "\n".join(lines[-30:])}}
    return json.dumps({"message": report}, ensure_ascii=False)


def error_line(error: str) -> str:
    """The first line of the message in an error file's text."""
    try:
        message = json.loads(error)
        while isinstance(message, dict):
            message = message["message"]
    except (ValueError, LookupError, RecursionError):
        message = error
    return str(message).strip().partition("\n")[0][:_MAX_LINE]


def shorten_error(data: bytes, secrets: Collection[str] = ()) -> str:
    """An error file's text. A long one loses its middle, and JSON stays JSON."""
    head = hide_secrets(data[:MAX_ERROR_BYTES], secrets, cut_end=len(data) >= MAX_ERROR_BYTES)
    text = head.decode(errors="replace").strip()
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
