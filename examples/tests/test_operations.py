"""The recipes in docs/operations.md, as they stand there."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asyncjobx import AppDef, Role, Runner, UnknownAppError
from asyncjobx.testing import FakeScheduler

PAGE = Path(__file__).parents[2] / "docs/operations.md"


def recipe(file_name):
    [code] = re.findall(rf"(?s)```python\n# {file_name}\n(.*?)```", PAGE.read_text())
    exec(code, names := {})
    return names


def app(team):
    return AppDef("train", [Role("worker", entrypoint="true")], {"team": team})


async def test_calls_become_spans_and_metrics(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)  # these exporters send nothing
    spans, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    telemetry = recipe("telemetry.py")["Telemetry"](tracing, MeterProvider([reader]))
    async with Runner({}, False, [FakeScheduler(), telemetry]) as runner:
        with tracing.get_tracer("test").start_as_current_span("request"):
            handle = await runner.submit(app("vision"), "fake")
        with pytest.raises(UnknownAppError):
            await runner.status("fake:///missing")
        await telemetry.count_apps(runner, "fake")

    submit, request, status, _ = spans.get_finished_spans()
    assert (submit.name, submit.parent) == ("asyncjobx.submit", request.context)
    assert [submit.attributes[key] for key in ("app.handle", "app.name")] == [handle, "train"]
    assert (submit.status.is_ok, status.status.description) == (True, "UnknownAppError")
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    calls = {tuple(p.attributes.values()): p.count for p in points["asyncjobx.call.duration"]}
    assert calls[("submit", "vision", "")] == calls[("status", "", "UnknownAppError")] == 1
    apps = {p.attributes["state"]: p.value for p in points["asyncjobx.apps"] if p.value}
    assert apps == {"PENDING": 1}


async def test_a_new_failure_of_the_team_is_posted_until_it_is_taken(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    posts, codes = asyncio.Queue(), [200, 503]

    async def receive(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        headers = dict(re.findall(r"(?m)^(\S+): (.*)\r", head))
        body = json.loads(await reader.readexactly(int(headers["Content-Length"])))
        writer.write(b"HTTP/1.1 %d X\r\nConnection: close\r\n\r\n" % codes.pop())
        writer.close()
        posts.put_nowait((headers["Idempotency-Key"], body["text"]))

    fake = FakeScheduler(poll_interval=0.01)
    server = await asyncio.start_server(receive, "127.0.0.1")
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    async with server, Runner({}, False, [fake]) as runner, asyncio.timeout(60):
        for app_id, team in ("past", "a"), ("fine", "a"), ("theirs", "b"), ("bad", "a"):
            await runner.submit(app(team), "fake", app_id=app_id)
        fake["past"].finish(1)
        notify = recipe("notify.py")["notify_failures"]
        task = asyncio.create_task(notify(runner, url, "fake", {"team": "a"}))
        await asyncio.sleep(0)
        for app_id, code in ("fine", 0), ("theirs", 1), ("bad", 3):
            fake[app_id].finish(code)
        text = "fake:///bad failed (ERROR): worker[0] exited with code 3"
        assert [await posts.get() for _ in range(2)] == [(fake["bad"].submission.uid, text)] * 2
        task.cancel()
        await asyncio.wait([task])
