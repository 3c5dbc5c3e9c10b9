"""What is rendered, warned about and refused. No cluster is involved."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import traceback
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from asyncjobx import (
    DEL,
    JOIN,
    PUT,
    AppDef,
    BackendRefusedError,
    BindMount,
    ConfigError,
    DeviceMount,
    InvalidAppError,
    InvalidHandleError,
    InvalidOptionError,
    Resource,
    RetryPolicy,
    Role,
    Runner,
    UnknownAppError,
    UnsupportedError,
    VolumeMount,
    parse_handle,
)
from asyncjobx.components import dist

MCAD = "kubernetes_mcad"
KINDS = {
    "jobs": ("kubernetes", {}),
    "volcano": ("kubernetes", {"queue": "default"}),
    "jobset": ("kubernetes", {"jobset": True}),
    "v1beta1": (MCAD, {}),
    "v1beta2": (MCAD, {"api_version": "v1beta2"}),
}
LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def role(name="main", **fields):
    return Role(name, **{"image": "image:1", "entrypoint": "run", **fields})


@pytest.fixture
async def plan(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")
    async with Runner({}, home=False) as runner:

        async def plan(*roles, kind="jobs", app_id="app", time_limit=None, **cfg):
            scheduler, own = KINDS[kind]
            app = AppDef("test", list(roles) or [role()], time_limit=time_limit)
            return await runner.dryrun(app, scheduler, own | cfg, app_id=app_id)

        yield plan


def workload(plan):
    return plan.request["items"][1]


def pods(value):
    """The pod templates in a request, wherever they lie."""
    if isinstance(value, dict) and "containers" in value.get("spec", ()):
        return [value]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [pod for item in inner for pod in pods(item)]


def container(plan):
    return pods(plan.request)[0]["spec"]["containers"][0]


def env(plan):
    return {e["name"]: e.get("value", e.get("valueFrom")) for e in container(plan)["env"]}


async def test_the_default_is_a_headless_service_and_an_indexed_job(plan):
    planned = await plan(role(num_replicas=3))
    service, job = planned.request["items"]
    assert (service["spec"]["clusterIP"], planned.warnings) == ("None", [])
    assert (job["apiVersion"], job["metadata"]["namespace"]) == ("batch/v1", "default")
    spec = job["spec"]
    assert (spec["completionMode"], spec["completions"]) == ("Indexed", 3)
    assert service["spec"]["selector"].items() <= spec["template"]["metadata"]["labels"].items()
    assert env(planned)["ASYNCJOBX_RANK0_HOST"] == f"app-0.{service['metadata']['name']}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("app_id", "stem"),
    [
        ("a", "w"),
        ("9" * 63, "0"),
        ("a" * 40, "A_role.of-25_characters_x"),
        ("a-" * 31 + "a", "b-" * 9),
    ],
)
async def test_generated_names_are_valid_and_apart(plan, kind, app_id, stem):
    roles = [role(stem + end, num_replicas=11) for end in ("", "_a", ".a")]
    planned = await plan(*roles, kind=kind, app_id=app_id)
    service, *workloads = planned.request["items"]
    name, spec = workloads[0]["metadata"]["name"], workloads[0]["spec"]
    wrapped = [c["template"] for c in spec.get("components", ())]
    wrapped += [i["generictemplate"] for i in spec.get("resources", {}).get("GenericItems", ())]
    hosts = [f"{name}-{task['name']}-0" for task in spec.get("tasks", ())]
    hosts += [f"{name}-{job['name']}-0-0-xxxxx" for job in spec.get("replicatedJobs", ())]
    hosts = hosts or [f"{job['metadata']['name']}-0" for job in wrapped or workloads]
    assert len(set(hosts)) == (33 if kind == "volcano" else 3)
    assert all(map(LABEL.fullmatch, [*hosts, service["metadata"]["name"]]))
    rank0 = f"{hosts[0].removesuffix('-xxxxx')}.{service['metadata']['name']}"
    assert env(planned)["ASYNCJOBX_RANK0_HOST"] == rank0


async def test_dollars_are_doubled_but_for_macros(plan):
    args = ["$(HOME)", "$$5", "${other}", "$${app_id}", "r${replica_id}"]
    planned = await plan(role(args=args, env={"IP": "[FIELD_PATH]status.hostIP", "A": "$(B)"}))
    replica = "r$(ASYNCJOBX_REPLICA_ID)"
    assert container(planned)["command"][1:] == ["$$(HOME)", "$$$$5", "$${other}", "$$app", replica]
    assert env(planned)["IP"] == {"fieldRef": {"fieldPath": "status.hostIP"}}
    assert env(planned)["A"] == "$$(B)"


@pytest.mark.parametrize(
    ("cfg", "requests"),
    [
        ({}, {"cpu": "1900m", "memory": "512M", "vpc.amazonaws.com/efa": "4"}),
        ({"efa_device_count": 0, "reserved_memmb": 0}, {"cpu": "1900m", "memory": "1024M"}),
        (
            {"efa_device_count": 1, "reserved_millicpu": 500, "reserved_memmb": 24},
            {"cpu": "1500m", "memory": "1000M", "vpc.amazonaws.com/efa": "1"},
        ),
    ],
)
async def test_resources(plan, cfg, requests):
    instance = {"node.kubernetes.io/instance-type": "p4d.24xlarge"}
    resource = Resource(2, 8, 1024, instance, {"vpc.amazonaws.com/efa": 4})
    planned = await plan(role(resource=resource), node_selector={"zone": "a"}, **cfg)
    requests = {**requests, "nvidia.com/gpu": "8"}
    limits = {**requests, "cpu": "2000m", "memory": "1024M"}
    assert container(planned)["resources"] == {"requests": requests, "limits": limits}
    assert pods(planned.request)[0]["spec"]["nodeSelector"] == {**instance, "zone": "a"}


async def test_the_default_ddp_asks_for_memory(plan):
    planned = await plan(*dist.ddp(script="train.py", image="image:1").roles)
    assert int(container(planned)["resources"]["requests"]["memory"].removesuffix("M")) > 0


async def test_how_the_image_is_pulled(plan):
    planned = await plan(image_pull_policy="Always", image_pull_secrets=["key"])
    assert container(planned)["imagePullPolicy"] == "Always"
    assert pods(planned.request)[0]["spec"]["imagePullSecrets"] == [{"name": "key"}]


async def test_mounts(plan):
    mounts = [
        BindMount("/host", "/a", read_only=True),
        VolumeMount("claim", "/b"),
        VolumeMount("claim", "/c"),
        DeviceMount("/dev/x", "/dev/x"),
    ]
    planned = await plan(role(mounts=mounts))
    volumes = {volume.pop("name"): volume for volume in pods(planned.request)[0]["spec"]["volumes"]}
    mounted = {m["mountPath"]: volumes[m["name"]] for m in container(planned)["volumeMounts"]}
    claim = {"persistentVolumeClaim": {"claimName": "claim"}}
    assert mounted == {
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        "/a": {"hostPath": {"path": "/host"}},
        "/b": claim,
        "/c": claim,
        "/dev/x": {"hostPath": {"path": "/dev/x"}},
    }
    assert len(volumes) == 4
    assert container(planned)["securityContext"] == {"privileged": True}
    assert "privileged" in planned.warnings[0]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_overlay_changes_the_pod_but_not_whose_it_is(plan, kind):
    overlay = {
        "metadata": {PUT("labels"): {"run": "${app_id}"}},
        "spec": {"containers": [{"name": "sidecar", "image": "other"}], DEL("volumes"): None},
    }
    planned = await plan(role(metadata={"kubernetes": overlay}), kind=kind)
    [pod] = pods(planned.request)
    assert pod["metadata"]["labels"] == {
        "asyncjobx/metadata-labelled": "true",
        "run": "app",
        "asyncjobx/app-id": "app",
        "asyncjobx/scheduler": KINDS[kind][0],
        "asyncjobx/uid": env(planned)["ASYNCJOBX_UID"],
    }
    assert [c["name"] for c in pod["spec"]["containers"]][:2] == ["main", "sidecar"]
    assert "volumes" not in pod["spec"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "overlay",
    [
        {"nodeSelector": {}},
        {"spec": {"restartPolicy": "Always"}},
        {"spec": {PUT("containers"): []}},
        {"spec": None},
        {"metadata": {"labels": None}},
        {"spec": {"containers": ["text"]}},
    ],
)
async def test_an_overlay_that_breaks_the_pod_is_refused(plan, kind, overlay):
    with pytest.raises(InvalidAppError, match="role main"):
        await plan(role(metadata={"kubernetes": overlay}), kind=kind)


@pytest.mark.parametrize(
    ("retries", "policy", "attempts", "actions"),
    [
        (0, RetryPolicy.APPLICATION, 11, {"PodFailed": "TerminateJob", "PodEvicted": "RestartJob"}),
        (0, RetryPolicy.REPLICA, 11, {"PodFailed": "TerminateJob"}),
        (2, RetryPolicy.APPLICATION, 3, {"PodFailed": "RestartJob", "PodEvicted": "RestartJob"}),
        (2, RetryPolicy.ROLE, 3, {"PodFailed": "RestartJob", "PodEvicted": "RestartJob"}),
        (2, RetryPolicy.REPLICA, 3, {"PodFailed": "RestartTask"}),
    ],
)
async def test_volcano_counts_attempts(plan, retries, policy, attempts, actions):
    worker = role(num_replicas=2, max_retries=retries, retry_policy=policy)
    spec = workload(await plan(worker, kind="volcano"))["spec"]
    assert (spec["maxRetry"], spec["minAvailable"], spec["queue"]) == (attempts, 2, "default")
    assert [task["name"] for task in spec["tasks"]] == ["main-0", "main-1"]
    for task in spec["tasks"]:
        assert {rule["event"]: rule["action"] for rule in task["policies"]} == actions


@pytest.mark.parametrize("ports", [{}, {"board": 6006}])
async def test_volcano_leaves_mapped_ports_open(plan, ports):
    flags = workload(await plan(role(port_map=ports), kind="volcano"))["spec"]["plugins"]["svc"]
    assert ("--disable-network-policy" in flags) == bool(ports)


async def test_a_jobset_restarts_whole_or_by_replica(plan):
    spec = workload(await plan(role(max_retries=2), role("brittle"), kind="jobset"))["spec"]
    assert spec["failurePolicy"]["maxRestarts"] == 2
    assert spec["failurePolicy"]["rules"][-1]["targetReplicatedJobs"] == ["brittle"]
    assert {job["template"]["spec"]["backoffLimit"] for job in spec["replicatedJobs"]} == {0}
    alone = role(num_replicas=2, max_retries=2, retry_policy=RetryPolicy.REPLICA)
    spec = workload(await plan(alone, kind="jobset"))["spec"]
    assert "failurePolicy" not in spec
    assert spec["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] == 2


@pytest.mark.parametrize("retries", [0, 2])
async def test_appwrappers_retry_only_as_asked(plan, retries):
    old = workload(await plan(role(max_retries=retries), kind="v1beta1"))["spec"]
    [item] = old["resources"]["GenericItems"]
    assert "schedulingSpec" not in old  # with which MCAD would requeue for ever
    assert item["generictemplate"]["spec"]["backoffLimit"] == retries
    new = workload(await plan(role(max_retries=retries), kind="v1beta2"))["metadata"]
    assert new["annotations"]["workload.codeflare.dev.appwrapper/retryLimit"] == str(retries)


async def test_mcad_takes_the_options_of_torchx(plan):
    cfg = {"priority_class_name": "high", "image_secret": "pull", "network": "fast", "priority": 3}
    planned = await plan(role(num_replicas=2), kind="v1beta1", coscheduler_name="gang", **cfg)
    spec, [pod] = workload(planned)["spec"], pods(planned.request)
    group = spec["resources"]["GenericItems"][0]["generictemplate"]
    assert (spec["priority"], group["kind"], group["spec"]) == (3, "PodGroup", {"minMember": 2})
    assert pod["metadata"]["labels"]["pod-group.scheduling.sigs.k8s.io"] == "app"
    assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "fast"
    assert (pod["spec"]["priorityClassName"], pod["spec"]["schedulerName"]) == ("high", "gang")
    assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert env(planned)["TORCHX_MCAD_MAIN_0_HOSTS"] == env(planned)["ASYNCJOBX_RANK0_HOST"]


@pytest.mark.parametrize("kind", ["jobs", "jobset", "v1beta2"])
async def test_kueue_gets_a_label_and_a_suspended_object(plan, kind):
    top = workload(await plan(kind=kind, kueue_queue="team"))
    assert top["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert top["spec"]["suspend"] is True


@pytest.mark.parametrize(
    ("kind", "roles", "warning"),
    [
        ("jobset", [role(num_replicas=2, min_replicas=1)], "not elastic"),
        ("jobset", [role("a", max_retries=1), role("b", max_retries=4)], "share 1"),
        ("volcano", [role(num_replicas=3, min_replicas=2)], "its first 2"),
        ("v1beta1", [role("a"), role("b")], "does not act on a failed role"),
        ("v1beta1", [role(num_replicas=2, max_retries=1)], "is not retried"),
        ("volcano", [role(num_replicas=2, max_retries=1)], "an eviction as a retry"),
        ("v1beta2", [role(max_retries=1)], "ASYNCJOBX_ATTEMPT stays 0"),
    ],
)
async def test_what_is_not_honoured_is_said(plan, kind, roles, warning):
    [said] = (await plan(*roles, kind=kind)).warnings
    assert warning in said


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("jobs", "namespace", "a/b"),
        ("jobs", "context", "none"),
        ("jobs", "tolerations", ["a=b:Never"]),
        ("jobs", "secret_env", {"A": "secret"}),
        ("jobs", "labels", {"asyncjobx/app-id": "x"}),
        ("jobs", "reserved_memmb", -1),
        ("jobs", "gang_timeout", 0),
        ("jobs", "cluster_url", "https://["),
        ("volcano", "jobset", True),
        ("volcano", "kueue_queue", "team"),
        ("v1beta1", "kueue_queue", "team"),
        ("v1beta2", "priority", 1),
    ],
)
async def test_a_bad_option_is_named(plan, kind, key, value):
    with pytest.raises(InvalidOptionError) as refusal:
        await plan(kind=kind, **{key: value})
    assert refusal.value.key == key


async def test_a_gang_that_could_hang_is_refused(plan):
    with pytest.raises(UnsupportedError, match="without helper_image"):
        await plan(role(num_replicas=2), helper_image="")
    with pytest.raises(UnsupportedError, match="cannot find each other"):
        await plan(role(num_replicas=2, metadata={"kubernetes": {"spec": {"subdomain": "mine"}}}))
    for kind in KINDS.keys() - {"jobs"}:
        with pytest.raises(UnsupportedError, match="cannot stop a sidecar"):
            await plan(role("a"), role("b", sidecar=True), kind=kind)


@pytest.mark.parametrize("kind", KINDS)
async def test_kubelet_copies_no_log_that_may_hold_a_secret(plan, kind):
    assert "terminationMessagePolicy" in container(await plan(kind=kind))
    for cfg in ({"secret_env": {"TOKEN": "keys/token"}}, {"env_from_secrets": ["keys"]}):
        assert "terminationMessagePolicy" not in container(await plan(kind=kind, **cfg))


async def test_what_cannot_run_is_refused(plan):
    with pytest.raises(InvalidAppError, match="needs an image"):
        await plan(role(image=None))
    with pytest.raises(InvalidHandleError, match="lowercase"):
        await plan(app_id="Upper_case")
    with pytest.raises(UnsupportedError, match="not UTF-8"):
        await plan(role(args=["\udcff"]))
    with pytest.raises(InvalidAppError, match="absolute path on the node"):
        await plan(role(mounts=[BindMount("~/data", "/data")]))
    with pytest.raises(UnsupportedError, match="at most 8"):
        await plan(*(role(f"r{n}") for n in range(9)), kind="v1beta2")
    async with Runner({}, home=False) as runner:
        with pytest.raises(BackendRefusedError, match="no Kubernetes cluster is configured"):
            await runner.submit(AppDef("test", [role()]), "kubernetes")


def mounted(source, **mount):
    """A role that has /data through an overlay."""
    container = {"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/data/", **mount}]}
    spec = {"volumes": [{"name": "v", **source}], JOIN("containers", on="name"): [container]}
    return role(metadata={"kubernetes": {"spec": spec}})


NFS = {"nfs": {"server": "store", "path": "/"}}


@pytest.mark.parametrize(
    ("member", "volume", "key", "parent"),
    [
        (
            role(mounts=[BindMount("/a", "/data"), VolumeMount("c", "/data/runs")]),
            "mount-1",
            "subPath",
            "",
        ),
        (mounted(NFS, subPath="team"), "v", "subPath", "team/runs/"),
        (mounted(NFS, subPathExpr="$(TEAM)"), "v", "subPathExpr", "$(TEAM)/runs/"),
    ],
)
async def test_the_output_folder_is_a_sub_path_of_the_nearest_mount(
    plan, member, volume, key, parent
):
    planned = await plan(member, output_root="/data/runs")
    [mount] = [
        each for each in container(planned)["volumeMounts"] if "outputs" in each["mountPath"]
    ]
    assert (mount["name"], mount[key]) == (volume, f"{parent}app-{env(planned)['ASYNCJOBX_UID']}")


@pytest.mark.parametrize(
    ("member", "problem"),
    [
        (role(), "under none of its mounts"),
        (role(mounts=[BindMount("/a", "/dat"), BindMount("/a", "/data/runs/x")]), "under none"),
        (role(mounts=[VolumeMount("c", "/data", read_only=True)]), "/data, which is read-only"),
        (mounted({"nfs": {"readOnly": True}}), "/data, which is read-only"),
        (mounted({"emptyDir": {}}), "/data, which goes with the pod"),
    ],
)
@pytest.mark.parametrize("kind", ["jobs", "v1beta2"])
async def test_an_output_root_that_would_not_last_is_refused(plan, member, problem, kind):
    fine = role("first", mounts=[VolumeMount("c", "/data")])
    with pytest.raises(UnsupportedError, match=f"role main: output_root /data/runs is .*{problem}"):
        await plan(fine, member, kind=kind, output_root="/data/runs")


async def test_credentials_go_only_to_the_server_that_they_are_paired_with(tmp_path):
    heard, urls = {"own": set(), "second": set(), "stranger": set()}, {}

    async def serve(name, request):
        heard[name].add(request.headers.get("Authorization"))
        if "redirected" in request.path:
            return web.Response(status=307, headers={"Location": urls["stranger"] + request.path})
        return web.json_response({"items": []})

    async with contextlib.AsyncExitStack() as stack:
        for name in heard:
            server = RawTestServer(functools.partial(serve, name), host="127.0.0.1")
            urls[name] = f"http://127.0.0.1:{(await stack.enter_async_context(server)).port}"
        names = ["own", "second"]
        config = {
            "clusters": [{"name": n, "cluster": {"server": urls[n]}} for n in names],
            "users": [{"name": n, "user": {"token": n}} for n in names],
            "contexts": [{"name": n, "context": {"cluster": n, "user": n}} for n in names],
            "current-context": "own",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

        async def ask(location, **cfg):
            cfg["kubeconfig"] = str(tmp_path / "kubeconfig")
            async with Runner({"schedulers": {"kubernetes": cfg}}, home=False) as runner:
                await runner.status(f"kubernetes://{quote(location, safe='')}/app")

        own, stranger = urls["own"], urls["stranger"].removeprefix("http://")
        for server in (urls["stranger"], f"{own}@{stranger}", f"{own}/../{stranger}"):
            for cfg in ({}, {"context": "own"}):
                with pytest.raises(BackendRefusedError, match="no context in"):
                    await ask(f"{server}/default", **cfg)
        with pytest.raises(BackendRefusedError, match="307"):
            await ask(f"{own}/redirected")
        with pytest.raises(UnknownAppError):
            await ask(f"{urls['second']}/default", context="own")
        with pytest.raises(UnknownAppError):
            await ask(f"{urls['stranger']}/default", cluster_url=urls["stranger"])
    assert heard == {"own": {"Bearer own"}, "second": {"Bearer second"}, "stranger": set()}


async def test_the_handle_names_server_and_namespace_and_no_secret(plan, tmp_path):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://me:s3cret@API.invalid:443/"}}],
        "contexts": [
            {"name": "bare", "context": {"cluster": "c"}},
            {"name": "team", "context": {"cluster": "c", "namespace": "vision"}},
        ],
        "current-context": "bare",
    }
    path = tmp_path / "kubeconfig"
    path.write_text(json.dumps(config))
    for cfg, namespace in [
        ({}, "default"),
        ({"context": "team"}, "vision"),
        ({"context": "team", "namespace": "own"}, "own"),
    ]:
        handle = (await plan(kubeconfig=str(path), **cfg)).handle
        assert parse_handle(handle).location == f"api.invalid/{namespace}"

    (tmp_path / "torn").write_text("token: s3cret: [")
    for name in ("torn", "absent"):
        with pytest.raises(ConfigError, match=name) as refusal:
            await plan(kubeconfig=str(tmp_path / name))
        assert "s3cret" not in str(refusal.value)


KUBECONFIG = """\
clusters:
- name: lab
  cluster:
    server: http://127.0.0.1:1
    insecure-skip-tls-verify: false
contexts:
- name: team
  context: {cluster: lab, user: me, namespace: vision}
current-context: team
users:
- name: me
  user:
    token: s3cret
"""


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("vision", "2024", "put the namespace 2024 in quotes"),
        ("current-context: team", "current-context: 1", "put the current-context 1 in quotes"),
        ("false", '"false"', "insecure-skip-tls-verify is true or false"),
        ("current-context: team", "current-context: gone", "no context 'gone' .* there: team$"),
        ("name: lab", "name: renamed", "no context 'team' with a cluster"),
        ("    token", "\ttoken", "not valid YAML at line 13, column 1$"),
    ],
)
async def test_a_slip_in_a_kubeconfig_is_named(plan, tmp_path, monkeypatch, right, wrong, said):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")  # a pod's cluster is no way out
    (tmp_path / "right").write_text(KUBECONFIG)
    (tmp_path / "wrong").write_text(KUBECONFIG.replace(right, wrong))
    handle = (await plan(kubeconfig=str(tmp_path / "right"))).handle
    assert parse_handle(handle).location == "http://127.0.0.1:1/vision"
    with pytest.raises(ConfigError, match=said):
        await plan(kubeconfig=str(tmp_path / "wrong"))


async def test_a_misplaced_token_is_not_quoted(tmp_path):
    (tmp_path / "config").write_text(KUBECONFIG.replace("    token", "  token"))
    async with Runner({}, home=False) as runner:
        with pytest.raises(BackendRefusedError, match=r"context team.*key user") as refusal:
            await runner.list("kubernetes", {"kubeconfig": str(tmp_path / "config")})
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


async def test_an_overlay_file_with_an_empty_key_says_so(plan, tmp_path):
    (tmp_path / "pod.yaml").write_text("metadata:\n  annotations:\n")
    with pytest.raises(InvalidAppError, match="a key with no value"):
        await plan(role(metadata={"kubernetes": str(tmp_path / "pod.yaml")}))


def test_planning_imports_no_client():
    script = (
        "import sys, asyncjobx_kubernetes.scheduler;"
        "sys.exit(bool({'aiohttp', 'kubernetes_asyncio'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
