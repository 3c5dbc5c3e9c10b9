"""Sends botocore's signed requests over the kit's session. Importing this module is slow.

aiobotocore's own session would send the request and the session token to any host that a redirect
names, and has no setting against that. botocore's `before-send` event lets us send in its place.
"""

from __future__ import annotations

import ssl
from typing import Any

import aiohttp
from aiobotocore.awsrequest import AioAWSResponse  # type: ignore[import-untyped]
from botocore.httpsession import get_cert_path  # type: ignore[import-untyped]
from yarl import URL

from asyncjobx.plugins import http_errors, http_session

_KEEP_ALIVE = 12  # seconds; AWS closes idle connections after 20


def tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    """Trusts the same authorities as botocore. Reads files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(get_cert_path(ca_bundle or True))
    return context


async def open_session(url: str, tls: ssl.SSLContext) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(ssl=tls, keepalive_timeout=_KEEP_ALIVE)
    return await http_session(url, connector=connector, read_timeout=30)


async def send(session: aiohttp.ClientSession, service: str, request: Any, **_: object) -> Any:
    """A redirect is returned to botocore, which follows only S3's hint of a bucket's region."""
    headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
    with http_errors(service):
        async with session.request(
            request.method,
            URL(request.url, encoded=True),  # The signature covers this exact spelling.
            headers=headers,
            data=request.body,
            skip_auto_headers=["Content-Type"],
            allow_redirects=False,
            middlewares=(),
        ) as response:
            reply = AioAWSResponse(request.url, response.status, response.headers, response)
            await reply.content
            return reply
