import asyncio
import contextlib

import pytest
from asyncjobx_ui.app import Dashboard
from asyncjobx_ui.model import fleet

from asyncjobx import AppDef, Role, Runner
from asyncjobx.testing import FakeScheduler


class Screen:
    """The UI under Textual's pilot, read as a user reads it."""

    def __init__(self, pilot):
        self.pilot, self.app, self.main = pilot, pilot.app, pilot.app.main

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = asyncio.get_running_loop().time() + 60
        while not condition():
            assert self.app.is_running
            assert asyncio.get_running_loop().time() < deadline, self.text
            await asyncio.sleep(0.02)

    async def sees(self, *present, without=()):
        def is_shown():
            text = self.text
            return all(p in text for p in present) and not any(w in text for w in without)

        await self.until(is_shown)

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def toast(self, words):
        await self.until(lambda: any(words in note.message for note in self.app._notifications))


@pytest.fixture
def fake():
    return FakeScheduler()


@pytest.fixture
async def runner(fake):
    """Stands for the user's other terminal: the UI has a Runner of its own."""
    async with Runner({"scheduler": "fake"}, plugins=[fake]) as runner:
        yield runner


@pytest.fixture
def submit(runner, fake):
    async def submit(app_id, replicas=1, **fields):
        app = AppDef(app_id, [Role("w", entrypoint="true", num_replicas=replicas)], **fields)
        return fake[await runner.submit(app, app_id=app_id)]

    return submit


@pytest.fixture
def ui(fake, monkeypatch):
    monkeypatch.setattr(Dashboard, "NOTIFICATION_TIMEOUT", 600)
    monkeypatch.setattr(fleet, "SCAN_PAUSE", 0.05)
    monkeypatch.setattr(fleet, "LIST_PAUSE", 3600)  # so that a listing hides no fault of the rest

    @contextlib.asynccontextmanager
    async def ui(size=(140, 30), read_only=False, home=None, **where):
        async with Runner({}, home, plugins=[fake]) as runner:
            app = Dashboard(fleet.Fleet(runner, **where), read_only=read_only)
            async with app.run_test(size=size, notifications=True) as pilot:
                yield Screen(pilot)

    return ui
