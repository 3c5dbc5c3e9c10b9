"""One AWS service in one region: connected on first use, paced, and raising only our errors."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncGenerator, Collection
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from asyncjobx import BackendError, BackendUnavailableError, InvalidOptionError
from asyncjobx.plugins import (
    Backoff,
    HttpRefusedError,
    HttpUnavailableError,
    RateLimiter,
    SharedConnection,
    paged,
    text_at,
    value_at,
)
from asyncjobx_aws.errors import BadCredentials, translate
from asyncjobx_aws.options import QUOTAS, AwsOptions

if TYPE_CHECKING:
    import ssl

    import aiohttp

_TITLES = {"batch": "AWS Batch", "sagemaker": "SageMaker", "logs": "CloudWatch Logs", "s3": "S3"}
_CONNECTIONS = 16
_THROTTLED_TRIES = 5
_SHARE_OF_QUOTA = 0.8
_RELOAD_CREDENTIALS_AFTER = 5.0  # seconds


class Client:
    def __init__(self, service: str, region: str, options: AwsOptions) -> None:
        self.title = f"{_TITLES[service]} in {region}"
        self._service = service
        self._token_key = "NextToken" if service == "sagemaker" else "nextToken"
        self._region = region
        self._options = options
        self._client = SharedConnection(self._connect)
        self._session: aiohttp.ClientSession | None = None
        self._reload_from = 0.0
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._limiters: dict[str, RateLimiter] = {}

    async def call(self, operation: str, /, **parameters: Any) -> dict[str, Any]:
        """Retry only after throttling, so that no call takes effect twice."""
        backoff = Backoff(0.2, 4)
        for _ in range(_THROTTLED_TRIES - 1):
            try:
                return await self.call_once(operation, **parameters)
            except HttpUnavailableError as error:
                if error.status != 429:
                    raise
                if limiter := self._limiter(operation):
                    limiter.hold(backoff.delay())
                else:
                    await backoff.sleep()
        return await self.call_once(operation, **parameters)

    async def call_once(self, operation: str, /, **parameters: Any) -> dict[str, Any]:
        """Do not retry after throttling: for a call that relies on a check just made."""
        client = await self._client.get()
        try:
            return await self._send(client, operation, parameters)
        except BadCredentials:
            # A client keeps the keys that it first found, even once the user has renewed them.
            if self._client.current is client and time.monotonic() >= self._reload_from:
                self._client.current = None
            if (renewed := await self._client.get()) is client:
                raise
            return await self._send(renewed, operation, parameters)

    def pages(self, operation: str, /, **parameters: Any) -> AsyncGenerator[dict[str, Any], None]:
        async def fetch(token: str) -> tuple[dict[str, Any], str]:
            position = {self._token_key: token} if token else {}
            reply = await self.call(operation, **parameters, **position)
            return reply, text_at(reply, self._token_key)

        return paged(fetch)

    async def items(
        self, operation: str, key: str, /, max_pages: int | None = None, **parameters: Any
    ) -> tuple[list[Any], bool]:
        """What a listing's pages have under `key`, and whether `max_pages` cut it short."""
        found, count = [], 0
        async with contextlib.aclosing(self.pages(operation, **parameters)) as pages:
            async for page in pages:
                found += required_list(page, key)
                if (count := count + 1) == max_pages:
                    return found, bool(text_at(page, self._token_key))
        return found, False

    async def close(self) -> None:
        await self._client.release()
        if session := self._session:
            self._session = None
            await session.close()

    async def _send(
        self, client: Any, operation: str, parameters: dict[str, Any]
    ) -> dict[str, Any]:
        if limiter := self._limiter(operation):
            await limiter.acquire()
        method = re.sub(r"(?<!^)(?=[A-Z])", "_", operation).lower()
        try:
            async with self._slots:
                reply: dict[str, Any] = await getattr(client, method)(**parameters)
        except BackendError:
            raise
        except Exception as error:
            raise translate(error, self.title, operation) from error
        return reply

    def _limiter(self, operation: str) -> RateLimiter | None:
        options = self._options
        if operation in QUOTAS and operation not in self._limiters:
            quota = options.quotas.get(operation, QUOTAS[operation])
            key = ("aws", self._region, options.profile, options.endpoint_url, operation)
            burst = max(1, round(quota * (1 - _SHARE_OF_QUOTA)))
            self._limiters[operation] = RateLimiter.shared(key, quota * _SHARE_OF_QUOTA, burst)
        return self._limiters.get(operation)

    async def _connect(self) -> Any:
        if not self._region:
            message = "no AWS region is set: give the option region, or set $AWS_REGION"
            raise InvalidOptionError("region", message)
        try:
            opener, tls = await anyio.to_thread.run_sync(self._prepare)
            from asyncjobx_aws import http

            # The client signs and parses. Its own connection pool is never used, so it is closed.
            async with opener as client:
                url = client.meta.endpoint_url
        except Exception as error:
            ours = translate(error, self.title, "set-up")
            if isinstance(ours, HttpUnavailableError):  # Nothing was sent: the settings are wrong.
                ours = HttpRefusedError(f"cannot call {self.title}: {error}")
            raise ours from error
        self._session = session = self._session or await http.open_session(url, tls)
        client.meta.events.register("before-send", partial(http.send, session, self.title))
        self._reload_from = time.monotonic() + _RELOAD_CREDENTIALS_AFTER
        return client

    def _prepare(self) -> tuple[Any, ssl.SSLContext]:
        """The imports and the file reading, which would block the event loop."""
        from aiobotocore.config import AioConfig  # type: ignore[import-untyped]
        from aiobotocore.session import AioSession  # type: ignore[import-untyped]

        from asyncjobx_aws import http

        session = AioSession(profile=self._options.profile)
        session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
        session.warm_up_loader_caches(self._service)
        # botocore's own retry of SubmitJob would start two jobs.
        config = AioConfig(retries={"total_max_attempts": 1})
        opener = session.create_client(
            self._service, self._region, endpoint_url=self._options.endpoint_url, config=config
        )
        ca_bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        return opener, http.tls_context(ca_bundle)


@cache
def _loader(data_path: str | None) -> Any:
    """Clients share a loader, as each would parse and keep megabytes of service models."""
    from botocore.loaders import create_loader  # type: ignore[import-untyped]

    return create_loader(data_path)


def required_list(reply: object, key: str) -> list[Any]:
    """The list that was asked for. A reply without it must not be read as an empty list."""
    if not isinstance(value := value_at(reply, key), list):
        raise BackendUnavailableError(f"the reply has no list of {key}")
    return value


def common_prefix(names: Collection[str]) -> str:
    """The text that all names start with, to narrow a listing to the apps of one sweep."""
    first, last = min(names), max(names)
    return next((first[:at] for at, letter in enumerate(first) if letter != last[at]), first)


def console_url(region: str, service: str, fragment: str) -> str:
    host = "console.aws.amazon.com"
    if region.startswith("cn-"):
        host = "console.amazonaws.cn"
    elif region.startswith("us-gov-"):
        host = "console.amazonaws-us-gov.com"
    return f"https://{host}/{service}/home?region={region}#{fragment}"
