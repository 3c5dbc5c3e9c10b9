"""What must stay flat as local apps multiply, counted and never timed."""

import asyncio
import contextlib
import os
import threading
from pathlib import Path

from asyncjobx import AppDef, LogLine, Role
from asyncjobx.builtin.local import client

APPS = 60


def inotify_watches():
    count = 0
    for info in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):  # any thread may close one meanwhile
            count += info.read_text().count("inotify wd:")
    return count


def holdings():
    return len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())


async def test_idle_followed_jobs_hold_no_descriptor_thread_or_task(two_workers, lab):
    app = AppDef("idle", [Role("w", entrypoint="sh", args=["-c", "echo ready; exec sleep 120"])])
    await lab.output("true")
    (descriptors, tasks), threads, watches = holdings(), threading.active_count(), inotify_watches()
    handles = await asyncio.gather(*(lab.runner.submit(app) for _ in range(APPS)))
    try:
        async with lab.runner.watch(handles, logs=True) as events:
            for _ in handles:
                while not isinstance(await anext(events), LogLine):
                    pass
            await lab.until(lambda: inotify_watches() >= 2 * APPS)
            await lab.until(
                lambda: holdings()[0] <= descriptors + 2 and holdings()[1] <= tasks + 3 + 16
            )
            assert threading.active_count() <= threads + 2
        assert inotify_watches() <= watches + 1
    finally:
        await asyncio.gather(*map(lab.runner.cancel, handles))


async def burst(lab, monkeypatch, cfg):
    """How many supervisors ran twelve apps that were submitted at once, and in what order."""
    monkeypatch.setattr(client, "_BURST", 2)
    await lab.output("true", cfg)  # the first submit also waits for the home to be made
    handles = await asyncio.gather(*(lab.start(f"echo {n} >> order", cfg) for n in range(12)))
    for handle in handles:
        (await lab.wait(handle)).raise_for_status()
    supervisors = {lab.supervisor_and_standby(handle)[0] for handle in handles}
    return len(supervisors), [int(n) for n in Path("order").read_text().split()]


async def test_a_second_supervisor_shares_a_burst(lab, monkeypatch):
    supervisors, order = await burst(lab, monkeypatch, None)
    assert (supervisors, sorted(order)) == (2, [*range(12)])


async def test_a_burst_of_apps_that_queue_keeps_its_order(lab, monkeypatch):
    assert await burst(lab, monkeypatch, {"max_running": 1}) == (1, [*range(12)])
