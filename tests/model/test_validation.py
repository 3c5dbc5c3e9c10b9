import copy
import json
import pickle
from pathlib import Path

import pytest

import asyncjobx
from asyncjobx import (
    AppDef,
    AppExistsError,
    AsyncJobXError,
    BindMount,
    Checkpoint,
    DeviceMount,
    InvalidAppError,
    Resource,
    RetryPolicy,
    Role,
    VolumeMount,
    WaitTimeoutError,
    Workspace,
    parse_mounts,
)
from asyncjobx.model.serial import app_from_dict, app_to_dict, fingerprint
from asyncjobx.model.validation import checked_copy


def one_role(**fields):
    return AppDef("a", [Role(**{"name": "r", "entrypoint": "true", **fields})])


def endless():
    data = {}
    data["self"] = data
    return data


@pytest.mark.parametrize(
    ("app", "field"),
    [
        (AppDef("a"), "roles"),
        (AppDef("", one_role().roles), "name"),
        (AppDef("a", one_role().roles * 2), "roles[1].name"),
        (AppDef("a", [Role("r")]), "roles[0].entrypoint"),
        (AppDef("a", one_role().roles, time_limit=0), "time_limit"),
        (AppDef("a", one_role().roles, time_limit=float("nan")), "time_limit"),
        (AppDef("a", one_role().roles, {"k": 1}), "metadata.k"),
        (AppDef("a", one_role().roles, max_interruptions=-1), "max_interruptions"),
        (AppDef("a", one_role().roles, checkpoint="USR1"), "checkpoint"),
        (AppDef("a", one_role().roles, checkpoint=Checkpoint("KILL")), "checkpoint.signal"),
        (
            AppDef("a", one_role().roles, time_limit=60, checkpoint=Checkpoint()),
            "checkpoint.before",
        ),
        (one_role(sidecar=True), "roles"),
        (one_role(sidecar="no"), "roles[0].sidecar"),
        (one_role(name="../x"), "roles[0].name"),
        (one_role(env={"SEED": 1}), "roles[0].env.SEED"),
        (one_role(env={"A=B": "x"}), "roles[0].env"),
        (one_role(args="--flag"), "roles[0].args"),
        (one_role(args=["a", "\0"]), "roles[0].args[1]"),
        (one_role(num_replicas=0), "roles[0].num_replicas"),
        (one_role(num_replicas=True), "roles[0].num_replicas"),
        (one_role(num_replicas=1_000_000), "roles[0].num_replicas"),
        (one_role(min_replicas=2), "roles[0].min_replicas"),
        (one_role(max_retries=-1), "roles[0].max_retries"),
        (one_role(retry_policy="SOMETIMES"), "roles[0].retry_policy"),
        (one_role(resource=Resource(1.5, 0, 1)), "roles[0].resource.cpu"),
        (one_role(port_map={"http": 70000}), "roles[0].port_map.http"),
        (one_role(mounts=["/a"]), "roles[0].mounts[0]"),
        (one_role(metadata=endless()), "roles[0].metadata"),
        (one_role(workspace=Workspace({"src": "../up"})), "roles[0].workspace.src"),
        ("train.py", "app"),
    ],
)
def test_a_bad_app_names_its_field(app, field):
    with pytest.raises(InvalidAppError) as error:
        checked_copy(app)
    assert error.value.field == field
    assert str(error.value).startswith(field)


def test_the_replica_limit_is_for_the_whole_app():
    roles = [Role(name, entrypoint="x", num_replicas=5000) for name in "abc"]
    assert len(checked_copy(AppDef("a", roles[:2])).roles) == 2
    with pytest.raises(InvalidAppError, match=r"roles\[2\].num_replicas.*10,000"):
        checked_copy(AppDef("a", roles))


def rich_app():
    app = one_role(
        image="img",
        args=["a", ""],
        env={"K": "v"},
        num_replicas=3,
        min_replicas=2,
        max_retries=1,
        retry_policy=RetryPolicy.ROLE,
        resource=Resource(1, 2, 3, {"c": "d"}, {"efa": 1}),
        port_map={"p": 1},
        metadata={"k": {"spec": [1, None]}},
        mounts=[BindMount("/a", "/b", True), VolumeMount("v", "/v"), DeviceMount("/d", "/d", "r")],
        workspace=Workspace({"src": "lib"}),
    )
    app.metadata["team"], app.time_limit = "x", 60
    return app


def test_a_copy_shares_nothing_with_the_original():
    app = rich_app()
    before, duplicate = copy.deepcopy(app), checked_copy(app)
    role = duplicate.roles[0]
    for container in (role.args, role.env, role.metadata["k"]["spec"], role.resource.devices):
        container.clear()
    role.mounts[0].src_path = "/changed"
    assert app == before


def test_paths_become_text():
    assert checked_copy(one_role(args=[Path("/a")])).roles[0].args == ["/a"]


@pytest.mark.parametrize("defaults", [False, True])
def test_an_app_survives_json(defaults):
    for app in (rich_app(), one_role()):
        assert app_from_dict(json.loads(json.dumps(app_to_dict(app, defaults=defaults)))) == app


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(InvalidAppError, match=r"roles\[0\].num_replica: .*'num_replicas'"):
        app_from_dict({"name": "a", "roles": [{"name": "r", "num_replica": 2}]})


def test_the_stored_fingerprint_never_changes():
    stored = fingerprint(app_to_dict(rich_app()), {"queue": "q"}, ["b", "a"])
    assert stored == "v1-40dad87ccfd4bcc0964606de6273d88832de45bc"


def test_mounts():
    assert parse_mounts(
        "type=bind,src=/a,dst=/b,readonly=false,type=volume,source=v,target=/v,readonly,"
        "type=device,src=/dev/x,perm=rw"
    ) == [
        BindMount("/a", "/b"),
        VolumeMount("v", "/v", True),
        DeviceMount("/dev/x", "/dev/x", "rw"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "src=/a",
        "type=nfs,src=a",
        "type=bind,src=/a",
        "type=bind,scr=/a",
        "type=device,src=a,perm=x",
    ],
)
def test_bad_mounts(text):
    with pytest.raises(InvalidAppError, match="mounts"):
        parse_mounts(text)


@pytest.mark.parametrize(
    ("text", "projects"),
    [
        ("", {}),
        ("2024", {"2024": ""}),
        ("s3://bucket/code", {"s3://bucket/code": ""}),
        ("a: x", {"a": "x"}),
        ("{a: x, 2024: }", {"a": "x", "2024": ""}),
        ("a:\nb: null", {"a": "", "b": ""}),
    ],
)
def test_workspace_text_reads_back(text, projects):
    workspace = Workspace.from_str(text)
    assert workspace.projects == projects
    assert Workspace.from_str(str(workspace)) == workspace


def test_errors_share_a_root_and_cross_processes():
    for name in asyncjobx.__all__:
        if name.endswith("Error"):
            assert issubclass(getattr(asyncjobx, name), AsyncJobXError)
    for error in (AppExistsError("local:///a"), WaitTimeoutError("local:///a", 1)):
        again = pickle.loads(pickle.dumps(error))
        assert (type(again), str(again), again.handle) == (type(error), str(error), "local:///a")
