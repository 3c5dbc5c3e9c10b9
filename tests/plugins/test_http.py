import asyncio
import email.utils
import socket
import time
import traceback

import pytest

from asyncjobx.plugins import (
    HttpRefusedError,
    HttpUnavailableError,
    http_error,
    http_errors,
    http_session,
    proxy_for,
)

aiohttp = pytest.importorskip("aiohttp")
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nSet-Cookie: a=b\r\n\r\nhi"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
async def serve():
    """Starts a server that gives one reply to everything. Returns its URL and the requests."""
    servers = []

    async def start(reply=OK, path=None):
        requests = []

        async def answer(reader, writer):
            requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            writer.write(reply)
            writer.close()

        if path:
            servers.append(await asyncio.start_unix_server(answer, path))
            return "http://socket.invalid", requests
        servers.append(await asyncio.start_server(answer, "127.0.0.1"))
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}", requests

    yield start
    for server in servers:
        server.close()


async def get(url, **options):
    async with await http_session(url, **options) as session:
        with http_errors("the server"):
            async with session.get(url, headers={"X-Token": "hunter" + "2"}) as response:
                return await response.read()


async def test_the_proxy_variable_is_used(serve, monkeypatch):
    proxy, requests = await serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.removeprefix("http://"))
    assert await get("http://cluster.invalid/jobs") == b"hi"
    assert requests[0].startswith("GET http://cluster.invalid/jobs ")


async def test_loopback_and_unix_sockets_skip_the_proxy(serve, monkeypatch, tmp_path):
    proxy, proxied = await serve()
    monkeypatch.setenv("HTTP_PROXY", proxy)
    monkeypatch.chdir(tmp_path)
    assert await get((await serve())[0]) == b"hi"
    url, requests = await serve(path="socket")
    assert await get(url, connector=aiohttp.UnixConnector("socket")) == b"hi"
    assert requests[0].startswith("GET / ")
    assert not proxied


def test_no_proxy_and_the_scheme_choose_the_proxy(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".inside.invalid")
    assert proxy_for("https://outside.invalid") == "http://proxy.invalid:3128"
    for url in ("https://a.inside.invalid:6443", "http://outside.invalid", "https://[::1]:1"):
        assert proxy_for(url) is None


async def test_no_netrc_login_is_sent(serve, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    url, requests = await serve()
    await get(url)
    assert "authorization" not in requests[0].lower()


async def test_a_redirect_is_refused(serve):
    other, requests = await serve()
    url, _ = await serve(f"HTTP/1.1 307 Moved\r\nLocation: {other}\r\n\r\n".encode())
    with pytest.raises(HttpRefusedError, match="redirects are not followed"):
        await get(url)
    assert not requests


async def test_errors_tell_whether_the_request_was_sent(serve):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(HttpUnavailableError, match="cannot reach the server") as caught:
            await get(f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert not caught.value.sent
    for reply in (b"", OK[:-1], b"not HTTP\r\n\r\n"):
        with pytest.raises(HttpUnavailableError) as caught:
            await get((await serve(reply))[0])
        assert caught.value.sent
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_proxys_refusal_does_not_show_its_password(serve):
    proxy, _ = await serve(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
    for address in (proxy, "http://127.0.0.1:port"):
        address = address.replace("//", "//me:hunter2@")
        with pytest.raises(HttpRefusedError, match="proxy") as caught:
            await get("https://cluster.invalid", proxy=address)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_statuses_and_retry_after():
    assert type(http_error("", 403)) is HttpRefusedError
    assert [http_error("", status).sent for status in (408, 429, 503)] == [True, False, True]
    for header, seconds in {"7": 7, "9" * 400: 60, "": None, "soon": None, "-1": None}.items():
        assert http_error("", 429, {"Retry-After": header}).retry_after == seconds
    date = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert http_error("", 503, {"Retry-After": date}).retry_after == 60
