"""The seven promises, as tests that a scheduler's author inherits."""

from __future__ import annotations

import asyncio
import copy
import functools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import pytest_asyncio

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    InvalidHandleError,
    LogLine,
    Reason,
    RetryPolicy,
    Stream,
    UnknownAppError,
    UnsupportedError,
    parse_handle,
)
from asyncjobx.gang import Gang, Restart
from asyncjobx.testing.access import AccessChecks
from asyncjobx.testing.functions import FunctionChecks
from asyncjobx.testing.life_cycle import LifeCycleChecks
from asyncjobx.testing.safety import SafetyChecks
from asyncjobx.testing.scenarios import SCENARIOS, Scenario
from asyncjobx.testing.subject import Bench, Subject, new_id

_LONG = "echo started; sleep 900"
_TICKING = "echo started; i=0; while [ $i -lt 9000 ]; do echo tick; sleep 0.1; i=$((i+1)); done"
_ONCE = "echo run $(od -An -N8 -tx1 /dev/urandom)"  # a second run would print another line
_SAY_RUN = "echo run $ASYNCJOBX_ROLE $ASYNCJOBX_REPLICA_ID $ASYNCJOBX_ATTEMPT"
_TEXTS = [
    *("two words", "it's", 'a"b', "$HOME", "$$5", "$(date)", "$(HOME)", "`id`", "", "a\nb", "x,y"),
    *("${other}", "$app_id", "back\\slash", "50%j", "-n", "*", "é☃", " edge ", "Ref::x", "a=b;c"),
    "last\n",
]
_SUBMIT_AND_DIE = """
import asyncio, os, pickle, signal, sys
from asyncjobx import Runner
config, home, arguments = pickle.load(sys.stdin.buffer)
async def main():
    print(await Runner(config, home).submit(*arguments), flush=True)
    os.killpg(0, signal.SIGKILL)
asyncio.run(main())
"""


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning")
class SchedulerConformance(SafetyChecks, LifeCycleChecks, AccessChecks, FunctionChecks):
    """Inherit it in a class named `Test...`, with a fixture `subject` that gives a `Subject`.

    A test is skipped where the scheduler refuses its app or warns about it, as the promises allow.
    """

    @pytest_asyncio.fixture
    async def bench(self, subject: Subject, tmp_path: Path) -> AsyncIterator[Bench]:
        async with Bench(subject, tmp_path / "home") as bench:
            yield bench

    # 1. A job outlives its launcher.

    async def test_a_job_outlives_its_launcher(self, bench: Bench) -> None:
        subject, app = bench.subject, bench.app(_LONG)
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

    # 2. Your id is the id.

    async def test_an_id_starts_one_job(self, bench: Bench) -> None:
        app, app_id = bench.app(_ONCE), new_id()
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
        handle = await bench.submit(bench.app(_LONG), app_id=app_id)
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

    # 3. The status is true.

    async def test_a_failure_names_its_replica_and_exit_code(self, bench: Bench) -> None:
        app = bench.app(f"{_SAY_RUN}; exit 3")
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
        handle = await bench.submit(bench.app(_LONG))
        await bench.until(handle, lambda status: status.state is AppState.RUNNING)
        async with bench.subject.outage():
            during = await bench.until(handle, lambda status: status.stale)
            assert during.state is AppState.RUNNING
        after = await bench.until(handle, lambda status: not status.stale)
        assert after.state is AppState.RUNNING

    async def test_a_time_limit_fails_the_app(self, bench: Bench) -> None:
        app = bench.app(_LONG)
        app.time_limit = 2
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert status.state is AppState.FAILED
        bench.check_reason(status, Reason.TIME_LIMIT)

    async def test_after_waits_for_success(self, bench: Bench) -> None:
        blocker = await bench.submit(bench.app(_LONG))
        await bench.require(bench.app("true"), after=[blocker])
        doomed = await bench.submit(bench.app(_ONCE), after=[blocker])
        first = await bench.submit(bench.app("true"))
        second = await bench.run(bench.app(_ONCE), after=[first])
        assert second.status.state is AppState.SUCCEEDED
        assert (await bench.runner.status(doomed)).state in (AppState.SUBMITTED, AppState.PENDING)
        await bench.runner.cancel(blocker)
        never = await bench.outcome(doomed)
        assert (never.status.state, never.said("run")) == (AppState.CANCELLED, [])
        bench.check_reason(never.status, Reason.DEPENDENCY)

    async def test_a_dependent_of_a_deleted_app_says_so(self, bench: Bench) -> None:
        blocker = await bench.submit(bench.app(_LONG))
        await bench.require(bench.app("true"), after=[blocker])
        doomed = await bench.submit(bench.app("true"), after=[blocker])
        async with bench.deadline():
            await bench.runner.delete(blocker)
        status = await bench.wait(doomed)
        assert status.state is AppState.CANCELLED
        bench.check_reason(status, Reason.DEPENDENCY)
        assert not bench.capabilities.reasons or parse_handle(blocker).app_id in status.msg

    # 4. Each log line arrives once.

    async def test_lines_arrive_once_and_resume_from_a_cursor(self, bench: Bench) -> None:
        script = "i=0; while [ $i -lt 2000 ]; do echo out $i; i=$((i+1)); done; echo err 0 >&2"
        outcome = await bench.run(bench.app(script))
        handle, numbers = outcome.status.handle, [str(n) for n in range(2000)]
        assert (outcome.said("out"), outcome.said("err")) == (numbers, ["0"])
        labels = {(line.text[:4], line.stream) for line in outcome.lines}
        assert not labels & {("out ", Stream.STDERR), ("err ", Stream.STDOUT)}

        async with bench.deadline(), bench.runner.logs(handle, regex="^out ") as lines:
            head = [await anext(lines) for _ in range(777)]
            cursor = lines.cursor
        async with bench.deadline(), bench.stranger() as stranger:
            async with stranger.logs(handle, regex="^out ", cursor=cursor) as lines:
                rest = [line async for line in lines]
            async with stranger.logs(handle, regex="^out ", last=3) as lines:
                tail = [line async for line in lines]
        assert _texts(head + rest) == [f"out {n}" for n in numbers]
        assert _texts(tail) == ["out 1997", "out 1998", "out 1999"]

    async def test_an_unfinished_last_line_arrives(self, bench: Bench) -> None:
        outcome = await bench.run(bench.app("printf '%s words' last"))
        assert sum("last words" in text for text in outcome.texts) == 1

    async def test_lines_arrive_once_across_broken_streams(self, bench: Bench) -> None:
        if bench.subject.cut_streams is None:
            pytest.skip("the subject cannot cut streams")
        script = "i=0; while [ $i -lt 60 ]; do echo out $i; sleep 0.05; i=$((i+1)); done"
        handle, texts = await bench.submit(bench.app(script)), []
        async with bench.deadline(), bench.runner.logs(handle, follow=True, regex="^out ") as lines:
            async for line in lines:
                texts += _texts([line])
                if isinstance(line, LogLine) and line.text in ("out 2", "out 30"):
                    await bench.subject.cut_streams()
        assert texts == [f"out {n}" for n in range(60)]

    # 5. Retries mean one thing.

    async def test_n_retries_are_n_plus_one_attempts(self, bench: Bench) -> None:
        app = bench.app(f"{_SAY_RUN}; exit 3", max_retries=2)
        await bench.require(app)
        async with bench.new_runner() as launcher:  # gone by the time of the retries
            handle = await bench.submit(app, launcher)
        outcome = await bench.outcome(handle)
        assert (outcome.status.state, outcome.status.num_restarts) == (AppState.FAILED, 2)
        runs, expected = outcome.said("run"), ["main 0 0", "main 0 1", "main 0 2"]
        assert runs == ([run for run in expected if run in runs] if outcome.has_gap else expected)
        for line in outcome.lines:
            if line.text.startswith("run "):
                assert line.attempt in (None, int(line.text[-1]))

    @pytest.mark.parametrize("policy", list(RetryPolicy))
    async def test_a_retry_restarts_what_its_policy_says(
        self, bench: Bench, policy: RetryPolicy
    ) -> None:
        # What must restart hangs on its first attempt; what must not would fail on a second.
        restarts, stays = "[ $ASYNCJOBX_ATTEMPT = 1 ] || sleep 900", "[ $ASYNCJOBX_ATTEMPT = 0 ]"
        peer = stays if policy is RetryPolicy.REPLICA else restarts
        script = (
            f"if [ $ASYNCJOBX_REPLICA_ID = 0 ]; then [ $ASYNCJOBX_ATTEMPT = 1 ]; else {peer}; fi"
        )
        app = bench.app(script, num_replicas=2, max_retries=1, retry_policy=policy)
        if bench.capabilities.max_roles != 1:
            other = restarts if policy is RetryPolicy.APPLICATION else stays
            app.roles.append(bench.role(other, name="other", max_retries=1, retry_policy=policy))
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg

    async def test_a_failure_spends_its_own_roles_budget(self, bench: Bench) -> None:
        app = bench.app(_LONG, max_retries=5)
        app.roles.append(bench.role("exit 3", name="brittle"))
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert (status.state, status.num_restarts) == (AppState.FAILED, 0)
        assert "brittle[0]" in status.msg

    async def test_a_failed_replica_stops_the_rest(self, bench: Bench) -> None:
        app = bench.app("[ $ASYNCJOBX_REPLICA_ID = 0 ] || exit 4; sleep 900", num_replicas=2)
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        assert status.state is AppState.FAILED
        assert "main[1]" in status.msg
        assert AppState.RUNNING not in [r.state for role in status.roles for r in role.replicas]

    async def test_an_elastic_role_fails_only_below_its_minimum(self, bench: Bench) -> None:
        apps = [
            bench.app("exit $ASYNCJOBX_REPLICA_ID", num_replicas=3, min_replicas=n) for n in (1, 2)
        ]
        await bench.require(apps[0])
        handles = [await bench.submit(app) for app in apps]
        states = [(await bench.wait(handle)).state for handle in handles]
        assert states == [AppState.SUCCEEDED, AppState.FAILED]

    @pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
    async def test_failures_follow_the_gang_rules(self, bench: Bench, scenario: Scenario) -> None:
        if not bench.has_outputs:
            pytest.skip("the replicas take turns through the output folder")
        script = _scenario_script(scenario)
        named = zip("abcdef", scenario.roles, strict=False)
        app = AppDef("scenario", [bench.role(script, name=n, **vars(rules)) for n, rules in named])
        await bench.require(app)
        status = await bench.wait(await bench.submit(app))
        attempts = "".join(str(r.attempt) for role in status.roles for r in role.replicas)
        expected = scenario.state, scenario.attempts, scenario.restarts
        assert (status.state.name, attempts, status.num_restarts) == expected, status.msg
        if scenario.culprit:
            assert f"{scenario.culprit[0]}[{scenario.culprit[1]}]" in status.msg

    # 6. Text stays text.

    async def test_arguments_and_env_arrive_byte_for_byte(self, bench: Bench) -> None:
        env = {f"V{index}": text for index, text in enumerate(_TEXTS)}
        show = 'show() { echo $1 x$(printf %s "$2" | od -An -v -tx1 | tr -d " \\n"); }'
        script = f'{show}; for a; do show arg "$a"; done; for v in {" ".join(env)}; do '
        app = bench.app(f'{script} eval "show env \\"\\${{$v-unset}}\\""; done', *_TEXTS, env=env)
        untouched = copy.deepcopy(app)
        await bench.require(app, warned=True)
        outcome = await bench.run(app)
        for kind in ("arg", "env"):
            assert [bytes.fromhex(code[1:]).decode() for code in outcome.said(kind)] == _TEXTS
        assert app == untouched

    async def test_every_replica_knows_its_place(self, bench: Bench) -> None:
        script = (
            'eval "rank0=\\$$3"; [ -n "$rank0" ] && [ -n "$ASYNCJOBX_RANK0_HOST" ] && '
            '[ -n "$TORCHX_RANK0_HOST" ] && [ "$TORCHX_JOB_ID" = "$ASYNCJOBX_HANDLE" ] && '
            f"{_SAY_RUN} $ASYNCJOBX_NUM_REPLICAS $1 $N $2 $ASYNCJOBX_APP_ID $ASYNCJOBX_HANDLE"
        )
        args = ("r${replica_id}", "${app_id}", "${rank0_env}")
        env = {"N": "n${replica_id}"}
        roles = [bench.role(script, *args, name=name, env=env, num_replicas=2) for name in "ab"]
        app = AppDef("A name_with [odd] text, that is long.", roles[: bench.capabilities.max_roles])
        await bench.require(app, warned=True)
        outcome = await bench.run(app)
        handle = outcome.status.handle
        ids = f"{parse_handle(handle).app_id} " * 2
        assert (outcome.status.state, outcome.status.name) == (AppState.SUCCEEDED, app.name)
        assert sorted(outcome.said("run")) == [
            f"{role.name} {k} 0 2 r{k} n{k} {ids}{handle}" for role in app.roles for k in range(2)
        ]
        for line in outcome.lines:
            if line.text.startswith("run ") and line.role is not None:
                assert line.text.startswith(f"run {line.role} {line.replica} ")

    async def test_a_missing_program_fails_the_app(self, bench: Bench) -> None:
        app = bench.app("true")
        app.roles[0].entrypoint = "/no/such/program"
        try:
            handle = await bench.submit(app)
        except UnsupportedError:
            return
        status = await bench.wait(handle)
        assert status.state is AppState.FAILED
        assert status.msg
        # Where a shell starts the program, its exit code is all that tells of this.
        by_shell = any(r.exit_code == 127 for role in status.roles for r in role.replicas)
        bench.check_reason(status, Reason.START_FAILED, *[Reason.ERROR] * by_shell)

    # 7. A good guest.

    async def test_it_is_a_good_guest(self, bench: Bench, monkeypatch: pytest.MonkeyPatch) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(3))
        offences = _record_blocking_calls(monkeypatch)
        subject, settings = bench.subject, _process_settings()
        # pytest's own handlers would turn this call into one that does nothing.
        monkeypatch.setattr(logging, "basicConfig", lambda **_: offences.append("basicConfig"))
        async with bench.new_runner() as fresh:  # so that the scheduler's __init__ is seen too
            await fresh.dryrun(bench.app("true"), subject.scheduler, subject.cfg)
        threads = set(threading.enumerate())
        handles = await asyncio.gather(*(bench.submit(bench.app(_LONG)) for _ in range(8)))
        async with bench.deadline(), bench.runner.watch(handles, logs=True) as events:
            started, wanted = set(), min(len(handles), subject.apps_at_once or len(handles))
            async for event in events:
                if isinstance(event, LogLine) and event.text == "started":
                    started.add(event.handle)
                if len(started) == wanted:
                    break
            assert len(started) == wanted
            assert len(set(threading.enumerate()) - threads) < len(handles), "a thread per job"
        async with bench.deadline():
            await bench.runner.list(subject.scheduler, subject.cfg)
            await asyncio.gather(*map(bench.runner.delete, handles))
        assert offences == []
        assert _process_settings() == settings

    async def test_a_cancelled_submit_can_be_repeated(self, bench: Bench) -> None:
        async def interrupt(after: float) -> list[str]:
            app, app_id = bench.app(_ONCE), new_id()
            submit = asyncio.create_task(bench.submit(app, app_id=app_id))
            await asyncio.wait([submit], timeout=after)
            submit.cancel()
            await asyncio.gather(submit, return_exceptions=True)
            return (await bench.run(app, app_id=app_id)).said("run")

        runs = await asyncio.gather(*map(interrupt, [0, 0.003, 0.03]))
        assert [len(lines) for lines in runs] == [1, 1, 1]


def _scenario_script(scenario: Scenario) -> str:
    """Each exit waits until all that should run by then has started, and the last exit is over."""
    names, gang = scenario.replicas(), Gang(scenario.roles)
    attempts, cases, before = dict.fromkeys(names, 0), [], ""
    for name, attempt, code in scenario.steps():
        needed = " ".join(f"{other}.{number}" for other, number in attempts.items())
        # No job can see that its scheduler has taken in a failure, so it leaves a moment for that.
        cases.append(f"{name}.{attempt}) await {needed}; {before} : > $me.over; exit {code};;")
        before = f"await {name}.{attempt}.over; sleep {int(bool(code))};"
        step = gang.failed(names.index(name)) if code else None
        for index in step.replicas if isinstance(step, Restart) else ():
            attempts[names[index]] += 1
    return (
        'await() { for file; do until [ -e "$file" ]; do sleep 0.1; done; done; }; '
        'cd "$ASYNCJOBX_OUTPUT_DIR"; me=$ASYNCJOBX_ROLE$ASYNCJOBX_REPLICA_ID.$ASYNCJOBX_ATTEMPT; '
        f": > $me; case $me in {' '.join(cases)} esac; sleep 900"
    )


async def _until_silent(bench: Bench, handle: str) -> None:
    """Times out if a ticking job is only said to have stopped."""

    async def ticks() -> int:
        async with bench.runner.logs(handle) as lines:
            return _texts([line async for line in lines]).count("tick")

    async with bench.deadline():
        before, after = -1, await ticks()
        while after > before:
            await asyncio.sleep(1)
            before, after = after, await ticks()


def _texts(items: list[Any]) -> list[str]:
    return [item.text for item in items if isinstance(item, LogLine)]


def _process_settings() -> list[object]:
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)
    return [*map(signal.getsignal, signals), *logging.root.handlers, logging.root.level]


def _record_blocking_calls(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Notes the usual ways of blocking, when they are used on this thread. Needs no clock."""
    loop_thread, calls = threading.current_thread(), []

    def spy(owner: object, name: str, blocks: Callable[[Any], bool]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def spying(first: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is loop_thread and blocks(first):
                calls.append(f"{name} in {sys._getframe(1).f_code.co_filename}")
            return original(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, spying)

    spy(time, "sleep", bool)
    spy(os, "system", bool)
    spy(subprocess.Popen, "communicate", lambda process: True)
    spy(subprocess.Popen, "wait", lambda process: process.returncode is None)
    spy(
        socket.socket,
        "connect",
        lambda sock: sock.getblocking() and sock.type == socket.SOCK_STREAM,
    )
    return calls
