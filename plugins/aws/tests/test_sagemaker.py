"""SageMaker through the real client, on the stand-in."""

import asyncio

import pytest
from aws_standin.protocol import AwsError
from aws_standin.server import LOSE_REPLY

from asyncjobx import AppExistsError, AppState, BackendRefusedError, UnknownAppError


@pytest.fixture
def subject(subject_of):
    return subject_of("aws_sagemaker")


async def test_what_is_past_the_services_limits_still_arrives(bench):
    long = "a\\n'%s\n\r\u2028😀 " * 200
    args = [long, *map(str, range(150))]
    env = {"LONG": long, "odd.name": "1", **{f"V{n}": str(n) for n in range(120)}}
    script = 'echo got $# $V119; printf %s "$1$LONG" | od -An -v -tx1 | tr -d " \\n"'
    outcome = await bench.run(bench.app(script, *args, env=env))
    assert outcome.texts == ["got 151 119", (long * 2).encode().hex()]


async def test_a_variable_that_no_shell_can_name_arrives(bench):
    app = bench.app("", env={"odd.name": "it's ${replica_id}"}, num_replicas=2)
    app.roles[0].entrypoint, app.roles[0].args = "printenv", ["odd.name"]
    assert sorted((await bench.run(app)).texts) == ["it's 0", "it's 1"]


async def test_eleven_instances_know_their_ids(bench):
    outcome = await bench.run(bench.app("echo $1", "${replica_id}", num_replicas=11))
    assert sorted((line.replica, line.text) for line in outcome.lines) == [
        (n, str(n)) for n in range(11)
    ]


async def test_a_failure_names_the_instance_and_its_own_cause(bench):
    fail = 'printf "no data" >$SM_OUTPUT_DIR/failure; exit 4'
    script = f"if [ $ASYNCJOBX_REPLICA_ID = 1 ]; then {fail}; fi; exec sleep 900"
    status = await bench.wait(await bench.submit(bench.app(script, num_replicas=2)))
    assert status.msg == "main[1] exited with code 4: no data"


async def test_stopping_reaches_the_program_behind_the_shell(bench):
    script = "trap 'echo saved; exit' TERM; echo up $1; while :; do sleep 0.05; done"
    handle = await bench.submit(bench.app(script, "${replica_id}", num_replicas=2))
    for line in ("up 0", "up 1"):
        await bench.until_line(handle, line)
    await bench.runner.cancel(handle)
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.texts.count("saved")) == (AppState.CANCELLED, 2)


async def test_a_poll_describes_only_what_the_listing_shows_to_have_changed(aws, bench):
    aws.sagemaker.run_jobs = False
    handle = await bench.submit(bench.app("true"), app_id="s-0")
    jobs = aws.sagemaker.jobs
    jobs |= {f"s-{n}": {**jobs["s-0"], "TrainingJobName": f"s-{n}"} for n in range(1, 120)}
    jobs |= {f"x-{n}": {**jobs["s-0"], "TrainingJobName": f"x-{n}"} for n in range(100)}
    handles = [f"{handle[:-1]}{n}" for n in range(120)]
    await asyncio.gather(*map(bench.runner.status, handles))
    aws.sagemaker.move(jobs["s-7"], "Completed", "Completed")
    aws.calls.clear()
    statuses = await asyncio.gather(*map(bench.runner.status, handles))
    assert [n for n, status in enumerate(statuses) if status.is_terminal()] == [7]
    assert aws.calls == {"ListTrainingJobs": 3, "DescribeTrainingJob": 1}


async def test_a_lost_reply_is_no_error(aws, bench):
    aws.sagemaker.instance_quota = 1
    aws.script["CreateTrainingJob"].append(LOSE_REPLY)
    await bench.submit(bench.app("exec sleep 900"))
    assert (aws.calls["CreateTrainingJob"], len(aws.sagemaker.jobs)) == (1, 1)


async def test_a_job_that_is_not_ours_is_left_alone(aws, bench):
    aws.sagemaker.run_jobs = False
    handle = await bench.submit(bench.app("true"), app_id="theirs")
    aws.sagemaker.jobs["theirs"]["HyperParameters"] = {}
    async with bench.stranger() as stranger:
        assert await stranger.list("aws_sagemaker") == []
        with pytest.raises(AppExistsError):
            await bench.submit(bench.app("true"), stranger, app_id="theirs")
        with pytest.raises(UnknownAppError):
            await stranger.delete(handle)
    assert aws.sagemaker.jobs["theirs"]["TrainingJobStatus"] == "InProgress"


async def test_a_filter_warns_of_a_job_that_a_policy_hides(aws, bench, caplog):
    aws.sagemaker.run_jobs = False
    app = bench.app("true")
    app.metadata = {"team": "vision"}
    handles = {await bench.submit(app, app_id=name) for name in ("one", "two")}
    aws.script["DescribeTrainingJob"].append(AwsError("AccessDeniedException", "Not this one"))
    async with bench.stranger() as stranger:
        [listed] = await stranger.list("aws_sagemaker", metadata=app.metadata)
    [hidden] = handles - {listed.handle}
    assert f"metadata cannot be read: {hidden}" in caplog.text


async def test_the_logs_of_an_earlier_job_of_that_name_are_left_out(aws, bench):
    stream = "/aws/sagemaker/TrainingJobs", "again/algo-1-1000"
    aws.logs.writer(*stream)("old")
    aws.logs.created[stream] = 1_000_000
    assert (await bench.run(bench.app("echo new"), app_id="again")).texts == ["new"]


async def test_another_refusal_is_not_taken_for_a_missing_job(aws, bench):
    aws.sagemaker.run_jobs = False
    handle = await bench.submit(bench.app("true"))
    await bench.runner.status(handle)
    aws.script["DescribeTrainingJob"].append(AwsError("ValidationException", "Something else"))
    with pytest.raises(BackendRefusedError, match="Something else"):
        await bench.runner.status(handle)
    assert (await bench.runner.status(handle)).state is AppState.PENDING


async def test_an_exhausted_quota_is_one_clear_error(aws, bench):
    aws.sagemaker.instance_quota = 1
    with pytest.raises(
        BackendRefusedError, match=r"quota .* used up: .*ml.m5.large.*Service Quotas"
    ):
        await bench.submit(bench.app("true", num_replicas=2))
    assert aws.calls["CreateTrainingJob"] == 1


async def test_a_refused_delete_keeps_the_logs(aws, bench):
    handle = (await bench.run(bench.app("echo kept"))).status.handle
    aws.script["DeleteTrainingJob"].append(AwsError("ResourceInUse", "A warm pool is available"))
    with pytest.raises(BackendRefusedError, match="warm pool"):
        await bench.runner.delete(handle)
    assert (await bench.outcome(handle)).texts == ["kept"]


@pytest.mark.parametrize(("env", "interface"), [({}, "eth1"), ({"NCCL_SOCKET_IFNAME": "x"}, "x")])
async def test_nccl_uses_the_interface_that_sagemaker_names(bench, env, interface):
    outcome = await bench.run(bench.app("echo $NCCL_SOCKET_IFNAME", num_replicas=2, env=env))
    assert outcome.texts == [interface] * 2
