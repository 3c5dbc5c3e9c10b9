"""The HTTP side, on a thread of its own: routing, checks, quotas and scripted faults."""

import asyncio
import contextlib
import json
import socket
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from aiohttp import web

from aws_standin.batch import Batch
from aws_standin.logs import Logs
from aws_standin.protocol import AwsError, Violation, check_shape, service_model
from aws_standin.sagemaker import SageMaker

# Calls a second, in the regions that allow the fewest.
QUOTAS = {"SubmitJob": 50, "GetLogEvents": 10, "FilterLogEvents": 5, "ListTrainingJobs": 2}
LOSE_REPLY = "the call takes effect, and the connection breaks"
LOSE_REQUEST = "the connection breaks, and the call has no effect"
_TARGETS = {"SageMaker": "sagemaker", "Logs_20140328": "logs", "secretsmanager": "secretsmanager"}


class StandIn:
    """`script[operation]` holds what its next calls meet.

    That is an `AwsError`, `LOSE_REPLY`, `LOSE_REQUEST`, a reply, or bytes for its body.
    """

    def __init__(self, folder):
        self.logs = Logs()
        self.batch = Batch(self.logs)
        self.sagemaker = SageMaker(self.logs, folder)
        self.secrets = self.batch.secrets
        self.secretsmanager = SimpleNamespace(
            GetSecretValue=lambda SecretId: {"SecretString": self.secrets[SecretId]}
        )
        self.script = defaultdict(deque)
        self.quotas = {}
        self.calls = Counter()
        self.throttled = Counter()
        self.violations = []
        self.access_keys = None  # if set, only these are accepted
        self.down = False
        self._buckets = {}
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()  # its loop cancels the containers' tasks, which kill them

    @contextlib.asynccontextmanager
    async def outage(self):
        self.down = True
        try:
            yield
        finally:
            self.down = False

    async def cut_streams(self):
        for operation in ("GetLogEvents", "FilterLogEvents"):
            self.script[operation].append(LOSE_REPLY)

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        self._ready.set()
        await self._closing.wait()
        await runner.cleanup()

    async def _handle(self, request):
        service, operation, parameters = _route(request)
        try:
            parameters |= json.loads(await request.read())
        except ConnectionError:  # the caller was cancelled
            return web.Response()
        self.calls[operation] += 1
        fault = self.script[operation].popleft() if self.script[operation] else None
        try:
            if self.down or fault is LOSE_REQUEST:
                return _hang_up(request)
            if isinstance(fault, AwsError):
                raise fault
            if isinstance(fault, web.Response):
                return fault
            if isinstance(fault, bytes):
                return web.Response(body=fault)
            self._admit(request, service, operation)
            check_shape(
                parameters, service_model(service).operation_model(operation).input_shape, operation
            )
            reply = getattr(getattr(self, service), operation)(**parameters)
        except AwsError as error:
            if isinstance(error, Violation):
                self.violations.append(error.message)
            body = {"__type": error.code, "message": error.message}
            return web.json_response(
                body, status=error.status, headers={"x-amzn-ErrorType": error.code}
            )
        except Exception:
            self.violations.append(traceback.format_exc())
            raise
        if fault is LOSE_REPLY:
            return _hang_up(request)
        return web.json_response({key: value for key, value in reply.items() if value is not None})

    def _admit(self, request, service, operation):
        key = request.headers["Authorization"].partition("Credential=")[2].partition("/")[0]
        if self.access_keys is not None and key not in self.access_keys:
            message = "The security token included in the request is expired"
            raise AwsError("ExpiredTokenException", message, 403)
        if rate := self.quotas.get(operation):
            now = time.monotonic()
            tokens, then = self._buckets.get(operation, (rate, now))
            tokens = min(rate, tokens + (now - then) * rate)
            self._buckets[operation] = tokens - (tokens >= 1), now
            if tokens < 1:
                self.throttled[operation] += 1
                raise throttling(service)


def throttling(service):
    if service == "batch":
        return AwsError("TooManyRequestsException", "Too Many Requests", 429)
    return AwsError("ThrottlingException", "Rate exceeded")


def _route(request):
    if target := request.headers.get("X-Amz-Target"):
        prefix, _, operation = target.partition(".")
        return _TARGETS[prefix], operation, {}
    if request.path.startswith("/v1/tags/"):
        return "batch", "TagResource", {"resourceArn": request.path.removeprefix("/v1/tags/")}
    names = {f"/v1/{name.lower()}": name for name in service_model("batch").operation_names}
    return "batch", names[request.path], {}


def _hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response()
