"""What dry runs show, warn of and refuse."""

import json

import pytest
from asyncjobx_aws.resources import EFA, INSTANCE_TYPE, NEURON, providers
from aws_standin.protocol import check_shape, service_model

from asyncjobx import (
    AppDef,
    BindMount,
    DeviceMount,
    InvalidAppError,
    InvalidOptionError,
    Resource,
    Role,
    UnsupportedError,
    VolumeMount,
    set_overlay,
)
from asyncjobx.components import dist
from asyncjobx.specs import resource


def check(service, operation, request):
    check_shape(request, service_model(service).operation_model(operation).input_shape, operation)


def test_named_resources():
    assert len({provider.name for provider in providers()}) == 61
    assert resource(h="aws_t3.medium") == Resource(2, 0, 3932, {INSTANCE_TYPE: "t3.medium"})
    assert resource(h="aws_p5.48xlarge") == Resource(
        192, 8, 2048 * 983, {INSTANCE_TYPE: "p5.48xlarge"}, {EFA: 32}
    )
    assert resource(h="aws_trn1.32xlarge").devices == {EFA: 8, NEURON: 16}


async def test_sagemaker_refuses_the_named_resources_that_it_does_not_train_on(dryrun):
    offered = service_model("sagemaker").shape_for("TrainingInstanceType").enum
    refused = []
    for name in (names := [provider.name for provider in providers()]):
        try:
            await dryrun("aws_sagemaker", cfg={"instance_type": None}, resource=resource(h=name))
        except UnsupportedError:
            refused.append(name)
    assert refused == [name for name in names if name.replace("aws_", "ml.") not in offered]


async def test_dist_ddp_leaves_room_in_the_overrides_of_ecs(dryrun):
    app = dist.ddp("--lr", "0.1", script="train.py", j="2x2", image="train:1")
    job = (await dryrun("aws_batch", app)).request["SubmitJob"]
    [nodes] = job["nodeOverrides"]["nodePropertyOverrides"]
    assert len(json.dumps(nodes["containerOverrides"])) < 6_500  # with its variables


async def test_one_replica_is_a_plain_container_job(dryrun):
    plan = await dryrun("aws_batch", args=["${app_id}", "$HOME"])
    assert (plan.handle, plan.warnings) == ("aws_batch://us-east-1:gpu/run-1", [])
    assert plan.request["RegisterJobDefinition"]["type"] == "container"
    assert plan.request["SubmitJob"]["containerOverrides"]["command"] == ["echo", "run-1", "$HOME"]


@pytest.mark.parametrize(
    ("entrypoint", "first"),
    [("python3.12", "python3.12"), ("torchrun", "python3"), ("bash", "bash"), ("a.py", "a.py")],
)
async def test_a_command_needs_no_program_that_its_entrypoint_does_not_imply(
    dryrun, entrypoint, first
):
    job = (await dryrun("aws_batch", entrypoint=entrypoint, args=["x"])).request["SubmitJob"]
    command = job["containerOverrides"]["command"]
    assert (command[0], command[-2:]) == (first, [entrypoint, "x"])


async def test_a_long_command_goes_without_the_launcher(dryrun):
    args = ["-c", "#" * 6_000]
    plan = await dryrun("aws_batch", entrypoint="python", args=args)
    assert plan.request["SubmitJob"]["containerOverrides"]["command"] == ["python", *args]
    assert "no room" in plan.warnings[0]


async def test_a_queues_arn_names_the_region(dryrun):
    plan = await dryrun(
        "aws_batch", cfg={"queue": "arn:aws:batch:eu-west-1:123456789012:job-queue/q"}
    )
    assert plan.handle == "aws_batch://eu-west-1:q/run-1"


async def test_every_batch_option_reaches_the_request(dryrun):
    cfg = {
        "user": "ana",
        "privileged": True,
        "share_id": "team",
        "priority": 7,
        "job_role_arn": "arn:job",
        "execution_role_arn": "arn:run",
        "ulimits": "nofile:10:20,memlock:-1:-1",
    }
    mounts = [BindMount("/a", "/b", True), VolumeMount("fs-1", "/c"), DeviceMount("/d", "/e", "r")]
    trn = resource(h="aws_trn1.32xlarge")
    roles = [
        Role("head", "i", entrypoint="x", mounts=mounts, resource=Resource(0, 2, 512)),
        Role("worker", "i", entrypoint="x", num_replicas=3, resource=trn),
    ]
    app = AppDef("a[b]", roles, {"team": "vision", "note": "50%"}, time_limit=90.5)
    request = (await dryrun("aws_batch", app, cfg)).request
    definition, job = request["RegisterJobDefinition"], request["SubmitJob"]
    check("batch", "RegisterJobDefinition", {**definition, "jobDefinitionName": "n"})
    check("batch", "SubmitJob", {**job, "jobDefinition": "n"})

    head, worker = definition["nodeProperties"]["nodeRangeProperties"]
    assert (head["targetNodes"], worker["targetNodes"]) == ("0:0", "1:3")
    assert head["container"] == {
        "image": "i",
        "instanceType": "trn1.32xlarge",
        "resourceRequirements": [
            {"type": "VCPU", "value": "1"},
            {"type": "MEMORY", "value": "512"},
            {"type": "GPU", "value": "2"},
        ],
        "linuxParameters": {
            "sharedMemorySize": 512,
            "devices": [{"hostPath": "/d", "containerPath": "/e", "permissions": ["READ"]}],
        },
        "volumes": [
            {"name": "mount-0", "host": {"sourcePath": "/a"}},
            {"name": "mount-1", "efsVolumeConfiguration": {"fileSystemId": "fs-1"}},
        ],
        "mountPoints": [
            {"sourceVolume": "mount-0", "containerPath": "/b", "readOnly": True},
            {"sourceVolume": "mount-1", "containerPath": "/c", "readOnly": False},
        ],
        "ulimits": [
            {"name": "nofile", "softLimit": 10, "hardLimit": 20},
            {"name": "memlock", "softLimit": -1, "hardLimit": -1},
        ],
        "privileged": True,
        "jobRoleArn": "arn:job",
        "executionRoleArn": "arn:run",
    }
    assert [device["hostPath"] for device in worker["container"]["linuxParameters"]["devices"]] == [
        *(f"/dev/infiniband/uverbs{n}" for n in range(8)),
        *(f"/dev/neuron{n}" for n in range(16)),
    ]
    assert (job["shareIdentifier"], job["schedulingPriorityOverride"]) == ("team", 7)
    assert job["timeout"] == {"attemptDurationSeconds": 91}
    del job["tags"]["asyncjobx/fingerprint"]
    assert job["tags"] == {"asyncjobx/app-name": "a_b_", "asyncjobx/user": "ana", "team": "vision"}


async def test_every_sagemaker_option_reaches_the_request(dryrun):
    provider = "arn:aws:lambda:us-east-1:123456789012:function:f"
    cfg = {
        "instance_type": None,
        "instance_count": 2,
        "volume_size": 50,
        "volume_kms_key": "vk",
        "keep_alive_period_in_seconds": 60,
        "max_run": 100,
        "use_spot_instances": True,
        "max_wait": 200,
        "max_retry_attempts": 3,
        "input_mode": "FastFile",
        "output_path": None,
        "output_kms_key": "ok",
        "disable_output_compression": True,
        "model_uri": "s3://b/model",
        "checkpoint_s3_uri": "s3://b/c",
        "checkpoint_local_path": "/c",
        "subnets": "subnet-1",
        "security_group_ids": "sg-1",
        "enable_network_isolation": True,
        "encrypt_inter_container_traffic": True,
        "environment": {"A": "cfg", "B": "cfg"},
        "hyperparameters": {"lr": 0.1},
        "container_log_level": 20,
        "tags": '[{"Key": "k", "Value": "v"}]',
        "metric_definitions": [{"Name": "loss", "Regex": "loss=(.*)"}],
        "enable_sagemaker_metrics": True,
        "debugger_hook_config": True,
        "disable_profiler": True,
        "enable_infra_check": False,
        "training_repository_credentials_provider_arn": provider,
    }
    role = {"num_replicas": 2, "env": {"A": "role"}, "resource": resource(h="aws_p5.48xlarge")}
    plan = await dryrun("aws_sagemaker", cfg=cfg, **role)
    request = plan.request
    output = (
        f"s3://sagemaker-us-east-1-123456789012/run-1-{request['Environment']['ASYNCJOBX_UID']}/"
    )
    check("sagemaker", "CreateTrainingJob", request)
    assert (plan.handle, plan.warnings) == ("aws_sagemaker://us-east-1/run-1", [])
    assert request["HyperParameters"].pop("sagemaker_asyncjobx_0").startswith('{"format":1,')
    assert (request["Environment"]["A"], request["Environment"]["B"]) == ("role", "cfg")
    assert {"Key": "k", "Value": "v"} in request["Tags"]
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] == "s3://b/model"
    algorithm = {
        "TrainingInputMode": "FastFile",
        "MetricDefinitions": cfg["metric_definitions"],
        "EnableSageMakerMetricsTimeSeries": True,
        "TrainingImageConfig": {
            "TrainingRepositoryAccessMode": "Vpc",
            "TrainingRepositoryAuthConfig": {"TrainingRepositoryCredentialsProviderArn": provider},
        },
    }
    assert algorithm.items() <= request["AlgorithmSpecification"].items()
    rest = {
        "ResourceConfig": {
            "InstanceType": "ml.p5.48xlarge",
            "InstanceCount": 2,
            "VolumeSizeInGB": 50,
            "VolumeKmsKeyId": "vk",
            "KeepAlivePeriodInSeconds": 60,
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": 100, "MaxWaitTimeInSeconds": 200},
        "OutputDataConfig": {"S3OutputPath": output, "KmsKeyId": "ok", "CompressionType": "NONE"},
        "CheckpointConfig": {"S3Uri": "s3://b/c", "LocalPath": "/c"},
        "VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]},
        "EnableNetworkIsolation": True,
        "EnableInterContainerTrafficEncryption": True,
        "EnableManagedSpotTraining": True,
        "RetryStrategy": {"MaximumRetryAttempts": 3},
        "DebugHookConfig": {"S3OutputPath": output},
        "ProfilerConfig": {"DisableProfiler": True},
        "InfraCheckConfig": {"EnableInfraCheck": False},
        "HyperParameters": {"lr": "0.1", "sagemaker_container_log_level": "20"},
    }
    assert {key: request[key] for key in rest} == rest


async def test_overlays(dryrun):
    app = AppDef("a", [Role("r", "i", entrypoint="x")])
    set_overlay(app.roles[0], "aws_batch", "ContainerProperties", {"user": "u-${app_id}"})
    set_overlay(app, "aws_batch", "RegisterJobDefinition", {"propagateTags": True})
    set_overlay(app, "aws_batch", "SubmitJob", {"retryStrategy": {"attempts": 3}})
    set_overlay(
        app, "aws_sagemaker", "CreateTrainingJob", {"ResourceConfig": {"VolumeSizeInGB": 9}}
    )
    request = (await dryrun("aws_batch", app)).request
    definition, job = request["RegisterJobDefinition"], request["SubmitJob"]
    assert (definition["containerProperties"]["user"], definition["propagateTags"]) == (
        "u-run-1",
        True,
    )
    assert job["retryStrategy"] == {"attempts": 3}
    assert "AWS_BATCH_JOB_ATTEMPT" in job["containerOverrides"]["command"][-1]
    assert (await dryrun("aws_sagemaker", app)).request["ResourceConfig"]["VolumeSizeInGB"] == 9

    for name, overlay in (
        ("aws_batch", {"jobName": "x"}),
        ("aws_sagemaker", {"TrainingJobName": "x"}),
    ):
        app.metadata = {name: overlay}
        with pytest.raises(UnsupportedError, match="Name must stay"):
            await dryrun(name, app)


@pytest.mark.parametrize(
    ("scheduler", "arguments", "warning"),
    [
        ("aws_batch", {"num_replicas": 2}, "main[0] decides"),
        ("aws_batch", {"max_retries": 10}, "at most 10 attempts"),
        ("aws_batch", {"cfg": {"priority": 1}}, "without share_id"),
        ("aws_batch", {"resource": Resource(1, 0, 1, {INSTANCE_TYPE: "m5.large"})}, "m5.large"),
        ("aws_batch", {"resource": Resource(1, 0, 1, devices={"x/tpu": 1})}, "no device x/tpu"),
        ("aws_sagemaker", {"resource": Resource(1, 8, 1)}, "gets one ml.m5.large"),
        ("aws_sagemaker", {"cfg": {"base_job_name": "x"}}, "base_job_name has no effect"),
    ],
)
async def test_warnings(dryrun, scheduler, arguments, warning):
    [said] = (await dryrun(scheduler, **arguments)).warnings
    assert warning in said


LONG_VARIABLE = {"environment": [{"name": "A", "value": "x" * 8_000}]}
TWO_TYPES = [
    Role(t, "i", entrypoint="x", resource=Resource(1, 0, 1, {INSTANCE_TYPE: t})) for t in "ab"
]


@pytest.mark.parametrize(
    ("scheduler", "arguments", "reason"),
    [
        ("aws_batch", {"cfg": {"ulimits": "nofile:1"}}, "NAME:SOFT:HARD"),
        ("aws_batch", {"cfg": {"priority": 10_000}}, "0 to 9999"),
        ("aws_batch", {"cfg": {"queue": "a b"}}, "not the name or ARN"),
        ("aws_batch", {"cfg": {"quotas": "GetLogEvent:5"}}, "any of SubmitJob"),
        ("aws_batch", {"env": {"AWS_BATCH_X": "1"}}, "keeps the name AWS_BATCH_X"),
        ("aws_batch", {"args": ["x" * 4_000], "env": {"A": "x" * 4_000}}, "room for 7,168"),
        ("aws_batch", {"args": ['"' * 4_000], "num_replicas": 2}, "room for 7,168"),
        ("aws_batch", {"metadata": {"aws_batch": LONG_VARIABLE}}, "room for 7,168"),
        ("aws_batch", {"metadata": {"aws_batch": {"user": "x" * 30_000}}}, "room for 24,320"),
        ("aws_batch", {"app": AppDef("a", TWO_TYPES)}, "one instance type"),
        ("aws_batch", {"after": [f"aws_batch://us-east-1:gpu/a{n}" for n in range(21)]}, "20"),
        ("aws_sagemaker", {"args": ["x" * 30_000]}, "takes 100 arguments of 256"),
        ("aws_sagemaker", {"cfg": {"role": "training"}}, "arn:aws:iam"),
        ("aws_sagemaker", {"cfg": {"instance_type": None}}, "instance_type is required"),
        ("aws_sagemaker", {"cfg": {"instance_count": 2}}, "num_replicas=1"),
        ("aws_sagemaker", {"cfg": {"source_dir": "."}}, "workspace"),
        ("aws_sagemaker", {"cfg": {"subnets": "s"}}, "needs the option security_group_ids"),
        ("aws_sagemaker", {"cfg": {"tags": [{"key": "k"}]}}, "Key and Value"),
    ],
)
async def test_refusals(dryrun, scheduler, arguments, reason):
    with pytest.raises((UnsupportedError, InvalidOptionError), match=reason):
        await dryrun(scheduler, **arguments)


async def test_a_bind_mount_needs_an_absolute_source(dryrun):
    with pytest.raises(InvalidAppError, match="'data' must be an absolute path"):
        await dryrun("aws_batch", mounts=[BindMount("data", "/data")])
