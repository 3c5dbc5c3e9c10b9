"""Promise 4: each log line arrives once."""

from __future__ import annotations

import pytest

from asyncjobx import LogLine, Stream
from asyncjobx.testing.checks.common import texts_of
from asyncjobx.testing.subject import Bench


class LogChecks:
    async def test_lines_arrive_once_and_resume_from_a_cursor(self, bench: Bench) -> None:
        script = "i=0; while [ $i -lt 2000 ]; do echo out $i; i=$((i+1)); done; echo err 0 >&2"
        outcome = await bench.run(bench.app(script))
        handle, numbers = outcome.status.handle, [str(n) for n in range(2000)]
        assert (outcome.said("out"), outcome.said("err")) == (numbers, ["0"])
        labels = {(line.text[:4], line.stream) for line in outcome.lines}
        assert not labels & {("out ", Stream.STDERR), ("err ", Stream.STDOUT)}

        async with bench.deadline(), bench.runner.logs(handle, regex="^out ") as lines:
            head = [await anext(lines) for _ in range(777)]
            cursor = lines.cursor
        async with bench.deadline(), bench.stranger() as stranger:
            async with stranger.logs(handle, regex="^out ", cursor=cursor) as lines:
                rest = [line async for line in lines]
            async with stranger.logs(handle, regex="^out ", last=3) as lines:
                tail = [line async for line in lines]
        assert texts_of(head + rest) == [f"out {n}" for n in numbers]
        assert texts_of(tail) == ["out 1997", "out 1998", "out 1999"]

    async def test_an_unfinished_last_line_arrives(self, bench: Bench) -> None:
        outcome = await bench.run(bench.app("printf '%s words' last"))
        assert sum("last words" in text for text in outcome.texts) == 1

    async def test_lines_arrive_once_across_broken_streams(self, bench: Bench) -> None:
        if bench.subject.cut_streams is None:
            pytest.skip("the subject cannot cut streams")
        script = "i=0; while [ $i -lt 60 ]; do echo out $i; sleep 0.05; i=$((i+1)); done"
        handle, texts = await bench.submit(bench.app(script)), []
        async with bench.deadline(), bench.runner.logs(handle, follow=True, regex="^out ") as lines:
            async for line in lines:
                texts += texts_of([line])
                if isinstance(line, LogLine) and line.text in ("out 2", "out 30"):
                    await bench.subject.cut_streams()
        assert texts == [f"out {n}" for n in range(60)]
