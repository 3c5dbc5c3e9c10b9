"""Promise 1: a job outlives its launcher."""

from __future__ import annotations

import asyncio
import pickle
import signal
import subprocess
import sys

from asyncjobx import AppState, Reason
from asyncjobx.testing.checks.common import LONG, texts_of
from asyncjobx.testing.subject import Bench

_TICKING = "echo started; i=0; while [ $i -lt 9000 ]; do echo tick; sleep 0.1; i=$((i+1)); done"
_SUBMIT_AND_DIE = """
import asyncio, os, pickle, signal, sys
from asyncjobx import Runner
config, home, arguments = pickle.load(sys.stdin.buffer)
async def main():
    print(await Runner(config, home).submit(*arguments), flush=True)
    os.killpg(0, signal.SIGKILL)
asyncio.run(main())
"""


class LauncherChecks:
    async def test_a_job_outlives_its_launcher(self, bench: Bench) -> None:
        subject, app = bench.subject, bench.app(LONG)
        async with bench.new_runner() as launcher:
            handles = [await bench.submit(bench.app(_TICKING), launcher)]
        if not subject.plugins:  # objects cannot follow into another process
            job = dict(subject.config), bench.home, (app, subject.scheduler, dict(subject.cfg))
            killed = await asyncio.to_thread(
                subprocess.run,
                [sys.executable, "-c", _SUBMIT_AND_DIE],
                input=pickle.dumps(job),
                capture_output=True,
                start_new_session=True,
                timeout=subject.timeout,
            )
            assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
            handles.append(killed.stdout.decode().strip())

        async def take_over(handle: str) -> None:
            async with bench.stranger() as stranger:
                await bench.until_line(handle, "started", stranger)
                assert not (await stranger.status(handle)).is_terminal()
                await stranger.cancel(handle)
                assert (await bench.wait(handle, stranger)).state is AppState.CANCELLED
            status = await bench.wait(handle)
            assert status.state is AppState.CANCELLED
            bench.check_reason(status, Reason.CANCELLED)

        await asyncio.gather(*map(take_over, handles))
        await _until_silent(bench, handles[0])


async def _until_silent(bench: Bench, handle: str) -> None:
    """Times out if a ticking job is only said to have stopped."""

    async def ticks() -> int:
        async with bench.runner.logs(handle) as lines:
            return texts_of([line async for line in lines]).count("tick")

    async with bench.deadline():
        before, after = -1, await ticks()
        while after > before:
            await asyncio.sleep(1)
            before, after = after, await ticks()
