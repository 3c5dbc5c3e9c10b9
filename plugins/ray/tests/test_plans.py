"""Plans and addresses, which need no server."""

import ast
import io
import json
import os
import subprocess
import sys
import zipfile

import pytest
from asyncjobx_ray import endpoint, packages
from asyncjobx_ray.options import RayOptions

from asyncjobx import (
    DEL,
    AppDef,
    BackendRefusedError,
    BindMount,
    InvalidHandleError,
    InvalidOptionError,
    Resource,
    Role,
    Runner,
    Secret,
    UnsupportedError,
    WorkspaceError,
    parse_handle,
    set_overlay,
)

NOWHERE = {"dashboard_address": "127.0.0.1:1"}


def app(**fields):
    return AppDef("train", [Role("worker", entrypoint="python", args=["t.py"], **fields)])


async def plan(app, cfg=NOWHERE, **arguments):
    async with Runner() as runner:
        return await runner.dryrun(app, "ray", cfg, **arguments)


async def test_a_plan_shows_the_job_and_the_gang(tmp_path):
    (tmp_path / "t.py").touch()
    resource = Resource(cpu=4, gpu=2, memMB=1024, devices={"TPU": 1})
    two = app(num_replicas=3, min_replicas=2, resource=resource, env={"OMP_NUM_THREADS": "1"})
    two.roles.append(Role("ps", "/opt/code", entrypoint="serve"))
    cfg = {**NOWHERE, "placement_strategy": "PACK", "grace_period": 40, "token": "s3cret"}
    planned = await plan(two, cfg, app_id="My_id.1", workspace=tmp_path)
    job, gang = planned.request["job"], planned.request["gang"]
    worker, ps = gang["roles"]
    assert (job["submission_id"], gang["strategy"], planned.warnings) == ("My_id.1", "PACK", [])
    assert int(job["runtime_env"]["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) > 40
    assert worker["bundle"] == {"CPU": 4, "GPU": 2, "memory": 2**30, "TPU": 1}
    assert (worker["command"], worker["min_replicas"]) == (["python", "t.py"], 2)
    assert (worker["env"]["OMP_NUM_THREADS"], worker["env"]["PYTHONUNBUFFERED"]) == ("1", "1")
    assert worker["archive"].endswith(".tar")
    assert (ps["bundle"], ps["archive"], ps["directory"]) == ({"CPU": 1}, None, "/opt/code")
    assert "s3cret" not in json.dumps(planned.request) + str(planned)


def test_the_uploaded_driver_needs_only_ray_and_python_3_10():
    with zipfile.ZipFile(io.BytesIO(packages._pack_driver({}))) as package:
        sources = {name: package.read(name) for name in package.namelist() if name.endswith(".py")}
    assert "_asyncjobx_driver/gang/rules.py" in sources
    imported = set()
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source, name, feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"ray"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_a_workspace_error(monkeypatch, tmp_path):
    with open("/dev/full", "w+b") as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda: full)
        with pytest.raises(WorkspaceError, match="No space left"):
            packages._pack_workspace("digest", str(tmp_path))


def test_a_dry_run_imports_no_client():
    script = """if True:
        import sys
        from asyncjobx.cli import main
        try:
            main(["run", "-s", "ray", "-cfg", "address=127.0.0.1:1", "--dryrun", "--workspace", "",
                  "--id", "exact", "--", "true"])
        finally:
            assert not {"aiohttp", "ray"} & set(sys.modules)
    """
    assert "submission_id: exact" in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"image": "python:3.12"}, "not in python:3.12"),
        ({"resource": Resource(1, 0, 1, capabilities={"zone": "a"})}, "capabilities"),
        ({"metadata": {"ray": {"job": {}}}}, "metadata.ray.job is ignored"),
    ],
)
async def test_what_is_not_honoured_is_a_warning(fields, warning):
    [said] = (await plan(app(**fields))).warnings
    assert warning in said


async def test_what_would_be_wrong_is_refused():
    with pytest.raises(UnsupportedError, match=r"(?i)mount"):
        await plan(app(mounts=[BindMount("/a", "/b")]))
    with pytest.raises(UnsupportedError, match=r"HF_TOKEN.*environment of the cluster's nodes"):
        await plan(app(env={"HF_TOKEN": Secret.from_env("HF_TOKEN")}))
    with pytest.raises(UnsupportedError, match="32 KiB"):
        await plan(AppDef("a", app().roles, metadata={"notes": "x" * 40_000}))
    with pytest.raises(InvalidHandleError, match="Ray's own job ids"):
        await plan(app(), app_id="02000000")


async def test_a_large_definition_stays_out_of_rays_listing():
    planned = await plan(app(env={"BLOB": os.urandom(30_000).hex()}))
    assert len(json.dumps(planned.request["job"])) < 1000


async def test_an_overlay_merges_into_the_job():
    overlaid = app()
    overlay = {"runtime_env": {"env_vars": {"A": "1"}, "uv": ["x"]}, "entrypoint_num_cpus": 1}
    set_overlay(overlaid, "ray", "job", overlay)
    job = (await plan(overlaid)).request["job"]
    assert (job["entrypoint_num_cpus"], job["runtime_env"]["uv"]) == (1, ["x"])
    assert set(job["runtime_env"]["env_vars"]) == {"A", "RAY_JOB_STOP_WAIT_TIME_S"}


@pytest.mark.parametrize(
    ("overlay", "field"),
    [
        ({"submission_id": "other"}, "submission_id"),
        ({"job_id": "other"}, "submission_id"),
        ({"entrypoint": "ls"}, "entrypoint"),
        ({DEL("metadata"): None}, "metadata"),
        ({"metadata": {"asyncjobx/uid": "other"}}, "metadata"),
        ({"runtime_env": {"working_dir": "s3://a/b.zip"}}, "working_dir"),
    ],
)
async def test_an_overlay_cannot_take_what_the_app_is_found_by(overlay, field):
    overlaid = app()
    set_overlay(overlaid, "ray", "job", overlay)
    with pytest.raises(UnsupportedError, match=field):
        await plan(overlaid)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("Head", "http://head:8265"),
        ("head:1", "http://head:1"),
        ("http://head:1/", "http://head:1"),
        ("http://head", "http://head:80"),
        ("https://head/ray/", "https://head/ray"),
        ("[::1]:2", "http://[::1]:2"),
    ],
)
async def test_a_handle_leads_back_to_its_dashboard(given, url):
    handle = (await plan(app(), {"dashboard_address": given})).handle
    assert await endpoint.base_url(parse_handle(handle).location, RayOptions()) == url


@pytest.mark.parametrize(
    ("env", "location"),
    [
        ({}, "127.0.0.1:8265"),
        ({"RAY_ADDRESS": "auto"}, "127.0.0.1:8265"),
        ({"RAY_ADDRESS": "127.0.0.1:6379"}, "127.0.0.1:8265"),
        ({"RAY_ADDRESS": "ray://a:10001", "RAY_API_SERVER_ADDRESS": "http://b:2"}, "b:2"),
        ({"RAY_ADDRESS": "http://a:1"}, "a:1"),
        ({"RAY_ADDRESS": "http://a:1", "RAY_API_SERVER_ADDRESS": "http://b:2"}, "b:2"),
    ],
)
def test_rays_variables_give_the_default_address(monkeypatch, env, location):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert endpoint.locate(RayOptions()) == location
    assert endpoint.locate(RayOptions(dashboard_address="c:3")) == "c:3"


@pytest.mark.parametrize("address", ["ray://head:10001", "head:6379", "ray://head?token=s3cret"])
async def test_another_cluster_in_ray_address_is_not_taken_for_the_local_one(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(InvalidOptionError, match=r"RAY_ADDRESS.* http://head:8265$") as error:
        await plan(app(), {})
    assert "s3cret" not in str(error.value)
    assert (await plan(app())).handle.startswith("ray://127.0.0.1:1/")


async def test_torchxs_working_dir_is_accepted_with_a_warning():
    [said] = (await plan(app(), {**NOWHERE, "working_dir": "src"})).warnings
    assert "--workspace" in said


@pytest.mark.parametrize(
    "cfg",
    [
        {"dashboard_address": "ray://head:10001"},
        {"dashboard_address": "head:port"},
        {"dashboard_address": "http://me:s3cret@head"},
        {"dashboard_address": "head", "cluster_config_file": "c.yaml"},
        {"cluster_name": "alone"},
        {"cluster_config_file": "absent.yaml"},
        {"grace_period": -1},
        {"placement_timeout": float("inf")},
        {"grace_period": float("nan")},
        {"placement_strategy": "ANY"},
    ],
)
async def test_a_bad_option_is_named(cfg):
    with pytest.raises(InvalidOptionError, match=next(iter(cfg))) as error:
        await plan(app(), cfg)
    assert "s3cret" not in str(error.value)


def test_a_token_file(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    with pytest.raises(BackendRefusedError, match="cannot read Ray's token"):
        endpoint.find_token(RayOptions())
    (tmp_path / "token").write_text("abc\n")
    assert endpoint.find_token(RayOptions()) == "abc"
    (tmp_path / "token").write_text("abc\nHost: x\n")
    with pytest.raises(BackendRefusedError, match="characters"):
        endpoint.find_token(RayOptions())
