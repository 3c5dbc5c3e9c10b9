"""Remove the timestamps from a pod's log, wherever its chunks begin and end."""

from __future__ import annotations

from asyncjobx.plugins import LogChunk, parse_time_ns

_LONGEST_STAMP = 36  # with the space that follows it
_LONGEST_ERROR = 500


class StampedLines:
    """A line becomes one chunk, or several if it comes in parts. The line `mark` is left out."""

    def __init__(self, mark: str = "") -> None:
        self.found_mark = False
        self._mark = mark.encode(errors="replace")
        self._first = True
        self._time = 0  # of the current line: 0 before its timestamp, -1 if it has none
        self._start = b""  # the start of a line, too short so far to hold a timestamp or the mark
        self._error_text = b""

    def feed(self, data: bytes) -> list[LogChunk]:
        chunks = []
        data, self._start, at = self._start + data, b"", 0
        while at < len(data):
            end = data.find(b"\n", at) + 1
            if not self._time:
                stamp, space, _ = data[at : at + _LONGEST_STAMP].partition(b" ")
                if space and (time := parse_time_ns(stamp.decode("latin-1")) or 0) > 0:
                    text_at = at + len(stamp) + 1
                    if self._mark and data.startswith(self._mark, text_at):
                        self.found_mark, self._first, at = True, False, end
                        continue
                    if self._mark and self._first and self._mark.startswith(data[text_at:]):
                        self._start = data[at:]
                        break
                    self._time, self._first, at = time, False, text_at
                elif not end and len(data) - at < _LONGEST_STAMP:
                    self._start = data[at:]
                    break
                self._time = self._time or -1
            piece = data[at : end or None]
            if self._time < 0:
                self._error_text = (self._error_text + piece)[:_LONGEST_ERROR]
            elif piece:
                chunks.append(LogChunk(piece, None, self._time))
            at = end or len(data)
            if end:
                self._time = 0
        return chunks

    def error_text(self) -> str:
        """Text without a timestamp: kubelet reports errors in the body of a successful reply."""
        return (self._error_text + self._start).decode(errors="replace").strip()
