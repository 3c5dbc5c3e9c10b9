"""Runs, outputs and secrets. `released/` holds the requests that commit 0d3ee57 rendered."""

import json
import sys
from pathlib import Path

import pytest
from asyncjobx_aws.client import Client
from asyncjobx_aws.options import AwsOptions
from aws_standin.server import throttling

from asyncjobx import (
    AppDef,
    AppState,
    BackendUnavailableError,
    BindMount,
    Role,
    Secret,
    UnknownAppError,
    UnsupportedError,
    VolumeMount,
    set_overlay,
)

ARN = "arn:aws:secretsmanager:us-east-1:123456789012:secret:hf-token-AbCdEf"
BATCH, SAGEMAKER = (
    pytest.mark.parametrize("name", [name]) for name in ("aws_batch", "aws_sagemaker")
)


@pytest.fixture(params=["aws_batch", "aws_sagemaker"])
def name(request):
    return request.param


@pytest.fixture
def subject(subject_of, name):
    return subject_of(name)


async def test_a_running_job_of_the_last_release_is_read_whole(aws, bench, name):
    async def start():
        request = json.loads((Path(__file__).parent / f"released/{name}.json").read_text())
        client = Client(name.removeprefix("aws_"), "us-east-1", AwsOptions(endpoint_url=aws.url))
        if name == "aws_batch":
            definition = request["RegisterJobDefinition"]
            reply = await client.call("RegisterJobDefinition", jobDefinitionName="d", **definition)
            arn = reply["jobDefinitionArn"]
            await client.call("SubmitJob", jobDefinition=arn, **request["SubmitJob"])
        else:
            await client.call("CreateTrainingJob", **request)
        await client.close()

    role = Role("main", "busybox", entrypoint="sh", args=["-c", "echo up; exec sleep 900"])
    app = AppDef("old", [role], {"team": "vision"})
    handle = f"{name}://us-east-1{':gpu' if name == 'aws_batch' else ''}/old"
    await start()
    async with bench.stranger() as other:
        await bench.until_line(handle, "up", other)
        [listed] = await other.list(name, bench.subject.cfg, metadata={"team": "vision"})
        assert await other.list(name, bench.subject.cfg, metadata={"team": "audio"}) == []
    status = await bench.runner.status(handle)
    assert (status.state, status.name) == (AppState.RUNNING, "old")
    assert (status.metadata, status.output_dir) == ({"team": "vision"}, None)
    assert (listed.handle, listed.uid, len(status.uid)) == (handle, status.uid, 16)
    assert await bench.runner.describe(handle) == app

    assert await bench.submit(app, app_id="old") == handle
    await bench.runner.cancel(handle)
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.status.uid) == (AppState.CANCELLED, status.uid)
    assert outcome.texts == ["up"]

    await bench.runner.delete(handle)
    await start()
    assert (await bench.runner.status(handle)).uid not in (None, status.uid)
    await bench.runner.delete(handle)
    assert await bench.runner.list(name, bench.subject.cfg) == []


async def test_late_calls_for_a_deleted_run_leave_its_successor_alone(bench, scheduler):
    old = (await bench.run(bench.app("echo old"), app_id="x")).status
    await bench.runner.delete(old.handle)
    await bench.submit(bench.app("echo new; exec sleep 900"), app_id="x")
    await bench.until_line(old.handle, "new")

    await scheduler.cancel("x", old.uid)
    await scheduler.delete("x", old.uid)
    await scheduler.delete("x", None)
    with pytest.raises((UnknownAppError, UnsupportedError)):
        await scheduler.log_sources("x", old)
    new = await bench.runner.status(old.handle)
    assert (new.state, new.msg, new.uid == old.uid) == (AppState.RUNNING, "", False)
    await bench.until_line(old.handle, "new")


@BATCH
async def test_a_batch_id_may_change_hands_during_a_delete(bench, scheduler, monkeypatch):
    old = (await bench.run(bench.app("true"), app_id="x")).status
    named = scheduler._jobs.named

    async def after_a_rival(names):
        monkeypatch.setattr(scheduler._jobs, "named", named)
        async with bench.stranger() as rival:
            await rival.delete(old.handle)
            await bench.submit(bench.app("echo new; exec sleep 900"), rival, app_id="x")
        return await named(names)

    monkeypatch.setattr(scheduler._jobs, "named", after_a_rival)
    await scheduler.delete("x", old.uid)
    [new] = (await scheduler.list()).values()
    assert (new.is_terminal(), new.uid == old.uid) == (False, False)


@BATCH
async def test_batch_tells_how_deleted_runs_ended(bench, scheduler):
    ended = []
    for script in ("true", "exit 3", "exec sleep 900"):
        handle = await bench.submit(bench.app(script), app_id="x")
        ended.append(await (bench.runner.status if "sleep" in script else bench.wait)(handle))
        await scheduler.delete("x", ended[-1].uid)
        async with bench.stranger() as other:
            assert await other.list("aws_batch") == []
    states = [(await scheduler.final_status("x", status.uid)).state for status in ended]
    assert states == [AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED]
    assert await scheduler.final_status("x", "0" * 16) is None


@SAGEMAKER
async def test_sagemaker_tells_the_end_of_a_job_that_it_is_deleting(aws, bench, scheduler):
    failed = (await bench.run(bench.app("exit 3"), app_id="x")).status
    aws.sagemaker.jobs["x"]["TrainingJobStatus"] = "Deleting"
    assert await scheduler.poll(["x"]) == {}
    last = await scheduler.final_status("x", failed.uid)
    assert (last.state, last.msg) == (AppState.FAILED, failed.msg)
    assert await scheduler.final_status("x", "0" * 16) is None


@SAGEMAKER
async def test_a_throttled_stop_is_not_sent_again_without_a_new_check(aws, bench, scheduler):
    status = await bench.runner.status(await bench.submit(bench.app("sleep 900"), app_id="x"))
    aws.script["StopTrainingJob"].append(throttling("sagemaker"))
    with pytest.raises(BackendUnavailableError, match="throttling"):
        await scheduler.cancel("x", status.uid)
    assert aws.calls["StopTrainingJob"] == 1


@pytest.mark.parametrize(
    ("mounts", "warns"),
    [
        ([VolumeMount("fs-1", "/data")], False),
        ([BindMount("/fsx", "/data/runs")], False),
        ([VolumeMount("fs-1", "/data", read_only=True)], True),
        ([VolumeMount("fs-1", "/dat")], True),
        ([], True),
    ],
)
async def test_batch_warns_of_outputs_on_no_mount(dryrun, mounts, warns):
    plan = await dryrun("aws_batch", cfg={"output_root": "/data/runs"}, mounts=mounts)
    assert ["outputs are lost" in warning for warning in plan.warnings] == [True] * warns


@pytest.mark.parametrize(
    ("root", "cfg", "warns"),
    [
        ("/opt/ml/checkpoints", {"checkpoint_s3_uri": "s3://b/c"}, False),
        ("/c/runs", {"checkpoint_s3_uri": "s3://b/c", "checkpoint_local_path": "/c"}, False),
        ("/opt/ml/input/data/efs/runs", {}, False),
        ("/opt/ml/checkpoints", {}, True),
        ("/opt/ml/model", {}, True),
    ],
)
async def test_sagemaker_warns_of_outputs_that_it_does_not_keep(dryrun, root, cfg, warns):
    app = AppDef("train", [Role("main", "busybox", entrypoint="true")])
    source = {"FileSystemDataSource": {"FileSystemId": "fs-1", "FileSystemAccessMode": "rw"}}
    channels = {"InputDataConfig": [{"ChannelName": "efs", "DataSource": source}]}
    set_overlay(app, "aws_sagemaker", "CreateTrainingJob", channels)
    plan = await dryrun("aws_sagemaker", app, {"output_root": root, **cfg})
    assert ["output_root" in warning for warning in plan.warnings] == [True] * warns


async def test_a_secret_is_refused_with_the_name_of_the_store(dryrun, name):
    with pytest.raises(UnsupportedError, match=rf"secret TOKEN.*Secrets Manager.*{name}\.md"):
        await dryrun(name, env={"TOKEN": Secret.from_env("TOKEN")})


@BATCH
async def test_batch_takes_a_secret_from_the_store_by_an_overlay(aws, bench):
    aws.secrets[ARN] = "canary"
    bench.subject.cfg["execution_role_arn"] = "arn:aws:iam::123456789012:role/ecs"
    app = bench.app("echo $HF_TOKEN")
    secrets = {"secrets": [{"name": "HF_TOKEN", "valueFrom": ARN}]}
    set_overlay(app.roles[0], "aws_batch", "ContainerProperties", secrets)
    assert (await bench.run(app)).texts == ["canary"]
    assert "canary" not in repr([aws.batch.jobs, aws.batch.definitions])


@SAGEMAKER
async def test_a_training_job_fetches_its_secret_from_the_store(aws, bench):
    aws.secrets[ARN] = "canary"
    program = (
        "import os, botocore.session as s; c = s.get_session().create_client('secretsmanager'); "
        "print(c.get_secret_value(SecretId=os.environ['HF_TOKEN_ARN'])['SecretString'])"
    )
    env = {
        "HF_TOKEN_ARN": ARN,
        # SageMaker would give the role's credentials and the region.
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": aws.url,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    app = bench.app('exec "$@"', sys.executable, "-c", program, env=env)
    assert (await bench.run(app)).texts == ["canary"]
    assert "canary" not in repr(aws.sagemaker.jobs)


@SAGEMAKER
async def test_a_later_run_of_an_id_uploads_to_its_own_folder(aws, bench):
    bench.subject.cfg |= {"debugger_hook_config": True, "disable_profiler": False}
    plan = await bench.runner.dryrun(
        bench.app("true"), "aws_sagemaker", bench.subject.cfg, app_id="x"
    )
    folders = set()
    for _ in range(2):
        status = await bench.wait(await bench.runner.schedule(plan))
        job = aws.sagemaker.jobs["x"]
        folders.add(folder := f"s3://out/runs/x-{status.uid}/")
        for part in ("OutputDataConfig", "DebugHookConfig", "ProfilerConfig"):
            assert job[part]["S3OutputPath"] == folder
        await bench.runner.delete(status.handle)
    assert len(folders) == 2
