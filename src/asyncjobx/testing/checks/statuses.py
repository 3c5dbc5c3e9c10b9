"""Promise 3: the status is true."""

from __future__ import annotations

import pytest

from asyncjobx import AppState, Reason, parse_handle
from asyncjobx.testing.checks.common import LONG, ONCE, SAY_RUN
from asyncjobx.testing.subject import Bench


class StatusChecks:
    async def test_a_failure_names_its_replica_and_exit_code(self, bench: Bench) -> None:
        app = bench.app(f"{SAY_RUN}; exit 3")
        app.metadata["team"] = "vision"
        outcome = await bench.run(app)
        status = outcome.status
        assert status.state is AppState.FAILED
        assert outcome.said("run") == ["main 0 0"]
        assert "main[0]" in status.msg
        assert "3" in status.msg
        bench.check_reason(status, Reason.ERROR)
        [replica] = [replica for role in status.roles for replica in role.replicas]
        assert (replica.role, replica.id, replica.exit_code) == ("main", 0, 3)
        assert (status.name, status.metadata, status.stale) == (app.name, app.metadata, False)

        await bench.runner.cancel(status.handle)
        async with bench.stranger() as stranger:
            assert (await stranger.status(status.handle)).state is AppState.FAILED
            listed = await stranger.list(bench.subject.scheduler, bench.subject.cfg)
        assert [s.state for s in listed if s.handle == status.handle] == [AppState.FAILED]
        assert await bench.runner.describe(status.handle) == app

    async def test_success_needs_every_replica(self, bench: Bench) -> None:
        app = bench.app("[ $ASYNCJOBX_REPLICA_ID = 0 ] || { sleep 1; exit 4; }", num_replicas=2)
        await bench.require(app)
        assert (await bench.wait(await bench.submit(app))).state is AppState.FAILED

    async def test_an_outage_changes_no_state(self, bench: Bench) -> None:
        if bench.subject.outage is None:
            pytest.skip("the subject has no outage")
        handle = await bench.submit(bench.app(LONG))
        await bench.until(handle, lambda status: status.state is AppState.RUNNING)
        async with bench.subject.outage():
            during = await bench.until(handle, lambda status: status.stale)
            assert during.state is AppState.RUNNING
        after = await bench.until(handle, lambda status: not status.stale)
        assert after.state is AppState.RUNNING

    async def test_a_time_limit_fails_the_app(self, bench: Bench) -> None:
        app = bench.app(LONG)
        app.time_limit = 2
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert status.state is AppState.FAILED
        bench.check_reason(status, Reason.TIME_LIMIT)

    async def test_after_waits_for_success(self, bench: Bench) -> None:
        blocker = await bench.submit(bench.app(LONG))
        await bench.require(bench.app("true"), after=[blocker])
        doomed = await bench.submit(bench.app(ONCE), after=[blocker])
        first = await bench.submit(bench.app("true"))
        second = await bench.run(bench.app(ONCE), after=[first])
        assert second.status.state is AppState.SUCCEEDED
        assert (await bench.runner.status(doomed)).state in (AppState.SUBMITTED, AppState.PENDING)
        await bench.runner.cancel(blocker)
        never = await bench.outcome(doomed)
        assert (never.status.state, never.said("run")) == (AppState.CANCELLED, [])
        bench.check_reason(never.status, Reason.DEPENDENCY)

    async def test_a_dependent_of_a_deleted_app_says_so(self, bench: Bench) -> None:
        blocker = await bench.submit(bench.app(LONG))
        await bench.require(bench.app("true"), after=[blocker])
        doomed = await bench.submit(bench.app("true"), after=[blocker])
        async with bench.deadline():
            await bench.runner.delete(blocker)
        status = await bench.wait(doomed)
        assert status.state is AppState.CANCELLED
        bench.check_reason(status, Reason.DEPENDENCY)
        assert not bench.capabilities.reasons or parse_handle(blocker).app_id in status.msg
