"""Submitting, polling and stopping, also when the service misbehaves."""

import asyncio

import pytest
from asyncjobx_gcp import scheduler
from gcp_standin.protocol import RpcError
from gcp_standin.server import LOSE_REPLY, LOSE_REQUEST, THROTTLED
from gcp_standin.tasks import Task

from asyncjobx import (
    AppExistsError,
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    RetryPolicy,
    UnknownAppError,
    set_overlay,
)

pytestmark = pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning")


def states(status):
    return [(r.state.name, r.exit_code, r.attempt) for role in status.roles for r in role.replicas]


async def test_a_thousand_apps_cost_twenty_calls_a_poll(gcp, bench, sweep):
    handles = await sweep(1000)
    for expected in ("RUNNING", "SUCCEEDED"):
        gcp.calls.clear()
        statuses = await asyncio.gather(*map(bench.runner.status, handles))
        assert {status.state.name for status in statuses} == {expected}
        assert gcp.calls == {"ListJobs": 20}
        for job in gcp.batch.jobs.values():
            job.tasks[0].move("SUCCEEDED")
            job.move("SUCCEEDED")


async def test_tasks_are_read_once_for_each_change(gcp, bench, sweep):
    [handle] = await sweep(1, num_replicas=5)
    job, gcp.batch.page_size = gcp.batch.jobs["s-0"], 2
    job.tasks[4].move("SUCCEEDED")
    for _ in range(2):
        status = await bench.runner.status(handle)
        assert states(status) == [("RUNNING", None, 0)] * 4 + [("SUCCEEDED", 0, 0)]
    assert gcp.calls["ListTasks"] == 3


async def test_a_retry_that_leaves_no_trace_on_the_job_is_seen(gcp, bench, sweep, monkeypatch):
    monkeypatch.setattr(scheduler, "_TASKS_FRESH_FOR", -1)
    [handle] = await sweep(1, max_retries=1)
    assert (await bench.runner.status(handle)).num_restarts == 0
    gcp.batch.jobs["s-0"].tasks[0].end(50001)
    gcp.batch.jobs["s-0"].tasks[0].move("RUNNING")
    assert (await bench.runner.status(handle)).num_restarts == 1


@pytest.mark.parametrize("refused", [False, True])
async def test_what_the_listing_does_not_give_is_asked_for(gcp, bench, sweep, refused):
    handles, gcp.batch.unlisted = await sweep(5), {"s-3"}
    gcp.script["ListJobs"] += [RpcError("INVALID_ARGUMENT", "invalid list filter")] * refused
    statuses = await asyncio.gather(*map(bench.runner.status, handles))
    assert [(status.state, status.stale) for status in statuses] == [(AppState.RUNNING, False)] * 5
    assert gcp.calls["GetJob"] == (5 if refused else 1)


async def test_a_listing_has_every_page_and_only_our_jobs(gcp, bench, sweep):
    handles, gcp.batch.page_size = await sweep(7), 2
    theirs = gcp.batch.jobs["s-6"].message
    theirs.labels.clear()
    theirs.task_groups[0].task_spec.environment.Clear()
    async with bench.stranger() as stranger:
        assert sorted(status.handle for status in await stranger.list("gcp_batch")) == handles[:6]
        with pytest.raises(AppExistsError):
            await bench.submit(bench.app("true"), stranger, app_id="s-6")
        for call in (stranger.status, stranger.cancel, stranger.delete):
            with pytest.raises(UnknownAppError):
                await call(handles[6])
    assert gcp.batch.jobs["s-6"].state == "RUNNING"


async def test_a_listing_with_a_hole_is_an_outage(gcp, bench):
    gcp.script["ListJobs"] += [b"\x1a\x02us"] * 4  # unreachable: "us"
    with pytest.raises(BackendUnavailableError, match="cannot reach us"):
        await bench.runner.list("gcp_batch", bench.subject.cfg)


@pytest.mark.parametrize("app_id", [None, "chosen"])
@pytest.mark.parametrize("fault", [LOSE_REPLY, LOSE_REQUEST, THROTTLED, b"", b"\xff"])
async def test_a_troubled_submit_starts_one_job(gcp, bench, app_id, fault):
    gcp.script["CreateJob"].append(fault)
    handle = await bench.submit(bench.app("true"), app_id=app_id)
    assert [*gcp.batch.jobs] == [handle.rpartition("/")[2]]


async def test_the_loser_of_a_race_learns_whose_the_id_is(gcp, bench):
    await bench.submit(bench.app("true"), app_id="x")
    gcp.script["GetJob"].append(RpcError("NOT_FOUND", "not yet"))
    with pytest.raises(AppExistsError):
        await bench.submit(bench.app("false"), app_id="x")
    assert gcp.calls["CreateJob"] == 2


async def test_a_submit_waits_for_the_deletion_of_its_id(gcp, bench, until):
    handle = (await bench.run(bench.app("true"), app_id="x")).status.handle
    gcp.batch.run_jobs = False
    await bench.runner.delete(handle)
    gcp.calls.clear()
    submit = asyncio.create_task(bench.submit(bench.app("exit 5"), app_id="x"))
    await until(lambda: gcp.calls["GetJob"] > 1)
    gcp.batch.run_jobs = True
    assert (await bench.wait(await submit)).msg == "main[0] exited with code 5"


@pytest.mark.parametrize("fault", [b"", b"\xff", THROTTLED])
async def test_a_bad_reply_does_not_lose_the_app(gcp, bench, sweep, fault):
    [handle] = await sweep(1)
    await bench.runner.status(handle)
    gcp.script["GetJob"].append(fault)
    status = await bench.runner.status(handle)
    assert (status.state, status.stale) == (AppState.RUNNING, True)


async def test_a_refusal_is_not_taken_for_a_missing_job(gcp, bench, sweep):
    [handle] = await sweep(1)
    gcp.script["GetJob"].append(RpcError("PERMISSION_DENIED", "not a viewer"))
    with pytest.raises(BackendRefusedError, match="not a viewer"):
        await bench.runner.status(handle)
    assert (await bench.runner.status(handle)).state is AppState.RUNNING


async def test_only_the_failed_replica_is_retried(bench):
    script = "echo run $ASYNCJOBX_ATTEMPT; [ $TORCHX_REPLICA_IDX$ASYNCJOBX_ATTEMPT != 10 ]"
    outcome = await bench.run(bench.app(script, num_replicas=2, max_retries=1))
    assert states(outcome.status) == [("SUCCEEDED", 0, 0), ("SUCCEEDED", 0, 1)]
    lines = sorted((line.replica, line.text) for line in outcome.lines)
    assert lines == [(0, "run 0"), (1, "run 0"), (1, "run 1")]


async def test_replica_0_is_on_the_main_node_whichever_task_runs_there(bench, monkeypatch):
    monkeypatch.setattr(Task, "_place", staticmethod(lambda index, count: count - 1 - index))
    script = "echo run $ASYNCJOBX_REPLICA_ID vm-$BATCH_NODE_INDEX $ASYNCJOBX_RANK0_HOST"
    outcome = await bench.run(bench.app(script, num_replicas=2))
    assert sorted(outcome.said("run")) == ["0 vm-0 vm-0", "1 vm-1 vm-0"]
    assert "asyncjobx: task 0 runs as replica 1" in outcome.texts


async def test_a_retry_on_another_node_keeps_its_replica_id(bench, monkeypatch):
    monkeypatch.setattr(Task, "_place", staticmethod(lambda index, count: 0))
    script = "echo run $ASYNCJOBX_REPLICA_ID"
    outcome = await bench.run(bench.app(script, num_replicas=2, max_retries=1))
    assert sorted(outcome.said("run")) == ["0", "1"]


async def test_on_spot_vms_a_failure_of_the_program_is_still_final(bench):
    bench.subject.cfg["spot"] = True
    script = "[ $ASYNCJOBX_REPLICA_ID = 0 ] || exit 4; exec sleep 900"
    app = bench.app(script, num_replicas=2, retry_policy=RetryPolicy.REPLICA)
    status = await bench.wait(await bench.submit(app))
    assert (status.reason, states(status)) == ("ERROR", [("CANCELLED", None, 0), ("FAILED", 4, 0)])


async def test_every_reader_sees_why_the_others_were_stopped(gcp, bench, caplog):
    app = bench.app("[ $ASYNCJOBX_REPLICA_ID = 0 ] || exit 4; exec sleep 900", num_replicas=2)
    gcp.script["CancelJob"] += [RpcError("PERMISSION_DENIED", "a viewer")] * 2
    handle = (await bench.wait(await bench.submit(app))).handle
    [warning] = [message for message in caplog.messages if "a viewer" in message]
    assert "main[1] exited with code 4; other replicas are still running" in warning
    async with bench.stranger() as stranger:
        status = await stranger.status(handle)
    assert (status.state, status.msg) == (AppState.FAILED, "main[1] exited with code 4")
    assert states(status) == [("CANCELLED", None, 0), ("FAILED", 4, 0)]


async def test_an_attempt_that_ran_out_of_time_is_the_last(bench):
    app = bench.app("exec sleep 900", max_retries=3)
    app.time_limit = 1
    status = await bench.wait(await bench.submit(app))
    assert (status.msg, status.num_restarts) == ("main[0] failed: the time limit ran out", 0)


async def test_cancelling_twice_is_no_error_but_a_refusal_is(gcp, bench):
    gcp.batch.run_jobs = False
    handle = await bench.submit(bench.app("true"))
    gcp.script["CancelJob"].append(RpcError("PERMISSION_DENIED", "a viewer"))
    with pytest.raises(BackendRefusedError, match="a viewer"):
        await bench.runner.cancel(handle)
    for _ in range(2):
        await bench.runner.cancel(handle)
    status = await bench.runner.status(handle)
    assert (status.state, status.msg) == (AppState.PENDING, "stopping")


async def test_a_misspelt_overlay_is_refused_before_it_is_sent(gcp, bench):
    app = bench.app("true")
    set_overlay(app, "gcp_batch", "Job", {"prioritty": 5})
    with pytest.raises(BackendRefusedError, match='no field named "prioritty"'):
        await bench.submit(app)
    assert not gcp.calls
