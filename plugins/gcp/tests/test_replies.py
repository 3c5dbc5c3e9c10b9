"""Reading replies: known cases, then damaged ones."""

import contextlib
import json

import grpc
import pytest
from asyncjobx_gcp import status as reader
from asyncjobx_gcp.cloud_logging import TaskLog, read_entry
from asyncjobx_gcp.errors import translate, translate_sign_in
from asyncjobx_gcp.options import Place
from google.api_core.exceptions import from_grpc_status
from google.auth import exceptions
from google.cloud.batch_v1 import Job, Task
from google.cloud.logging_v2.types import LogEntry
from google.protobuf.json_format import ParseDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asyncjobx import AppState, BackendError, BackendUnavailableError

PLACE = Place("lab", "us-east1")
RECORD = {"fingerprint": "v1-0", "name": "train", "roles": [{"name": "w", "replicas": 2}]}
QUOTA = "Batch Error: code - CODE_GCE_QUOTA_EXCEEDED, description - Quota 'GPUS' exceeded"
BLAME = (
    'Job failed due to task failure. Specifically, task with index 1 failed due to the following \
task event: "Task state is updated from RUNNING to FAILED on zones/z with exit code 137."'
)


def at(second):
    return f"2026-01-01T00:00:{second:02}Z"


def moved(state, more=""):
    return f"Job state is set from X to {state} for job projects/1/locations/l/jobs/j.{more}"


def job(state, *said, retries=0):
    """Its events are 10 seconds apart."""
    spec = {"environment": {"variables": {"ASYNCJOBX_RECORD": json.dumps(RECORD)}}}
    events = [{"description": text, "eventTime": at(10 * n)} for n, text in enumerate(said, 1)]
    fields = {
        "name": "projects/1/locations/l/jobs/j",
        "uid": "j-1",
        "createTime": at(0),
        "taskGroups": [{"taskSpec": spec | {"maxRetryCount": retries}}],
        "status": {
            "state": state,
            "statusEvents": events,
            "taskGroups": {"g": {"counts": {"A": 1}}},
        },
    }
    return ParseDict(fields, Job.pb()())


def failed(index, code, second=5):
    event = {"taskExecution": {"exitCode": code}, "eventTime": at(second), "description": "odd"}
    fields = {"name": f"tasks/{index}", "status": {"state": "FAILED", "statusEvents": [event]}}
    return ParseDict(fields, Task.pb()())


STOPPED = moved("CANCELLATION_IN_PROGRESS")


@pytest.mark.parametrize(
    ("reply", "tasks", "state", "msg"),
    [
        (job("QUEUED"), [], "SUBMITTED", ""),
        (
            job("SCHEDULED", QUOTA, moved("SCHEDULED")),
            [],
            "PENDING",
            "a Compute Engine quota is used up: " + QUOTA,
        ),
        (
            job("FAILED", QUOTA, moved("FAILED")),
            [],
            "FAILED",
            "a Compute Engine quota is used up: " + QUOTA,
        ),
        (job("FAILED"), [], "FAILED", "Google Cloud Batch gave no reason"),
        (
            job("FAILED", QUOTA, moved("RUNNING"), moved("FAILED")),
            [],
            "FAILED",
            "Google Cloud Batch gave no reason",
        ),
        (job("FAILED", moved("FAILED", BLAME)), [], "FAILED", "w[1] exited with code 137"),
        (job("FAILED"), [failed(0, 1, 6), failed(1, 9)], "FAILED", "w[1] exited with code 9"),
        (  # its peer notices before Batch does
            job("FAILED"),
            [failed(0, 50001, 6), failed(1, 1)],
            "FAILED",
            "w[0] was interrupted: its Spot VM was preempted",
        ),
        (job("FAILED"), [failed(0, 50099)], "FAILED", "w[0] failed: odd"),
        (job("CANCELLED", STOPPED), [failed(1, 3)], "FAILED", "w[1] exited with code 3"),
        (job("CANCELLED", STOPPED), [failed(1, 143, 11)], "CANCELLED", ""),
        (job("CANCELLED", STOPPED, retries=1), [failed(1, 3)], "CANCELLED", ""),
        (job("CANCELLED"), [failed(1, 143)], "CANCELLED", ""),
        (job("CANCELLATION_IN_PROGRESS", moved("RUNNING")), [], "RUNNING", "stopping"),
        (job(99), [], "UNKNOWN", "Google Cloud Batch reports the state '99'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_states(reply, tasks, state, msg):
    status = reader.read_job(reply, tasks, PLACE).status
    assert (status.state.name, status.msg) == (state, msg)
    assert bool(status.reason) == (state in ("FAILED", "CANCELLED"))
    page = "batch/jobsDetail/regions/us-east1/jobs/j/details?project=lab"
    assert status.ui_url == f"https://console.cloud.google.com/{page}"


def test_times():
    status = reader.read_job(job("SUCCEEDED", moved("RUNNING"), moved("SUCCEEDED")), [], PLACE)[0]
    assert [t.second for t in (status.submit_time, status.start_time, status.end_time)] == [
        0,
        10,
        20,
    ]


@pytest.mark.parametrize(("retries", "needs_stop"), [(0, True), (1, False)])
def test_only_a_task_with_no_attempt_left_has_its_job_stopped(retries, needs_stop):
    assert (
        reader.read_job(job("RUNNING", retries=retries), [failed(0, 1)], PLACE).needs_stop
        is needs_stop
    )


fuzz = settings(
    deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
TEXTS = st.text() | st.sampled_from([BLAME, STOPPED, QUOTA, "tasks/1", json.dumps(RECORD)])
NUMBERS = st.integers(-1, 9) | st.integers(-(2**31), 2**31 - 1) | st.sampled_from([50005, 2**62])


def places(message):
    for field, value in message.ListFields():
        yield message, field
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        for part in value.values() if is_map else value if field.is_repeated else [value]:
            if hasattr(part, "ListFields"):
                yield from places(part)


@st.composite
def damaged(draw, reply):
    """`reply` with a few of its fields, at any depth, cleared or changed as far as types allow."""
    message = type(reply).FromString(reply.SerializeToString())
    for _ in range(draw(st.integers(1, 3))):
        if found := list(places(message)):
            parent, field = found[draw(st.integers(0, len(found) - 1))]
            if field.message_type:
                parent.ClearField(field.name)
                continue
            kind = type(getattr(parent, field.name))
            with contextlib.suppress(ValueError):  # too large for the field
                setattr(
                    parent, field.name, draw({str: TEXTS, float: st.floats()}.get(kind, NUMBERS))
                )
    return message


@fuzz
@given(
    st.sampled_from(["RUNNING", "SUCCEEDED", "FAILED", "CANCELLED"]).flatmap(
        lambda state: damaged(job(state, STOPPED, moved(state, BLAME), retries=1))
    ),
    st.lists(damaged(failed(1, 3)), max_size=2),
)
def test_any_job_is_read(reply, tasks):
    reader.needs_tasks(reply)
    status = reader.read_job(reply, tasks, PLACE).status
    json.dumps(status.to_json())
    assert (status.state is AppState.SUCCEEDED) == (reply.status.state == 4)
    assert status.msg or status.state is not AppState.FAILED
    with contextlib.suppress(BackendUnavailableError):
        assert '"' not in TaskLog.of(reply.uid, 0, 0).task


@fuzz
@given(
    st.sampled_from([{"textPayload": "a"}, {"jsonPayload": {"a": [1.5, {"b": "c"}]}}]).flatmap(
        lambda payload: damaged(ParseDict({"timestamp": at(1), **payload}, LogEntry.pb()()))
    )
)
def test_any_log_entry_is_read_or_refused(entry):
    with contextlib.suppress(BackendUnavailableError):
        chunk = read_entry(entry)
        assert chunk.data.endswith(b"\n")
        assert chunk.time_ns > 0


@fuzz
@given(st.sampled_from(grpc.StatusCode), st.text(), st.sampled_from(["CreateJob", "GetJob"]))
def test_any_error_becomes_one_line_of_ours(code, text, method):
    for error in from_grpc_status(code, text), exceptions.RefreshError(text), OSError():
        for ours in translate(error, "Batch", method, PLACE), translate_sign_in(error):
            assert isinstance(ours, BackendError)
            assert "\n" not in str(ours)
