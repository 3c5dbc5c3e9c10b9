import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncjobx import AppDef, AppState, AppStatus, ReplicaStatus, Role, RoleStatus, UnsupportedError
from asyncjobx.model.serial import app_to_dict
from asyncjobx.plugins import JobRecord, Submission

# As jobs hold it. It must stay readable.
FORMAT_1 = {
    "format": 1,
    "fingerprint": "v1-0",
    "name": "train",
    "metadata": {"team": "vision"},
    "roles": [{"name": "w", "replicas": 2}],
    "definition": {"name": "train", "roles": [{"name": "w", "entrypoint": "x"}]},
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*FORMAT_1, "replicas"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_format_1_is_read():
    record = JobRecord.decode(json.dumps(FORMAT_1))
    assert (record.fingerprint, record.name, record.metadata) == (
        "v1-0",
        "train",
        {"team": "vision"},
    )
    assert record.replicas() == [("w", 0), ("w", 1)]
    assert record.app() == AppDef("train", [Role("w", entrypoint="x")])


def test_a_record_that_commit_0d3ee57_wrote_is_read_whole():
    record = JobRecord.decode(Path(__file__).with_name("released_job_record.json").read_text())
    role = Role("main", "busybox", entrypoint="sh", args=["-c", "echo up; exec sleep 900"])
    assert record.app() == AppDef("old", [role], {"team": "vision"})
    assert record.fingerprint == "v1-9ae8606c89881dfb93753b4ff1a6f01f277502e1"
    assert (record.name, record.metadata, record.roles) == ("old", {"team": "vision"}, {"main": 1})
    assert (record.uid, record.output_dir) == (None, None)


def test_the_definition_goes_first_when_room_is_short():
    app = AppDef("é\n", [Role("w", entrypoint="x" * 500)], {"a": "b", "overlay": {"c": 1}})
    submission = Submission(
        app=app, app_id="i", handle="h", options=None, fingerprint="f", definition=app_to_dict(app)
    )
    whole = JobRecord.encode(submission, 10_000)
    assert whole.isascii()
    assert whole.isprintable()
    assert JobRecord.decode(whole).app() == app
    short = JobRecord.decode(JobRecord.encode(submission, len(whole) - 1))
    assert (short.name, short.metadata, short.app()) == (app.name, {"a": "b"}, None)
    assert short.uid == submission.uid
    with pytest.raises(UnsupportedError, match="room for 50"):
        JobRecord.encode(submission, 50)


@settings(deadline=None, derandomize=True, database=None)
@given(st.builds(lambda k, v: json.dumps(FORMAT_1 | {k: v}), st.sampled_from([*FORMAT_1]), JSON))
def test_a_damaged_record_is_read(encoded):
    record = JobRecord.decode(encoded)
    record.app()
    assert len(record.replicas()) <= 10_000
    assert all(isinstance(text, str) for text in (record.name, *record.metadata.values()))


@pytest.mark.parametrize("encoded", ["", "[]", "null", "[" * 100_000, "9" * 5000], ids=len)
def test_other_text_is_an_empty_record(encoded):
    assert JobRecord.decode(encoded) == JobRecord()


@pytest.mark.parametrize(
    "roles",
    [{"w": 2, "x": True}, [["w", 2], ["x"], [1, 1]], [{"name": "w", "replicas": 2}, {"name": "x"}]],
)
def test_other_layouts(roles):
    record = JobRecord.from_dict({"name": "train", "roles": roles}, uid="ab", output_dir=None)
    assert record == JobRecord(name="train", roles={"w": 2}, uid="ab")
    replicas = [ReplicaStatus(id, AppState.RUNNING, role) for role, id in record.replicas()]
    assert record.status(AppState.RUNNING, replicas, msg="hi") == AppStatus(
        AppState.RUNNING, msg="hi", roles=[RoleStatus("w", replicas)], name="train", uid="ab"
    )
    assert (record.run_uid("abc"), JobRecord().run_uid("abc")) == ("ab", "ba7816bf8f01cfea")
