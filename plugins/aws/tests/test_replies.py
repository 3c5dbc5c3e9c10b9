"""Reading replies: known cases, then damaged ones."""

import contextlib
import copy
import json
import time
from datetime import UTC, datetime

import pytest
from asyncjobx_aws.batch import status as batch
from asyncjobx_aws.cloudwatch import read_event
from asyncjobx_aws.errors import translate
from asyncjobx_aws.sagemaker import status as sagemaker
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asyncjobx import AppState, AsyncJobXError, BackendUnavailableError


def record(replicas=1):
    """Format 1, as jobs hold it. It must stay readable."""
    return {
        "format": 1,
        "fingerprint": "v1-0",
        "name": "train",
        "metadata": {"team": "vision"},
        "roles": [{"name": "w", "replicas": replicas}],
        "definition": {"name": "train", "roles": [{"name": "w", "entrypoint": "x"}]},
    }


def batch_job(replicas=1, **fields):
    run = {"container": {"exitCode": 1, "logStreamName": "s"}, "startedAt": 1, "stoppedAt": 2}
    return {
        "jobId": "j",
        "status": "FAILED",
        "statusReason": "",
        "tags": {"asyncjobx/fingerprint": "v1-0"},
        "parameters": {"asyncjobx": json.dumps(record(replicas))},
        "retryStrategy": {"attempts": 2},
        "attempts": [run],
        "createdAt": 1,
        **run,
        **fields,
    }


def training_job(replicas=1, **fields):
    return {
        "TrainingJobName": "t",
        "TrainingJobStatus": "Failed",
        "SecondaryStatus": "Failed",
        "SecondaryStatusTransitions": [{"Status": "Starting", "StatusMessage": "Pulling"}],
        "FailureReason": "AlgorithmError: Exit Code: 139",
        "HyperParameters": {"sagemaker_asyncjobx_0": json.dumps(record(replicas))},
        "CreationTime": datetime(2026, 1, 1, tzinfo=UTC),
        **fields,
    }


OUT_OF_MEMORY = {"exitCode": 137, "reason": "OutOfMemoryError: Container killed"}


@pytest.mark.parametrize(
    ("fields", "state", "msg"),
    [
        ({"container": OUT_OF_MEMORY}, "FAILED", "w[0] exited with code 137: OutOfMemoryError"),
        ({"container": {}, "attempts": [], "statusReason": "Host gone"}, "FAILED", "failed: Host"),
        ({"isTerminated": True, "statusReason": "by an admin"}, "CANCELLED", "by an admin"),
        ({"isTerminated": True, "status": "RUNNING"}, "RUNNING", ""),
        ({"status": "RUNNABLE", "statusReason": "CAPACITY:X"}, "PENDING", "CAPACITY:X"),
        ({"status": "NEW_THING"}, "UNKNOWN", "NEW_THING"),
    ],
)
def test_batch_states(fields, state, msg):
    status = batch.read_job(batch_job(**fields), {}, "cn-north-1").status
    assert status.state.name == state
    assert msg in status.msg
    assert (
        status.ui_url == "https://console.amazonaws.cn/batch/home?region=cn-north-1#jobs/detail/j"
    )


RECLAIMED = {"statusReason": "Host EC2 (instance i-1) terminated.", "container": {"exitCode": 0}}
NO_IMAGE = {"reason": "CannotPullContainerError: not found"}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"container": OUT_OF_MEMORY}, "OUT_OF_MEMORY"),
        ({"container": NO_IMAGE, "attempts": []}, "START_FAILED"),
        ({"container": {"reason": "DockerTimeoutError"}, "attempts": []}, "LOST"),
        ({"status": "SUCCEEDED", "attempts": [RECLAIMED], **RECLAIMED}, "INTERRUPTED"),
        ({"status": "SUCCEEDED", "attempts": [RECLAIMED, {"statusReason": "exited"}]}, None),
        ({"statusReason": "Job attempt duration exceeded timeout"}, "TIME_LIMIT"),
        ({"statusReason": "Dependent Job failed"}, "DEPENDENCY"),
    ],
)
def test_batch_reasons(fields, reason):
    status = batch.read_job(batch_job(**fields), {}, "r").status
    assert (status.reason, status.state is AppState.SUCCEEDED) == (reason, reason is None)


@pytest.mark.parametrize(
    ("step", "said", "reason"),
    [
        ("Starting", "CapacityError: none", "START_FAILED"),
        ("Training", "AlgorithmError: CUDA out of memory, exit code: 1", "OUT_OF_MEMORY"),
        ("Training", "ClientError: Please use an instance type with more memory", "OUT_OF_MEMORY"),
        ("Training", "InternalServerError: try again", "ERROR"),
    ],
)
def test_sagemaker_reasons(step, said, reason):
    job = training_job(FailureReason=said, SecondaryStatusTransitions=[{"Status": step}])
    assert sagemaker.read_job(job, "r").reason == reason


def test_a_batch_app_ends_once_its_children_have_or_should_have():
    for age, state in (0, AppState.RUNNING), (3600, AppState.SUCCEEDED):
        job = batch_job(2, status="SUCCEEDED", stoppedAt=int(time.time() - age) * 1000)
        assert batch.read_job(job, {"j#1": {"status": "RUNNING"}}, "r").status.state is state


@pytest.mark.parametrize(
    ("fields", "state", "msg"),
    [
        ({}, "FAILED", "w[0] exited with code 139"),
        ({"replicas": 2}, "FAILED", "AlgorithmError: Exit Code: 139"),
        ({"FailureReason": "CapacityError: none"}, "FAILED", "CapacityError: none"),
        ({"TrainingJobStatus": "InProgress", "SecondaryStatus": "Starting"}, "PENDING", "Pulling"),
        ({"TrainingJobStatus": "InProgress", "SecondaryStatus": "Later"}, "RUNNING", ""),
        ({"TrainingJobStatus": "Stopping"}, "RUNNING", "stopping"),
        ({"TrainingJobStatus": "Odd"}, "UNKNOWN", "SageMaker reports the state 'Odd'"),
    ],
)
def test_sagemaker_states(fields, state, msg):
    status = sagemaker.read_job(training_job(**fields), "us-east-1")
    assert (status.state.name, status.msg) == (state, msg)
    assert status.ui_url.endswith("/sagemaker/home?region=us-east-1#/jobs/t")


WORDS = ["RUNNING", "SUCCEEDED", "Completed", "Stopped", "exit code: 1 [asyncjobx replica 9]"]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.datetimes()
    | st.text()
    | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
fuzz = settings(
    deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


@st.composite
def damaged(draw, reply):
    """`reply` with a few of its parts, at any depth, replaced by anything."""
    holder = [copy.deepcopy(reply)]
    for _ in range(draw(st.integers(1, 4))):
        found = list(places(holder))
        parent, key = found[draw(st.integers(0, len(found) - 1))]
        parent[key] = draw(VALUES)
    return holder[0]


@fuzz
@given(damaged(batch_job(2, nodeProperties={"numNodes": 2})), damaged(batch_job()))
def test_any_batch_reply_is_read(job, node):
    batch.is_app(job), batch.node_ids(job)
    status = batch.read_job(job, {"j#0": node, "j#1": node}, "r").status
    json.dumps(status.to_json())
    assert status.state is not AppState.SUCCEEDED or job["status"] == "SUCCEEDED"


@fuzz
@given(
    damaged(training_job(2)),
    st.dictionaries(st.from_regex(r"t/algo-\d+-\d+"), st.integers(), max_size=2),
)
def test_any_sagemaker_reply_is_read(job, streams):
    if status := sagemaker.read_job(job, "r"):
        json.dumps(status.to_json())
        assert all(source.replica >= 0 for source in sagemaker.log_sources(streams, status))
        assert status.state is not AppState.SUCCEEDED or job["TrainingJobStatus"] == "Completed"


@fuzz
@given(damaged({"timestamp": 1, "message": "m"}))
def test_any_log_event_is_read_or_refused(event):
    with contextlib.suppress(BackendUnavailableError):
        chunk = read_event(event)
        assert chunk.data.endswith(b"\n")
        assert chunk.time_ns > 0


@fuzz
@given(
    damaged({"Error": {"Code": "c", "Message": "m"}, "ResponseMetadata": {"HTTPStatusCode": 400}})
)
def test_any_error_becomes_ours(reply):
    error = type("ClientError", (Exception,), {"response": reply})()
    assert isinstance(translate(error, "AWS Batch", "SubmitJob"), AsyncJobXError)
