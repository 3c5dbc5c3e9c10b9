"""What an eviction must not cost an app, while no Runner looks: a continuation, or its logs."""

import asyncio

import pytest

from asyncjobx import AppState, BindMount, Checkpoint, Reason, RetryPolicy, Secret, set_overlay

pytestmark = pytest.mark.service("kubernetes")


async def test_an_eviction_spends_no_continuation_of_an_app_without_outputs(cluster):
    """An init container holds the first pods back, so the eviction comes before any signal."""

    async def run(app_id, **fields):
        app = cluster.app(
            "exec sleep 900", mounts=[BindMount(str(cluster.folder), "/in")], **fields
        )
        app.time_limit, app.checkpoint = 61, Checkpoint("USR1", before=60, max_continuations=1)
        wait = f"trap 'exit 1' TERM; until [ -e /in/{app_id}.go ]; do sleep 0.2; done"
        gate = {"name": "gate", "image": cluster.image, "command": ["sh", "-c", wait]}
        gate["volumeMounts"] = [{"name": "mount-0", "mountPath": "/in"}]
        set_overlay(app, "kubernetes", "V1Pod", {"spec": {"initContainers": [gate]}})
        handle, replicas = await cluster.launch(app, app_id), app.roles[0].num_replicas
        selector = f"asyncjobx/app-id={app_id},!asyncjobx/counter"

        async def all_are_held():
            pods = await cluster.list("pods", labelSelector=selector)
            states = [pod["status"].get("initContainerStatuses", [{}])[0] for pod in pods]
            return sum("running" in each.get("state", ()) for each in states) == replicas

        async def none_is_held():
            pods = await cluster.list("pods", labelSelector=selector)
            evicted = [pod for pod in pods if "deletionTimestamp" in pod["metadata"]]
            return all(pod["status"]["phase"] == "Failed" for pod in evicted)

        await cluster.until(all_are_held)
        for replica in range(replicas):
            await cluster.evict(app_id, replica=replica)
        await cluster.until(none_is_held)
        (cluster.folder / f"{app_id}.go").touch()
        status = await cluster.unwatched_end(handle)
        return status.reason, status.num_restarts

    ends = await asyncio.gather(run("gang", num_replicas=2), run("lone", max_retries=1))
    assert ends == [(Reason.TIME_LIMIT, 2)] * 2

    async def all_have_ended():
        return not any(job["status"].get("active") for job in await cluster.jobs())

    await cluster.until(all_have_ended)


async def test_the_output_folder_keeps_a_lone_replicas_log(cluster):
    app = cluster.app("echo started; exec sleep 900", mounts=[BindMount(str(cluster.folder), "/d")])
    app.max_interruptions = 0
    async with cluster.runner(output_root="/d", output_url=str(cluster.folder)) as runner:
        handle = await runner.submit(app, app_id="app")
        await cluster.printed(runner, handle, "started")
        await cluster.evict("app")
        await cluster.until_none("pods")
        assert (await cluster.ended(runner, handle)).reason is Reason.INTERRUPTED
        assert await cluster.log(runner, handle) == (["started"], [])


async def test_the_output_folder_keeps_the_log_and_a_peer_its_end(cluster, monkeypatch):
    """The leader is evicted, and its peer runs on until it has succeeded."""
    monkeypatch.setenv("LAB_TOKEN", "canary")
    script = (
        "case ${replica_id}$ASYNCJOBX_ATTEMPT in 00) "
        "trap 'echo bye $TOKEN; exit' TERM; seq 2000; sleep 900 & wait;; esac"
    )
    fields = {"env": {"TOKEN": Secret.from_env("LAB_TOKEN")}, "retry_policy": RetryPolicy.REPLICA}
    mounts = [BindMount(str(cluster.folder), "/data")]
    app = cluster.app(script, num_replicas=2, mounts=mounts, **fields)
    outputs = {"output_root": "/data", "output_url": str(cluster.folder)}
    handle = await cluster.launch(app, "app", grace_period=30, **outputs)
    whole = [*map(str, range(1, 2001)), "bye canary"]
    async with cluster.runner(**outputs) as mounted, cluster.runner() as remote:
        following = asyncio.create_task(cluster.log(mounted, handle, follow=True))
        await cluster.printed(mounted, handle, "2000")
        await cluster.evict("app")
        assert (await cluster.unwatched_end(handle)).state is AppState.SUCCEEDED
        await cluster.until_evicted_pods_are_gone()
        assert await cluster.log(mounted, handle) == (whole, [])
        assert await cluster.log(mounted, handle, last=2) == (whole[-2:], [])
        followed, gaps = await following
        assert followed == whole or (gaps and followed == whole[: len(followed)])
        [*end, last], [gap] = await cluster.log(remote, handle)
    assert (end, last) == (whole[-1 - len(end) : -1], "bye ***")
    assert len(end) > 500
    assert "only the end" in gap
