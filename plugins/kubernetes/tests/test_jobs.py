"""Plain Jobs on the real cluster, beyond the conformance suite."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from asyncjobx_kubernetes.schema import GUARD, LOG_MARK

from asyncjobx import (
    JOIN,
    AppDef,
    AppExistsError,
    AppState,
    BackendRefusedError,
    BindMount,
    LogLine,
    Notice,
    Resource,
    RetryPolicy,
    UnknownAppError,
    VolumeMount,
    set_overlay,
)

pytestmark = [
    pytest.mark.service("kubernetes"),
    pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning"),
]
LONG = "echo started; sleep 900"
NOWHERE = {"node_selector": {"no": "where"}}


def replicas(status):
    return [replica for role in status.roles for replica in role.replicas]


async def test_replicas_reach_rank_0_and_each_other_by_name(cluster, runner):
    serve = (
        "echo 'read who; echo $who >>/tmp/heard' >/tmp/hear; touch /tmp/heard; "
        "nc -ll -p 29500 -e sh /tmp/hear & "
        "until [ $(sort -u /tmp/heard | wc -l) = 3 ]; do sleep 0.1; done; sort -u /tmp/heard"
    )
    call = (
        "until echo $ASYNCJOBX_ROLE ${replica_id} $(hostname -f) | nc $ASYNCJOBX_RANK0_HOST 29500; "
        "do sleep 0.2; done 2>/dev/null"
    )
    first = cluster.role(f"if [ ${{replica_id}} = 0 ]; then {serve}; else {call}; fi", "a")
    first.num_replicas = 2
    handle = await runner.submit(AppDef("peers", [first, cluster.role(call, "b", num_replicas=2)]))
    status = await cluster.ended(runner, handle)
    assert status.state is AppState.SUCCEEDED, status.msg
    heard, _ = await cluster.log(runner, handle, role="a", replica=0)
    assert heard == [f"{r.role} {r.id} {r.hostname}.cluster.local" for r in replicas(status)[1:]]


async def test_options_and_overlays_reach_the_pod(cluster, runner, tmp_path):
    await cluster.create("secrets", "keys", stringData={"token": "s3cret", "WHOLE": "all"})
    await cluster.create("serviceaccounts", "trainer")
    priority = {"metadata": {"name": cluster.namespace}, "value": 7}
    await cluster.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    (tmp_path / "data").write_text("mounted\n")
    (tmp_path / "pod.yaml").write_text("spec: {hostAliases: [{ip: 10.1.2.3, hostnames: [store]}]}")
    app = cluster.app(
        "echo $TOKEN $WHOLE $NODE $EXTRA $PYTHONUNBUFFERED; cat /in/data; grep store /etc/hosts; "
        "touch /in/new 2>/dev/null || echo read-only",
        env={"NODE": "[FIELD_PATH]spec.nodeName", "EXTRA": "${app_id}"},
        mounts=[BindMount(str(tmp_path), "/in", read_only=True)],
        resource=Resource(cpu=1, gpu=0, memMB=256),
        port_map={"TensorBoard_port_of_rank_0": 6006, "80": 80},
    )
    app.metadata["kubernetes"] = str(tmp_path / "pod.yaml")
    overlay = {"spec": {JOIN("containers", on="name"): [{"name": "main", "workingDir": "/tmp"}]}}
    set_overlay(app.roles[0], "kubernetes", "V1Pod", overlay)
    cfg = {
        "service_account": "trainer",
        "priority_class": cluster.namespace,
        "node_selector": {"kubernetes.io/hostname": "node1"},
        "tolerations": ["gpu=yes:NoSchedule", {"key": "spot", "operator": "Exists"}],
        "labels": {"team": "vision"},
        "annotations": {"note": "any text"},
        "image_pull_secrets": ["pull"],
        "env_from_secrets": ["keys"],
        "secret_env": {"TOKEN": "keys/token"},
    }
    handle = await runner.submit(app, cfg=cfg, app_id="full")
    status = await cluster.ended(runner, handle)
    assert status.state is AppState.SUCCEEDED, status.msg
    assert status.submit_time <= status.start_time <= status.end_time
    lines, _ = await cluster.log(runner, handle)
    assert lines == ["s3cret all node1 full 1", "mounted", "10.1.2.3\tstore", "read-only"]
    [pod] = await cluster.list("pods")
    spec, [container, _guard] = pod["spec"], pod["spec"]["containers"]
    assert (spec["serviceAccountName"], spec["priority"]) == ("trainer", 7)
    assert {"gpu", "spot"} <= {toleration["key"] for toleration in spec["tolerations"]}
    assert (spec["imagePullSecrets"], container["workingDir"]) == ([{"name": "pull"}], "/tmp")
    assert container["resources"]["requests"] == {"cpu": "900m", "memory": "128M"}
    for each in (pod, *await cluster.jobs(), *await cluster.list("services")):
        assert each["metadata"]["labels"]["team"] == "vision"
        assert each["metadata"]["annotations"]["note"] == "any text"
    async with cluster.runner() as stranger:
        assert (await stranger.describe(handle)).roles[0].mounts == app.roles[0].mounts


async def test_a_stuck_app_says_why_and_can_be_cancelled(cluster, runner):
    absent = [VolumeMount("no-claim", "/data")]
    cases = [
        (cluster.app("true"), NOWHERE, "didn't match Pod's node affinity/selector"),
        (cluster.app("true", resource=Resource(1, 8, 64)), {}, "Insufficient nvidia.com/gpu"),
        (cluster.app("true", mounts=absent), {}, '"no-claim" not found'),
        (cluster.app("true", image="127.0.0.1:5000/none:1"), {}, "127.0.0.1:5000/none:1"),
        (cluster.app("true"), {"secret_env": {"A": "none/key"}}, 'secret "none" not found'),
        (cluster.app("true"), {"service_account": "none"}, 'serviceaccount "none" not found'),
    ]

    async def check(app, cfg, cause):
        handle = await runner.submit(app, cfg=cfg)
        status = await cluster.seen(runner, handle, lambda status: cause in status.msg)
        assert (status.state, status.start_time) == (AppState.PENDING, None)
        assert status.msg.startswith("main")
        await runner.cancel(handle)
        status = await cluster.ended(runner, handle)
        assert (status.state, status.start_time) == (AppState.CANCELLED, None)

    await asyncio.gather(*(check(*case) for case in cases))


async def test_cancel_keeps_everything_and_delete_nothing(cluster, runner):
    script = "trap 'echo bye; exit 0' TERM; echo started; sleep 900 & wait"
    roles = [cluster.role(script, "a", num_replicas=2), cluster.role(script, "b")]
    handle = await runner.submit(AppDef("two", roles), cfg={"grace_period": 60})
    await cluster.printed(runner, handle, "started", times=3)
    await runner.cancel(handle)
    assert (await cluster.ended(runner, handle)).state is AppState.CANCELLED
    async with cluster.runner() as stranger:
        status = await stranger.status(handle)
        assert {status.state, *(r.state for r in replicas(status))} == {AppState.CANCELLED}
        lines, notices = await cluster.log(stranger, handle)
        assert (lines, notices) == (["started", "bye"] * 3, [])
        assert len(await cluster.jobs()) == 2
        await stranger.delete(handle)
    assert await cluster.jobs() == await cluster.list("services") == []
    await cluster.until_none("pods")


async def test_a_retry_restarts_one_replica_and_keeps_its_earlier_log(cluster, runner):
    script = "echo ${replica_id} $ASYNCJOBX_ATTEMPT; [ ${replica_id}$ASYNCJOBX_ATTEMPT != 00 ]"
    app = cluster.app(script, num_replicas=2, max_retries=1, retry_policy=RetryPolicy.REPLICA)
    handle = await runner.submit(app)
    status = await cluster.ended(runner, handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1)
    assert [(r.attempt, r.exit_code) for r in replicas(status)] == [(1, 0), (0, 0)]
    assert await cluster.log(runner, handle, replica=0) == (["0 0", "0 1"], [])


@pytest.mark.parametrize("leeway", [{"max_retries": 3}, {"min_replicas": 1}], ids=min)
async def test_a_cancel_is_neither_retried_nor_tolerated(cluster, runner, leeway):
    app = cluster.app(LONG, num_replicas=2, retry_policy=RetryPolicy.REPLICA, **leeway)
    handle = await runner.submit(app)
    await cluster.printed(runner, handle, "started", times=2)
    await runner.cancel(handle)
    status = await cluster.ended(runner, handle)
    assert (status.state, status.num_restarts) == (AppState.CANCELLED, 0)

    async def job_has_ended():
        [job] = await cluster.jobs()
        return "Failed" in [condition["type"] for condition in job["status"].get("conditions", [])]

    await cluster.until(job_has_ended)
    assert (await runner.status(handle)).state is AppState.CANCELLED


async def test_what_ends_an_app_from_outside_is_never_success(cluster, runner):
    async def after(app_id, deed):
        app = cluster.app("trap 'exit 0' TERM; echo started; sleep 900 & wait")
        app.max_interruptions = 0
        handle = await runner.submit(app, cfg={"grace_period": 30}, app_id=app_id)
        await cluster.printed(runner, handle, "started")
        [pod] = await cluster.list("pods", labelSelector=f"asyncjobx/app-id={app_id}")
        await deed(pod["metadata"]["name"])
        status = await cluster.ended(runner, handle)
        assert status.state is AppState.FAILED
        return status.msg

    async def delete_pod(pod):
        await cluster.call("DELETE", cluster.path("pods", pod))

    async def delete_job(pod):
        path = cluster.path("jobs", "deleted", "batch/v1")
        await cluster.call("DELETE", path, propagationPolicy="Background")

    cut, deleted = await asyncio.gather(after("cut", delete_pod), after("deleted", delete_job))
    assert cut == "main[0] was interrupted"
    assert "no longer has this app" in deleted
    await cluster.until_none("services", labelSelector="asyncjobx/app-id=deleted")


async def test_kueue_holds_admits_and_preempts(cluster, runner):
    """The test plays Kueue, which works by `suspend`."""
    cfg = {"kueue_queue": "team"}
    handle = await runner.submit(cluster.app(LONG), cfg=cfg, app_id="queued")
    path = cluster.path("jobs", "queued", "batch/v1")
    waiting = (AppState.PENDING, "waiting for Kueue to admit it from the queue team")
    status = await runner.status(handle)
    assert (status.state, status.msg) == waiting
    await cluster.call("PATCH", path, {"spec": {"suspend": False}})
    await cluster.printed(runner, handle, "started")
    assert await cluster.log(runner, handle) == (["started"], [])
    await cluster.call("PATCH", path, {"spec": {"suspend": True}})
    await cluster.until_none("pods")
    await cluster.seen(runner, handle, lambda status: (status.state, status.msg) == waiting)
    await runner.cancel(handle)
    assert (await cluster.ended(runner, handle)).state is AppState.CANCELLED
    lines, notices = await cluster.log(runner, handle)
    assert (lines, "Kueue suspended" in str(notices)) == ([], True)
    job = await cluster.call("GET", path)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] != "team"


async def test_the_logs_from_before_a_preemption_are_kept_or_missed(cluster):
    mounts = [BindMount(str(cluster.folder), "/data")]
    app = cluster.app(
        "[ -e /data/again ] && echo second || { echo first; sleep 900; }", mounts=mounts
    )
    outputs = {"output_root": "/data", "output_url": str(cluster.folder)}
    handle = await cluster.launch(app, "app", kueue_queue="team", **outputs)
    path = cluster.path("jobs", "app", "batch/v1")
    async with cluster.runner(**outputs) as mounted, cluster.runner() as remote:
        await cluster.call("PATCH", path, {"spec": {"suspend": False}})
        await cluster.printed(remote, handle, "first")
        await cluster.call("PATCH", path, {"spec": {"suspend": True}})
        await cluster.until_none("pods")
        (cluster.folder / "again").touch()
        await cluster.call("PATCH", path, {"spec": {"suspend": False}})
        assert (await cluster.ended(remote, handle)).state is AppState.SUCCEEDED
        assert (await cluster.log(mounted, handle))[0] == ["first", "second"]
        lines, notices = await cluster.log(remote, handle)
    assert (lines, "Kueue suspended" in str(notices)) == (["second"], True)


async def raw_log(cluster, app_id, container="main", **query):
    [pod] = await cluster.list("pods", labelSelector=f"asyncjobx/app-id={app_id}")
    url = cluster.url + cluster.path("pods", f"{pod['metadata']['name']}/log")
    async with cluster.session.get(url, params={"container": container, **query}) as reply:
        return await reply.read()


async def marked(cluster, runner, handle):
    """Waits until the guard has marked the log."""
    await cluster.seen(runner, handle, lambda status: status.state is AppState.RUNNING)

    async def confirmed():
        return LOG_MARK.encode() in await raw_log(cluster, handle.rpartition("/")[2], GUARD)

    await cluster.until(confirmed)


def stepped(cluster, folder, script):
    """An app in whose script `after NAME` waits for the folder to hold that file."""
    after = "after() { until [ -e /in/$1 ]; do sleep 0.1; done; }"
    return cluster.app(f"{after}; {script}", mounts=[BindMount(str(folder), "/in")])


async def test_a_rotated_log_is_read_from_its_copy_or_with_a_notice(cluster, runner, tmp_path):
    """Kubelet looks every 10 seconds for logs of over 10 MiB."""
    script = (
        "echo first; after flood; "
        "head -c 11000000 /dev/zero | tr '\\0' x; echo; after tick; echo tick; after end; echo end"
    )
    app, began = stepped(cluster, tmp_path, script), datetime.now(UTC)
    outputs = {"output_root": "/in", "output_url": str(tmp_path)}
    copied = await cluster.launch(app, "copied", **outputs)
    guarded = await runner.submit(app, app_id="guarded")
    await marked(cluster, runner, guarded)
    for handle in guarded, copied:
        await cluster.printed(runner, handle, "first")
        assert await cluster.log(runner, handle, since=began) == (["first"], [])
    (tmp_path / "flood").touch()

    async def are_rotated():
        heads = [await raw_log(cluster, name, limitBytes=4) for name in ("guarded", "copied")]
        return set(heads) <= {b"", b"xxxx", b"\n"}

    await cluster.until(are_rotated)
    told = ["lines of main[0] may be missing: the log was rotated"]
    assert (await cluster.log(runner, guarded))[1] == told
    (tmp_path / "tick").touch()

    async def check(handle):
        async with asyncio.timeout(120), runner.logs(handle, follow=True) as items:
            first = await anext(items)
        assert isinstance(first, Notice)
        assert [first.message] == told
        await cluster.printed(runner, handle, "tick")  # the end of the flood may have come first

    await asyncio.gather(check(guarded), check(copied))
    later = datetime.now(UTC)
    (tmp_path / "end").touch()
    for handle in guarded, copied:
        await cluster.ended(runner, handle)
        for query in {}, {"since": began}, {"last": 100}:
            lines, notices = await cluster.log(runner, handle, **query)
            assert ("first" in lines, lines[-2:], notices) == (False, ["tick", "end"], told)
        for query in {"since": later}, {"last": 1}:
            assert await cluster.log(runner, handle, **query) == (["end"], [])
    async with cluster.runner(**outputs) as mounted:
        for query in {}, {"last": 100}:
            lines, notices = await cluster.log(mounted, copied, **query)
            assert ("".join(lines) == f"first{'x' * 11_000_000}tickend", notices) == (True, [])


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("printf unfin >&2", "echo ished >&2", ["out", "unfinished"]),
        ("printf unfinished >&2", "true", ["out", "unfinished"]),
        ("printf unfinished >&2", "echo >&2", ["out", "unfinished"]),
        ("true", "true", ["out"]),
        ("exec 2> >(cat >/in/piped); printf a", "echo error >&2", ["aout"]),
    ],
)
async def test_the_guards_mark_changes_no_log_and_none_of_the_programs_files(
    cluster, runner, tmp_path, start, end, expected
):
    script = f"{start}; after marked; echo out; after read; {end}; exit 3"
    (tmp_path / "piped").touch()
    handle = await runner.submit(stepped(cluster, tmp_path, script))
    await marked(cluster, runner, handle)
    assert await cluster.log(runner, handle) == ([], [])
    following = asyncio.create_task(cluster.log(runner, handle, follow=True))
    later = datetime.now(UTC)
    (tmp_path / "marked").touch()
    await cluster.printed(runner, handle, expected[0])
    (tmp_path / "read").touch()
    status = await cluster.ended(runner, handle)
    assert await following == (expected, [])
    error = json.loads(status.structured_error_msg)["message"]["extraInfo"]["py_callstack"]
    assert error.splitlines() == expected
    for query, lines in ({}, expected), ({"since": later}, expected), ({"last": 1}, expected[-1:]):
        async with cluster.runner() as stranger:
            assert await cluster.log(stranger, handle, **query) == (lines, [])
    assert LOG_MARK not in (tmp_path / "piped").read_text()


async def test_a_line_that_the_mark_cut_is_whole_in_a_read_that_starts_later(
    cluster, runner, tmp_path
):
    script = "printf unfin >&2; after marked; seq 100; after read; echo ished >&2"
    handle = await runner.submit(stepped(cluster, tmp_path, script))
    await marked(cluster, runner, handle)
    (tmp_path / "marked").touch()
    await cluster.printed(runner, handle, "100")
    (tmp_path / "read").touch()
    await cluster.ended(runner, handle)
    async with cluster.runner() as stranger:
        assert await cluster.log(stranger, handle, last=2) == (["100", "unfinished"], [])


async def test_a_line_keeps_its_time_after_the_marked_stream_is_closed(cluster, runner, tmp_path):
    script = "after marked; exec 2>&1; touch /in/closed; after seen; echo out"
    handle = await runner.submit(stepped(cluster, tmp_path, script))
    await marked(cluster, runner, handle)
    (tmp_path / "marked").touch()
    await cluster.until(lambda: asyncio.to_thread((tmp_path / "closed").exists))
    await cluster.log(runner, handle)
    later = datetime.now(UTC)
    (tmp_path / "seen").touch()
    await cluster.ended(runner, handle)
    assert await cluster.log(runner, handle, since=later) == (["out"], [])


async def test_a_refused_launch_leaves_nothing(cluster, runner):
    async def refused(app, match, error=BackendRefusedError, **cfg):
        before = await cluster.jobs()
        with pytest.raises(error, match=match):
            await runner.submit(app, cfg=cfg, app_id="refused")
        assert [job["metadata"]["uid"] for job in await cluster.jobs()] == [
            job["metadata"]["uid"] for job in before
        ]
        assert await cluster.list("services") == await cluster.list("pods") == []

    misspelt = cluster.role("true", "b", metadata={"kubernetes": {"spec": {"nodeSelektor": {}}}})
    app = AppDef("two", [cluster.role("true", "a"), misspelt])
    await refused(app, "unknown field.*nodeSelektor")
    await refused(cluster.app("true"), "a valid label", labels={"a": "two words"})
    await refused(cluster.app("true"), 'namespaces "none" not found', namespace="none")

    lax = {"validate_spec": False, "kueue_queue": "never"}
    plan = await runner.dryrun(app, cfg=lax, app_id="refused")
    foreign = plan.request["items"][2]
    await cluster.call(
        "POST",
        cluster.path("jobs", api="batch/v1"),
        {**foreign, "metadata": {"name": foreign["metadata"]["name"]}},
        fieldValidation="Ignore",
    )
    await refused(app, "refused", AppExistsError, **lax)
    await runner.submit(app, cfg=lax)


async def test_a_full_quota_refuses_new_apps_alone(cluster, runner):
    handle = await runner.submit(cluster.app("true"), cfg=NOWHERE, app_id="first")
    await cluster.until(lambda: cluster.list("pods"))  # so the controllers know of the Job
    hard = {"hard": {"count/jobs.batch": "1", "services": "2"}}
    await cluster.create("resourcequotas", "few", spec=hard)
    _, job = (await runner.dryrun(cluster.app("true"))).request["items"]

    async def full():
        """The server goes by a copy of the quota, which lags."""
        url = cluster.url + cluster.path("jobs", api="batch/v1")
        async with cluster.session.post(url, json=job, params={"dryRun": "All"}) as reply:
            return "exceeded quota" in await reply.text()

    await cluster.until(full)
    with pytest.raises(BackendRefusedError, match="exceeded quota"):
        await runner.submit(cluster.app("true"), cfg=NOWHERE, app_id="second")
    assert await runner.submit(cluster.app("true"), cfg=NOWHERE, app_id="first") == handle
    assert len(await cluster.list("services")) == 1
    with pytest.raises(UnknownAppError):
        await runner.status(handle.replace("first", "second"))


async def test_awkward_output_arrives_whole(cluster, runner, tmp_path):
    script = (
        "i=0; while [ $i -lt 1500 ]; do echo out $i; echo err $i >&2; i=$((i+1)); done; "
        "until [ -e /in/go ]; do sleep 0.1; done; "
        "head -c 100000 /dev/zero | tr '\\0' x; echo; printf '1%%\\r2%%\\r\\377\\nend'"
    )
    handle = await runner.submit(cluster.app(script, mounts=[BindMount(str(tmp_path), "/in")]))
    followed = []
    async with asyncio.timeout(120), runner.logs(handle, follow=True) as lines:
        async for line in lines:
            assert isinstance(line, LogLine), line
            followed.append(line.text)
            if len(followed) == 3000:  # the runtime copies each stream at its own pace
                (tmp_path / "go").touch()
    for word in ("out", "err"):
        assert [t for t in followed if t.startswith(word)] == [f"{word} {i}" for i in range(1500)]
    assert followed[3000:] == ["x" * 100_000, "1%", "2%", "\ufffd", "end"]
    assert await cluster.log(runner, handle) == (followed, [])
    assert await cluster.log(runner, handle, last=5) == (followed[-5:], [])

    await cluster.call("DELETE", cluster.path("pods"))
    await cluster.until_none("pods")
    async with cluster.runner() as stranger:
        assert (await stranger.status(handle)).state is AppState.SUCCEEDED
        lines, [notice] = await cluster.log(stranger, handle)
    assert lines == []
    assert "its pod was deleted" in notice
