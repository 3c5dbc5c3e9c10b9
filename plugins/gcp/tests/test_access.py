"""Credentials, projects, quotas and endpoints."""

import json
import subprocess
import sys
import threading
import time

import google.auth
import pytest
from asyncjobx_gcp import credentials
from gcp_standin.protocol import RpcError
from gcp_standin.server import StandIn

from asyncjobx import (
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    InvalidHandleError,
    InvalidOptionError,
)


@pytest.fixture(autouse=True)
def _sign_in_again_at_once(monkeypatch):
    monkeypatch.setattr(credentials, "_RETRY_AFTER", 0)


@pytest.mark.parametrize("content", [None, "", "[]", '{"type": "service_account"}'])
async def test_missing_credentials_are_one_clear_error(gcp, bench, key_file, content):
    key_file.unlink() if content is None else key_file.write_text(content)
    with pytest.raises(
        BackendRefusedError, match=r"^the .* are missing or unusable: .*gcloud auth"
    ):
        await bench.submit(bench.app("true"))
    assert not gcp.calls


async def test_expired_credentials_are_one_clear_error_until_renewed(gcp, bench):
    gcp.revoked = True
    with pytest.raises(BackendRefusedError, match=r"^the .* expired .*: invalid_grant.*Sign in"):
        await bench.submit(bench.app("true"))
    assert gcp.calls == {"token": 1}
    gcp.revoked = False
    assert (await bench.wait(await bench.submit(bench.app("true")))).state is AppState.SUCCEEDED


async def test_a_refused_token_is_replaced(gcp, bench):
    await bench.submit(bench.app("true"))
    gcp.tokens.clear()
    with pytest.raises(BackendRefusedError, match=r"Batch refused the credentials: .*Sign in"):
        await bench.submit(bench.app("true"))
    await bench.submit(bench.app("true"))


@pytest.mark.parametrize(("lifetime", "tokens"), [(3600, 1), (1, 2)])
async def test_tokens_are_kept_until_they_run_out_and_fetched_off_the_loop(
    gcp, bench, monkeypatch, lifetime, tokens
):
    find, threads, gcp.token_lifetime = google.auth.default, [], lifetime

    def spy(**arguments):
        threads.append(threading.current_thread())
        return find(**arguments)

    monkeypatch.setattr(google.auth, "default", spy)
    for _ in range(2):
        await bench.submit(bench.app("true"))
    assert gcp.calls["token"] == tokens
    assert [thread is threading.current_thread() for thread in threads] == [False] * tokens


async def test_a_renewed_sign_in_never_fails_a_call(gcp, bench, key_file, identity):
    """The first file's token endpoint is another stand-in, which then revokes it."""
    key, gcp.batch.run_jobs = json.loads(key_file.read_text()), False
    with StandIn(*identity) as old:
        old.tokens, old.token_lifetime = gcp.tokens, 1
        key_file.write_text(json.dumps(key | {"token_uri": old.token_url}))
        handle = await bench.submit(bench.app("true"))
        key_file.write_text(json.dumps(key))
        old.revoked = True
        assert (await bench.runner.status(handle)).state is AppState.SUBMITTED


@pytest.mark.parametrize("cfg", [{"project": "nowhere"}, {"location": "nowhere"}])
@pytest.mark.parametrize("app_id", [None, "chosen"])
async def test_an_unknown_place_is_one_clear_error(gcp, bench, cfg, app_id):
    bench.subject.cfg.update(cfg)
    with pytest.raises(BackendRefusedError, match=r"'nowhere'.*Check the options project and loc"):
        await bench.submit(bench.app("true"), app_id=app_id)
    assert gcp.calls.total() - gcp.calls["token"] == 1


async def test_an_exhausted_quota_is_one_clear_error(gcp, bench):
    gcp.script["CreateJob"].append(RpcError("RESOURCE_EXHAUSTED", "Quota 'Jobs' exceeded."))
    with pytest.raises(BackendRefusedError, match=r"^a quota of project lab is used up: Quota 'J"):
        await bench.submit(bench.app("true"))
    assert gcp.calls["CreateJob"] == 1


async def test_a_refused_connection_is_known_to_have_started_nothing(bench, monkeypatch):
    monkeypatch.setattr("asyncjobx.runner.backend._SUBMIT_ATTEMPTS", 1)
    bench.subject.cfg["endpoint_url"] = "http://127.0.0.1:1"
    with pytest.raises(BackendUnavailableError, match="cannot reach Google Cloud Batch"):
        await bench.submit(bench.app("true"))


async def test_where_the_project_comes_from(dryrun, monkeypatch, key_file, tmp_path):
    async def location():
        return (await dryrun()).handle.split("/")[2]

    assert await location() == ":us-central1"
    (tmp_path / "gcloud/configurations").mkdir(parents=True)
    (tmp_path / "gcloud/active_config").write_text("work\n")
    (tmp_path / "gcloud/configurations/config_work").write_text("[core]\nproject = of-gcloud\n")
    assert await location() == "of-gcloud:us-central1"
    key_file.write_text('{"project_id": "example.com:of-key"}')
    assert await location() == "example.com:of-key:us-central1"
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "of-env")
    assert await location() == "of-env:us-central1"


async def test_without_a_project_only_a_dry_run_works(gcp, bench, key_file):
    key_file.unlink()
    plan = await bench.runner.dryrun(bench.app("true"), "gcp_batch")
    with pytest.raises(InvalidOptionError, match="no Google Cloud project"):
        await bench.runner.schedule(plan)
    with pytest.raises(InvalidHandleError, match="a handle looks like"):
        await bench.runner.status("gcp_batch://lab/job")
    assert not gcp.calls


def test_a_dry_run_needs_no_credentials_and_loads_no_client():
    program = """
import asyncio, sys
from asyncjobx import AppDef, Role, Runner
async def main():
    app = AppDef("a", [Role("r", "image", entrypoint="true")])
    async with Runner({}, home=False) as runner:
        await runner.dryrun(app, "gcp_batch", "project=lab,endpoint_url=http://127.0.0.1:1")
asyncio.run(main())
print(sorted({"grpc", "google.auth", "google.protobuf"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_command_line_over_tls(gcp, identity, tmp_path, monkeypatch):
    (tmp_path / "roots.pem").write_bytes(identity[1])
    (tmp_path / "asyncjobx.toml").write_text(f'schedulers.gcp_batch.endpoint_url = "{gcp.tls_url}"')
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(tmp_path / "roots.pem"))

    def run(*arguments):
        done = subprocess.run(["asyncjobx", *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    flags = ["-s", "gcp_batch", "--id", "one", "--workspace", ""]
    handle = run("run", *flags, "utils.sh", "--image", "busybox", "sleep", "900")
    assert handle == "gcp_batch://lab:us-central1/one"
    with gcp.lock:
        for _ in range(2):
            gcp.batch.tick()
        gcp.batch.jobs["one"].tasks[0].write("a while ago", time.time_ns() - 10 * 10**9)
    assert run("log", handle).endswith("a while ago")
    run("cancel", handle)
    with gcp.lock:
        gcp.batch.tick()
    assert json.loads(run("status", "--json", handle))["state"] == "CANCELLED"


async def test_a_handle_never_chooses_the_host(gcp, bench, identity):
    with StandIn(*identity) as elsewhere:
        address = elsewhere.url.removeprefix("http://")
        for place in (address, f"lab:{address}", f"{address}%2F:us-central1", "lab:a@127.0.0.1"):
            with pytest.raises(InvalidHandleError):
                await bench.runner.status(f"gcp_batch://{place}/x")
        # This has the form of an older project's id, so it is asked for at the usual endpoint.
        with pytest.raises(BackendRefusedError):
            await bench.runner.status(f"gcp_batch://{address}:us-central1/x")
    assert (gcp.calls["GetJob"], elsewhere.calls) == (1, {})
