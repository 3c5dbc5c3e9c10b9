"""Remove the timestamps from a pod's log, wherever its chunks begin and end."""

from __future__ import annotations

from asyncjobx.plugins import LogChunk, parse_time_ns

_LONGEST_STAMP = 36  # with the space that follows it
_LONGEST_ERROR = 500


class StampedLines:
    """A line becomes one chunk, or several if it comes in parts. `mark` is left out.

    A guard cannot wait for the program to finish a line, so its mark may be the end of one.
    """

    def __init__(self, mark: str = "") -> None:
        self.found_mark = False
        self._mark = mark.encode(errors="replace")
        self._time = 0  # of the current line: 0 before its timestamp, -1 if it has none
        self._start = b""  # what may be the start of a timestamp, or of the mark
        self._error_text = b""

    def feed(self, data: bytes) -> list[LogChunk]:
        chunks = []
        data, self._start, at = self._start + data, b"", 0
        while at < len(data):
            end = data.find(b"\n", at) + 1
            if not self._time:
                stamp, space, _ = data[at : at + _LONGEST_STAMP].partition(b" ")
                if space and (time := parse_time_ns(stamp.decode("latin-1")) or 0) > 0:
                    self._time, at = time, at + len(stamp) + 1
                elif not end and len(data) - at < _LONGEST_STAMP:
                    self._start = data[at:]
                    break
                self._time = self._time or -1
            piece = data[at : end or None]
            if self._time < 0:
                self._error_text = (self._error_text + piece)[:_LONGEST_ERROR]
            elif piece := self._without_mark(piece) if self._mark else piece:
                chunks.append(LogChunk(piece, None, self._time))
            at = end or len(data)
            if end:
                self._time = 0
        return chunks

    def flush(self) -> list[LogChunk]:
        """The end of an unfinished last line, if that was held back as the start of a mark."""
        if self._time <= 0 or not self._start:
            return []
        held, self._start = self._start, b""
        return [LogChunk(held, None, self._time)]

    def _without_mark(self, piece: bytes) -> bytes:
        if piece.endswith(self._mark):
            piece, self._mark, self.found_mark = piece.removesuffix(self._mark), b"", True
        elif not piece.endswith(b"\n"):
            starts = range(max(0, len(piece) - len(self._mark)), len(piece))
            cut = next((at for at in starts if self._mark.startswith(piece[at:])), len(piece))
            piece, self._start = piece[:cut], piece[cut:]
        return piece

    def error_text(self) -> str:
        """Text without a timestamp: kubelet reports errors in the body of a successful reply."""
        unstamped = b"" if self._time > 0 else self._start
        return (self._error_text + unstamped).decode(errors="replace").strip()
