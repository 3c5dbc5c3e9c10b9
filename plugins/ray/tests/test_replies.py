"""The readers of jobs and logs, on what Ray and the driver write and on any damage to that."""

import contextlib
import copy
import json
from collections import defaultdict

import pytest
from asyncjobx_ray import replies, spool
from asyncjobx_ray.driver import formats
from asyncjobx_ray.frames import Demultiplexer, LogReply
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asyncjobx import AppState, AppStatus, AsyncJobXError, BackendUnavailableError

fuzz = settings(
    deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)

# Format 1, as it lies in clusters: later releases have to read these.
APP = {"format": 1, "name": "train", "metadata": {"team": "vision"}}
ERROR = '{"message": "no data"}'
REPORT = {
    "format": 1,
    "started": 1800000001.5,
    "msg": "",
    "ended": True,
    "restarts": 1,
    "failure": {"role": "w", "replica": 1, "code": 3, "error": ERROR},
    "roles": {"w": [["RUNNING", 1, None, "10.0.0.1"], ["FAILED", 1, 3, "10.0.0.2"]]},
}
LOG = (
    "Running entrypoint for job a\n\nasyncjobx 1 run 6\nw[0]#0 out| an earlier job\n"
    "\nasyncjobx 1 run 7\nw[0]#0 out| a\\tb\nRay's own line\nw[0]#0 err+ 50%\\r\nw[0]#0 end| \n"
)
NO_PIP = """runtime_env setup failed.
Traceback (most recent call last):
ray.SubprocessCalledProcessError: Run cmd[9] failed with the following details.
Last 50 lines of stdout:
    python: No module named pip
"""


def job(status="FAILED", app=APP, report=REPORT, **more):
    metadata = {"asyncjobx/app": json.dumps(app), "asyncjobx/report": json.dumps(report)}
    times = {"start_time": 1800000000000, "end_time": 1800000009000}
    facts = {"message": "", "driver_exit_code": 1, "metadata": metadata}
    return {"submission_id": "a", "status": status, **times, **facts, **more}


def read(job):
    return replies.read_status(job, "http://head")


def damaged(data, value):
    """`value` with one of its parts, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 9)) == 9:
        return data.draw(anything)
    value = copy.copy(value)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    if data.draw(st.integers(0, 4)) == 4:
        del value[key]
    else:
        value[key] = damaged(data, value[key])
    return value


def pieces(data, whole):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, len(whole)], strict=True)]


def test_a_failed_job():
    status = read(job())
    assert (status.msg, status.structured_error_msg) == ("w[1] exited with code 3: no data", ERROR)
    assert (status.name, status.metadata, status.num_restarts) == ("train", APP["metadata"], 1)
    assert (status.end_time - status.start_time).total_seconds() == 7.5
    assert [(r.state.name, r.hostname, r.exit_code) for r in status.roles[0].replicas] == [
        ("CANCELLED", "10.0.0.1", None),
        ("FAILED", "10.0.0.2", 3),
    ]


@pytest.mark.parametrize(
    ("reply", "state", "msg"),
    [
        (job("PENDING", report={}, message="installing"), "PENDING", "installing"),
        (job("RUNNING", report={}), "PENDING", "its driver is starting"),
        (job("RUNNING", report={"format": 1, "msg": "no room"}), "PENDING", "no room"),
        (job("RUNNING"), "RUNNING", ""),
        (job("RUNNING", metadata=None), "RUNNING", ""),
        (job("STOPPED"), "CANCELLED", ""),
        (
            job(report={}, driver_exit_code=None, message=NO_PIP),
            "FAILED",
            "Ray could not run the job: runtime_env setup failed. python: No module named pip",
        ),
        (job("NEW_THING"), "UNKNOWN", "Ray says NEW_THING"),
        (
            job(report={}, message="logs:\nTraceback:\nImportError: no ray\n"),
            "FAILED",
            "its driver exited with code 1: ImportError: no ray",
        ),
    ],
)
def test_states(reply, state, msg):
    assert (read(reply).state, read(reply).msg) == (AppState[state], msg)


def ended(msg="", **failure):
    """As the drivers of release 0.1 report it: with no reason."""
    report = {key: value for key, value in REPORT.items() if key != "failure"} | {"msg": msg}
    return job(report=report | ({"failure": REPORT["failure"] | failure} if failure else {}))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (job(), "ERROR"),
        (job("STOPPED"), "CANCELLED"),
        (job(report={}, driver_exit_code=None, message=NO_PIP), "START_FAILED"),
        (ended(error="MemoryError"), "OUT_OF_MEMORY"),
        (ended(cause="cannot start it: no such file"), "START_FAILED"),
        (ended(cause="it had no node within 9 s (placement_timeout)"), "START_FAILED"),
        (ended(cause="its Ray worker or node was lost: it died"), "INTERRUPTED"),
        (ended("not placed within 9 s (placement_timeout): no room"), "START_FAILED"),
        (ended("it reached its time limit of 9 s"), "TIME_LIMIT"),
        (ended(), "LOST"),
    ],
)
def test_a_job_without_a_stored_reason_gets_one(reply, reason):
    assert read(reply).reason.name == reason


@pytest.mark.parametrize("part", ["app", "report"])
def test_a_newer_format_is_an_error_for_that_job(part):
    assert "newer asyncjobx-ray" in str(read(job(**{part: {"format": 2}})))


def test_an_older_format_is_read(monkeypatch):
    expected = read(job())
    monkeypatch.setattr(replies, "FORMAT", formats.FORMAT + 1)
    assert read(job()) == expected
    assert expected.state is AppState.FAILED


@settings(fuzz, max_examples=200)
@given(st.data(), st.sampled_from(["PENDING", "RUNNING", "FAILED"]))
def test_a_damaged_job_gives_a_sound_status_or_our_error(data, state):
    parts = damaged(data, {"app": APP, "report": REPORT})
    parts = parts if isinstance(parts, dict) else {}
    inside = job(state, parts.get("app"), parts.get("report"))
    for reply in (inside, damaged(data, job(state)), damaged(data, job(state, report={}))):
        with contextlib.suppress(BackendUnavailableError):
            for found in replies.read_jobs(json.dumps([reply]).encode()).values():
                status = read(found)
                assert isinstance(status, AppStatus | AsyncJobXError)
                if isinstance(status, AppStatus):
                    assert status.state is not AppState.SUCCEEDED
                    assert isinstance(status.msg, str)
                    assert isinstance(replies.start_ms(status), int)


@fuzz
@given(st.binary() | anything.map(lambda value: json.dumps(value).encode()))
def test_any_body_gives_only_our_errors(body):
    with contextlib.suppress(BackendUnavailableError):
        replies.read_jobs(body)
    with contextlib.suppress(BackendUnavailableError):
        replies.read_live_node(body)
    assert replies.read_releases(body) == {}
    with contextlib.suppress(BackendUnavailableError):
        reply = LogReply()
        reply.feed(body)
        reply.finish()
    text = body.decode(errors="replace")
    assert "\n" not in replies.error_cause(text)
    assert replies.read_definition({"metadata": {"asyncjobx/definition": text}}) is None


def test_a_log_gives_one_runs_sources():
    assert Demultiplexer(7).feed(LOG) == [
        ("w[0]#0 out", 0, b"a\tb\n"),
        ("w[0]#0 err", 0, b"50%\r"),
        ("w[0]#0 end", 0, b"\n"),
    ]


tricky = st.sampled_from([b"\n", b"\r", b"\\", b"\\n", b"\\x4", b"\nw[0]#0 end| \n", LOG.encode()])
writes = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from(["out", "err"]), tricky | st.binary(min_size=1))
)


@fuzz
@given(st.data(), writes)
def test_any_output_comes_back_whole_however_the_reply_is_cut(data, writes):
    log, expected = formats.heading(7), defaultdict(bytes)
    for replica, stream, output in writes:
        name = formats.attempt_name("w", replica, 0)
        log += formats.output(name, stream, output)
        expected[f"{name} {stream}"] += output
    reply, sources, found = LogReply(), Demultiplexer(7), defaultdict(bytes)
    for piece in pieces(data, json.dumps({"logs": f'☃"😀{log.decode("ascii")}'}).encode()):
        for key, offset, output in sources.feed(reply.feed(piece)):
            assert offset == len(found[key])
            found[key] += output
    reply.finish()
    assert found == expected


@fuzz
@given(st.data(), st.text('\\"\nux0|+ N{}\ud800é'))
def test_a_damaged_log_gives_only_our_errors(data, noise):
    at = data.draw(st.integers(0, len(LOG)))
    Demultiplexer(7).feed(LOG[:at] + noise + LOG[at:])
    body, reply, sources = json.dumps({"logs": LOG}), LogReply(), Demultiplexer(7)
    with contextlib.suppress(BackendUnavailableError):
        for piece in pieces(data, (body[:at] + noise + body[at:]).encode(errors="surrogatepass")):
            sources.feed(reply.feed(piece))
        reply.finish()


def test_a_reply_that_was_cut_short_is_not_a_whole_log():
    reply = LogReply()
    assert reply.feed(b'{"logs": "abc') == "abc"
    with pytest.raises(BackendUnavailableError):
        reply.finish()


async def test_the_spool_drops_repeats_and_reads_from_any_offset(monkeypatch):
    monkeypatch.setattr(spool, "_IN_MEMORY", 20)
    wholes = {"a": bytes(range(100)), "b": bytes(range(100, 200))}
    with contextlib.closing(spool.Spool()) as held:
        for end in range(7, 106, 7):
            for key, whole in wholes.items():
                start = max(0, end - 10)
                held.add(key, start, whole[start:end])
            await held.flush()
        for key, whole in wholes.items():
            for start in range(100):
                found = b""
                while start + len(found) < held.size(key):
                    found += await held.read(key, start + len(found))
                assert found == whole[start:]
