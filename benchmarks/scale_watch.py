"""Many `FakeScheduler` apps under one watch: each starts, prints a line and ends"""

import asyncio
import time

import harness
import tools
from report import duration

SIZES = (1000, 10_000, 100_000)
_NOISE = 1.5
_STALLS = {10_000: 0.037, 100_000: 0.28}


async def _script(jobs, step):
    """Has every job take a step, without holding up the loop that is being measured."""
    for count, job in enumerate(jobs):
        step(job)
        if count % 100 == 0:
            await asyncio.sleep(0)


async def ours(count):
    from asyncjobx import AppState, LogLine, Runner, StatusChange
    from asyncjobx.testing import FakeScheduler

    fake, app = FakeScheduler(), tools.app(["true"])
    async with Runner(home=False, plugins=[fake]) as runner:
        handles = []
        for _ in range(count):
            handles.append(await runner.submit(app, "fake"))
        await _script(fake.jobs.values(), lambda job: job.write("ready\n"))
        before, began, lines, succeeded = tools.megabytes(), time.perf_counter(), 0, 0
        async with runner.watch(handles, logs=True) as events, asyncio.TaskGroup() as tasks:
            async for event in events:
                if isinstance(event, LogLine) and (lines := lines + 1) == count:
                    tasks.create_task(_script(fake.jobs.values(), lambda job: job.finish()))
                elif isinstance(event, StatusChange):
                    succeeded += event.status.state is AppState.SUCCEEDED
        seconds = time.perf_counter() - began
    tools.check(lines == succeeded == count, f"{lines} lines and {succeeded} successes came")
    return {"seconds": seconds, "megabytes": tools.megabytes(peak=True) - before}


def run(report):
    first = None
    for count in SIZES:
        figures = harness.measure(ours, count)
        each = figures["seconds"] / count, figures["megabytes"] * 1000 / count
        first = first or each
        text = f"{duration(each[0])} and {each[1]:.1f} kB an app"
        if count == 10_000:
            flat = all(now <= then * _NOISE for now, then in zip(each, first, strict=True))
            report.target(f"{count:,} apps", text, f"{_NOISE} x the cost at 1,000", flat)
        else:
            report.row(f"{count:,} apps", text)
        stall = f"{duration(figures['stall'])}, CPU {duration(figures['stall_cpu'])}"
        if limit := _STALLS.get(count):
            report.target(
                f"  stall at {count:,}", stall, duration(limit), figures["stall"] <= limit
            )
        else:
            report.row(f"  stall at {count:,}", stall)
