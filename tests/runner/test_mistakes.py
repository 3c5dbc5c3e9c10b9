"""Calls that are wrong or are refused get a clear error, and never a hang or a silent change."""

import asyncio
from datetime import timedelta

import pytest

from asyncjobx import (
    AppState,
    BackendRefusedError,
    InvalidAppError,
    InvalidHandleError,
    Notice,
    UsageError,
)


def test_a_runner_refuses_a_second_event_loop(new_runner, app):
    runner = new_runner()
    with asyncio.Runner() as first:
        first.run(runner.submit(app))
        for call in (lambda: runner.submit(app), runner.aclose):
            with pytest.raises(UsageError, match="another event loop"):
                asyncio.run(call())
        first.run(runner.aclose())


async def test_odd_arguments(runner, app):
    handle = await runner.submit(app, after=None)
    for timeout in (timedelta(seconds=1), "1", float("nan")):
        with pytest.raises(UsageError, match="number of seconds"):
            await runner.wait(handle, timeout)
    for near in ("fake:///..", "fake:///", f"{handle}\n", None):
        with pytest.raises(InvalidHandleError):
            await runner.status(near)


async def test_replacing_a_variable_of_the_role_is_warned_of(runner, app):
    app.roles[0].env = {
        "ASYNCJOBX_ROLE": "worker",
        "ASYNCJOBX_APP_ID": "x",
        "ASYNCJOBX_ATTEMPT": "1",
    }
    assert (await runner.dryrun(app)).warnings == [
        f"role worker: the launcher sets ASYNCJOBX_{name}, replacing yours"
        for name in ("APP_ID", "ATTEMPT")
    ]


async def test_a_refusal_is_not_hidden_behind_a_stale_status(runner, fake, app, monkeypatch):
    async def refuse(self, app_ids):
        raise BackendRefusedError("set the token")

    going, ended = await runner.submit(app), await runner.submit(app)
    fake[ended].finish()
    await runner.wait(ended)
    monkeypatch.setattr(fake._scheduler, "poll", refuse)
    for call in (runner.status, runner.wait):
        with pytest.raises(BackendRefusedError, match="set the token"):
            await call(going)
        assert (await call(ended)).state is AppState.SUCCEEDED
    async with runner.watch(going) as events:
        assert (await anext(events)).status.stale
        assert await anext(events) == Notice(going, "unavailable", "set the token")


@pytest.mark.parametrize(
    ("env", "field"),
    [({"A": "x" * 20_000_000}, "env.A"), ({f"V{n}": "x" * 100_000 for n in range(200)}, r"0\]: ")],
    ids=["one", "many"],
)
async def test_sizes_that_no_system_runs_are_refused(runner, app, env, field):
    app.roles[0].env = env
    with pytest.raises(InvalidAppError, match=f"{field}.*put the data in a file"):
        await runner.dryrun(app)
