"""One AWS service in one region: connected on first use, paced, and raising only our errors."""

from __future__ import annotations

import asyncio
import functools
import importlib
import re
import time
from collections.abc import AsyncGenerator, Collection
from typing import Any

from asyncjobx import InvalidOptionError
from asyncjobx.plugins import Backoff, RateLimiter, paged
from asyncjobx_aws.errors import BadCredentials, Refused, Throttled, Unanswered, translate
from asyncjobx_aws.options import QUOTAS, AwsOptions
from asyncjobx_aws.replies import text

_TITLES = {"batch": "AWS Batch", "sagemaker": "SageMaker", "logs": "CloudWatch Logs", "s3": "S3"}
_CONNECTIONS = 16
_THROTTLED_TRIES = 5
_SHARE_OF_QUOTA = 0.8
_RELOAD_CREDENTIALS_AFTER = 5.0  # seconds


class Client:
    def __init__(self, service: str, region: str, options: AwsOptions) -> None:
        self.title = f"{_TITLES[service]} in {region}"
        self._service = service
        self._region = region
        self._options = options
        self._client: Any = None
        self._retired: Any = None
        self._reload_from = 0.0
        self._connecting = asyncio.Lock()
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._limiters: dict[str, RateLimiter] = {}

    async def call(self, operation: str, /, **parameters: Any) -> dict[str, Any]:
        """Sends again only what was turned away, so no call takes effect twice."""
        backoff = Backoff(0.2, 4)
        for _ in range(_THROTTLED_TRIES - 1):
            try:
                return await self._send(operation, parameters)
            except Throttled:
                if limiter := self._limiter(operation):
                    limiter.hold(backoff.delay())
                else:
                    await backoff.sleep()
        return await self._send(operation, parameters)

    async def call_once(self, operation: str, /, **parameters: Any) -> dict[str, Any]:
        """For a call that relies on a check just made, which a pause would outdate."""
        return await self._send(operation, parameters)

    def pages(
        self, operation: str, key: str, /, **parameters: Any
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Every page of a listing, whose token goes by the name `key`."""

        async def fetch(token: str) -> tuple[dict[str, Any], str]:
            reply = await self.call(operation, **parameters, **({key: token} if token else {}))
            return reply, text(reply, key)

        return paged(fetch)

    async def close(self) -> None:
        for client in filter(None, (self._retired, self._client)):
            await client.close()
        self._client = self._retired = None

    async def _send(
        self, operation: str, parameters: dict[str, Any], *, may_reload: bool = True
    ) -> dict[str, Any]:
        await self._connect()
        if limiter := self._limiter(operation):
            await limiter.acquire()
        method = re.sub(r"(?<!^)(?=[A-Z])", "_", operation).lower()
        try:
            async with self._slots:
                client = self._client
                reply: dict[str, Any] = await getattr(client, method)(**parameters)
        except Exception as error:
            ours = translate(error, self.title, operation)
            # A client keeps the keys that it first found, even once the user has renewed them.
            if may_reload and isinstance(ours, BadCredentials):
                await self._connect(refused=client)
                if self._client is not client:
                    return await self._send(operation, parameters, may_reload=False)
            raise ours from error
        return reply

    def _limiter(self, operation: str) -> RateLimiter | None:
        options = self._options
        if operation in QUOTAS and operation not in self._limiters:
            quota = options.quotas.get(operation, QUOTAS[operation])
            key = ("aws", self._region, options.profile, options.endpoint_url, operation)
            burst = max(1, round(quota * (1 - _SHARE_OF_QUOTA)))
            self._limiters[operation] = RateLimiter.shared(key, quota * _SHARE_OF_QUOTA, burst)
        return self._limiters.get(operation)

    async def _connect(self, refused: object = None) -> None:
        if not self._region:
            message = "no AWS region is set: give the option region, or set $AWS_REGION"
            raise InvalidOptionError("region", message)
        async with self._connecting:
            if self._client and (
                self._client is not refused or time.monotonic() < self._reload_from
            ):
                return
            try:
                opener = await asyncio.to_thread(self._prepare)
                client = await opener.__aenter__()
            except Exception as error:
                ours = translate(error, self.title, "set-up")
                if isinstance(ours, Unanswered):  # nothing was sent, so the settings are at fault
                    ours = Refused(f"cannot call {self.title}: {error}")
                raise ours from error
            # Calls may still be under way on the last client, but not on the one before.
            unused, self._retired, self._client = self._retired, self._client, client
            self._reload_from = time.monotonic() + _RELOAD_CREDENTIALS_AFTER
            if unused:
                await unused.close()

    def _prepare(self) -> Any:
        """The imports and the file reading, which would block the event loop."""
        sessions = importlib.import_module("aiobotocore.session")
        session = sessions.AioSession(profile=self._options.profile)
        session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
        session.warm_up_loader_caches(self._service)
        config = importlib.import_module("aiobotocore.config").AioConfig(
            retries={"total_max_attempts": 1},  # its own retry of SubmitJob would start two jobs
            max_pool_connections=_CONNECTIONS,
            connect_timeout=10,
            read_timeout=30,
            http_session_cls=importlib.import_module("asyncjobx_aws.http").Session,
        )
        return session.create_client(
            self._service, self._region, endpoint_url=self._options.endpoint_url, config=config
        )


@functools.cache
def _loader(data_path: str | None) -> Any:
    """Shared, as each would parse and keep megabytes of service models."""
    return importlib.import_module("botocore.loaders").create_loader(data_path)


def common_prefix(names: Collection[str]) -> str:
    """For narrowing a listing to the apps of one sweep."""
    first, last = min(names), max(names)
    return next((first[:at] for at, letter in enumerate(first) if letter != last[at]), first)


def console_url(region: str, service: str, fragment: str) -> str:
    host = "console.aws.amazon.com"
    if region.startswith("cn-"):
        host = "console.amazonaws.cn"
    elif region.startswith("us-gov-"):
        host = "console.amazonaws-us-gov.com"
    return f"https://{host}/{service}/home?region={region}#{fragment}"
