"""Volcano, JobSet and AppWrappers, held strictly against their schemas by the real API server.

Their controllers cannot run here, so the tests play them: they write the status, and make the
real Jobs and pods that the templates describe.
"""

import asyncio
import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.options import KubernetesOptions
from asyncjobx_kubernetes.read.objects import read_object

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    BackendRefusedError,
    BindMount,
    Resource,
    RetryPolicy,
    Secret,
    UnknownAppError,
    VolumeMount,
    parse_handle,
)

pytestmark = [
    pytest.mark.service("kubernetes", "crds"),
    pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning"),
]
PENDING, RUNNING = AppState.PENDING, AppState.RUNNING
SUCCEEDED, FAILED, CANCELLED = AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class Kind(NamedTuple):
    scheduler: str
    cfg: dict
    api: str
    plural: str
    files: list
    phases: dict
    """The app's state in each phase, with no pod to say otherwise."""

    def status(self, phase, restarts=0):
        if self.plural == "jobs":
            return {"state": {"phase": phase}, "retryCount": restarts}
        if self.plural == "jobsets":
            ready = int(phase == "Running")
            counts = dict.fromkeys(("active", "failed", "succeeded", "suspended"), 0)
            return {
                "terminalState": "" if phase in ("Pending", "Running") else phase,
                "replicatedJobsStatus": [{"name": "main", "ready": ready, **counts}],
                "restarts": restarts,
            }
        if self.api.endswith("v1beta1"):
            seconds = {"requeueingTimeInSeconds": 0}
            return {"state": phase, "numberOfRequeueings": restarts, **seconds}
        return {"phase": phase, "resettingCount": restarts}


def phases(pending, running, succeeded, failed, cancelled=""):
    names = zip(
        (pending, running, succeeded, failed, cancelled),
        (PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED),
        strict=True,
    )
    return {phase: state for words, state in names for phase in words.split()}


KINDS = {
    "volcano": Kind(
        "kubernetes",
        {"queue": "default"},
        "batch.volcano.sh/v1alpha1",
        "jobs",
        ["batch.volcano.sh_jobs.yaml", "bus.volcano.sh_commands.yaml"],
        phases(
            "Pending",
            "Running Restarting Completing Aborting Terminating",
            "Completed",
            "Failed Terminated",
            "Aborted",
        ),
    ),
    "jobset": Kind(
        "kubernetes",
        {"jobset": True},
        "jobset.x-k8s.io/v1alpha2",
        "jobsets",
        ["jobset.x-k8s.io_jobsets.yaml"],
        phases("Pending", "Running", "Completed", "Failed"),
    ),
    "v1beta1": Kind(
        "kubernetes_mcad",
        {},
        "workload.codeflare.dev/v1beta1",
        "appwrappers",
        ["appwrappers_v1beta1_mcad.yaml"],
        phases("Pending", "Running RunningHoldCompletion", "Completed", "Failed Deleted"),
    ),
    "v1beta2": Kind(
        "kubernetes_mcad",
        {"api_version": "v1beta2"},
        "workload.codeflare.dev/v1beta2",
        "appwrappers",
        ["appwrappers_v1beta2.yaml"],
        phases("Suspended Resuming", "Running Resetting Suspending", "Succeeded", "Failed"),
    ),
}


class Controller:
    def __init__(self, cluster, runner, kind):
        self.cluster, self.runner, self.kind = cluster, runner, kind

    async def install(self):
        for name in self.kind.files:
            text = Path(os.environ["ASYNCJOBX_TEST_CRDS"], name).read_text()
            await self._install(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))

    async def _install(self, crd):
        cluster, spec = self.cluster, crd["spec"]
        path, version = f"{CRDS}/{crd['metadata']['name']}", spec["versions"][0]["name"]

        async def installed():
            present = await cluster.call("GET", path, missing_ok=True)
            if present is None:
                await cluster.call("POST", CRDS, crd, fieldValidation="Ignore")
            elif present["spec"]["versions"][0]["name"] != version:
                await cluster.call("DELETE", path, missing_ok=True)
            served = cluster.path(spec["names"]["plural"], api=f"{spec['group']}/{version}")
            return await cluster.call("GET", served, missing_ok=True)

        await cluster.until(installed)

    async def submit(self, app, app_id, **cfg):
        kind = self.kind
        return await self.runner.submit(app, kind.scheduler, kind.cfg | cfg, app_id=app_id)

    async def object(self, app_id):
        selector = f"asyncjobx/app-id={app_id}"
        [found] = await self.cluster.list(self.kind.plural, self.kind.api, labelSelector=selector)
        return found

    async def report(self, app_id, phase, restarts=0):
        name = (await self.object(app_id))["metadata"]["name"]
        path = self.cluster.path(self.kind.plural, f"{name}/status", self.kind.api)
        await self.cluster.call("PATCH", path, {"status": self.kind.status(phase, restarts)})

    async def complete_if_mcad_would(self, app_id):
        """MCAD calls an app Completed once each Job has a condition that its item lists."""
        [item] = (await self.object(app_id))["spec"]["resources"]["GenericItems"]
        name = item["generictemplate"]["metadata"]["name"]

        async def ended():
            job = await self.cluster.call("GET", self.cluster.path("jobs", name, "batch/v1"))
            return {c["type"] for c in job["status"].get("conditions", ())} & {"Complete", "Failed"}

        if await self.cluster.until(ended) & set(item["completionstatus"].split(",")):
            await self.report(app_id, "Completed")

    async def dispatch(self, app_id, **query):
        owner = await self.object(app_id)
        spec, name = owner["spec"], owner["metadata"]["name"]
        children = {f"{name}-{t['name']}-0": t["template"] for t in spec.get("tasks", ())}
        for pod in children.values():
            pod["metadata"]["annotations"][schema.VOLCANO_ATTEMPT] = "0"
        path = self.cluster.path("pods") if children else self.cluster.path("jobs", api="batch/v1")
        children |= {f"{name}-{j['name']}-0": j["template"] for j in spec.get("replicatedJobs", ())}
        wrapped = [c["template"] for c in spec.get("components", ())]
        wrapped += [i["generictemplate"] for i in spec.get("resources", {}).get("GenericItems", ())]
        children |= {o["metadata"]["name"]: o for o in wrapped if o["kind"] == "Job"}
        assert children
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {"name": name, "uid": owner["metadata"]["uid"], "controller": True}
        for child_name, child in children.items():
            child["metadata"] |= {"name": child_name, "ownerReferences": [reference]}
            await self.cluster.call("POST", path, child, **query)


@pytest.fixture(params=KINDS)
async def controller(request, cluster, runner):
    kind = KINDS[request.param]
    controller = Controller(cluster, runner, kind)
    with contextlib.ExitStack() as lock:
        lock.enter_context(cluster.lock(kind.plural))
        await controller.install()
        if kind.plural != "appwrappers":  # whose two schemas have one name
            lock.close()
        yield controller
        await cluster.call("DELETE", cluster.path(kind.plural, api=kind.api))


def states(status):
    return [replica.state for role in status.roles for replica in role.replicas]


async def test_all_options_pass_the_schema_and_a_typo_does_not(cluster, controller):
    kind = controller.kind
    fields = {
        "resource": Resource(2, 1, 4096, devices={"vpc.amazonaws.com/efa": 1}),
        "mounts": [BindMount("/a", "/a"), VolumeMount("claim", "/b")],
        "port_map": {"c10d": 29500},
        "env": {"IP": "[FIELD_PATH]status.podIP"},
    }
    roles = [
        cluster.role("true", "A_long_role_name_of_25_ch", num_replicas=11, max_retries=2, **fields),
        cluster.role("true", "0", num_replicas=2, min_replicas=1, retry_policy=RetryPolicy.REPLICA),
    ]
    cfg = {
        "priority_class": "system-node-critical",
        "service_account": "default",
        "node_selector": {"pool": "gpu"},
        "tolerations": ["gpu:NoSchedule"],
        "labels": {"team": "vision"},
        "image_pull_secrets": ["pull"],
        "env_from_secrets": ["keys"],
        "secret_env": {"TOKEN": "keys/token"},
    }
    if kind.scheduler == "kubernetes_mcad":
        cfg |= {"coscheduler_name": "coscheduler", "network": "fast"}
    if kind is KINDS["v1beta1"]:
        cfg["priority"] = 5
    elif kind is not KINDS["volcano"]:
        cfg["kueue_queue"] = "team"
    app, app_id = AppDef("full", roles, time_limit=600), "9" + "x" * 62
    handle = await controller.submit(app, app_id, **cfg)
    await controller.dispatch(app_id, dryRun="All")
    status = await controller.runner.status(handle)
    assert (status.state, states(status)) == (PENDING, [PENDING] * 13)
    assert ("Kueue" in status.msg) == ("kueue_queue" in cfg)
    assert await controller.submit(app, app_id, **cfg) == handle
    with pytest.raises(AppExistsError):  # also as another kind
        await controller.runner.submit(app, "kubernetes", app_id=app_id)

    misspelt = cluster.app("true", metadata={"kubernetes": {"spec": {"nodeSelektor": {}}}})
    with pytest.raises(BackendRefusedError, match=r"unknown field.*nodeSelektor"):
        await controller.submit(misspelt, "typo")
    assert len(await cluster.list("services")) == 1

    if kind.scheduler == "kubernetes_mcad":
        other = "v1beta1" if kind.cfg else "v1beta2"
        with pytest.raises(BackendRefusedError, match=f"set api_version={kind.api[-7:]}"):
            await controller.submit(cluster.app("true"), "other", api_version=other)


async def test_the_status_follows_the_phase(cluster, controller):
    runner, kind = controller.runner, controller.kind
    app = cluster.app("true", num_replicas=2, max_retries=3)
    listed_in_schema = kind is KINDS["volcano"]
    phases = kind.phases | ({} if listed_in_schema else {"NewPhase": AppState.UNKNOWN})
    if kind is KINDS["v1beta1"]:
        phases["Completed"] = FAILED  # it says so of a failure too, and no Job tells otherwise
    for phase, state in phases.items():
        app_id = phase.lower()
        handle = await controller.submit(app, app_id)
        assert (await runner.status(handle)).state is PENDING  # with no status at all
        await controller.report(app_id, phase, restarts=0 if state is PENDING else 2)
        status = await cluster.seen(runner, handle, lambda now, state=state: now.state is state)
        assert status.num_restarts == (0 if state is PENDING else 2)
        assert bool(status.msg) == (state in (FAILED, AppState.UNKNOWN))
    async with cluster.runner() as stranger:
        listed = {s.handle.rpartition("/")[2]: s.state for s in await stranger.list(kind.scheduler)}
    assert listed == {phase.lower(): state for phase, state in phases.items()}


async def test_templates_run_fail_cancel_and_are_deleted(cluster, controller):
    runner, kind = controller.runner, controller.kind
    volcano, mcad = kind is KINDS["volcano"], kind is KINDS["v1beta1"]
    completed = next(phase for phase, state in kind.phases.items() if state is SUCCEEDED)

    async def succeeds():
        script = (
            "until nslookup -type=a $ASYNCJOBX_RANK0_HOST.$SPACE.svc.cluster.local; "
            "do sleep 0.2; done >/dev/null; echo $ASYNCJOBX_ROLE ${replica_id} $ASYNCJOBX_ATTEMPT; "
            "[ ${replica_id} = 1 ] || until [ -e /in/done ]; do sleep 0.1; done"
        )
        mounts, env = [BindMount(str(cluster.folder), "/in")], {"SPACE": cluster.namespace}
        app = cluster.app(script, num_replicas=2, mounts=mounts, env=env)
        handle = await controller.submit(app, "good")
        await controller.dispatch("good")
        await cluster.seen(runner, handle, lambda now: states(now) == [RUNNING, SUCCEEDED])
        (cluster.folder / "done").touch()
        status = await cluster.seen(runner, handle, lambda now: states(now) == [SUCCEEDED] * 2)
        assert status.state is RUNNING  # until its controller says so
        await controller.report("good", completed)
        assert (await cluster.ended(runner, handle)).state is SUCCEEDED
        assert await cluster.log(runner, handle) == (["main 0 0", "main 1 0"], [])
        return handle

    async def fails():
        handle = await controller.submit(cluster.app("exit 3"), "bad")
        await controller.dispatch("bad")
        await cluster.seen(runner, handle, lambda now: states(now) == [FAILED])
        if mcad:
            await controller.complete_if_mcad_would("bad")
            assert (await controller.object("bad"))["status"]["state"] == "Completed"  # and freed
        else:
            await controller.report("bad", "Terminated" if volcano else "Failed")
        status = await cluster.ended(runner, handle)
        assert (status.state, status.msg) == (FAILED, "main[0] exited with code 3")
        return handle

    async def is_cancelled():
        handle = await controller.submit(cluster.app("echo started; sleep 900"), "stopped")
        await controller.dispatch("stopped")
        await cluster.printed(runner, handle, "started")
        await runner.cancel(handle)
        if volcano:
            [command] = await cluster.list("commands", "bus.volcano.sh/v1alpha1")
            uid = (await controller.object("stopped"))["metadata"]["uid"]
            assert (command["action"], command["target"]["uid"]) == ("AbortJob", uid)
            assert (await runner.status(handle)).state is RUNNING
            await cluster.call(
                "DELETE", cluster.path("pods", f"{command['target']['name']}-main-0-0")
            )
            await controller.report("stopped", "Aborted")
        assert (await cluster.ended(runner, handle)).state is CANCELLED
        # Each controller takes the stopped Jobs for an outcome of its own.
        await controller.report("stopped", completed if mcad else "Failed")
        async with cluster.runner() as stranger:
            assert (await stranger.status(handle)).state is CANCELLED
        return handle

    async def is_evicted():
        app = cluster.app("trap 'exit 0' TERM; echo started; sleep 900 & wait")
        handle = await controller.submit(app, "evicted", grace_period=30)
        await controller.dispatch("evicted")
        await cluster.printed(runner, handle, "started")
        await cluster.evict("evicted")

        async def job_end():
            [job] = await cluster.list("jobs", "batch/v1", labelSelector="asyncjobx/app-id=evicted")
            return {c["type"] for c in job["status"].get("conditions", ())} & {"Complete", "Failed"}

        assert await cluster.until(job_end) == {"Failed"}
        return handle

    runs = [succeeds(), fails(), is_cancelled()]
    if kind is KINDS["jobset"]:
        runs.append(is_evicted())
    for handle in await asyncio.gather(*runs):
        await runner.delete(handle)
        with pytest.raises(UnknownAppError):
            await runner.status(handle)
    assert await cluster.list(controller.kind.plural, controller.kind.api) == []
    assert await cluster.jobs() == await cluster.list("services") == []
    await cluster.until_none("pods")


async def test_a_run_has_its_uid_secret_and_outputs_and_leaves_its_outcome(
    cluster, controller, monkeypatch
):
    runner, kind = controller.runner, controller.kind
    monkeypatch.setenv("LAB_TOKEN", "canary")
    app = cluster.app(
        "echo $TOKEN $ASYNCJOBX_UID >$ASYNCJOBX_OUTPUT_DIR/said",
        env={"TOKEN": Secret.from_env("LAB_TOKEN")},
        mounts=[BindMount(str(cluster.folder), "/data")],
    )
    cfg = {"output_root": "/data", "output_url": str(cluster.folder)}
    handle = await controller.submit(app, "app", **cfg)
    await controller.dispatch("app")
    await cluster.seen(runner, handle, lambda now: states(now) == [SUCCEEDED])
    await controller.report("app", next(p for p, s in kind.phases.items() if s is SUCCEEDED))
    first = await cluster.ended(runner, handle)
    name = (await controller.object("app"))["metadata"]["name"]
    assert (first.native_id, first.output_dir) == (name, f"/data/app-{first.uid}")
    pulled = await runner.pull(handle, cluster.folder / "pulled")
    assert (pulled / "said").read_text() == f"canary {first.uid}\n"
    owner, [secret] = await controller.object("app"), await cluster.list("secrets")
    assert [o["uid"] for o in secret["metadata"]["ownerReferences"]] == [owner["metadata"]["uid"]]
    assert "canary" not in f"{owner}{await cluster.dump()}"

    await runner.delete(handle)
    await controller.submit(app, "app", **cfg)
    async with cluster.runner() as stranger:
        # This test reports the end before the Job does, and only the submitter has the options.
        kept = await stranger.wait(handle, uid=first.uid)
        assert kept == replace(first, end_time=kept.end_time, options=None, source=None)
        second = await stranger.status(handle)
    assert (second.state, states(second)) == (PENDING, [PENDING])
    assert second.output_dir == f"/data/app-{second.uid}" != first.output_dir

    # The server words a refused precondition differently for a custom resource.
    client = Client(KubernetesOptions(), parse_handle(handle).location)
    stale = read_object(schema.Kind(kind.api, owner["kind"], kind.plural), owner)
    assert not await client.patch(stale, {"metadata": {"labels": {"late": "yes"}}})
    await client.delete(stale)
    await client.close()
    assert "late" not in (await controller.object("app"))["metadata"]["labels"]


async def test_an_app_of_the_first_release_is_read_whole(cluster, controller):
    runner, kind = controller.runner, controller.kind
    app = await cluster.restore(next(name for name in KINDS if KINDS[name] is kind), kind.plural)
    await controller.dispatch("old")
    [listed] = await runner.list(kind.scheduler)
    await cluster.printed(runner, listed.handle, "started")
    assert await runner.describe(listed.handle) == app
    assert await controller.submit(app, "old") == listed.handle
    assert len(await cluster.list(kind.plural, kind.api)) == 1
    await runner.cancel(listed.handle)
    if kind is KINDS["volcano"]:
        await cluster.call("DELETE", cluster.path("pods"))
        await controller.report("old", "Aborted")
    status = await cluster.ended(runner, listed.handle)
    assert (status.state, status.metadata) == (CANCELLED, {"team": "a"})
    assert (len(status.uid), status.uid) == (16, listed.uid)
    await runner.delete(listed.handle)
    assert await cluster.list(kind.plural, kind.api) == await cluster.list("services") == []


@pytest.mark.parametrize("controller", ["volcano"], indirect=True)
async def test_a_log_is_not_that_of_a_later_pod_with_the_same_name(cluster, controller, proxy):
    runner = controller.runner

    async def run(word):
        handle = await controller.submit(cluster.app(f"echo {word}"), "app")
        await controller.dispatch("app")
        await cluster.seen(runner, handle, lambda now: states(now) == [SUCCEEDED])
        await controller.report("app", "Completed")
        return await cluster.ended(runner, handle)

    async def hand_over(request):
        if request.path.endswith("/log") and len(runs) == 1:
            await runner.delete(runs[0].handle)
            await cluster.until_none("pods")
            runs.append(await run("second"))

    runs = [await run("first")]
    proxy.intercept = hand_over
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as reader:
        [listed] = await reader.list("kubernetes")
        lines, notices = await cluster.log(reader, listed.handle)
    assert (len(runs), lines, len(notices)) == (2, [], 1)


@pytest.mark.parametrize("controller", ["jobset", "v1beta2"], indirect=True)
async def test_a_cancel_gives_kueue_nothing_to_resume(cluster, controller):
    runner, kind = controller.runner, controller.kind
    handle = await controller.submit(cluster.app("sleep 900"), "app", kueue_queue="team")
    admission = {"spec": {"suspend": False}}
    await cluster.call("PATCH", cluster.path(kind.plural, "app", kind.api), admission)
    await runner.cancel(handle)
    owner = await controller.object("app")
    assert owner["spec"]["suspend"] is False
    if kind.plural == "appwrappers":
        warmup = "workload.codeflare.dev.appwrapper/warmupGracePeriodDuration"
        assert owner["metadata"]["annotations"][warmup] == "0s"
    status = await runner.status(handle)
    assert (status.state, status.msg) == (PENDING, "stopping")  # its Jobs are yet to come
    await controller.dispatch("app")
    await runner.status(handle)
    assert [job["spec"]["activeDeadlineSeconds"] for job in await cluster.jobs()] == [0]
    await controller.report("app", "Failed")
    assert (await cluster.ended(runner, handle)).state is CANCELLED


@pytest.mark.parametrize("controller", ["volcano"], indirect=True)
async def test_a_cancel_outlasts_a_restart_that_drops_commands(cluster, controller, monkeypatch):
    runner, commands = controller.runner, cluster.path("commands", api="bus.volcano.sh/v1alpha1")
    handle = await controller.submit(cluster.app("false", max_retries=2), "app")
    await controller.report("app", "Restarting", restarts=1)
    get, meanwhile = Client.get, []

    async def end_the_restart(*arguments):
        meanwhile.append((await cluster.call("GET", commands))["items"])
        await controller.report("app", "Pending", restarts=1)
        return await get(*arguments)

    monkeypatch.setattr(Client, "get", end_the_restart)
    await runner.cancel(handle)
    assert meanwhile == [[], []]
    # Should the next restart swallow this one, a reader sends another.
    assert len((await cluster.call("DELETE", commands))["items"]) == 1
    assert (await runner.status(handle)).msg == "stopping"
    [command] = (await cluster.call("GET", commands))["items"]
    assert command["action"] == "AbortJob"


@pytest.mark.parametrize("controller", ["volcano"], indirect=True)
async def test_volcano_does_not_get_to_delete_a_service_named_like_the_app(cluster, controller):
    service = {"metadata": {"name": "mlflow"}, "spec": {"clusterIP": "None"}}
    await cluster.call("POST", cluster.path("services"), service)
    await controller.submit(cluster.app("true"), "mlflow")
    # When a job ends, the svc plugin deletes the Service of the job's name, whoever made it.
    name = (await controller.object("mlflow"))["metadata"]["name"]
    await cluster.call("DELETE", cluster.path("services", name), missing_ok=True)
    assert len(await cluster.list("services")) == 2
