"""Which addresses get the token, as seen by servers of our own."""

import json

import pytest
from aiohttp import test_utils, web
from asyncjobx_ray import endpoint
from asyncjobx_ray.client import Client
from asyncjobx_ray.options import RayOptions

from asyncjobx import AppState, BackendRefusedError, Runner

TOKEN = "canary-token"


class Head:
    """Notes each request's headers, and gives them all one reply."""

    def __init__(self):
        self.seen = []
        self.reply = lambda: web.Response(status=401)

    async def serve(self, request):
        self.seen.append(dict(request.headers))
        return self.reply()


@pytest.fixture
async def head(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("RAY_JOB_HEADERS", json.dumps({"X-Gateway": f"{TOKEN} too"}))
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    head = Head()
    async with test_utils.RawTestServer(head.serve) as server:
        head.address = f"127.0.0.1:{server.port}"
        head.handle = f"ray://{head.address}/x"
        yield head


def configured(**options):
    return Runner({"schedulers": {"ray": options}})


@pytest.mark.parametrize("options", [{}, {"dashboard_address": "127.0.0.1:1", "token": TOKEN}])
@pytest.mark.parametrize("call", ["status", "wait", "describe", "cancel", "delete"])
async def test_a_handle_alone_gets_no_token(head, options, call):
    async with configured(**options) as runner:
        with pytest.raises(
            BackendRefusedError, match=f'dashboard_address .* "http://{head.address}"'
        ):
            await getattr(runner, call)(head.handle)
    assert head.seen
    assert TOKEN not in str(head.seen)


async def test_a_handle_is_enough_for_a_cluster_without_tokens(head):
    head.reply = lambda: web.json_response({"submission_id": "x", "status": "SUCCEEDED"})
    async with Runner() as runner:
        assert (await runner.status(head.handle)).state is AppState.SUCCEEDED
    assert TOKEN not in str(head.seen)


@pytest.mark.parametrize("where", ["config", "call", "RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"])
async def test_a_named_address_gets_the_token(head, monkeypatch, where):
    url = f"http://{head.address}/"
    if where.isupper():
        monkeypatch.setenv(where, url)
    async with configured(address=url if where == "config" else "127.0.0.1:1") as runner:
        ask = (
            runner.list("ray", {"address": url}) if where == "call" else runner.status(head.handle)
        )
        with pytest.raises(BackendRefusedError, match="does not accept the token"):
            await ask
    assert [headers["Authorization"] for headers in head.seen] == [f"Bearer {TOKEN}"]
    assert head.seen[0]["X-Gateway"] == f"{TOKEN} too"


async def test_an_authorization_in_rays_headers_replaces_the_token(head, monkeypatch):
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"authorization": "Basic bWU="}')
    async with configured(address=head.address) as runner:
        with pytest.raises(BackendRefusedError, match="RAY_JOB_HEADERS"):
            await runner.status(head.handle)
    assert "Basic bWU=" in head.seen[0].values()
    assert TOKEN not in str(head.seen)


@pytest.mark.parametrize(
    "text", ["A: s3cret", '["s3cret"]', '{"A": "s3cret\\n"}', '{"A s3cret": ""}', '{"A": 1}']
)
async def test_bad_headers_are_named_and_not_shown(head, monkeypatch, text):
    monkeypatch.setenv("RAY_JOB_HEADERS", text)
    async with configured(address=head.address) as runner:
        with pytest.raises(BackendRefusedError, match="RAY_JOB_HEADERS must be JSON") as error:
            await runner.status(head.handle)
    assert "s3cret" not in str(error.value)
    assert not head.seen


def test_only_the_exact_location_is_named(head, tmp_path):
    gateway = RayOptions(dashboard_address="https://gateway/ray")
    assert endpoint.is_configured("https://Gateway/ray/", gateway)
    for other in ("gateway/ray", "https://gateway", "https://gateway/ray/../x", "127.0.0.1:8265"):
        assert not endpoint.is_configured(other, gateway)

    (tmp_path / "cluster.yaml").write_text("cluster_name: lab\n")
    launched = RayOptions(cluster_config_file=str(tmp_path / "cluster.yaml"))
    assert endpoint.is_configured("cluster=lab", launched)
    assert not endpoint.is_configured("cluster=other", launched)


async def test_no_redirect_is_followed(head):
    head.reply = lambda: web.Response(status=307, headers={"Location": "/another-tenant"})
    client = Client(head.address, RayOptions(dashboard_address=head.address))
    try:
        for call in (client.job("x"), anext(client.tail("x"))):
            with pytest.raises(BackendRefusedError, match="307, and redirects are not followed"):
                await call
    finally:
        await client.close()
    assert len(head.seen) == 2
