import asyncio
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    BindMount,
    Checkpoint,
    Resource,
    Role,
    Runner,
    Secret,
    UnknownAppError,
    UnsupportedError,
    UsageError,
    VolumeMount,
    Workspace,
)

STUBBORN = "sh -c 'trap \"\" TERM; echo $$ >> pids; exec sleep 300'"
QUICK = {"grace_period": 0.1}


def script(path, text):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("command", "code", "msg"),
    [
        ("exit 137", 137, "w[0] exited with code 137"),
        ("kill -9 $$", -9, "w[0] was killed by SIGKILL"),
    ],
)
async def test_a_signal_is_told_from_an_exit_code(lab, command, code, msg):
    status = await lab.wait(await lab.start(command))
    assert (status.state, status.msg) == (AppState.FAILED, msg)
    assert status.roles[0].replicas[0].exit_code == code
    assert status.submit_time <= status.start_time <= status.end_time


async def test_cancel_leaves_no_descendant_and_spares_other_apps(lab):
    bystander = await lab.start("(setsid sh -c 'echo $$ > other; exec sleep 300' &); hold go")
    (other,) = await lab.pids("other")
    handle = await lab.start(
        f"{STUBBORN} & setsid {STUBBORN} & (setsid {STUBBORN} &); env -i setsid {STUBBORN} & wait",
        QUICK,
    )
    pids = await lab.sleepers("pids", 4)
    async with Runner() as another:
        await another.cancel(handle)
    assert (await lab.wait(handle)).state is AppState.CANCELLED
    assert not any(map(lab.is_alive, pids))
    assert lab.is_alive(other)
    Path("go").touch()
    assert (await lab.wait(bystander)).state is AppState.SUCCEEDED
    assert not lab.is_alive(other)


async def test_an_app_that_ends_leaves_not_even_an_unmarked_daemon(lab):
    handle = await lab.start(f"(env -i setsid {STUBBORN} &); hold go", QUICK)
    (daemon,) = await lab.pids("pids")
    Path("go").touch()
    assert (await lab.wait(handle)).state is AppState.SUCCEEDED
    assert not lab.is_alive(daemon)


async def test_a_cancelled_job_has_its_grace_period(lab):
    handle = await lab.start(
        "trap 'echo $$ > asked; hold go; echo saved; exit 0' TERM; echo $$ > pid; hold never",
        {"grace_period": 300},
    )
    await lab.pids("pid")
    await lab.runner.cancel(handle)
    await lab.pids("asked")
    assert (await lab.runner.status(handle)).state is AppState.RUNNING
    Path("go").touch()
    assert (await lab.wait(handle)).state is AppState.CANCELLED
    assert await lab.lines(handle, streams="stdout") == ["saved"]


async def test_an_app_that_a_job_submits_outlives_that_job(lab):
    code = (
        "import asyncio, asyncjobx as x\n"
        "async def main():\n"
        "    async with x.Runner() as runner:\n"
        "        role = x.Role('w', entrypoint='sleep', args=['300'])\n"
        "        await runner.submit(x.AppDef('inner', [role]), app_id='inner')\n"
        "asyncio.run(main())"
    )
    outer = AppDef("outer", [Role("w", entrypoint=sys.executable, args=["-c", code])])
    (await lab.wait(await lab.runner.submit(outer))).raise_for_status()
    await lab.runner.cancel("local:///inner")
    status = await lab.wait("local:///inner")
    assert (status.state, status.roles[0].replicas[0].exit_code) == (AppState.CANCELLED, -15)


@pytest.mark.parametrize(
    ("program", "why"),
    [("nowhere", "not found on PATH"), ("./data", "not executable"), ("./orphan", "interpreter")],
)
async def test_a_program_that_cannot_start_fails_the_whole_app(lab, program, why):
    Path("data").touch()
    script("orphan", "")
    Path("orphan").write_text("#!/no/such/shell\n")
    app = AppDef("job", [lab.role("hold never"), Role("second", entrypoint=program, max_retries=5)])
    status = await lab.wait(await lab.runner.submit(app, "local", QUICK))
    assert status.state is AppState.FAILED
    assert status.msg.startswith(f"second[0] failed: cannot start {program!r}")
    assert why in status.msg
    assert [r.replicas[0].state for r in status.roles] == [AppState.CANCELLED, AppState.FAILED]


async def test_the_earliest_error_file_is_the_cause(lab):
    early = json.dumps({"message": {"message": "ValueError: bad loss\nmore"}})
    first = lab.role(
        'f=$TORCHELASTIC_ERROR_FILE; printf %s "$E" > $f; touch -t 202001010000 $f\n'
        "touch wrote; hold never",
        "first",
        env={"E": early},
    )
    second = lab.role("hold wrote; echo peer reset > $TORCHELASTIC_ERROR_FILE; exit 1", "second")
    status = await lab.wait(await lab.runner.submit(AppDef("job", [first, second])))
    assert status.structured_error_msg == early
    assert status.msg == "second[0] exited with code 1: first[0] reported ValueError: bad loss"
    assert status.roles[1].replicas[0].structured_error_msg == "peer reset"


async def test_each_attempt_has_its_own_error_file(lab):
    handle = await lab.start(
        "[ $ASYNCJOBX_ATTEMPT = 1 ] || echo old > $TORCHELASTIC_ERROR_FILE; exit 2", max_retries=1
    )
    assert (await lab.wait(handle)).msg == "w[0] exited with code 2"


async def test_after_follows_the_apps_of_another_supervisor(lab):
    good, bad = await lab.start("hold go"), await lab.start("hold go; exit 1")
    app = AppDef("next", [lab.role("echo ran")])
    async with Runner() as another:
        runs, skipped = await another.submit(app, after=good), await another.submit(app, after=bad)
        chained = await another.submit(app, after=[good, skipped])
    assert (await lab.runner.status(runs)).state is AppState.PENDING
    Path("go").touch()
    states = [(await lab.wait(handle)).state for handle in (runs, skipped, chained)]
    assert states == [AppState.SUCCEEDED, AppState.CANCELLED, AppState.CANCELLED]
    assert "ended FAILED" in (await lab.wait(skipped)).msg
    assert (await lab.lines(runs), await lab.lines(skipped)) == (["ran"], [])


async def test_an_unknown_dependency_is_refused(lab):
    with pytest.raises(UnknownAppError, match="local:///nobody"):
        await lab.start("true", after="local:///nobody")
    assert await lab.runner.list() == []


async def test_a_job_gets_the_environment_of_its_own_submit(lab, monkeypatch):
    gate = await lab.start("hold go")
    handles = []
    for value in ("one", os.fsdecode(b"tw\xff")):
        monkeypatch.setenv("VALUE", value)
        handles.append(await lab.start('printf %s "$VALUE" > $ASYNCJOBX_APP_ID', after=gate))
    monkeypatch.setenv("VALUE", "a secret")
    await lab.start("true")
    Path("go").touch()
    await asyncio.gather(*map(lab.wait, handles))
    assert [Path(lab.folder(h).name).read_bytes() for h in handles] == [b"one", b"tw\xff"]
    assert not any(b"a secret" in path.read_bytes() for path in lab.home.rglob("journal"))


async def test_nothing_else_of_the_submitter_is_inherited(lab):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        app = AppDef("job", [Role("w", entrypoint="sleep", args=["300"])])
        handle = await lab.runner.submit(app)
    finally:
        signal.signal(signal.SIGHUP, previous)
        os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    (pid,) = await lab.until(lambda: [r["pid"] for r in lab.records(handle) if "pid" in r])
    await lab.until(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2", "62", "63"])
    for writer, reader in ((1, 62), (2, 63)):
        assert os.path.samefile(f"/proc/{pid}/fd/{writer}", f"/proc/{pid}/fd/{reader}")
    assert os.readlink(f"/proc/{pid}/fd/0") == os.devnull
    fields = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    standard = 2**31 - 1  # the C library keeps two real-time signals for itself
    assert int(fields["SigIgn"], 16) & standard == int(fields["SigBlk"], 16) == 0
    await lab.runner.delete(handle)


async def test_path_has_the_working_directory_and_the_launchers_python(lab, monkeypatch, tmp_path):
    script("tool", "echo cwd")
    script("bin/tool", "echo bin")
    script("only-here", "echo found")
    (tmp_path / "bin/sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert await lab.output("tool; only-here") == ["bin", "found"]
    assert await lab.output("tool", {"prepend_cwd": True}) == ["cwd"]
    assert await lab.output("echo $PATH", env={"PATH": "/bin"}) == ["/bin"]
    role = Role("w", entrypoint="python", args=["-c", "import sys; print(sys.prefix)"])
    handle = await lab.runner.submit(AppDef("job", [role]))
    assert await lab.lines(handle, follow=True) == [sys.prefix]


async def test_a_job_that_a_job_submits_has_its_own_programs_and_secrets(lab, monkeypatch):
    script("outer/tool", "echo outer")
    script("outer/inner/tool", 'echo "inner ${TOKEN-unset} ${ASYNCJOBX_CHECKPOINT_BEFORE-unset}"')
    monkeypatch.setenv("SOURCE", "hush")
    role = lab.role("asyncjobx run --workspace inner -- tool", workspace="outer")
    role.env["TOKEN"] = Secret.from_env("SOURCE")
    handle = await lab.runner.submit(AppDef("job", [role], checkpoint=Checkpoint()))
    assert "main/0 inner unset unset" in await lab.lines(handle, follow=True)


async def test_a_job_in_between_does_not_bring_back_the_outer_programs(lab):
    script("outer/tool", "echo outer")
    script("outer/inner/tool", "echo inner")
    role = lab.role("asyncjobx run -- asyncjobx run --workspace inner -- tool", workspace="outer")
    handle = await lab.runner.submit(AppDef("job", [role]))
    assert "main/0 main/0 inner" in await lab.lines(handle, follow=True)


async def test_what_cannot_be_honoured_is_refused_or_warned_of(lab):
    async def warnings(**fields):
        return (await lab.runner.dryrun(AppDef("job", [lab.role("true", **fields)]))).warnings

    assert await warnings(resource=Resource(1, 0, 64), mounts=[BindMount("/a/", "/a")]) == []
    assert "image" in (await warnings(image="busybox"))[0]
    assert "read-only" in (await warnings(mounts=[BindMount("/a", "/a", True)]))[0]
    assert len(await warnings(resource=Resource(10**6, 0, 10**12))) == 2
    for mount in (BindMount("/a", "/b"), VolumeMount("a", "/a")):
        with pytest.raises(UnsupportedError, match=r"mounts\[0\]"):
            await warnings(mounts=[mount])
    with pytest.raises(UsageError, match="grace_period"):
        await lab.start("true", {"grace_period": -1})


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"args": ["", "x" * 2**17]}, r"roles\[0\].args\[1\]"),
        ({"env": {"BIG": "\xe9" * 2**16}}, r"roles\[0\].env.BIG"),
        ({"args": ["x" * 10**5] * 30}, r"roles\[0\]: its arguments and environment"),
    ],
)
async def test_what_exec_cannot_take_is_refused_at_plan(lab, monkeypatch, fields, where):
    limits, sysconf = {"SC_ARG_MAX": 2**21, "SC_PAGE_SIZE": 4096}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: limits.get(name) or sysconf(name))
    with pytest.raises(UnsupportedError, match=where):
        await lab.runner.dryrun(AppDef("job", [Role("w", entrypoint="true", **fields)]))


async def test_large_values_that_exec_takes_arrive(lab):
    env = {f"V{number}": "x" * (2**17 - 4) for number in range(10)}
    assert await lab.output("echo ${#V9}", env=env) == [str(2**17 - 4)]


async def test_an_edited_request_runs_or_is_refused_alone(lab):
    other = await lab.start("hold go")
    plan = await lab.runner.dryrun(AppDef("job", [lab.role("false")]))
    plan.request["time_limit"] = "soon"
    with pytest.raises(UsageError, match="malformed"):
        await lab.runner.schedule(plan)
    plan.request["time_limit"], plan.request["roles"][0]["command"] = None, ["touch", "go"]
    await lab.runner.schedule(plan)
    assert (await lab.wait(other)).state is AppState.SUCCEEDED


async def test_the_longest_id_works(lab):
    app_id = "_a.b,c:d+e=f-".ljust(200, "x")
    assert await lab.output("echo ${app_id}", app_id=app_id) == [app_id]


async def test_followed_jobs_cost_no_descriptor_or_thread_each(two_workers, lab):
    app = AppDef("job", [Role("w", entrypoint="sh", args=["-c", "echo up; exec sleep 300"])])
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    handles = await asyncio.gather(*(lab.runner.submit(app) for _ in range(50)))
    async with lab.runner.watch(handles, logs=True) as events:
        up = 0
        while up < 50:
            up += getattr(await anext(events), "text", "") == "up"
        assert len(os.listdir("/proc/self/fd")) - before[0] < 10
        assert threading.active_count() - before[1] < 8
        assert len(os.listdir(f"/proc/{lab.supervisor_and_standby(handles[0])[0]}/fd")) < 16
        await asyncio.gather(*map(lab.runner.cancel, handles))
    assert {(await lab.wait(handle)).state for handle in handles} == {AppState.CANCELLED}


async def test_an_idle_supervisor_leaves_and_another_comes(lab, patch_supervisor):
    patch_supervisor("main._IDLE_EXIT = 0.2")
    pids = lab.supervisor_and_standby(await lab.start("true"))
    await lab.until(lambda: not any(map(lab.is_alive, pids)))
    assert await lab.output("echo again") == ["again"]


async def test_a_workspace_that_went_into_an_image_is_refused(lab):
    with pytest.raises(UnsupportedError, match="goes into an image"):
        await lab.start("true", image="app:abc", workspace=Workspace({}, digest="abc"))
