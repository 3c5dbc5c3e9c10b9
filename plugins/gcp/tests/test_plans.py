"""Requests, each parsed by Google's own message types."""

import pytest
from google.cloud.batch_v1 import CreateJobRequest
from google.protobuf.json_format import ParseDict

from asyncjobx import (
    AppDef,
    BindMount,
    DeviceMount,
    InvalidAppError,
    InvalidHandleError,
    Resource,
    RetryPolicy,
    Role,
    UsageError,
    VolumeMount,
    set_overlay,
)
from asyncjobx.plugins import JobRecord

STREAMING = {"gcp_batch": {"Container": {"enableImageStreaming": True}}}


def job_of(plan):
    ParseDict(plan.request, CreateJobRequest.pb()())
    job = plan.request["job"]
    return job, job["taskGroups"][0]["taskSpec"]


async def test_one_replica_runs_its_command_as_it_is(dryrun):
    plan = await dryrun({"project": "lab", "location": "europe-west4"}, args=["$a", "${app_id}"])
    job, spec = job_of(plan)
    assert plan.handle == "gcp_batch://lab:europe-west4/run-1"
    assert (plan.request["parent"], plan.warnings) == ("projects/lab/locations/europe-west4", [])
    container = {"imageUri": "busybox", "entrypoint": "echo", "commands": ["$a", "run-1"]}
    assert spec["runnables"] == [{"container": container | {"options": "--network host"}}]
    assert job["logsPolicy"] == {"destination": "CLOUD_LOGGING"}
    assert JobRecord.decode(spec["environment"]["variables"]["ASYNCJOBX_RECORD"]).name == "train"


async def test_everything_reaches_the_request(dryrun):
    mounts = [
        BindMount("/a", "/b", read_only=True),
        VolumeMount("gs://bucket/data", "/data"),
        VolumeMount("10.0.0.2:/share", "/share"),
        DeviceMount("/dev/x y", "/dev/z", "r"),
    ]
    role = Role("w", "i", entrypoint="x", num_replicas=3, max_retries=2, mounts=mounts)
    role.resource = Resource(cpu=4, gpu=2, memMB=8000)
    metadata = {"team": "vision", "Free Text": "not a label", "asyncjobx-id": "mine"}
    cfg = {
        "machine_type": "n1-standard-8",
        "gpu_type": "t4",
        "spot": True,
        "service_account": "a@b",
    }
    job, spec = job_of(await dryrun(cfg, app=AppDef("train", [role], metadata, time_limit=90.5)))
    assert job["labels"] == {"asyncjobx": "true", "asyncjobx-id": "run-1", "team": "vision"}
    policy = {
        "machineType": "n1-standard-8",
        "accelerators": [{"type": "t4", "count": 2}],
        "provisioningModel": "SPOT",
    }
    assert job["allocationPolicy"] == {
        "instances": [{"policy": policy, "installGpuDrivers": True}],
        "serviceAccount": {"email": "a@b"},
    }
    layout = {"taskCount": 3, "parallelism": 3, "taskCountPerNode": 1, "requireHostsFile": True}
    assert job["taskGroups"] == [{"taskSpec": spec, **layout}]
    assert spec["computeResource"] == {"cpuMilli": 4000, "memoryMib": 8000}
    assert (spec["maxRetryCount"], spec["maxRunDuration"]) == (2, "91s")
    firewall, container = spec["runnables"][0]["script"], spec["runnables"][1]["container"]
    assert "iptables" in firewall["text"]
    assert container["options"] == "--network host --shm-size 8000m --device '/dev/x y:/dev/z:r'"
    assert container["volumes"] == [
        "/a:/b:ro",
        "/mnt/disks/mount-1:/data:rw",
        "/mnt/disks/mount-2:/share:rw",
    ]
    assert spec["volumes"] == [
        {"gcs": {"remotePath": "bucket/data"}, "mountPath": "/mnt/disks/mount-1"},
        {"nfs": {"server": "10.0.0.2", "remotePath": "/share"}, "mountPath": "/mnt/disks/mount-2"},
    ]


@pytest.mark.parametrize(
    ("resource", "machine"),
    [
        (Resource(1, 8, 1), "a2-highgpu-8g"),
        (Resource(1, 16, 1), "a2-megagpu-16g"),
        (Resource(1, 1, 1, {"node.kubernetes.io/instance-type": "g2-standard-8"}), "g2-standard-8"),
    ],
)
async def test_gpus_choose_the_machine(dryrun, resource, machine):
    job, _ = job_of(await dryrun(resource=resource))
    assert job["allocationPolicy"]["instances"][0]["policy"] == {"machineType": machine}


@pytest.mark.parametrize(
    ("machine", "drivers"), [("g2-standard-8", True), ("n2-standard-8", False)]
)
async def test_built_in_gpus_get_drivers_without_a_resource(dryrun, machine, drivers):
    job, _ = job_of(await dryrun({"machine_type": machine}))
    assert job["allocationPolicy"]["instances"][0]["installGpuDrivers"] is drivers


async def test_overlays(dryrun):
    role = Role("w", "i", entrypoint="x")
    app = AppDef("train", [role])
    set_overlay(role, "gcp_batch", "Container", {"volumes": ["/${app_id}:/run"]})
    set_overlay(role, "gcp_batch", "TaskSpec", {"environment": {"secretVariables": {"K": "s"}}})
    set_overlay(app, "gcp_batch", "InstancePolicy", {"bootDisk": {"sizeGb": 200}})
    set_overlay(app, "gcp_batch", "Job", {"priority": 50})
    job, spec = job_of(await dryrun(app=app))
    assert spec["runnables"][0]["container"]["volumes"] == ["/run-1:/run"]
    assert spec["environment"]["secretVariables"] == {"K": "s"}
    assert job["allocationPolicy"]["instances"][0]["policy"] == {"bootDisk": {"sizeGb": 200}}
    assert job["priority"] == 50


async def test_a_workspace_becomes_an_image_in_the_repository(dryrun, tmp_path):
    pytest.importorskip("asyncjobx_docker")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()
    cfg = {"image_repo": "registry.example.com/jobs", "docker_host": "unix:///nonexistent"}
    _, spec = job_of(await dryrun(cfg, workspace=str(tmp_path / "code")))
    assert spec["runnables"][0]["container"]["imageUri"].startswith("registry.example.com/jobs:")


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"max_retries": 1, "cfg": {"spot": True}}, "a preemption spends a retry"),
        ({"num_replicas": 2, "cfg": {"spot": True}}, "cannot restart a gang"),
        ({"num_replicas": 2, "max_retries": 1}, "need not be replica 0's"),
        ({"metadata": STREAMING, "resource": Resource(1, 0, 900)}, "/dev/shm"),
        ({"max_retries": 11}, "at most 10 times"),
        ({"max_retries": 1, "num_replicas": 2}, "retries by REPLICA, not by APPLICATION"),
        (
            {"max_retries": 1, "num_replicas": 2, "retry_policy": RetryPolicy.REPLICA},
            "each replica",
        ),
        ({"max_retries": 1, "time_limit": 60}, "each attempt"),
        ({"time_limit": 15 * 24 * 3600}, "after 14 days"),
        ({"resource": Resource(1, 0, 1, {"fast": True})}, "no capability fast"),
        ({"resource": Resource(1, 0, 1, devices={"tpu": 1})}, "no device tpu"),
        (
            {"resource": Resource(1, 8, 1), "cfg": {"machine_type": "a3-highgpu-2g"}},
            "asks for 8 GPUs, and each a3-highgpu-2g has 2",
        ),
        (
            {
                "resource": Resource(1, 0, 1, {"node.kubernetes.io/instance-type": "c3-x"}),
                "cfg": {"machine_type": "n2-x"},
            },
            "n2-x, not c3-x",
        ),
    ],
)
async def test_warnings(dryrun, arguments, warning):
    plan = await dryrun(**arguments)
    job_of(plan)
    assert any(warning in text for text in plan.warnings)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"cfg": {"project": "My Project"}}, "a project's id"),
        ({"cfg": {"location": "us/central"}}, "a region"),
        ({"cfg": {"endpoint_url": "http://example.invalid:80"}}, "http:// on this machine"),
        ({"cfg": {"log_quota": 0}}, "at least 2"),
        ({"resource": Resource(1, 3, 1)}, "no A100 machine has 3 GPUs"),
        ({"resource": Resource(1, 1, 1), "cfg": {"machine_type": "n1-x"}}, "gpu_type is required"),
        ({"mounts": [VolumeMount("s3://bucket", "/b")]}, "gs://BUCKET"),
        ({"mounts": [BindMount("/a:b", "/b")]}, "with a colon"),
        ({"args": ["x" * 200_000]}, "Linux has room"),
        ({"args": ["x" * 100_000] * 11}, "Batch has room"),
        ({"metadata": STREAMING, "num_replicas": 2}, "enableImageStreaming"),
        ({"num_replicas": 1001}, "at most 1000"),
        ({"metadata": {"gcp_batch": {"environment": None}}}, "must stay"),
        ({"metadata": {"gcp_batch": {"Container": {"commands": ["x"]}}}}, "set entrypoint"),
    ],
)
async def test_refusals(dryrun, arguments, reason):
    with pytest.raises(UsageError, match=reason):
        await dryrun(**arguments)


@pytest.mark.parametrize("app_id", ["Run", "1st", "a_b", "a-"])
async def test_an_id_that_batch_would_refuse_is_refused_with_its_rule(bench, app_id):
    with pytest.raises(InvalidHandleError, match="lowercase letters"):
        await bench.submit(bench.app("true"), app_id=app_id)


async def test_a_bind_mount_needs_an_absolute_source(dryrun):
    with pytest.raises(InvalidAppError, match="'data' must be an absolute path"):
        await dryrun(mounts=[BindMount("data", "/data")])
