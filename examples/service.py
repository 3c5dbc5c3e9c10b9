"""A training service that can run as several copies, and be killed at any moment.

    uvicorn --app-dir examples service:app --host 127.0.0.1

It stores nothing itself: the scheduler knows the jobs, and each client its place in a log.
It has no authentication, so keep it on loopback. See docs/service.md.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    AsyncJobXError,
    EventStream,
    LogLine,
    LogStream,
    Role,
    Runner,
    StatusChange,
    UnknownAppError,
    UsageError,
    parse_handle,
)

# Clients choose numbers, never the command.
TRAIN = "for epoch in $(seq $1); do echo epoch $epoch on replica ${replica_id}; sleep 1; done"
EVALUATE = "echo evaluating the run $1"
SCHEDULER = os.environ.get("SERVICE_SCHEDULER", "local")
OURS = {"service": "training"}  # tells this service's jobs from the others on the scheduler


class Training(BaseModel, extra="forbid"):
    epochs: int = Field(10, ge=1, le=1000)
    replicas: int = Field(1, ge=1, le=8)


log = logging.getLogger(__name__)
runner = Runner(home=os.environ.get("SERVICE_HOME", "service-home"))
table: dict[str, dict[str, Any]] = {}  # by id


def shell_app(name: str, script: str, argument: object, replicas: int = 1) -> AppDef:
    args = ["-c", script, "sh", str(argument)]
    image = os.environ.get("SERVICE_IMAGE", "")
    role = Role("worker", image, entrypoint="sh", args=args, num_replicas=replicas)
    return AppDef(name, [role], metadata={"service": name})


async def evaluate(trained: AppStatus) -> None:
    """Every copy sees the run end and submits this. The id holds the uid, so one job runs."""
    evaluation = shell_app("evaluation", EVALUATE, trained.uid)
    try:
        await runner.submit(evaluation, SCHEDULER, app_id=f"evaluate-{trained.uid}")
    except AsyncJobXError as error:  # another copy, or the next start, submits it again
        log.warning("cannot evaluate %s: %s", trained.handle, error)


async def keep_table(events: EventStream) -> None:
    async for event in events:
        if isinstance(event, StatusChange):
            table[parse_handle(event.handle).app_id] = event.status.to_json()
            if event.status.state is AppState.SUCCEEDED:
                await evaluate(event.status)
        else:
            log.warning("%s", event)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runner, runner.watch(scheduler=SCHEDULER, metadata=OURS, forever=True) as events:
        keeper = asyncio.create_task(keep_table(events))
        yield
        keeper.cancel()


app = FastAPI(lifespan=lifespan)
# Or a web page could reach loopback through a name of its own.
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


@app.exception_handler(AsyncJobXError)
async def explain(request: Request, error: AsyncJobXError) -> JSONResponse:
    codes = {UsageError: 400, UnknownAppError: 404, AppExistsError: 409}
    code = next((code for kind, code in codes.items() if isinstance(error, kind)), 503)
    return JSONResponse({"detail": str(error)}, code)


async def find(job_id: str) -> AppStatus:
    """Asks the scheduler, as another copy may have submitted the job a moment ago."""
    if job_id in table:
        jobs = [await runner.status(table[job_id]["handle"])]
    else:
        jobs = await runner.list(SCHEDULER, metadata=OURS)
    for job in jobs:
        if parse_handle(job.handle).app_id == job_id and OURS.items() <= job.metadata.items():
            return job
    raise UnknownAppError(job_id)


async def open_logs(
    job: Annotated[AppStatus, Depends(find)], last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterator[LogStream]:
    """A dependency, so that a bad cursor is refused before the response has begun."""
    async with runner.logs(job.handle, uid=job.uid, follow=True, cursor=last_event_id) as lines:
        yield lines


@app.put("/jobs/{job_id}")
async def submit(job_id: str, training: Training) -> dict[str, str]:
    """Safe to repeat: a client that got no answer asks again, and one job runs."""
    job = shell_app("training", TRAIN, training.epochs, training.replicas)
    return {"handle": await runner.submit(job, SCHEDULER, app_id=job_id)}


@app.get("/jobs")
async def jobs() -> dict[str, dict[str, Any]]:
    return table


@app.put("/jobs/{job_id}/cancel", status_code=202)
async def cancel(job: Annotated[AppStatus, Depends(find)]) -> None:
    await runner.cancel(job.handle, uid=job.uid)


@app.get("/jobs/{job_id}/logs", response_class=EventSourceResponse)
async def logs(lines: Annotated[LogStream, Depends(open_logs)]) -> AsyncIterator[ServerSentEvent]:
    async for line in lines:
        if isinstance(line, LogLine):
            data = {"replica": line.replica, "stream": line.stream, "text": line.text}
            yield ServerSentEvent(data=data, id=lines.cursor)
        else:
            yield ServerSentEvent(event="notice", data={"kind": line.kind, "message": line.message})
    yield ServerSentEvent(event="end", data={})  # tells the end of the job from a broken connection
