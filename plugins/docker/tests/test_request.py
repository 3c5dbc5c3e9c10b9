"""Dry runs, which need no daemon."""

import subprocess
import sys

import pytest

from asyncjobx import (
    AppDef,
    BindMount,
    ConfigError,
    InvalidAppError,
    Resource,
    Role,
    Runner,
    Secret,
    UnsupportedError,
)


async def plan(*roles, app_id="id", **cfg):
    async with Runner(home=False) as runner:
        return await runner.dryrun(AppDef("app", [*roles]), "docker", cfg, app_id=app_id)


def role(name="w", image="image:1", **fields):
    return Role(name, image, entrypoint="run", **fields)


async def test_resources_and_devices():
    devices = {"vpc.amazonaws.com/efa": 2, "acme.com/fpga": 1}
    planned = await plan(role(resource=Resource(96, 8, 1024, devices=devices)), privileged=True)
    [container] = planned.request["containers"]
    host = container["HostConfig"]
    assert host["CpuQuota"] / host["CpuPeriod"] == 96
    assert (host["Memory"], host["ShmSize"], host["Privileged"]) == (2**30, 2**30, True)
    assert host["DeviceRequests"] == [{"Count": 8, "Capabilities": [["gpu"]]}]
    paths = [device["PathOnHost"] for device in host["Devices"]]
    assert paths == ["/dev/infiniband/uverbs0", "/dev/infiniband/uverbs1"]
    assert ["acme.com/fpga" in warning for warning in planned.warnings] == [True]


async def test_each_replica_asks_for_a_count_of_gpus_unless_its_role_names_them():
    roles = [
        role("a", resource=Resource(1, 2, 64), num_replicas=2),
        role("b", resource=Resource(1, -1, 64)),
        role("c", resource=Resource(1, 1, 64), env={"CUDA_VISIBLE_DEVICES": "3"}),
        role("d", resource=Resource(1, 1, 64)),
    ]
    hosts = [body["HostConfig"] for body in (await plan(*roles)).request["containers"]]
    asked = [host.get("DeviceRequests", [{}])[0] for host in hosts]
    assert [each.get("Count") for each in asked] == [2, 2, None, -1, 1]


async def test_bytes_that_the_daemon_would_replace_are_refused(monkeypatch):
    latin = "caf\udce9"
    for fields in {"args": [latin]}, {"env": {"A": latin}}, {"mounts": [BindMount("/a", latin)]}:
        with pytest.raises(UnsupportedError, match=r"caf.* is not UTF-8"):
            await plan(role(**fields))
    monkeypatch.setenv("TOKEN", latin)
    cfg = {"copy_env": ["TOKEN"], "docker_host": "unix:///nonexistent"}
    async with Runner(home=False) as runner:
        with pytest.raises(UnsupportedError, match="the secret TOKEN is not UTF-8"):
            await runner.submit(AppDef("app", [role()]), "docker", cfg)


async def test_a_bind_mount_may_start_at_the_users_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    [body] = (await plan(role(mounts=[BindMount("~/data", "/data")]))).request["containers"]
    assert body["HostConfig"]["Mounts"][0]["Source"] == "/home/me/data"


async def test_an_open_resource_sets_no_limit_and_a_lone_replica_needs_no_network():
    request = (await plan(role(resource=Resource(-1, -1, -1)))).request
    assert request["network"] is None
    assert set(request["containers"][0]["HostConfig"]) == {"Init", "LogConfig", "Mounts"}


async def test_hostnames_are_labels_and_differ():
    roles = [role(f"{'r' * 60}_{suffix}", num_replicas=11) for suffix in "ab"]
    plans = [await plan(*roles, app_id="x" * 127 + end) for end in "aA"]
    names = [body["Hostname"] for one in plans for body in one.request["containers"]]
    assert len(set(names)) == 44
    assert all(len(name) <= 63 and name.replace("-", "").isalnum() for name in names)


async def test_networks_and_ports():
    web = role(num_replicas=2, port_map={"http": 80, "any": 0})
    request = (await plan(web, network="mine", ports="same", port_address="0.0.0.0")).request
    first, second = request["containers"]
    assert (request["network"], first["HostConfig"]["NetworkMode"]) == (None, "mine")
    assert first["HostConfig"]["PortBindings"] == {
        "80/tcp": [{"HostIp": "0.0.0.0", "HostPort": "80"}]
    }
    assert first["ExposedPorts"] == {"80/tcp": {}}
    assert "PortBindings" not in second["HostConfig"]
    on_host = (await plan(web, network="host")).request["containers"][1]
    assert "ASYNCJOBX_RANK0_HOST=localhost" in on_host["Env"]
    assert "by name" in (await plan(web, network="bridge")).warnings[0]


@pytest.mark.parametrize("image", ["../../containers/x", "a b", "a?b", "UPPER", "a:1\n"])
async def test_a_bad_image_name_is_refused(image):
    with pytest.raises(InvalidAppError, match="image"):
        await plan(role(image=image))


async def test_the_handle_names_the_daemon_and_no_secret():
    default = await plan(role(), docker_host="unix:///var/run/docker.sock")
    assert default.handle == "docker:///id"
    other = await plan(role(), docker_host="tcp://127.0.0.1:1")
    assert other.handle == "docker://tcp:%2F%2F127.0.0.1:1/id"
    for host in "tcp://me:secret@127.0.0.1:1", "ssh://127.0.0.1:1":
        with pytest.raises(ConfigError, match="unix://PATH") as refusal:
            await plan(role(), docker_host=host)
        assert "secret" not in str(refusal.value)


async def test_what_copy_env_passes_on_is_shown_only_as_a_reference(monkeypatch):
    for name in "PASS_A", "PASS_B", "PASS_C":
        monkeypatch.setenv(name, "canary")
    planned = await plan(role(env={"PASS_C": "role"}), copy_env=["PASS_*"], env={"PASS_B": "cfg"})
    assert "canary" not in f"{planned!r} {planned} {planned.request} {planned.app}"
    env = planned.app.roles[0].env
    assert (env["PASS_A"], env["PASS_C"]) == (Secret.from_env("PASS_A"), "role")
    assert "PASS_B=cfg" in planned.request["containers"][0]["Env"]


def test_a_dry_run_imports_no_client(tmp_path):
    code = """
import asyncio, sys
from asyncjobx import AppDef, Role, Runner
async def main():
    async with Runner() as runner:
        await runner.dryrun(AppDef("a", [Role("w", "i", entrypoint="x")]), "docker", workspace=".")
asyncio.run(main())
sys.exit("aiohttp" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
