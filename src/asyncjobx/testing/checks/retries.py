"""Promise 5: retries mean one thing."""

from __future__ import annotations

import pytest

from asyncjobx import AppDef, AppState, RetryPolicy
from asyncjobx.gang import Drop, Gang, Restart
from asyncjobx.testing.checks.common import LONG, SAY_RUN
from asyncjobx.testing.scenarios import SCENARIOS, Scenario
from asyncjobx.testing.subject import Bench


class RetryChecks:
    async def test_n_retries_are_n_plus_one_attempts(self, bench: Bench) -> None:
        app = bench.app(f"{SAY_RUN}; exit 3", max_retries=2)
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
        app = bench.app(LONG, max_retries=5)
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


def _scenario_script(scenario: Scenario) -> str:
    """Each exit waits until all that should run by then has started, and the last exit is over."""
    names, gang = scenario.replicas(), Gang(scenario.roles)
    attempts, cases, before = dict.fromkeys(names, 0), [], ""
    for name, attempt, code in scenario.steps():
        needed = " ".join(f"{other}.{number}" for other, number in attempts.items())
        cases.append(f"{name}.{attempt}) await {needed}; {before} : > $me.over; exit {code};;")
        step = gang.failed(names.index(name)) if code else None
        # No job can see that its scheduler has taken in a failure, so it leaves a moment for that.
        # A drop needs longer, as no new attempt follows that the next exit would wait for.
        pause = 3 if isinstance(step, Drop) else int(bool(code))
        before = f"await {name}.{attempt}.over; sleep {pause};"
        for index in step.replicas if isinstance(step, Restart) else ():
            attempts[names[index]] += 1
    return (
        'await() { for file; do until [ -e "$file" ]; do sleep 0.1; done; done; }; '
        'cd "$ASYNCJOBX_OUTPUT_DIR"; me=$ASYNCJOBX_ROLE$ASYNCJOBX_REPLICA_ID.$ASYNCJOBX_ATTEMPT; '
        f": > $me; case $me in {' '.join(cases)} esac; sleep 900"
    )
