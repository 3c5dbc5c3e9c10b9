from functools import partial

from asyncjobx import AppState, AppStatus, BackendRefusedError
from asyncjobx.plugins import GangStopper


async def test_a_failed_stop_is_reported_and_does_not_hinder_the_others(caplog):
    statuses = {name: AppStatus(AppState.RUNNING, msg="w[1] failed") for name in "abc"}
    stopped, forbidden, stopper = [], {"a"}, GangStopper()

    async def stop(name):
        if name in forbidden:
            raise BackendRefusedError("denied")
        stopped.append(name)

    stops = {name: partial(stop, name) for name in "ab"}
    for _ in range(2):
        result = await stopper.stop(statuses, stops)
        assert result["a"].msg == (
            "w[1] failed; other replicas are still running, and stopping them failed: denied"
        )
        assert result["b"] is statuses["b"] and result["c"] is statuses["c"]
    assert statuses["a"].msg == "w[1] failed"
    assert caplog.messages == [f"a: {result['a'].msg}"]

    forbidden.clear()
    assert await stopper.stop(statuses, stops) == statuses
    assert sorted(stopped) == ["a", "b", "b", "b"]
