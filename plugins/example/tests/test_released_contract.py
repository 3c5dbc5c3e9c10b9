"""A scheduler written before runs had uids, as copies of the first `fifo` are, keeps working."""

import pytest

from asyncjobx import AppDef, AppState, AppStatus, Role, Runner, Secret, UnsupportedError
from asyncjobx.plugins import LogChunk, LogSource, Provider, Scheduler, hookimpl

pytestmark = pytest.mark.asyncio


class Plain(Scheduler):
    def __init__(self, context):
        super().__init__(context)
        self.states = {}

    def plan(self, submission):
        return submission.app.roles[0].env

    async def submit(self, submission, request):
        self.states.setdefault(submission.app_id, AppState.RUNNING)

    async def poll(self, app_ids):
        return {id: AppStatus(self.states[id]) for id in app_ids if id in self.states}

    async def cancel(self, app_id):
        self.states[app_id] = AppState.CANCELLED

    async def list(self):
        return await self.poll(self.states)

    async def delete(self, app_id):
        self.states.pop(app_id, None)

    async def log_sources(self, app_id, status):
        return [LogSource("0")]

    async def logs(self, request):
        yield LogChunk(b"up\n", offset=0)


class Plugin:
    @hookimpl
    def asyncjobx_schedulers(self):
        return [Provider("plain", Plain)]


async def test_every_call_reaches_it_as_before(tmp_path):
    app = AppDef("a", [Role("main", entrypoint="true")])
    async with Runner({"scheduler": "plain"}, tmp_path, [Plugin()]) as runner:
        handle = await runner.submit(app, app_id="a")
        [listed] = await runner.list("plain")
        assert (listed.handle, listed.state, listed.uid) == (handle, AppState.RUNNING, None)
        await runner.cancel(handle)
        assert (await runner.wait(handle)).state is AppState.CANCELLED
        async with runner.logs(handle) as lines:
            assert [line.text async for line in lines] == ["up"]
        await runner.delete(handle)
        assert await runner.list("plain") == []

        await runner.submit(app, app_id="a")
        assert (await runner.status(handle)).state is AppState.RUNNING
        app.roles[0].env["TOKEN"] = Secret.from_env("TOKEN")
        with pytest.raises(UnsupportedError, match="secret TOKEN"):
            await runner.submit(app)
