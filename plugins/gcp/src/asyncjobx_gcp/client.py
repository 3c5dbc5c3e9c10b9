"""One Google service: connected on first use, paced, and raising only our errors."""

from __future__ import annotations

import asyncio
import importlib
import re
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import anyio.to_thread

from asyncjobx import InvalidOptionError
from asyncjobx.plugins import (
    HttpRefusedError,
    HttpUnavailableError,
    RateLimiter,
    SharedConnection,
    paged,
)
from asyncjobx_gcp.credentials import Credentials
from asyncjobx_gcp.errors import BadCredentials, translate
from asyncjobx_gcp.options import BatchOptions, Place

Message = Any
"""A protobuf message, without the slow wrapper that Google's clients put around it."""


class Service(NamedTuple):
    title: str
    host: str
    package: str
    module: str
    name: str
    tries: int = 1


BATCH = Service("Google Cloud Batch", "batch", "batch_v1", "batch_service", "BatchService")
# Other readers in the project can use up the quota, and these tries outlast its minute.
LOGGING = Service(
    "Cloud Logging", "logging", "logging_v2", "logging_service_v2", "LoggingServiceV2", tries=14
)

_READS, _MUTATIONS = 15_000, 6_000  # Batch's quotas, a minute
_CONCURRENT_CALLS = 32
_TIMEOUT = 60.0
_CHANNEL = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 5_000),
    ("grpc.keepalive_time_ms", 45_000),  # finds a dead connection before the call times out
    ("grpc.keepalive_timeout_ms", 10_000),
]


class Client:
    def __init__(
        self, service: Service, place: Place, options: BatchOptions, credentials: Credentials
    ) -> None:
        self._service = service
        self._place = place
        self._options = options
        self._credentials = credentials
        self._client = SharedConnection(self._connect)
        self._types: Any = None
        self._slots = asyncio.Semaphore(_CONCURRENT_CALLS)
        self._limiters: dict[str, RateLimiter] = {}

    async def call(self, method: str, /, **fields: Any) -> Message:
        """`fields` are the request in its JSON form. It is sent once."""
        client = await self._client.get()
        request, limiter = self._request(method, fields), self._limiter(method)
        send = getattr(client, re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower())
        async with self._slots:
            await limiter.acquire()
            headers = await self._credentials.headers()
            try:
                reply = await send(request, retry=None, timeout=_TIMEOUT, metadata=headers)
            except Exception as error:
                ours = translate(error, self._service.title, method, self._place)
                if isinstance(ours, BadCredentials):
                    self._credentials.forget(headers)
                elif isinstance(ours, HttpUnavailableError) and ours.status == 429:
                    limiter.hold(ours.retry_after or 0)
                raise ours from error
        if method in ("CancelJob", "DeleteJob"):
            return reply.operation
        if method.startswith("List"):
            reply = await anext(reply.pages)  # Only this page: the pager ignores our rate limit.
        if reply is None:
            raise HttpUnavailableError(f"{self._service.title} gave no readable reply to {method}")
        return type(reply).pb(reply)

    def pages(self, method: str, /, **fields: Any) -> AsyncGenerator[Message, None]:
        """A throttled page is asked for again, after the pause that `call` puts in."""

        async def fetch(token: str, tries: int = self._service.tries) -> tuple[Message, str]:
            try:
                page = await self.call(method, **fields, pageToken=token)
            except HttpUnavailableError as error:
                if error.status != 429 or tries == 1:
                    raise
                return await fetch(token, tries - 1)
            return page, page.next_page_token

        return paged(fetch)

    async def close(self) -> None:
        if client := await self._client.release():
            await client.transport.close()

    def _request(self, method: str, fields: dict[str, Any]) -> Any:
        json_format = importlib.import_module("google.protobuf.json_format")
        kind = getattr(self._types, f"{method}Request")
        try:
            return kind.wrap(json_format.ParseDict(fields, kind.pb()()))
        except (json_format.ParseError, TypeError, ValueError) as error:
            problem = " ".join(str(error).split())
            raise HttpRefusedError(f"the {method} request is not valid: {problem}") from error

    def _limiter(self, method: str) -> RateLimiter:
        if method not in self._limiters:
            scope, quota = self._place.location, _MUTATIONS
            if self._service is LOGGING:
                scope, quota = "every region", self._options.log_quota
            elif method.startswith(("Get", "List")):
                quota = _READS
            # Even the minute that begins with a burst stays under the quota.
            key = ("gcp", self._options.endpoint_url, self._place.project, scope, quota)
            self._limiters[method] = RateLimiter.shared(key, quota * 0.75 / 60, max(1, quota // 5))
        return self._limiters[method]

    async def _connect(self) -> Any:
        if not self._place.project:
            raise InvalidOptionError(
                "project",
                "no Google Cloud project is set: give the option project, "
                "or set $GOOGLE_CLOUD_PROJECT",
            )
        _, host, package, module, name, _ = self._service
        path = f"google.cloud.{package}.services.{module}"
        classes = await anyio.to_thread.run_sync(importlib.import_module, path)
        self._types = importlib.import_module(f"google.cloud.{package}.types")
        grpc = importlib.import_module("grpc")
        url = self._options.endpoint_url or f"https://{host}.googleapis.com"
        scheme, _, target = url.partition("://")
        if scheme == "https":
            channel = grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(), _CHANNEL)
        else:
            channel = grpc.aio.insecure_channel(target, _CHANNEL)
        transport = getattr(classes.transports, f"{name}GrpcAsyncIOTransport")(channel=channel)
        return getattr(classes, f"{name}AsyncClient")(transport=transport)
