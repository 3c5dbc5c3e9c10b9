"""Splits a job's log into the replicas' streams, without I/O. `driver.formats` has the format."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter

from asyncjobx import BackendUnavailableError
from asyncjobx_ray.driver.formats import HEADING

_FRAME = re.compile(rb"([!-~]+\[\d+\]#\d+ (?:out|err|end))([|+]) (.*)")
_ESCAPED = re.compile(rb"(?:[^\\]++|\\[\\tr]|\\x[0-9a-f]{2})*+")
_OPENING = re.compile(r'\s*\{\s*"logs"\s*:\s*"')
_JSON_TEXT = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
_MAX_FRAME = 1024 * 1024  # the driver never writes a longer line


class Demultiplexer:
    """Reads a log from its beginning, cut anywhere, and keeps what one run's replicas wrote."""

    def __init__(self, run: int) -> None:
        self._heading = b"%s%d" % (HEADING, run)
        self._inside = False
        self._rest = b""
        self._sizes: Counter[str] = Counter()

    def feed(self, text: str) -> list[tuple[str, int, bytes]]:
        """Each source that has grown, with an offset and the bytes there.

        An attempt's ending is a source too, `NAME end`, and comes after the attempt's output.
        """
        *lines, rest = (self._rest + text.encode(errors="replace")).split(b"\n")
        self._rest = rest if len(rest) <= _MAX_FRAME else b" "
        parts: dict[bytes, list[bytes]] = {}
        for line in lines:
            if line.startswith(HEADING):
                self._inside = line == self._heading
            elif self._inside and (frame := _FRAME.fullmatch(line)):
                source, mark, data = frame.groups()
                if b"\\" in data and _ESCAPED.fullmatch(data):
                    data = data.decode("unicode_escape").encode("latin-1")
                parts.setdefault(source, []).append(data + b"\n" if mark == b"|" else data)
        grown = []
        for source in sorted(parts, key=lambda source: source.endswith(b"end")):
            key, data = source.decode(), b"".join(parts[source])
            grown.append((key, self._sizes[key], data))
            self._sizes[key] += len(data)
        return grown


class LogReply:
    """Decodes `{"logs": "..."}` piece by piece, so that a long log is never held whole."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""
        self._opened = self._closed = False

    def feed(self, data: bytes) -> str:
        if self._closed:
            return ""
        text = self._rest + self._decoder.decode(data)
        if not self._opened and (opening := _OPENING.match(text)):
            self._opened, text = True, text[opening.end() :]
        whole = _JSON_TEXT.match(text) if self._opened else None
        end = whole.end() if whole else 0
        self._rest = text[end:]
        self._closed = self._opened and self._rest.startswith('"')
        if not self._closed and len(self._rest) > 100:
            self.finish()
        try:
            return str(json.loads(f'"{text[:end]}"'))
        except ValueError:
            raise BackendUnavailableError("Ray's reply is not a log") from None

    def finish(self) -> None:
        if not self._closed:
            raise BackendUnavailableError("Ray's reply is not a whole log")
