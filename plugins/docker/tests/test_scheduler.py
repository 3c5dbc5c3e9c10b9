"""What is Docker's own, on Podman's API."""

import asyncio
import contextlib
import copy
import hashlib
import json
import os
import re
import ssl
import subprocess
import urllib.request

import pytest
from asyncjobx_docker.scheduler import logs
from asyncjobx_docker.scheduler.scheduler import DockerScheduler

from asyncjobx import (
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    Notice,
    Reason,
    Resource,
    Runner,
    StatusChange,
    VolumeMount,
)
from asyncjobx.plugins import http_error

pytestmark = pytest.mark.service("podman")


async def test_replicas_reach_rank_0_by_name_after_a_restart_and_delete_leaves_nothing(lab):
    script = """
        [ $ASYNCJOBX_ATTEMPT = 1 ] || exit 1
        if [ $ASYNCJOBX_REPLICA_ID = 0 ]; then nc -l -p 7000 -e /bin/hostname
        else until nc $ASYNCJOBX_RANK0_HOST 7000 </dev/null 2>/dev/null; do sleep 0.1; done; fi"""
    status, texts = await lab.run(lab.app(script, num_replicas=2, max_retries=1))
    assert status.state is AppState.SUCCEEDED
    assert texts == [status.roles[0].replicas[0].hostname]
    assert len(lab.containers()) == 4
    await lab.runner.delete(status.handle)
    await lab.until(lambda: not lab.traces())


async def test_podman_refuses_gpus_that_it_would_ignore(lab):
    with pytest.raises(BackendRefusedError, match="Podman ignores a request for GPUs"):
        await lab.submit(lab.app("true", resource=Resource(1, 1, 200)))
    assert not lab.traces()


async def test_mounts_env_user_and_shared_memory(lab, monkeypatch):
    monkeypatch.setenv("PASS_A", "shell")
    monkeypatch.setenv("PASS_B", "shell")
    monkeypatch.setenv("PASS_C", "shell")
    monkeypatch.setenv("KEPT_BACK", "shell")
    (lab.folder / "in").write_text("read\n")
    script = """
        cat /ro/in; touch /ro/x 2>/dev/null || echo refused; echo written > /rw/out
        echo kept > /data/file; head -c 3 /dev/mine | wc -c; id -g
        df -m /dev/shm | awk 'NR > 1 {print $2}'; echo $PASS_A $PASS_B $PASS_C $KEPT_BACK"""
    mounts = [
        BindMount(str(lab.folder), "/ro", read_only=True),
        BindMount(str(lab.folder), "/rw"),
        VolumeMount(f"data-{lab.id}", "/data"),
        DeviceMount("/dev/zero", "/dev/mine"),
    ]
    app = lab.app(script, mounts=mounts, env={"PASS_C": "role"}, resource=Resource(1, 0, 200))
    cfg = {"copy_env": ["PASS_*"], "env": {"PASS_B": "cfg", "PASS_C": "cfg"}, "user": "0:77"}
    status, texts = await lab.run(app, **cfg)
    assert texts == ["read", "refused", "3", "77", "200", "shell cfg role"]
    assert (lab.folder / "out").read_text() == "written\n"
    await lab.runner.delete(status.handle)
    # Only the user's own volume stays. A supervisor that saw the app wait may take its lock late.
    await lab.until(lambda: lab.traces() == [f"data-{lab.id}"])


async def test_a_user_who_is_not_root_can_write_to_the_streams_by_name(lab):
    script = "echo 1; echo 2 > /dev/stdout; echo 3 >&2; echo 4 > /dev/stderr"
    _, texts = await lab.run(lab.app(script), user="1234")
    assert sorted(texts) == ["1", "2", "3", "4"]


async def test_a_port_is_published_and_the_status_says_where(lab):
    script = "echo served > index.html; httpd -p 8080; echo up; sleep 900"
    handle = await lab.submit(lab.app(script, port_map={"http": 8080}))
    async with lab.runner.logs(handle, follow=True) as lines:
        await anext(lines)
    address = re.fullmatch(
        r"w\[0\] port 8080 at (127\.0\.0\.1:\d+)", (await lab.runner.status(handle)).msg
    )
    with urllib.request.urlopen(f"http://{address[1]}/", timeout=60) as reply:
        assert reply.read() == b"served\n"


async def test_cancel_sends_one_sigterm_and_then_kills(lab):
    script = "trap 'echo term' TERM; echo up; while :; do sleep 0.1; done"
    handle = await lab.submit(lab.app(script, num_replicas=2), grace_period=4)
    async with lab.runner.logs(handle, follow=True) as lines:
        await anext(lines), await anext(lines)
    async with Runner(home=False) as stranger:
        await stranger.cancel(handle)
    status = await lab.wait(handle)
    assert status.state is AppState.CANCELLED
    ends = [(replica.state, replica.exit_code) for replica in status.roles[0].replicas]
    assert ends == [(AppState.CANCELLED, 137)] * 2
    assert await lab.texts(handle) == ["up", "term"] * 2


async def test_a_refused_launch_leaves_nothing(lab):
    app = lab.app("sleep 900")
    app.roles += lab.app("true").roles
    app.roles[1].name, app.roles[1].image = "other", "localhost/absent:1"
    with pytest.raises(BackendRefusedError, match="no image localhost/absent:1"):
        await lab.submit(app, pull="never")
    app.roles[1].image = lab.image
    app.roles[1].mounts = [DeviceMount("/dev/absent", "/dev/absent")]
    with pytest.raises(BackendRefusedError, match="/dev/absent"):
        await lab.submit(app)
    assert lab.traces() == []


async def test_a_replica_that_cannot_start_stops_those_that_did(lab):
    app = lab.app("sleep 900", port_map={"p": 18080})
    app.roles += lab.app("sleep 900", port_map={"p": 18080}).roles
    app.roles[1].name = "clash"
    status, _ = await lab.run(app, ports="same")
    assert status.state is AppState.FAILED
    assert re.match(r"clash\[0\] failed: cannot start: .*18080", status.msg)
    assert list(lab.containers().values()) == ["exited"]


@pytest.mark.service("registry")
async def test_a_missing_image_is_pulled(lab):
    registry = os.environ["ASYNCJOBX_TEST_REGISTRY"]
    app = lab.app("echo pulled")
    app.roles[0].image = f"{registry}/{lab.id}"
    with pytest.raises(BackendRefusedError, match=f"cannot pull {registry}/{lab.id}"):
        await lab.submit(app)
    lab.podman("push", "-q", lab.image, app.roles[0].image)
    assert (await lab.run(app))[1] == ["pulled"]


async def test_an_outcome_outlasts_its_container_and_a_lost_one_is_no_success(lab):
    ended, _ = await lab.run(lab.app("echo a traceback > $TORCHELASTIC_ERROR_FILE; exit 3"))
    assert ended.structured_error_msg == "a traceback"
    lab.podman("rm", *lab.containers())
    lab.id += "b"
    unseen = await lab.submit(lab.app("sleep 900"))
    await lab.kill_the_supervisor()
    lab.podman("rm", "-f", "-t", "0", *lab.containers())
    async with Runner(home=False) as stranger:
        assert await stranger.status(ended.handle) == ended
        async with stranger.logs(ended.handle) as lines:
            assert {line.kind async for line in lines if isinstance(line, Notice)} == {"gap"}
        lost = await stranger.status(unseen)
    assert (lost.reason, "outcome is lost" in lost.msg) == (Reason.LOST, True)


async def test_a_stop_that_nobody_saw_is_no_success_but_a_signal_decides_nothing(lab):
    script = "trap 'exit 0' TERM HUP; echo up; sleep 900 & wait"
    app, handles = lab.app(script), {}
    app.max_interruptions = 0
    other = copy.copy(lab)
    async with Runner() as other.runner:  # an open one would revive the supervisor
        for how in "stop", "kill", "kill --signal HUP":
            handle = await other.runner.submit(app, "docker")
            await other.until_line(handle, "up")
            handles[how] = handle, (await other.runner.status(handle)).native_id
    await lab.kill_the_supervisor()
    for how, (_, name) in handles.items():
        lab.podman(*how.split(), name)
    ends = [await lab.wait(handle) for handle, _ in handles.values()]
    assert [end.reason for end in ends] == [Reason.INTERRUPTED, Reason.INTERRUPTED, None]


async def test_a_crash_is_explained_where_the_daemon_has_no_events(lab, intercept, monkeypatch):
    async def no_events(daemon, line, send):
        if line == "GET events":
            raise http_error("cannot read events", 500)
        return await send()

    script = "trap 'echo std::bad_alloc >&2; exit 134' HUP; echo up; sleep 900 & wait"
    await lab.until_line(handle := await lab.submit(lab.app(script)), "up")
    monkeypatch.setattr(DockerScheduler, "_try_to_spawn_supervisor", lambda _: asyncio.sleep(0))
    await lab.kill_the_supervisor()  # so that this process examines the container
    intercept(no_events)
    lab.podman("kill", "--signal", "HUP", *lab.containers())
    status = await lab.wait(handle)
    assert status.msg == "w[0] exited with code 134: probably SIGABRT: std::bad_alloc"
    assert status.reason is Reason.OUT_OF_MEMORY


async def test_a_long_error_file_loses_only_its_middle(lab):
    script = "{ echo first; seq 20000; echo last; } > $TORCHELASTIC_ERROR_FILE; exit 1"
    status, _ = await lab.run(lab.app(script, env={"TORCHELASTIC_ERROR_FILE": "/tmp/own"}))
    assert re.fullmatch(r"(?s)first\n.{1000,32000}\nlast", status.structured_error_msg)


@pytest.mark.parametrize("most_followed", [256, 0])
async def test_odd_output_reads_the_same_followed_polled_or_afterwards(
    lab, monkeypatch, most_followed
):
    monkeypatch.setattr(logs, "_MOST_FOLLOWED", most_followed)
    script = r"""
        printf 'a\n\n1%%\r2%%\r\303'; echo noise >&2; sleep 1; printf '\251\377\n'
        head -c 100000 /dev/zero | tr '\0' x; seq 50 >&2; printf '\nend'"""
    handle = await lab.submit(lab.app(script))
    expected = ["a", "", "1%", "2%", "é\ufffd", "x" * 100_000, "end"]
    assert await lab.texts(handle, streams="stdout", follow=True) == expected
    assert await lab.texts(handle, streams="stdout") == expected
    assert await lab.texts(handle, streams="stdout", last=3) == expected[-3:]
    assert await lab.texts(handle, streams="stderr", last=2) == ["49", "50"]


async def test_the_daemons_events_tell_of_a_change(lab, monkeypatch):
    changes, heard = DockerScheduler.changes, set()

    async def overheard(scheduler):
        async with contextlib.aclosing(changes(scheduler)) as pushed:
            async for app_ids in pushed:
                heard.update(app_ids)
                yield app_ids

    monkeypatch.setattr(DockerScheduler, "changes", overheard)
    handle = await lab.submit(lab.app("exec sleep 900"))
    async with lab.runner.watch([handle]) as events:
        async for event in events:
            if isinstance(event, StatusChange) and event.status.state is AppState.RUNNING:
                await lab.runner.cancel(handle)
    await lab.until(lambda: lab.id in heard)


async def test_a_poll_of_many_apps_is_two_lists_and_a_filtered_one_carries_no_other(lab, intercept):
    apps = [lab.app("true") for _ in range(5)]
    for app in apps[1:]:
        app.metadata = {"a=b, *": lab.id}
    async with Runner() as runner:
        handles = await asyncio.gather(*(runner.submit(app, "docker") for app in apps))
        await asyncio.gather(*map(runner.wait, handles))
    paths, replies = [], []

    async def counted(daemon, line, send):
        paths.append(line.removeprefix("GET "))
        replies.append(await (reply := await send()).text())
        return reply

    async with Runner(home=False) as reader:
        await reader.status(handles[0])
        intercept(counted)
        statuses = await asyncio.gather(*map(reader.status, handles))
        assert {status.state for status in statuses} == {AppState.SUCCEEDED}
        assert paths == ["volumes", "containers/json"]
        replies.clear()
        found = await reader.list("docker", metadata=apps[1].metadata)
    assert {s.handle: s.roles for s in found} == {s.handle: s.roles for s in statuses[1:]}
    assert statuses[0].uid not in "".join(replies)


async def test_a_context_with_tls_and_a_client_certificate(lab, monkeypatch):
    name = hashlib.sha256(b"far").hexdigest()
    keys, meta = lab.folder / "contexts/tls" / name / "docker", lab.folder / "contexts/meta" / name
    keys.mkdir(parents=True)
    meta.mkdir(parents=True)
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=t"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=keys, check=True, capture_output=True)
    (keys / "ca.pem").symlink_to("cert.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys / "ca.pem")
    tls.load_cert_chain(keys / "cert.pem", keys / "key.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    socket_path = os.environ["DOCKER_HOST"].removeprefix("unix://")

    async def pump(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
        finally:
            writer.close()

    async def forward(reader, writer):
        replies, requests = await asyncio.open_unix_connection(socket_path)
        await asyncio.gather(pump(reader, requests), pump(replies, writer), return_exceptions=True)

    async with await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls) as server:
        host = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        (meta / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": host}}}))
        (lab.folder / "config.json").write_text('{"currentContext": "far"}')
        monkeypatch.setenv("DOCKER_CONFIG", str(lab.folder))
        monkeypatch.delenv("DOCKER_HOST")
        async with Runner(home=False) as lab.runner:
            status, texts = await lab.run(lab.app("echo far"))
            await lab.runner.delete(status.handle)
        assert status.handle.startswith("docker://tcp:%2F%2F127.0.0.1")
        assert texts == ["far"]

        (keys / "cert.pem").rename(keys / "ca.pem")
        async with Runner(home=False) as without_certificate:
            with pytest.raises(BackendUnavailableError, match=host):
                await without_certificate.list("docker")


def test_the_command_runs_the_current_folder_in_the_image(tmp_path, busybox):
    def asyncjobx(*arguments):
        command = ["asyncjobx", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    app = {"name": "cli", "roles": [{"name": "w", "image": busybox, "entrypoint": "./job.sh"}]}
    (tmp_path / "app.json").write_text(json.dumps(app))
    (tmp_path / "job.sh").touch(0o755)
    for code in 0, 3:
        (tmp_path / "job.sh").write_text(f"#!/bin/sh\necho version {code}; exit {code}")
        run = asyncjobx("run", "-s", "local_docker", "app.json")
        assert (run.returncode, f"version {code}" in run.stderr) == (min(code, 1), True), run.stderr
        assert asyncjobx("delete", run.stdout.strip()).returncode == 0
