"""Secrets reach only a container's environment, and credentials only the user's daemon."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from aiohttp import web
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.supervision.spawning import lock_path

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    ConfigError,
    Role,
    Runner,
    Secret,
    UnknownAppError,
)

CANARY = "canary-5f1c ${app_id} =*\nsecond line é"


@pytest.mark.service("podman")
async def test_secrets_and_copied_variables_survive_a_retry_and_are_in_no_record(lab, monkeypatch):
    monkeypatch.setenv("PASS_ON", CANARY)
    monkeypatch.setenv("SOURCE", CANARY)
    # Another name for the daemon has a supervisor of its own, which this process then starts.
    (link := lab.folder / "s").symlink_to(os.environ["DOCKER_HOST"].removeprefix("unix://"))
    script = 'printf %s "$TOKEN$PASS_ON" | sha256sum; [ $ASYNCJOBX_ATTEMPT = 2 ]'
    app = lab.app(script, env={"TOKEN": Secret.from_env("SOURCE")}, max_retries=2)
    handle = await lab.submit(app, copy_env=["PASS_*"], docker_host=f"unix://{link}")
    # The supervisor leaves some seconds after the app's end, so it is examined first.
    log = lock_path(f"unix://{link}")
    pid = (await lab.until(lambda: re.search(r"supervisor (\d+) serves", log.read_text())))[1]
    assert b"canary-5f1c" not in Path(f"/proc/{pid}/environ").read_bytes()

    status, texts = await lab.wait(handle), await lab.texts(handle)
    assert status.state is AppState.SUCCEEDED
    assert texts == [f"{hashlib.sha256(CANARY.encode() * 2).hexdigest()}  -"] * 3

    assert "canary-5f1c" in lab.podman("inspect", *lab.containers())
    volumes = lab.podman(
        "volume",
        "inspect",
        *(n for n in lab.traces() if "launch" in n or "submission" in n or "step" in n),
    )
    assert "canary-5f1c" not in f"{volumes} {await lab.runner.describe(status.handle)}"
    # A released supervisor must leave the app alone, as it would restart it without its secrets.
    assert set(re.findall(r'format\\":(\d)', volumes)) == {"2"}


@contextlib.asynccontextmanager
async def serving(handler, tls=None):
    runner = web.ServerRunner(web.Server(handler))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@pytest.mark.parametrize("named_by", ["handle", "DOCKER_HOST", "option"])
async def test_the_client_certificate_goes_only_to_a_daemon_that_the_user_named(
    tmp_path, monkeypatch, named_by
):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=t"
    command += " -addext subjectAltName=IP:127.0.0.1"
    await asyncio.to_thread(
        subprocess.run, command.split(), cwd=tmp_path, check=True, capture_output=True
    )
    (tmp_path / "ca.pem").symlink_to("cert.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    tls.verify_mode = ssl.CERT_OPTIONAL
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    shown = set()

    async def daemon(request):
        shown.add(bool(request.transport.get_extra_info("peercert")))
        return web.json_response({"ApiVersion": "1.41", "Volumes": []})

    async with serving(daemon, tls) as address:
        host = f"tcp://{address}"
        monkeypatch.setenv(
            "DOCKER_HOST", host if named_by == "DOCKER_HOST" else "tcp://127.0.0.1:1"
        )
        async with Runner() as runner:
            if named_by == "option":
                assert await runner.list("docker", {"docker_host": host}) == []
            else:
                with pytest.raises(UnknownAppError):
                    await runner.status(f"docker://{quote(host, safe=':')}/x")
    assert shown == {named_by != "handle"}


async def test_a_redirect_takes_no_login_to_another_address(tmp_path, monkeypatch):
    login = {"registry.invalid": {"username": "me", "password": "canary"}}
    (tmp_path / "config.json").write_text(json.dumps({"auths": login}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    reached = []

    async def elsewhere(request):
        reached.append(request.path)
        return web.json_response({"message": "no"}, status=400)

    async def daemon(request):
        if "X-Registry-Auth" in request.headers:
            return web.Response(status=307, headers={"Location": f"http://{other}/"})
        if request.path.endswith("/version"):
            return web.json_response({"ApiVersion": "1.41"})
        return web.json_response({"message": "none"}, status=404)

    app = AppDef("a", [Role("w", "registry.invalid/image:1", entrypoint="run")])
    async with serving(elsewhere) as other, serving(daemon) as address, Runner() as runner:
        with pytest.raises(BackendRefusedError, match="redirect"):
            await runner.submit(app, "docker", {"docker_host": f"tcp://{address}"})
    assert reached == []


async def test_a_busy_daemon_is_given_the_time_that_it_asks_for():
    async def busy(request):
        return web.json_response({"message": "busy"}, status=503, headers={"Retry-After": "7"})

    async with serving(busy) as address:
        with pytest.raises(BackendUnavailableError, match="busy") as raised:
            await Daemon(f"tcp://{address}").volumes("any")
    assert raised.value.retry_after == 7


async def test_a_handle_cannot_name_an_ssh_host():
    async with Runner() as runner:
        with pytest.raises(ConfigError, match="unix://PATH"):
            await runner.status("docker://ssh:%2F%2F127.0.0.1:1/x")
