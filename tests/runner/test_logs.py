import asyncio
import contextlib
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx import (
    BackendUnavailableError,
    InvalidCursorError,
    LogLine,
    Notice,
    StatusChange,
    UsageError,
)
from asyncjobx.plugins import LogChunk
from asyncjobx.runner.logs import source_reader, splitter
from asyncjobx.runner.logs.cursors import Cursor, decode_cursor, encode_cursor
from asyncjobx.testing import FakeScheduler

SECOND = 1_000_000_000


@pytest.fixture(params=["by offset", "by time"])
def fake(request):
    return FakeScheduler(timestamps=request.param == "by time")


@pytest.fixture
async def job(runner, fake, app):
    app.roles[0].num_replicas = 2
    job = fake[await runner.submit(app)]
    job.handle = job.submission.handle
    return job


async def read(runner, job, **query):
    async with runner.logs(job.handle, **query) as lines:
        return [item.text if isinstance(item, LogLine) else item async for item in lines]


async def test_text_is_the_same_however_it_was_written(runner, job):
    async with runner.logs(job.handle, follow=True) as lines:
        for part in [b"a\nb", b"\n1%\r", b"2%\r", b"\n\xe2\x98", b"\x83 \xff\n", b"end"]:
            job.write(part)
            await runner.status(job.handle)
        job.finish()
        followed = [line async for line in lines]
    assert [(line.text, line.end) for line in followed] == [
        *(("a", "\n"), ("b", "\n"), ("1%", "\r"), ("2%", "\r\n"), ("☃ \ufffd", "\n"), ("end", ""))
    ]
    async with runner.logs(job.handle) as lines:
        assert [line async for line in lines] == followed


async def test_an_unfinished_line_waits_while_the_job_runs(runner, job):
    job.write("whole\nhal")
    async with runner.logs(job.handle) as lines:
        assert [line.text async for line in lines] == ["whole"]
    job.write("f\n")
    assert await read(runner, job, cursor=lines.cursor) == ["half"]


async def test_a_dropped_stream_repeats_nothing(runner, fake, job):
    async with runner.logs(job.handle, follow=True) as lines:
        for _ in range(3):
            job.write("same\n", time_ns=5 * SECOND)
        texts = [(await anext(lines)).text for _ in range(3)]
        fake.break_logs()
        for text in ("same", "five", "six"):
            job.write(f"{text}\n", time_ns=5 * SECOND)
        texts += [(await anext(lines)).text for _ in range(3)]
        job.finish()
        assert [line async for line in lines] == []
    assert texts == ["same"] * 4 + ["five", "six"]


async def test_a_cursor_resumes_after_any_line(runner, new_runner, job):
    for replica in range(2):
        job.write(f"{replica}a\n{replica}é\r\n", replica=replica)
        job.write(f"{replica}c\n{replica}d", replica=replica)
    job.finish()
    everything = await read(runner, job)
    assert len(everything) == 8
    async with runner.logs(job.handle) as lines, new_runner(home=False) as other:
        for count in range(9):
            assert await read(other, job, cursor=lines.cursor) == everything[count:]
            await anext(lines, None)
        assert await read(other, job, cursor=lines.cursor) == []
        with pytest.raises(InvalidCursorError, match="another app"):
            other.logs("fake:///other", cursor=lines.cursor)


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(("last", "tail"), [(0, []), (1, ["0b", "1b"])])
async def test_a_cursor_before_the_first_line_is_at_the_tail(runner, job, follow, last, tail):
    for replica in range(2):
        job.write(f"{replica}a\n{replica}b\n", replica=replica)
    async with runner.logs(job.handle, last=last, follow=follow) as lines:
        cursor = lines.cursor
    job.write("new\nnewer\n", replica=1)
    assert await read(runner, job, cursor=cursor) == [*tail, "new", "newer"]


async def test_a_cursor_keeps_last_until_the_tail_is_found(runner, fake, job, monkeypatch):
    async def log_sources(*_):
        raise BackendUnavailableError("down")

    job.write("a\nb\n")
    lines = runner.logs(job.handle, last=1, follow=True)
    cursors = [lines.cursor]
    with monkeypatch.context() as patch:
        patch.setattr(fake._scheduler, "log_sources", log_sources)
        async with lines:
            assert (await anext(lines)).kind == "unavailable"
    for cursor in [*cursors, lines.cursor]:
        async with runner.logs(job.handle, cursor=cursor, last=5) as lines:
            assert [line.text async for line in lines] == ["b"]
        assert await read(runner, job, cursor=lines.cursor) == []


@pytest.mark.parametrize("fake", [FakeScheduler(timestamps=True)])
async def test_a_cursor_keeps_since_for_the_logs_that_gave_no_line(runner, job):
    for second, replica in [(1, 0), (1, 1), (3, 0), (3, 1)]:
        job.write(f"{replica} at {second}\n", replica=replica, time_ns=second * SECOND)
    async with runner.logs(job.handle, since=datetime.fromtimestamp(2, UTC)) as lines:
        assert (await anext(lines)).text == "0 at 3"
    assert await read(runner, job, cursor=lines.cursor) == ["1 at 3"]


async def test_a_timeout_loses_nothing(runner, job):
    texts = []
    async with runner.logs(job.handle, follow=True) as lines:
        for number in range(50):
            job.write(f"{number}\n")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(number % 3 * 0.0001):
                    texts.append((await anext(lines)).text)
        job.finish()
        texts += [line.text async for line in lines]
    assert texts == [str(number) for number in range(50)]


async def test_attempts_come_in_order_and_before_the_final_status(runner, job):
    job.write("first, cut short")
    job.requeue()
    job.write("second\n")
    async with runner.watch([job.handle], logs=True) as events:
        seen = [await anext(events) for _ in range(3)]
        job.requeue()
        job.write("third\n")
        job.finish()
        seen += [event async for event in events]
    assert isinstance(seen[0], StatusChange)
    assert seen[-1].status.is_terminal()
    lines = [(e.attempt, e.text) for e in seen if isinstance(e, LogLine)]
    assert lines == [(0, "first, cut short"), (1, "second"), (2, "third")]
    assert await read(runner, job, last=2) == ["second", "third"]


async def test_selection(runner, job):
    job.write("".join(f"line {n}\n" for n in range(5000)))
    job.write("oops\n", replica=1, stream="stderr")
    assert (
        await read(runner, job, replica=1) == await read(runner, job, streams="stderr") == ["oops"]
    )
    assert await read(runner, job, last=1) == ["line 4999", "oops"]
    assert await read(runner, job, regex=r"e \d$", last=2) == ["line 8", "line 9"]
    async with runner.logs(job.handle, last=0) as lines:
        assert [line async for line in lines] == []
    job.write("new\n")
    assert await read(runner, job, last=5, cursor=lines.cursor) == ["new"]
    for query in [
        {"role": "wroker"},
        {"replica": 2},
        {"regex": "("},
        {"last": -1},
        {"streams": "x"},
    ]:
        with pytest.raises(UsageError):
            await read(runner, job, **query)


async def test_times_select_or_say_that_they_cannot(runner, fake, job):
    for second in (1, 2, 3, 4):
        job.write(f"{second}\n", time_ns=second * SECOND)
    since, until = (datetime.fromtimestamp(second, UTC) for second in (2, 3))
    items = await read(runner, job, since=since, until=until)
    if fake._timestamps:
        assert items == ["2", "3"]
    else:
        assert (items[0].kind, items[1:]) == ("unsupported", ["1", "2", "3", "4"])


async def test_a_stalled_reader_holds_back_the_backend(runner, job):
    for _ in range(400):
        job.write(b"x" * 65535 + b"\n")
    job.finish()
    async with runner.logs(job.handle) as lines:
        await anext(lines)
        for _ in range(20):
            await runner.status(job.handle)
        assert lines._outbox._size < 2 * 1024 * 1024
        assert len([line async for line in lines]) == 399


async def test_a_drain_is_bounded_and_tells_of_the_gap(runner, fake, job, monkeypatch):
    monkeypatch.setattr(source_reader, "DRAIN_TIMEOUT", 0)
    job.write(b"x" * 2_000_000 + b"\n")
    job.write("never read\n")
    job.finish()
    async with runner.watch([job.handle], logs=True) as events:
        await anext(events)
        with fake.outage():
            rest = [event async for event in events]
    assert any(isinstance(event, Notice) and event.kind == "gap" for event in rest)
    assert rest[-1].status.is_terminal()


def split(chunks, position=splitter.START):
    cutter = splitter.LineSplitter(position)
    lines = []
    for block in filter(None, [*(cutter.feed([chunk]) for chunk in chunks), cutter.flush()]):
        texts, ends = block.split()
        positions = map(block.position, block.boundaries()[1:])
        lines += zip(texts, ends or "\n" * len(texts), positions, strict=True)
    return lines


PARTS = st.lists(
    st.sampled_from([b"a", b"bcd", b"\n", b"\r", "☃".encode(), b"\xe2", b"\x98", b"\x83"])
)


@given(
    st.lists(PARTS.map(b"".join), max_size=8),
    st.lists(st.integers(1, 4), min_size=8),
    st.booleans(),
)
def test_the_splitter(parts, times, by_time):
    whole = b"".join(parts)
    chunks = [
        LogChunk(part, time_ns=times[i]) if by_time else LogChunk(part, len(b"".join(parts[:i])))
        for i, part in enumerate(parts)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitter, "MAX_LINE", 8)
        lines = split(chunks)
        assert "".join(text + end for text, end, _ in lines) == whole.decode(errors="replace")
        assert [line[:2] for line in lines] == [line[:2] for line in split([LogChunk(whole, 0)])]
        assert all(len(text) <= 8 for text, _, _ in lines)
        for index, (_, _, position) in enumerate(lines):
            assert split(chunks, position) == lines[index + 1 :]


@given(
    st.text()
    | st.text("eyJhIjpbMSwyXX0").map(lambda body: encode_cursor("a", Cursor({}))[:11] + body)
)
def test_any_cursor_is_read_or_refused(text):
    with contextlib.suppress(InvalidCursorError):
        assert isinstance(decode_cursor("a", text).positions, dict)


def test_a_stored_cursor_still_opens():
    assert decode_cursor("a", "1.e8b7be43.eyJrIjpbMSwyXX0") == Cursor({"k": (1, 2)})
    assert decode_cursor("a", "1.e8b7be43.eyJrIjpbMSwyXX0.1700") == Cursor({"k": (1, 2)}, "1700")
