"""Views for programs. A batch of lines is one join and one write, which is what makes them fast."""

from __future__ import annotations

import json
from json.encoder import encode_basestring_ascii
from typing import TextIO

from asyncjobx.cli.output import report, warn
from asyncjobx.cli.selection import app_id
from asyncjobx.cli.views.base import View, is_last, source_name, state_text
from asyncjobx.model.events import LogLine, Notice
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.logs.lines import Lines


class PlainView(View):
    """`ID/ROLE/REPLICA TEXT` and `ID STATE`, with the text as the job wrote it."""

    def __init__(self, out: TextIO, *, ids: bool) -> None:
        super().__init__()
        self._out = out
        self._ids = ids

    def lines(self, lines: Lines) -> None:
        parts = (app_id(lines.handle) if self._ids else "", source_name(lines.source))
        label = "/".join(filter(None, parts))
        prefix = label and f"{label} "
        self._write(prefix + f"\n{prefix}".join(lines.texts) + "\n")

    def status(self, status: AppStatus, *, is_news: bool) -> None:
        if is_news:
            self._write(f"{app_id(status.handle)} {state_text(status)}\n")

    def notice(self, notice: Notice) -> None:
        if text := self.notice_text(notice):
            (report if is_last(notice) else warn)(text)

    def _write(self, text: str) -> None:
        self._out.write(text)
        self._out.flush()


class RawView(PlainView):
    """The log itself, line ends and all. An unfinished line is ended before another log's."""

    _unfinished: tuple[str, str] | None = None

    def lines(self, lines: Lines) -> None:
        log = lines.handle, lines.source.key
        if self._unfinished not in (None, log):
            self._write("\n")
        if lines.ends is None:
            self._write("\n".join(lines.texts) + "\n")
        else:
            self._write("".join(map(str.__add__, lines.texts, lines.ends)))
        self._unfinished = log if lines.ends and not lines.ends[-1] else None


class JsonView(PlainView):
    """One object a line."""

    def lines(self, lines: Lines) -> None:
        first = next(lines.objects())
        if first.time or lines.ends:
            self._write("".join(f"{_as_json(line, line.text)}\n" for line in lines.objects()))
        else:  # the lines differ only in their text, which comes last
            head = _as_json(first, "").removesuffix('""}')
            texts = map(encode_basestring_ascii, lines.texts)
            self._write(head + f"}}\n{head}".join(texts) + "}\n")

    def status(self, status: AppStatus, *, is_news: bool) -> None:
        self._write(json.dumps({"type": "status", **status.to_json()}, default=str) + "\n")

    def notice(self, notice: Notice) -> None:
        fields = {"handle": notice.handle, "kind": notice.kind, "message": notice.message}
        self._write(json.dumps({"type": "notice", **fields}) + "\n")
        super().notice(notice)


def _as_json(line: LogLine, text: str) -> str:
    return json.dumps(
        {
            "type": "log",
            "handle": line.handle,
            "role": line.role,
            "replica": line.replica,
            "attempt": line.attempt,
            "stream": line.stream,
            "time": line.time and line.time.isoformat(),
            "end": line.end,
            "text": text,
        }
    )
