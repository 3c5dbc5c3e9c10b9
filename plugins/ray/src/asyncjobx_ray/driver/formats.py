r"""What the driver leaves for its readers: a report in the job's metadata, and the job's log.

Ray keeps one log per job, reads it as text, and appends to it when an id is used again. So each
run opens with a heading, and output is escaped to ASCII behind the name of its source:

    asyncjobx 1 run 1798200000000       the job's start_time
    worker[0]#1 out| a whole line       replica 0, attempt 1
    worker[0]#1 err+ 50%\r              no newline followed
    worker[0]#1 end|                    both streams are whole
"""

from __future__ import annotations

from urllib.parse import quote

FORMAT = 1
"""The version of everything that we keep in a job's metadata."""
REPORT_KEY = "asyncjobx/report"
HEADING = b"asyncjobx 1 run "
HEARTBEAT = 30  # seconds between the empty lines that the driver adds to the log


def attempt_name(role: str, replica: int, attempt: int) -> str:
    return f"{quote(role, safe='')}[{replica}]#{attempt}"


def heading(run: int) -> bytes:
    return b"\n%s%d\n" % (HEADING, run)


def output(name: str, stream: str, data: bytes) -> bytes:
    source = f"{name} {stream}".encode()
    *lines, rest = (line.encode("unicode_escape") for line in data.decode("latin-1").split("\n"))
    whole = b"".join(b"%s| %s\n" % (source, line) for line in lines)
    return whole + (b"%s+ %s\n" % (source, rest) if rest else b"")


def ending(name: str) -> bytes:
    return f"{name} end| \n".encode()
