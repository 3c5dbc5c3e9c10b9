"""The part of `SchedulerConformance` on causes, sidecars, interruptions, checkpoints and limits."""

from __future__ import annotations

import asyncio

import pytest

from asyncjobx import AppState, AppStatus, Checkpoint, LogLine, Reason
from asyncjobx.model.status import error_text
from asyncjobx.testing.subject import Bench, new_id

_SLEEP = "sleep 900 & wait"  # a shell runs no trap while it waits for a foreground command


class LifeCycleChecks:
    """Each is skipped where the scheduler's capabilities do not claim what it checks."""

    async def test_a_failure_tells_its_cause(self, bench: Bench) -> None:
        if not bench.capabilities.stderr_tail:
            pytest.skip("the scheduler does not keep the end of stderr")
        missing = "FileNotFoundError: no file 'd\u00e9 %s.csv'"
        full = "torch.OutOfMemoryError: CUDA out of memory."
        # The first attempt's cause must not be taken for the second's.
        script = 'shift $ASYNCJOBX_ATTEMPT; printf "%s\\n" "  in load" "$1" "bye" >&2; exit 1'
        apps = [bench.app(script, full)]
        if bench.capabilities.retry_policies:
            apps.append(bench.app(script, full, missing, max_retries=1))
        handles = await asyncio.gather(*map(bench.submit, apps))
        expected = [(full, Reason.OUT_OF_MEMORY), (missing, Reason.ERROR)]
        for handle, (line, reason) in zip(handles, expected, strict=False):
            status = await bench.wait(handle)
            assert status.msg == f"main[0] exited with code 1: {line}"
            assert f"  in load\n{line}\nbye" in error_text(status.structured_error_msg)
            assert status.native_id
            bench.check_reason(status, reason)

    async def test_a_sidecar_ends_with_the_other_roles(self, bench: Bench) -> None:
        app = bench.app("echo done", num_replicas=2)
        app.roles.append(bench.role(f"trap 'exit 1' TERM; {_SLEEP}", name="board", sidecar=True))
        await bench.require(app)
        outcome = await bench.run(app)
        status = outcome.status
        assert (status.state, status.reason) == (AppState.SUCCEEDED, None), status.msg
        assert outcome.texts.count("done") == 2
        states = {replica.state for role in status.roles for replica in role.replicas}
        assert states <= {AppState.SUCCEEDED, AppState.CANCELLED}

    async def test_an_interruption_is_no_success_and_spends_no_retry(self, bench: Bench) -> None:
        if (interrupt := bench.subject.interrupt) is None:
            pytest.skip("the subject cannot interrupt an app")
        app = bench.app(f"trap 'exit 0' TERM; echo started $ASYNCJOBX_ATTEMPT; {_SLEEP}")
        app.max_interruptions = 1
        await bench.require(app)
        handle = await bench.submit(app)
        for attempt in range(2):
            await bench.until_line(handle, f"started {attempt}")
            async with bench.deadline():
                await interrupt(await bench.runner.status(handle))
        status = await bench.wait(handle)
        assert (status.state, status.num_restarts) == (AppState.FAILED, 1), status.msg
        assert "main[0]" in status.msg
        bench.check_reason(status, Reason.INTERRUPTED)

    async def test_a_checkpoint_is_continued_whatever_its_exit_code(self, bench: Bench) -> None:
        if not bench.has_outputs:
            pytest.skip("the checkpoint is kept in the output folder")
        # A replica that was too slow to set its trap is continued again, and loses nothing.
        script = (
            'f="$ASYNCJOBX_OUTPUT_DIR/$ASYNCJOBX_REPLICA_ID"; '
            'if [ -s "$f" ]; then echo resumed $(cat "$f"); exit; fi; '
            """trap 'echo signal >> "$f"' USR1; until [ -s "$f" ]; do sleep 0.1; done; """
            "sleep $ASYNCJOBX_REPLICA_ID; exit $((3 - 3 * ASYNCJOBX_REPLICA_ID))"
        )
        app = bench.app(script, num_replicas=2)
        app.time_limit, app.checkpoint = 65, Checkpoint("USR1", before=60)
        await bench.require(app)
        outcome = await bench.run(app)
        assert outcome.status.state is AppState.SUCCEEDED, outcome.status.msg
        assert outcome.status.num_restarts >= 1
        assert outcome.said("resumed")[-2:] == ["signal", "signal"]

    async def test_a_last_checkpoint_is_no_success(self, bench: Bench) -> None:
        app = bench.app(f"trap 'exit 0' USR1; {_SLEEP}")
        app.time_limit, app.checkpoint = 62, Checkpoint("USR1", before=60, max_continuations=0)
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert (status.state, status.num_restarts) == (AppState.FAILED, 0)
        bench.check_reason(status, Reason.TIME_LIMIT)

    async def test_a_limit_holds_with_nobody_attached(self, bench: Bench) -> None:
        if not bench.capabilities.limits:
            pytest.skip("the launcher enforces limits")
        subject, runner = bench.subject, bench.runner
        apps, handles = [bench.app(f"echo started; {_SLEEP}")] * 5, []
        async with (
            bench.deadline(),
            bench.new_runner() as launcher,
            launcher.map(
                apps, subject.scheduler, subject.cfg, limit=2, id_prefix=new_id(), wait=False
            ) as results,
        ):
            async for _, result in results:
                assert isinstance(result, AppStatus), result
                handles.append(result.handle)

        async def started(count: int) -> set[str]:
            """The apps that have started, once there are so many. The others must be waiting."""
            found: set[str] = set()
            async with bench.deadline(), runner.watch(handles, logs=True) as events:
                while len(found) < count:
                    if (
                        isinstance(event := await anext(events), LogLine)
                        and event.text == "started"
                    ):
                        found.add(event.handle)
            if (subject.apps_at_once or 3) > 2:  # it is not held up, and gives the others time
                (await bench.wait(await bench.submit(bench.app("true")))).raise_for_status()
            waiting = [await runner.status(handle) for handle in handles if handle not in found]
            assert {status.state for status in waiting} <= {AppState.SUBMITTED, AppState.PENDING}
            return found

        first = await started(2)
        # The end of a waiting app frees no place, and that of a running one frees one.
        for handle in (min(set(handles) - first), min(first)):
            await runner.cancel(handle)
            assert (await bench.wait(handle)).state is AppState.CANCELLED
            handles.remove(handle)
        assert max(first) in await started(2)
