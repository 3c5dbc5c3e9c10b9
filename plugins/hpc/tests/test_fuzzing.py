"""Whatever comes back from a host, only the expected errors come out."""

import asyncio
import contextlib
import struct
from datetime import UTC, datetime
from types import SimpleNamespace

from asyncjobx_hpc.slurm import arrays, replies
from asyncjobx_hpc.ssh.host import wire
from asyncjobx_hpc.transport.shells import Result
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncjobx
from asyncjobx import AppState, AppStatus, UsageError
from asyncjobx.plugins import LogRequest, LogSource, OutputFile

seeded = settings(deadline=None, database=None, derandomize=True)
SPLICES = st.binary(max_size=3) | st.sampled_from(
    [b"null", b"[]", b"{}", b"1e999", b"-1", b"9" * 5000, b"[" * 5000, b"\n", b"\0", b"\xff"]
)
PLAIN = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@st.composite
def damaged(draw, *samples):
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(SPLICES) + data[at + draw(st.integers(0, 6)) :]
    return data


def receive(data):
    async def read():
        (stream := asyncio.StreamReader()).feed_data(data)
        stream.feed_eof()
        return await wire.receive(stream.readexactly)

    return asyncio.run(read())


def framed(text):
    return struct.pack("!II", len(text), 0) + text


STATUS = AppStatus(AppState.FAILED, submit_time=datetime(2026, 1, 1, tzinfo=UTC))
FILES = [OutputFile(f"{n}", n, n / 3, ref=n % 2 and {"a": b"x"}) for n in range(10)]
TEXTS = [
    wire.Message(1, "result", v).encode()[8:]
    for v in (STATUS, UsageError("no"), b"x", {1: 2}, FILES)
]
OF_ANY_TYPE = st.builds(
    '[1,"result",{{"type":"{}","value":{}}}]'.format,
    st.sampled_from(asyncjobx.__all__),
    st.sampled_from(["[]", "null", '["x",{}]', '["x",[1]]']),
).map(str.encode)


@seeded
@given(damaged(*TEXTS) | OF_ANY_TYPE)
def test_a_damaged_frame_is_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert isinstance(receive(framed(text)).call, int)


@settings(seeded, max_examples=settings.default.max_examples // 4)
@given(PLAIN, st.binary())
def test_a_message_arrives_whole(value, data):
    message = wire.Message(7, "item", value, data)
    assert repr(receive(message.encode())) == repr(message)


def test_long_lists_arrive_whole_and_name_their_class_once():
    by_keyword = [LogRequest(app_id="a", source=LogSource("out"))] * 10
    for items in (FILES, [STATUS] * 10, [*FILES, None], by_keyword, [AppState.FAILED] * 10):
        message = wire.Message(7, "item", items)
        assert repr(receive(message.encode())) == repr(message)
    assert wire.Message(7, "item", FILES).encode().count(b"OutputFile") == 1


@seeded
@given(
    damaged(
        b"..\0a 0 12_0\0\0b 1 sbatch: error: no\0",
        b"MaxArraySize = 1001\nSchedulerParameters = max_array_tasks=7",
        b"JOBID|STATE|REASON|NAME|WORK_DIR\n12_0|RUNNING|None|s|/j/.arrays/s.1\n12_[1-5%2]|PENDING||s|/j",
    )
)
def test_replies_about_arrays(data):
    trials = [arrays.Trial(SimpleNamespace(app_id=app_id), [], {}) for app_id in "ab"]
    assert arrays.read_reports(Result(0, data), trials, 9).keys() == {"a", "b"}
    text = data.decode(errors="replace")
    assert arrays.max_array_size(text) >= 0
    for read in (replies.read_squeue, replies.read_sacct):
        assert not any("[" in number for number in read(text) or ())
