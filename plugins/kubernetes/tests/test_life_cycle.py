"""Plain Jobs keep the life cycle's rules while no Runner looks."""

import asyncio
import os

import pytest

from asyncjobx import JOIN, AppDef, AppState, BindMount, Checkpoint, Reason, Role, set_overlay

pytestmark = pytest.mark.service("kubernetes")
WAIT = "echo started $ASYNCJOBX_ATTEMPT; sleep 900 & wait"
POLITE = f"trap 'exit 0' TERM; {WAIT}"
NO_HELPER = {"helper_image": ""}


async def test_a_lone_replica_survives_an_eviction_with_no_helper(cluster, runner):
    async def evicted(app_id, then, max_interruptions=10, **fields):
        app = cluster.app(f"case $ASYNCJOBX_ATTEMPT in 0) {POLITE};; {then};; esac", **fields)
        app.max_interruptions = max_interruptions
        handle = await cluster.launch(app, app_id, grace_period=30, **NO_HELPER)
        await cluster.printed(runner, handle, "started 0")
        await cluster.evict(app_id)
        status = await cluster.unwatched_end(handle)
        return status.state, status.reason, status.num_restarts, status.msg.partition(":")[0]

    interrupted = (AppState.FAILED, Reason.INTERRUPTED, 0, "main[0] was interrupted")
    assert await asyncio.gather(
        evicted("again", "*) exit 213"),  # the guard's code for an interruption
        evicted("never", "*) true", max_interruptions=0),
        evicted("retried", "1) exit 3;; 2) true", max_retries=1),
    ) == [
        (AppState.FAILED, Reason.ERROR, 1, "main[0] exited with code 213"),
        interrupted,
        (AppState.SUCCEEDED, None, 2, ""),
    ]


async def test_a_deleted_pod_is_an_interruption(cluster, runner):
    async def deleted(app_id, first, replicas, time_limit=None, **cfg):
        app = cluster.app(f"[ $ASYNCJOBX_ATTEMPT = 1 ] || {{ {first}; }}", num_replicas=replicas)
        app.time_limit = time_limit
        handle = await cluster.launch(app, app_id, **cfg)
        await cluster.printed(runner, handle, "started 0", times=replicas)
        *_, pod = await cluster.list("pods", labelSelector=f"asyncjobx/app-id={app_id}")
        await cluster.call("DELETE", cluster.path("pods", pod["metadata"]["name"]))
        status = await cluster.unwatched_end(handle)
        return status.state, status.num_restarts

    timed = deleted("timed", POLITE, 1, 900, grace_period=30)
    deaf = deleted("deaf", f"trap '' TERM; {WAIT}", 2)
    assert await asyncio.gather(timed, deaf) == [(AppState.SUCCEEDED, 1)] * 2


async def test_a_gang_restarts_together_and_keeps_every_log(cluster, runner):
    script = (
        "echo run $ASYNCJOBX_ATTEMPT; case $ASYNCJOBX_REPLICA_ID$ASYNCJOBX_ATTEMPT in "
        "00) touch /in/up; sleep 900;; 10) until [ -e /in/up ]; do sleep 0.2; done; exit 3;; esac"
    )
    mounts = [BindMount(str(cluster.folder), "/in")]
    app = cluster.app(script, num_replicas=2, max_retries=1, mounts=mounts)
    handle = await cluster.launch(app, "gang")
    status = await cluster.unwatched_end(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg
    expected = [("main", k, n, f"run {n}") for k in range(2) for n in range(2)]
    assert await cluster.lines(runner, handle) == expected


async def test_a_failed_trainer_stops_the_server_and_tells_why(cluster, runner):
    code = (
        "import os, time; print('up'); os.mkdir('/in/${replica_id}')\n"
        "while not (${replica_id} and {'0', 'server'} <= set(os.listdir('/in'))): time.sleep(0.2)\n"
        "open('data.csv')"
    )
    image = os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"]
    trainers = Role("trainer", image, entrypoint="python3", args=["-c", code], num_replicas=2)
    app = AppDef("ps", [trainers, cluster.role("echo up; touch /in/server; sleep 900", "server")])
    for role in app.roles:
        role.mounts = [BindMount(str(cluster.folder), "/in")]
    handle = await cluster.launch(app, "ps")
    status = await cluster.unwatched_end(handle)
    assert (status.state, status.reason) == (AppState.FAILED, Reason.ERROR)
    assert status.msg.startswith("trainer[1] exited with code 1: FileNotFoundError")
    assert "Traceback" in status.structured_error_msg
    states = [replica.state.name for role in status.roles for replica in role.replicas]
    assert states == ["CANCELLED", "FAILED", "CANCELLED"]
    up = [line[:2] for line in await cluster.lines(runner, handle) if line[3] == "up"]
    assert up == [("server", 0), ("trainer", 0), ("trainer", 1)]


@pytest.mark.parametrize("victim", [0, 1], ids=["the leader", "its peer"])
async def test_an_eviction_restarts_a_gang_until_none_is_left(cluster, runner, victim):
    app = cluster.app(POLITE, num_replicas=2)
    app.max_interruptions = 1
    handle = await cluster.launch(app, "spot", grace_period=30)
    for attempt in range(2):
        await cluster.printed(runner, handle, f"started {attempt}", times=2)
        await cluster.evict("spot", replica=victim)
    status = await cluster.unwatched_end(handle)
    assert (status.state, status.reason) == (AppState.FAILED, Reason.INTERRUPTED)
    assert (status.msg, status.num_restarts) == (f"main[{victim}] was interrupted", 1)
    await cluster.until_evicted_pods_are_gone()
    expected = [("main", k, n, f"started {n}") for k in range(2) for n in range(2)]
    assert await cluster.lines(runner, handle) == expected
    assert (await cluster.log(runner, handle))[1] == []


async def test_a_pod_that_dies_whole_ends_its_gang(cluster, runner):
    """As after running out of memory: the supervisor dies with the program."""
    die = "kill -KILL $(ps -o pid,args | awk '$3 ~ /script$/ {print $1}')"
    app = cluster.app(f"[ ${{replica_id}} = 1 ] || {{ sleep 2; {die}; }}; sleep 900")
    app.roles[0].num_replicas = 2
    set_overlay(app.roles[0], "kubernetes", "V1Pod", {"spec": {"shareProcessNamespace": True}})
    status = await cluster.unwatched_end(await cluster.launch(app, "killed"))
    assert (status.state, status.reason, status.num_restarts) == (AppState.FAILED, Reason.ERROR, 0)
    assert status.msg == "main[0] exited with code 137"


@pytest.fixture
async def room_for_one_pod(cluster):
    await cluster.create("resourcequotas", "one", spec={"hard": {"pods": "1"}})

    async def counted():
        return (await cluster.list("resourcequotas"))[0]["status"].get("used")

    await cluster.until(counted)


async def test_a_gang_that_does_not_fit_is_pending(cluster, runner, room_for_one_pod):
    status = await cluster.seen(
        runner,
        await cluster.launch(cluster.app(WAIT, num_replicas=2), "tight"),
        lambda s: "quota" in s.msg and s.roles[0].replicas[0].state.name == "RUNNING",
    )
    assert status.state is AppState.PENDING


async def test_a_gang_that_does_not_fit_gives_up(cluster, runner, room_for_one_pod):
    """The second replica gets its pod once the first has given up, and so finds no leader."""
    handle = await cluster.launch(cluster.app(WAIT, num_replicas=2), "tight", gang_timeout=1)
    status = await cluster.unwatched_end(handle)
    assert (status.state, status.reason) == (AppState.FAILED, Reason.START_FAILED)
    assert "main[1]" in status.msg
    assert await cluster.lines(runner, handle) == []


async def test_the_checkpoint_signal_reaches_only_the_program(cluster, runner):
    """A shell's `&` would have it ignore SIGINT. It runs as nobody, on a read-only root."""
    script = (
        "trap 'echo saved; saved=1' INT; echo $state $attempt; "
        "until [ $saved ]; do sh -c 'trap \"echo child\" INT; sleep 1'; done; sleep 1"
    )
    app = cluster.app(script, env={"state": "as", "attempt": "given"})
    app.time_limit, app.checkpoint = 65, Checkpoint("INT", before=60, max_continuations=1)
    locked = {"runAsNonRoot": True, "runAsUser": 1234, "readOnlyRootFilesystem": True}
    container = {"name": "main", "securityContext": locked}
    set_overlay(app, "kubernetes", "V1Pod", {"spec": {JOIN("containers", on="name"): [container]}})
    handle = await cluster.launch(app, "saves", **NO_HELPER)
    status = await cluster.unwatched_end(handle)
    assert (status.reason, status.num_restarts) == (Reason.TIME_LIMIT, 1)
    said = [line[2:] for line in await cluster.lines(runner, handle)]
    assert said == [(n, text) for n in range(2) for text in ("as given", "saved")]


async def test_an_image_needs_no_shell(cluster, runner):
    def app(*args, **fields):
        role = Role("main", cluster.image, entrypoint="/tools/busybox", args=[*args], **fields)
        mounts = [{"name": "empty", "mountPath": "/bin"}, {"name": "tools", "mountPath": "/tools"}]
        fill = {"name": "fill", "image": cluster.image, "volumeMounts": mounts[1:]}
        spec = {
            "volumes": [{"name": name, "emptyDir": {}} for name in ("empty", "tools")],
            "initContainers": [{**fill, "command": ["cp", "/bin/busybox", "/tools"]}],
            JOIN("containers", on="name"): [{"name": "main", "volumeMounts": mounts}],
        }
        set_overlay(role, "kubernetes", "V1Pod", {"spec": spec})
        return AppDef("bare", [role])

    plan = await runner.dryrun(app("true"), cfg=NO_HELPER)
    main, guard = plan.request["items"][1]["spec"]["template"]["spec"]["containers"]
    guard["volumeMounts"] = main["volumeMounts"]
    handles = [
        await runner.schedule(plan),
        await runner.submit(app("true", num_replicas=2)),
        await runner.submit(app("true", max_retries=1), cfg={"always_use_helper": True}),
        await runner.submit(app("true", max_retries=1)),
    ]
    *ran, refused = [await cluster.ended(runner, handle) for handle in handles]
    assert [(status.state, status.msg) for status in ran] == [(AppState.SUCCEEDED, "")] * 3
    assert (refused.reason, refused.num_restarts) == (Reason.START_FAILED, 0)
    assert "always_use_helper" in refused.msg


async def test_the_same_submit_starts_nothing_after_a_ttl(cluster, tmp_path):
    app = cluster.app("true")
    async with cluster.runner(home=tmp_path / "home") as runner:
        other = await runner.submit(app, cfg={"node_selector": {"no": "where"}})
        async with runner.watch([other]) as events:  # so the Runner sees the Job go
            await anext(events)
            handle = await runner.submit(app, app_id="brief")
            first = await cluster.ended(runner, handle)
            path = cluster.path("jobs", "brief", "batch/v1")
            await cluster.call("PATCH", path, {"spec": {"ttlSecondsAfterFinished": 0}})

            async def gone():
                return not await cluster.call("GET", path, missing_ok=True)

            await cluster.until(gone)
            for _ in range(2):
                assert await runner.submit(app, app_id="brief") == handle
                assert await gone()
            status = await runner.status(handle)
    assert (status.state, status.uid) == (AppState.SUCCEEDED, first.uid)
