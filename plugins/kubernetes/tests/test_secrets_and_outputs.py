"""A run's Secret and its output folder, on the real cluster."""

import asyncio
import base64
import os
import traceback

import pytest
from aiohttp import web

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BindMount,
    InvalidAppError,
    RetryPolicy,
    Role,
    Secret,
    SubmitUnknownError,
    UnsupportedError,
    VolumeMount,
)

pytestmark = [
    pytest.mark.service("kubernetes"),
    pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning"),
]
CANARY = "canary $(HOME) $$ ${app_id} é"
ENCODED = base64.b64encode(CANARY.encode()).decode()
TOKEN = {"TOKEN": Secret.from_env("LAB_TOKEN")}
NO_SECRETS = {"jobs": ["get", "list", "create", "patch", "delete"], "pods": ["list"]}
NO_SECRETS["services"] = NO_SECRETS["jobs"]


@pytest.fixture(autouse=True)
def canary(monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", CANARY)


async def test_each_role_gets_its_secrets_which_go_with_the_app(cluster, runner, tmp_path):
    (tmp_path / "key").write_text("line 1\nline 2\n")
    retried = {"max_retries": 1, "retry_policy": RetryPolicy.REPLICA}
    roles = [
        cluster.role('echo "$TOKEN" >&2; [ $ASYNCJOBX_ATTEMPT = 1 ]', "a", env=TOKEN, **retried),
        cluster.role('echo "$TOKEN"', "B.b", env={"TOKEN": Secret.from_file(tmp_path / "key")}),
        cluster.role('echo "${TOKEN-unset}"', "c"),
    ]
    handle = await runner.submit(AppDef("three", roles))
    assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
    said = [(await cluster.log(runner, handle, role=role.name))[0] for role in roles]
    assert said == [[CANARY, CANARY], ["line 1", "line 2"], ["unset"]]
    shown = await cluster.dump()
    assert not any(text in shown for text in ("canary", ENCODED, "line 1"))
    assert len(await cluster.list("secrets")) == 1
    await runner.delete(handle)
    await cluster.until_none("secrets")


@pytest.mark.parametrize("helper", [False, True])
async def test_a_supervisor_passes_on_the_variables_that_a_shell_would_lose(cluster, helper):
    env = {"a.b-c": "$(IFS) $$", "it's": "", "IFS": "x"}
    role = Role("main", cluster.image, entrypoint="env", env=env, max_retries=1)
    async with cluster.runner(always_use_helper=helper) as runner:
        handle = await runner.submit(AppDef("test", [role]))
        assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
        seen, _ = await cluster.log(runner, handle)
    assert {"a.b-c=$(IFS) $$", "it's=", "IFS=x"} <= set(seen)
    assert not [line for line in seen if line.startswith(("ASYNCJOBX_VALUE", "ASYNCJOBX_RESTORE"))]


async def test_a_secret_that_only_a_command_line_could_carry_is_refused(cluster, runner):
    role = Role("main", cluster.image, entrypoint="env", env={"a.b": Secret.from_env("LAB_TOKEN")})
    await runner.dryrun(AppDef("test", [role]))  # no shell stands before a plain pod's program
    role.max_retries = 1
    with pytest.raises(UnsupportedError, match=r"'a\.b'.*another name"):
        await runner.submit(AppDef("test", [role]))


@pytest.mark.parametrize("step", ["jobs", "secrets"])
async def test_a_launch_that_is_cut_short_leaves_no_secret_and_is_completed(cluster, proxy, step):
    async def cut(request):
        real = request.method == "POST" and "dryRun" not in request.query
        if real and request.path.endswith(step):
            return web.Response(status=503, body=await request.read(), headers={"Retry-After": "0"})
        return None

    script = 'echo "$TOKEN" $ASYNCJOBX_UID $ASYNCJOBX_OUTPUT_DIR; [ -d $ASYNCJOBX_OUTPUT_DIR ]'
    fields = {"env": TOKEN, "mounts": [BindMount(str(cluster.folder), "/data")]}
    app = AppDef("two", [cluster.role(script, name, **fields) for name in "ab"])
    proxy.intercept = cut
    async with cluster.runner(kubeconfig=proxy.kubeconfig, output_root="/data") as first:
        with pytest.raises(SubmitUnknownError):
            await first.submit(app, app_id="app")
    assert await cluster.list("secrets") == await cluster.list("pods") == []
    [claim] = await cluster.list("services")
    uid = claim["metadata"]["labels"]["asyncjobx/uid"]

    async with cluster.runner(output_root="/data") as second:
        handle = await second.submit(app, app_id="app")
        status = await cluster.ended(second, handle)
        assert (status.state, status.uid) == (AppState.SUCCEEDED, uid)
        assert await cluster.log(second, handle) == ([f"{CANARY} {uid} /data/app-{uid}"] * 2, [])
    assert status.output_dir == f"/data/app-{uid}"
    [secret] = await cluster.list("secrets")
    assert len(secret["metadata"]["ownerReferences"]) == 2


async def test_a_refused_launch_leaves_no_secret_and_quotes_none(cluster, proxy, monkeypatch):
    async def quote(request):
        if request.path.endswith("secrets") and "dryRun" not in request.query:
            return web.json_response({"message": await request.text()}, status=400)
        return None

    misspelt = {"kubernetes": {"spec": {"nodeSelektor": {}}}}
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as runner:
        with pytest.raises(BackendRefusedError, match="nodeSelektor"):
            await runner.submit(cluster.app("true", env=TOKEN, metadata=misspelt))
        proxy.intercept = quote
        with pytest.raises(BackendRefusedError, match=r'main.TOKEN": "\*\*\*"') as refusal:
            await runner.submit(cluster.app("true", env=TOKEN))
        assert ENCODED not in "".join(traceback.format_exception(refusal.value))
        monkeypatch.setenv("LAB_TOKEN", os.fsdecode(b"\xff"))
        with pytest.raises(InvalidAppError, match=r"main\.env\.TOKEN.*not UTF-8"):
            await runner.submit(cluster.app("true", env=TOKEN))
    assert await cluster.jobs() == await cluster.list("services") == []
    assert await cluster.list("secrets") == []


async def test_only_an_app_with_secrets_needs_a_right_on_them(cluster):
    async def runner_with(name, rules):
        token = await cluster.account(name, rules)
        return cluster.runner(kubeconfig=cluster.write_kubeconfig(user={"token": token}))

    async with (
        await runner_with("without", NO_SECRETS) as without,
        await runner_with("with", {**NO_SECRETS, "secrets": ["create"]}) as allowed,
    ):
        with pytest.raises(BackendRefusedError, match=r"create on secrets.*secret_env.*forbidden"):
            await without.submit(cluster.app("true", env=TOKEN))
        assert await cluster.jobs() == await cluster.list("services") == []
        assert await cluster.list("events") == []  # nothing was started, however briefly
        for runner, env in ((without, {}), (allowed, TOKEN)):
            handle = await runner.submit(cluster.app("true", env=env))
            assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
            await runner.delete(handle)
    await cluster.until_none("secrets")


async def test_the_output_folder_exists_in_any_image_and_for_any_user(cluster, runner, tmp_path):
    for name in ("open", "owned", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "open").chmod(0o777)
    os.chown(tmp_path / "owned", 1000, 1000)
    size = {"storage": "1Gi"}
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": cluster.namespace}
    volume = {**common, "capacity": size, "hostPath": {"path": str(tmp_path / "open")}}
    body = {"metadata": {"name": cluster.namespace}, "spec": volume}
    await cluster.call("POST", "/api/v1/persistentvolumes", body)
    claim = {**common, "resources": {"requests": size}}
    await cluster.create("persistentvolumeclaims", "results", spec=claim)
    program = (
        "import os, shutil; "
        "open('/data/draft', 'w').write('%s %s' % (os.getuid(), shutil.which('sh'))); "
        "os.rename('/data/draft', os.environ['ASYNCJOBX_OUTPUT_DIR'] + '/result')"
    )
    no_tools = BindMount(str(tmp_path / "empty"), "/bin")

    async def result(folder, mounts, user, **cfg):
        image = os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"]
        role = Role("main", image, entrypoint="python3", args=["-c", program], mounts=mounts)
        role.metadata["kubernetes"] = {"spec": {"securityContext": {"runAsUser": user}}}
        cfg |= {"output_root": f"/data/{folder}/", "output_url": str(tmp_path / folder / folder)}
        plan = await runner.dryrun(AppDef("out", [role]), cfg=cfg)
        handle = await runner.schedule(plan)
        status = await cluster.ended(runner, handle)
        assert status.state is AppState.SUCCEEDED, (status.msg, await cluster.log(runner, handle))
        pulled = await runner.pull(handle, tmp_path / "pulled")
        return (pulled / "result").read_text(), "output_mkdir" in str(plan.warnings)

    assert await asyncio.gather(
        result("absent", [BindMount(str(tmp_path / "absent"), "/data"), no_tools], 0),
        result("open", [VolumeMount("results", "/data"), no_tools], 1000),
        result("owned", [BindMount(str(tmp_path / "owned"), "/data")], 1000, output_mkdir=True),
    ) == [("0 None", False), ("1000 None", True), ("1000 /bin/sh", False)]
