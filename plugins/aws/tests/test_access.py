"""Credentials, regions and endpoints."""

import ssl
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from asyncjobx_aws import client
from asyncjobx_aws.options import AwsOptions
from aws_standin.protocol import AwsError
from aws_standin.server import StandIn

from asyncjobx import (
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    InvalidHandleError,
    InvalidOptionError,
    Runner,
    UnknownAppError,
)


@pytest.fixture(params=["aws_batch", "aws_sagemaker"])
def subject(subject_of, request):
    return subject_of(request.param)


@pytest.fixture
def keys(monkeypatch, tmp_path):
    """The only place where credentials can be found; it does not exist yet."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "none"))

    def write(key):
        lines = ["[default]", f"aws_access_key_id={key}", "aws_secret_access_key=testing"]
        (tmp_path / "credentials").write_text("\n".join(lines))

    return write


async def test_missing_credentials_are_one_clear_error(aws, bench, keys):
    with pytest.raises(BackendRefusedError, match=r"^no usable AWS credentials: .*aws sso login"):
        await bench.submit(bench.app("true"))
    assert not aws.calls


async def test_expired_credentials_are_one_clear_error(aws, bench, keys, monkeypatch):
    monkeypatch.setattr(client, "_RELOAD_CREDENTIALS_AFTER", 3600)
    aws.access_keys = {"new"}
    keys("old")
    with pytest.raises(BackendRefusedError, match=r"refused the credentials: .* expired.*Sign in"):
        await bench.submit(bench.app("true"))
    assert aws.calls.total() == 1


async def test_keys_that_were_renewed_in_time_never_fail_a_call(aws, bench, keys, monkeypatch):
    monkeypatch.setattr(client, "_RELOAD_CREDENTIALS_AFTER", 0)
    keys("old")
    handle = await bench.submit(bench.app("true"))
    keys("new")
    aws.access_keys = {"new"}
    assert (await bench.wait(handle)).state is AppState.SUCCEEDED


async def test_an_id_is_freed_without_the_right_to_delete_logs(aws, bench):
    handle = (await bench.run(bench.app("echo old"), app_id="x")).status.handle
    aws.script["DeleteLogStream"] += [AwsError("AccessDeniedException", "not yours")] * 2
    with pytest.raises(BackendRefusedError, match=r"deleted, but its logs stay: .*not yours"):
        await bench.runner.delete(handle)
    await bench.runner.delete(handle)
    assert await bench.submit(bench.app("echo new"), app_id="x") == handle


async def test_an_unknown_profile_is_named(bench):
    bench.subject.cfg["profile"] = "nobody"
    with pytest.raises(BackendRefusedError, match="nobody"):
        await bench.submit(bench.app("true"))


async def test_the_region_may_come_from_the_profile_or_be_missing(bench, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text("[profile far]\nregion = eu-north-1\n")
    scheduler, cfg = bench.subject.scheduler, bench.subject.cfg
    plan = await bench.runner.dryrun(bench.app("true"), scheduler, cfg | {"profile": "far"})
    assert "://eu-north-1" in plan.handle
    plan = await bench.runner.dryrun(bench.app("true"), scheduler, cfg)
    with pytest.raises(InvalidOptionError, match="no AWS region"):
        await bench.runner.schedule(plan)


@pytest.mark.parametrize("handle", ["aws_batch://{}:gpu/x", "aws_sagemaker://{}/x"])
async def test_a_handle_names_a_region_and_never_a_host(aws, monkeypatch, handle):
    monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "my-own")
    async with Runner({}, home=False) as runner:
        for region in ("s3", "s3-us-west-2", "host.invalid", "host.invalid%2F", "a@host.invalid"):
            with pytest.raises(InvalidHandleError, match="not an AWS region"):
                await runner.status(handle.format(region))
        assert not aws.calls
        for region in ("us-gov-west-1", "eusc-de-east-1", "my-own"):
            with pytest.raises(UnknownAppError):
                await runner.status(handle.format(region))


async def test_a_redirect_is_not_followed(aws, tmp_path):
    batch = client.Client("batch", "us-east-1", AwsOptions(endpoint_url=aws.url))
    with StandIn(tmp_path) as elsewhere:
        redirect = web.Response(status=307, headers={"Location": f"{elsewhere.url}/v1/listjobs"})
        aws.script["ListJobs"].append(redirect)
        with pytest.raises(BackendRefusedError, match="307"):
            await batch.call("ListJobs", jobQueue="gpu")
        await batch.close()
    assert not elsewhere.calls


async def test_a_certificate_is_trusted_only_through_the_ca_bundle(monkeypatch, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async def answer(request):
        return web.json_response({"jobs": []})

    async def describe(server):
        options = AwsOptions(endpoint_url=f"https://127.0.0.1:{server.port}")
        batch = client.Client("batch", "us-east-1", options)
        try:
            return await batch.call("DescribeJobs", jobs=["x"])
        finally:
            await batch.close()

    server = RawTestServer(answer)
    await server.start_server(ssl=tls)
    async with server:
        with pytest.raises(BackendRefusedError, match="cannot trust AWS Batch"):
            await describe(server)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        assert (await describe(server))["jobs"] == []


async def test_the_proxy_variable_is_used(monkeypatch):
    async def answer(request):
        return web.json_response({"jobs": [{"jobId": request.host}]})

    async with RawTestServer(answer) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        batch = client.Client("batch", "us-east-1", AwsOptions(endpoint_url="http://aws.invalid"))
        assert (await batch.call("DescribeJobs", jobs=["x"]))["jobs"] == [{"jobId": "aws.invalid"}]
        await batch.close()


async def test_a_refused_connection_is_known_to_have_had_no_effect():
    batch = client.Client("batch", "us-east-1", AwsOptions(endpoint_url="http://127.0.0.1:1"))
    with pytest.raises(BackendUnavailableError, match="cannot reach AWS Batch") as error:
        await batch.call("DescribeJobs", jobs=["x"])
    await batch.close()
    assert not error.value.sent


def test_a_dry_run_needs_no_credentials_and_loads_no_client(aws, keys):
    program = """
import asyncio, sys
from asyncjobx import AppDef, Role, Runner
async def main():
    app = AppDef("a", [Role("r", "image", entrypoint="true")])
    async with Runner({}, home=False) as runner:
        role = "role=arn:aws:iam::123456789012:role/r,instance_type=ml.m5.large"
        for name, cfg in ("aws_batch", "queue=q"), ("aws_sagemaker", role):
            await runner.dryrun(app, name, f"{cfg},endpoint_url={sys.argv[1]}")
asyncio.run(main())
print(sorted({"botocore", "aiobotocore", "aiohttp"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program, aws.url], text=True) == "[]\n"
    assert not aws.calls
