import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncjobx import BackendUnavailableError
from asyncjobx.plugins import LogChunk, SharedLogs
from asyncjobx.plugins.kit import shared_logs


class Service(SharedLogs):
    """`records` are (time, log, data), oldest first. It searches from the earliest start."""

    def __init__(self, records, page_size=3, logs_per_search=100):
        super().__init__(logs_per_search=logs_per_search)
        self.records, self.page_size = records, page_size
        self.searches = []
        self.open = asyncio.Event()
        self.open.set()

    def group(self, log, since_ns):
        return log.isupper()

    async def search(self, wanted):
        logs = [log for log, _ in wanted]
        self.searches.append("".join(logs))
        await self.open.wait()
        if "?" in logs and len(logs) > 1:
            raise LookupError
        if "!" in logs:
            raise BackendUnavailableError("down")
        found = [
            (index, LogChunk(data, time_ns=time))
            for time, name, data in self.records
            for index, log in enumerate(logs)
            if name == log and time >= min(since for _, since in wanted)
        ]
        yield []
        for at in range(0, len(found), self.page_size):
            yield found[at : at + self.page_size]

    async def read_last(self, log, since_ns, count):
        return [LogChunk(d, time_ns=t) for t, name, d in self.records if name == log][-count:]

    async def data(self, log, since_ns=0, last=None):
        return [chunk.data async for piece in self.read(log, since_ns, last) for chunk in piece]


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from("abc"), st.integers(0, 3)), max_size=30),
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), min_size=1, max_size=5),
    st.integers(1, 5),
)
def test_each_reader_gets_its_records_once_wherever_searches_are_cut(written, readers, page_size):
    sizes = [b"", b".", b"." * 100_000, b"." * 300_000]
    records = [
        (t, log, b"%d" % n + sizes[size]) for n, (t, log, size) in enumerate(sorted(written))
    ]

    async def read():
        service = Service(records, page_size)
        return await asyncio.gather(*(service.data(*reader) for reader in readers))

    assert asyncio.run(read()) == [
        [data for time, name, data in records if name == log and time >= since]
        for log, since in readers
    ]


async def test_searches_are_shared_within_a_group_up_to_their_size():
    service = Service([], logs_per_search=2)
    await asyncio.gather(*map(service.data, "aXbcY"))
    assert sorted(service.searches) == ["XY", "ab", "c"]


async def test_a_long_log_is_read_as_fast_as_its_reader_takes_it():
    service = Service([(time, "a", b"." * 100_000) for time in range(1, 100)])
    pieces = service.read("a", 0)
    assert len(await anext(pieces)) == 2
    await pieces.aclose()
    assert service.searches == ["a"]


async def test_logs_that_cannot_be_searched_together_fail_or_succeed_alone():
    service = Service([(1, "a", b"x")])
    found, missing, broken = await asyncio.gather(*map(service.data, "a?!"), return_exceptions=True)
    assert (found, missing, type(broken)) == ([b"x"], [], BackendUnavailableError)


@pytest.mark.parametrize(("size", "count"), [(1, 9), (100_000, 2)])
async def test_only_a_long_log_costs_a_call_of_its_own_for_its_last_lines(size, count):
    service = Service([(time, "a", b"." * size) for time in range(1, 10)])
    assert len(await service.data("a", last=2)) == count


async def test_a_reader_that_waits_for_its_turn_gives_signs_of_life(monkeypatch):
    monkeypatch.setattr(shared_logs, "_HEARTBEAT", 0.001)
    service = Service([(1, "a", b"x")])
    service.open.clear()
    pieces = service.read("a", 0)
    assert await anext(pieces) == []
    service.open.set()
    assert [chunk.data async for piece in pieces for chunk in piece] == [b"x"]
