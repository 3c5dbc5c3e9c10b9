"""Promise 2: your id is the id."""

from __future__ import annotations

import asyncio

import pytest

from asyncjobx import AppExistsError, AppState, InvalidHandleError, UnknownAppError, parse_handle
from asyncjobx.testing.checks.common import LONG, ONCE
from asyncjobx.testing.subject import Bench, new_id


class IdChecks:
    async def test_an_id_starts_one_job(self, bench: Bench) -> None:
        app, app_id = bench.app(ONCE), new_id()
        async with bench.new_runner() as rival:
            runners = [bench.runner, rival, bench.runner]
            handles = await asyncio.gather(*(bench.submit(app, r, app_id=app_id) for r in runners))
        [handle] = set(handles)
        assert parse_handle(handle).app_id == app_id
        first = await bench.outcome(handle)
        assert first.status.state is AppState.SUCCEEDED
        assert len(first.said("run")) == 1

        async with bench.stranger() as stranger:
            assert await bench.submit(app, stranger, app_id=app_id) == handle
            assert (await bench.outcome(handle, stranger)).said("run") == first.said("run")
            with pytest.raises(AppExistsError) as taken:
                await bench.submit(bench.app("echo another"), stranger, app_id=app_id)
        assert taken.value.handle == handle

    async def test_an_id_is_exact_or_refused(self, bench: Bench) -> None:
        for app_id in ["../up", "two words", "$(id)", "", "x" * 300]:
            with pytest.raises(InvalidHandleError):
                await bench.submit(bench.app("true"), app_id=app_id)
        longest = new_id().ljust(bench.capabilities.max_id_length, "x")
        outcome = await bench.run(bench.app("echo id $ASYNCJOBX_APP_ID"), app_id=longest)
        assert outcome.said("id") == [longest]
        with pytest.raises(UnknownAppError):  # an id that was cut short would match its neighbour
            await bench.runner.status(outcome.status.handle[:-1] + "y")

    async def test_delete_stops_the_job_and_frees_its_id(self, bench: Bench) -> None:
        app_id = new_id()
        handle = await bench.submit(bench.app(LONG), app_id=app_id)
        await bench.until_line(handle, "started")
        async with bench.deadline():
            await bench.runner.delete(handle)
        assert handle not in await bench.runner.handles()
        if not bench.subject.frees_ids:
            assert (await bench.wait(handle)).state is AppState.CANCELLED
            return
        with pytest.raises(UnknownAppError):
            await bench.runner.status(handle)
        again = await bench.run(bench.app("echo second life"), app_id=app_id)
        assert again.status.state is AppState.SUCCEEDED
        assert "second life" in again.texts
        assert "started" not in again.texts

    async def test_a_dry_run_starts_nothing(self, bench: Bench) -> None:
        subject, runner = bench.subject, bench.runner
        plan = await runner.dryrun(bench.app("true"), subject.scheduler, subject.cfg)
        assert not bench.home.exists()
        with pytest.raises(UnknownAppError):
            await runner.status(plan.handle)
        with pytest.raises(UnknownAppError):
            await runner.logs(plan.handle).__aenter__()
        assert await runner.schedule(plan) == plan.handle
        assert (await bench.wait(plan.handle)).state is AppState.SUCCEEDED
