"""TorchX's schedulers under our Runner."""

import asyncio
import signal
import subprocess
import threading
import time

import pytest
from acme_torchx import cluster
from acme_torchx.resources import Fabric
from asyncjobx_torchx import scheduler
from torchx import specs
from torchx.runner import get_runner as get_torchx_runner

from asyncjobx import (
    AdmissionError,
    AppDef,
    AppExistsError,
    AppState,
    BackendError,
    BackendRefusedError,
    BindMount,
    HomeError,
    InvalidOptionError,
    LogLine,
    PlanWarning,
    PluginError,
    Role,
    Runner,
    UnknownAppError,
    UnsupportedError,
    sync,
)

CFG = {"queue": "q"}
THEIR_LOCAL = "local_cwd@acme-torchx"
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def sh(script, *args, **fields):
    return AppDef(
        "job", [Role("main", entrypoint="sh", args=["-c", script, "sh", *args], **fields)]
    )


def bridged():
    """The instance that the bridge has made of `acme`."""
    return scheduler.scheduler_class(cluster.create_scheduler, "acme").native.scheduler


def jobs(tmp_path):
    return [folder.name for folder in tmp_path.glob(".acme/*")]


def failing(call, error):
    def hook(name):
        if name == call:
            raise error

    cluster.hooks[:] = [hook]


@pytest.fixture(autouse=True)
def _let_jobs_end(tmp_path):
    yield
    (tmp_path / "go").touch()


async def test_a_job_runs_and_another_runner_follows_it(runner, output):
    script = 'printf "%s\\n" "$@" $ASYNCJOBX_REPLICA_ID; echo bad >&2; exit $ASYNCJOBX_REPLICA_ID'
    texts = ["$$5", "$app_id", "$HOME", "$${replica_id}", "${app_id}", "${rank0_env}"]
    handle = await runner.submit(sh(script, *texts, num_replicas=2), "acme", CFG, app_id="mine")
    assert handle == "acme:///mine"
    async with Runner() as other:
        lines = await output(handle, other, replica=1, streams="stdout")
        assert lines == ["$$5", "$app_id", "$HOME", "$1", "mine", "ACME_HOST", "1"]
        assert await output(handle, other, streams="stderr") == ["bad", "bad"]
        status = await other.status(handle)
    assert (status.state, status.name, status.msg) == (AppState.FAILED, "job", "")
    replicas = [(replica.state, replica.hostname) for replica in status.roles[0].replicas]
    assert replicas == [(AppState.SUCCEEDED, "node1"), (AppState.FAILED, "node1")]

    async with Runner(home=False) as stranger:
        with pytest.raises(UnknownAppError):
            await stranger.status(handle)
        theirs = f"acme:///{status.metadata['torchx.app_id']}"
        assert await output(theirs, stranger, streams="stderr") == ["bad", "bad"]


async def test_a_policy_is_not_undone_by_what_torchx_applies_later(tmp_path):
    class Policy:
        def asyncjobx_admit(self, request): ...

    class Editing(specs.Role):
        def pre_proc(self, scheduler, dryrun_info):
            return dryrun_info

    def app(role=specs.Role, **fields):
        return specs.AppDef("a", [role("main", "img", entrypoint="true", **fields)], {"acme": "x"})

    async with Runner({}, plugins=[Policy()]) as runner:
        await runner.dryrun(app(), "acme", "queue=q")
        # A subclass of TorchX's Kubernetes scheduler reads "kubernetes", whatever its own name.
        overlays = [("acme", {"gpus": 64}), ("kubernetes", {"V1Pod": {}}), ("other", "pod.yaml")]
        # TorchX loads whatever file the text names, through fsspec.
        (file := tmp_path / "pod").write_text("{}")
        names = [str(file), f"{tmp_path}/p*", f"{file}::file", "s3://bucket/pod"]
        overlays += [("kubernetes", name) for name in names]
        on_roles = [app(metadata=dict([overlay])) for overlay in overlays]
        on_apps = [specs.AppDef("a", app().roles, dict([overlay])) for overlay in overlays]
        for edited in (app(Editing), *on_roles, *on_apps):
            with pytest.raises(AdmissionError, match="allow_edited_plans"):
                await runner.dryrun(edited, "acme", "queue=q")


async def test_a_torchx_app_arrives_as_it_was_written(runner):
    class Editing(specs.Role):
        def pre_proc(self, scheduler, dryrun_info):
            dryrun_info.request.edited_by = self.own_field
            return dryrun_info

    resource, mounts = specs.resource(h="acme_big"), [specs.BindMount("/a", "/b")]
    role = Editing(
        "main", "img", entrypoint="true", args=["$$$$"], resource=resource, mounts=mounts
    )
    role.own_field, role.metadata = "me", {"fabric": [Fabric.FAST], "by number": {1: "$$"}}
    plan = await runner.dryrun(specs.AppDef("a", [role]), "acme", "queue=q,tags=a;b,max_age=7")
    assert not any("pre_proc" in warning for warning in plan.warnings)
    plan.request.app.roles[0].image = "edited"
    await runner.schedule(plan)

    request = bridged().last
    [replica] = request.replicas
    assert request.cfg == {"queue": "q", "tags": ["a", "b"], "max-age": 7, "workspace_type": None}
    assert (request.edited_by, replica.image, replica.args) == ("me", "edited", ["$$"])
    assert (replica.resource, replica.mounts) == (resource, mounts)
    assert replica.metadata == {"fabric": [Fabric.FAST], "by number": {1: "$"}}
    assert (role.image, role.env, bridged().flavour) == ("img", {}, "mint")


async def test_options_are_checked(runner):
    for cfg, problem in [("", "queue is required"), ("queue=q,max-age=old", "expected int")]:
        with pytest.raises(InvalidOptionError, match=problem):
            await runner.dryrun(sh("true"), "acme", cfg)
    plan = await runner.dryrun(sh("true"), "acme", "queue=q,torchx_workspace_type=x")
    assert plan.request.cfg == {"queue": "q", "max-age": 5, "workspace_type": "x"}


async def test_what_it_cannot_promise_is_warned_of_or_refused(runner, tmp_path):
    app = sh("true", max_retries=1, num_replicas=2, min_replicas=1, mounts=[BindMount("/a", "/b")])
    app.time_limit = 5
    said = "\n".join((await runner.dryrun(app, "acme", CFG, app_id="mine")).warnings)
    for word in ("your id", "this home", "max_retries and min_replicas and mounts", "time_limit"):
        assert word in said
    assert "may end with it" not in said
    assert "may end with it" in "\n".join((await runner.dryrun(app, THEIR_LOCAL)).warnings)
    assert (jobs(tmp_path), (tmp_path / ".home").exists()) == ([], False)

    with pytest.raises(UnsupportedError, match="after another"):
        await runner.submit(app, "acme", CFG, after="acme:///other")
    with pytest.raises(UnsupportedError, match="takes none"):
        await runner.submit(app, "acme_bare", CFG, workspace=".")
    async with Runner(home=False) as homeless:
        with pytest.raises(UnsupportedError, match="needs a home"):
            await homeless.submit(app, "acme", CFG, app_id="mine")
        with pytest.warns(PlanWarning, match="only in this process"):
            handle = await homeless.submit(sh("true"), "acme_bare", CFG)
        (await homeless.wait(handle)).raise_for_status()
        async with homeless.logs(handle) as lines:
            assert [notice.kind async for notice in lines] == ["unsupported"]


async def test_an_id_runs_once_and_delete_frees_it(runner, tmp_path):
    async with Runner() as other:
        submits = [r.submit(sh(UNTIL_GO), "acme", CFG, app_id="once") for r in (runner, other) * 2]
        assert set(await asyncio.gather(*submits)) == {"acme:///once"}
    with pytest.raises(AppExistsError):
        await runner.submit(sh("true"), "acme", CFG, app_id="once")
    assert len(jobs(tmp_path)) == 1
    await runner.cancel("acme:///once")
    assert (await runner.wait("acme:///once")).state is AppState.CANCELLED
    await runner.delete("acme:///once")
    with pytest.raises(UnknownAppError):
        await runner.status("acme:///once")
    await runner.submit(sh("true"), "acme", CFG, app_id="once")
    assert len(jobs(tmp_path)) == 2


@pytest.mark.parametrize("call", ["dryrun", "schedule"])
async def test_a_refusal_leaves_the_id_free(runner, call):
    failing(call, ValueError("over quota"))
    with pytest.raises(BackendRefusedError, match=r"acme failed to .*ValueError: over quota"):
        await runner.submit(sh("true"), "acme", CFG, app_id="a")
    assert await runner.handles() == []
    cluster.hooks.clear()
    await runner.submit(sh("exit 0"), "acme", CFG, app_id="a")


class ApiException(Exception):
    """As Kubernetes' client raises it for a gateway's timeout."""

    status = 504


@pytest.mark.parametrize("error", [ConnectionResetError(), ApiException()], ids=repr)
async def test_a_lost_reply_never_starts_a_second_job(runner, tmp_path, error):
    failing("scheduled", error)
    for _ in range(2):
        with pytest.raises(BackendError, match="cannot tell whether acme:///a was submitted"):
            await runner.submit(sh("true"), "acme", CFG, app_id="a")
        cluster.hooks.clear()
    assert [status.handle for status in await runner.list("acme")] == [
        f"acme:///{job}" for job in jobs(tmp_path)
    ]
    assert len(jobs(tmp_path)) == 1


async def test_an_outage_is_a_stale_status_and_a_failed_cancel_is_no_cancel(runner, tmp_path):
    handle = await runner.submit(sh(f"{UNTIL_GO}; exit 1"), "acme", CFG)
    assert not (await runner.status(handle)).stale
    failing("describe", TimeoutError())
    status = await runner.status(handle)
    assert (status.state, status.stale) == (AppState.RUNNING, True)
    failing("cancel", PermissionError("not yours"))
    with pytest.raises(BackendRefusedError, match="not yours"):
        await runner.cancel(handle)
    (tmp_path / "go").touch()
    assert (await runner.wait(handle)).state is AppState.FAILED


async def test_a_describe_that_fails_is_an_outage_until_it_lasts(runner, monkeypatch):
    handle = await runner.submit(sh(UNTIL_GO), "acme", CFG)
    await runner.status(handle)
    failing("describe", subprocess.CalledProcessError(1, "sacct"))
    status = await runner.status(handle)
    assert (status.state, status.stale) == (AppState.RUNNING, True)
    monkeypatch.setattr(scheduler, "_ERROR_GRACE", 0)
    with pytest.raises(BackendRefusedError, match="sacct"):
        await runner.wait(handle)


async def test_a_cancelled_job_that_it_cannot_describe_is_found_in_its_list(runner, monkeypatch):
    def describe(job_id):
        reply = cluster.Cluster.describe(theirs, job_id)
        assert reply.state is specs.AppState.RUNNING, "failed to translate CANCELLED by 1000"
        return reply

    handle = await runner.submit(sh(UNTIL_GO), "acme", CFG)
    theirs = bridged()
    monkeypatch.setattr(theirs, "describe", describe)
    monkeypatch.setattr(theirs, "list", lambda cfg: cluster.create_bare("").list())
    await runner.cancel(handle)
    assert (await runner.wait(handle)).state is AppState.CANCELLED


async def test_jobs_from_torchx_are_listed_and_their_handles_work(runner, output):
    role = specs.Role("old", "", entrypoint="echo", args=["hi"], resource=specs.resource())
    with get_torchx_runner() as theirs:
        old = theirs.run(specs.AppDef("old", [role]), "acme", {"queue": "early"})
    new = await runner.submit(sh("true"), "acme", CFG)
    assert await output(old) == ["hi"]
    listed = {status.handle for status in await runner.list("acme")}
    assert listed == {new, old.replace("//torchx/", "///")}
    assert [status.handle for status in await runner.list("acme", CFG)] == [new]


async def test_a_filter_knows_this_homes_metadata_and_warns_of_other_jobs(runner, tmp_path, caplog):
    app = sh("true")
    await runner.submit(app, "acme", CFG)
    app.metadata = {"team": "vision"}
    handle = await runner.submit(app, "acme", CFG)
    assert [status.handle for status in await runner.list("acme", metadata=app.metadata)] == [
        handle
    ]
    assert "cannot be read" not in caplog.text
    async with Runner(home=tmp_path / "other") as stranger:
        assert await stranger.list("acme", metadata=app.metadata) == []
    assert "cannot be read: acme:///" in caplog.text


async def test_it_builds_a_workspace_from_our_snapshot(runner, output, tmp_path):
    for name in ("kept", "left", ".torchxignore"):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code" / name).write_text("left\n")
    handle = await runner.submit(sh("ls ${img_root}"), "acme", CFG, workspace="code")
    assert await output(handle) == ["kept"]


@pytest.mark.parametrize("name", ["acme", THEIR_LOCAL])
async def test_logs_come_while_it_runs_and_each_line_once(runner, tmp_path, name):
    script = rf"seq 60000; printf 'half \303'; {UNTIL_GO}; printf '\251\nend'"
    handle = await runner.submit(sh(script), name, CFG if name == "acme" else None)
    texts = []
    async with runner.logs(handle, follow=True) as lines:
        async for line in lines:
            texts.append(line.text)
            if line.text == "60000":
                async with runner.logs(handle, last=2) as so_far:
                    assert [line.text async for line in so_far] == ["59999", "60000"]
                (tmp_path / "go").touch()
    assert texts == [*map(str, range(1, 60001)), "half é", "end"]


@pytest.mark.parametrize(
    ("later", "line"), [(["a\nhalf é\n"], "half é"), (None, "half \ufffd\ufffd")]
)
async def test_a_log_may_grow_in_the_middle_of_a_character(
    runner, output, monkeypatch, later, line
):
    handle = await runner.submit(sh("true"), "acme", CFG)
    await output(handle)
    cut = ["a\nhalf \ufffd", "\ufffd\n"]  # as TorchX decodes a file that grows while it is read
    passes = [cut]
    monkeypatch.setattr(
        bridged(), "log_iter", lambda *_, **__: passes.pop() if passes else later or cut
    )
    assert await output(handle, streams="stdout") == ["a", line]


async def test_a_log_that_begins_again_is_a_gap(runner, tmp_path):
    handle = await runner.submit(sh(f"echo a long line; {UNTIL_GO}"), "acme", CFG)
    seen = []
    async with runner.logs(handle, follow=True, streams="stdout") as lines:
        async for line in lines:
            seen.append(line.text if isinstance(line, LogLine) else line.kind)
            if len(seen) == 1:
                (tmp_path / "new").write_text("new\n")
                (tmp_path / "new").rename(next(tmp_path.glob(".acme/*/main.0.stdout")))
                (tmp_path / "go").touch()
    assert seen == ["a long line", "gap", "new"]


async def test_no_call_is_on_the_loop_and_no_job_has_a_thread(runner, tmp_path):
    calls, most = {}, 0

    def hook(call):
        nonlocal most
        calls.setdefault(call, set()).add(threading.current_thread())
        most = max(most, sum("torchx acme" in thread.name for thread in threading.enumerate()))
        time.sleep(0.01)

    cluster.hooks.append(hook)
    app, waiting = sh("echo up; exec sleep 100"), 30
    handles = await asyncio.gather(*(runner.submit(app, "acme", CFG) for _ in range(waiting)))
    async with runner.watch(handles, logs=True) as events:
        async for event in events:
            waiting -= isinstance(event, LogLine)
            if not waiting:
                break
        await asyncio.gather(*map(runner.cancel, handles))
    assert {status.state for status in await runner.list("acme")} == {AppState.CANCELLED}
    assert calls.keys() >= {"dryrun", "schedule", "describe", "log_iter", "cancel", "list"}
    assert threading.current_thread() not in set().union(*calls.values())
    assert most < 25  # nine at work, and those that are just ending


async def test_a_call_that_hangs_makes_statuses_stale_and_holds_nobody(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(scheduler, "_POLL_BUDGET", 0.2)
    try:
        async with Runner() as runner:
            handle = await runner.submit(sh("true"), "acme", CFG)
            cluster.hooks.append(lambda call: release.wait())
            assert (await runner.status(handle)).stale
            (await runner.wait(await runner.submit(sh("true")))).raise_for_status()
    finally:
        release.set()


async def test_closing_a_runner_stops_no_job_of_their_local_scheduler(runner, tmp_path):
    async with Runner() as first:
        handle = await first.submit(sh(UNTIL_GO), THEIR_LOCAL)
    assert handle.startswith(f"{THEIR_LOCAL}:///")
    assert (await runner.status(handle)).state is AppState.RUNNING
    await runner.cancel(handle)
    assert (await runner.wait(handle)).state is AppState.CANCELLED


def test_no_signal_handler_is_installed():
    from torchx.schedulers.local_scheduler import create_scheduler

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    scheduler.scheduler_class(create_scheduler, "made on the main thread")
    assert signal.signal(signal.SIGTERM, before) is signal.SIG_DFL


async def test_success_is_not_assumed_of_an_unknown_docker_job(runner):
    with pytest.raises(UnknownAppError):
        await runner.status("their_docker:///nothing")


@pytest.mark.parametrize(
    ("name", "cause"), [("exits", "no licence"), ("absent", "absent"), ("needy", "a_library")]
)
def test_a_broken_one_breaks_only_itself(name, cause):
    with sync.get_runner() as runner:
        with pytest.raises(PluginError, match=f"'{name}' of acme-torchx is broken: .*{cause}"):
            runner.run(sh("true"), name)
        assert runner.scheduler_run_opts("acme").get("queue").is_required


async def test_the_record_of_an_id_survives_a_torn_line_and_names_its_format(runner, tmp_path):
    handle = await runner.submit(sh("true"), "acme", CFG, app_id="a")
    [record] = tmp_path.glob(".home/**/.torchx/a")
    record.write_text(record.read_text() + '\n{"format": 1, "job_')
    assert (await runner.wait(handle)).state is AppState.SUCCEEDED
    record.write_text('{"format": 2}')
    with pytest.raises(HomeError, match="newer release"):
        await runner.delete(handle)
