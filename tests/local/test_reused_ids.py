"""Runners that race to reuse two ids. `ASYNCJOBX_TEST_SEEDS=200` runs them for longer."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import pytest

from asyncjobx import AppDef, AppExistsError, AppState, LogLine, Runner, UnknownAppError

SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 1)))


async def test_an_id_that_is_freed_during_a_submit_is_taken(lab, patch_supervisor):
    await lab.wait(await lab.start("true", app_id="a"))
    patch_supervisor(
        "import os; from asyncjobx.builtin.local.records import journal; load = journal.load\n"
        "journal.load = lambda path: os.rename(path, path + '-gone') or load(path)"
    )
    async with Runner() as runner:
        handle = await runner.submit(AppDef("next", [lab.role("true")]), app_id="a")
        status = await runner.wait(handle, 60)
    assert (status.name, status.state) == ("next", AppState.SUCCEEDED)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_run_is_never_told_of_another_that_has_its_id(lab, seed):
    async def use(runner, chance, name, code):
        script = f"echo {name} >>ran; echo {name}; sleep {chance.choice([0, 0.05])}; exit {code}"
        app, app_id = AppDef(name, [lab.role(script)]), chance.choice("ab")
        while True:
            plan = await runner.dryrun(app, "local", {"max_running": 1}, app_id=app_id)
            with contextlib.suppress(AppExistsError):
                await runner.schedule(plan)
                break
            await asyncio.sleep(chance.random() / 10)
            with contextlib.suppress(UnknownAppError):
                await runner.delete(plan.handle)
        events = runner.watch(logs=True)
        events.add(plan.handle, uid=plan._launch.uid)
        async with events:
            assert [e.text async for e in events if isinstance(e, LogLine)] in ([], [name])
        status = await runner.wait(plan.handle, uid=plan._launch.uid)
        assert status.uid == plan._launch.uid
        assert status.name in (name, "", None)
        assert status.state in (AppState.CANCELLED, AppState.FAILED if code else AppState.SUCCEEDED)
        assert status.state is AppState.CANCELLED or name in Path("ran").read_text().split()

    async def user(letter):
        chance = random.Random(f"{seed}{letter}")
        async with asyncio.timeout(120), Runner() as runner:
            for number in range(4):
                await use(runner, chance, f"{letter}{number}", chance.choice([0, 3]))

    await asyncio.gather(*map(user, "xyz"))
    ran = Path("ran").read_text().split()
    assert len(ran) == len(set(ran))
