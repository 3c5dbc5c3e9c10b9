import sys

import pytest

from asyncjobx import LogLine, Runner
from asyncjobx.components.loading import materialize
from asyncjobx.config.settings import Config
from asyncjobx.plugins.loading.registry import Registry


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty current folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if name.startswith("proj") or str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def load():
    async def load(reference, args=(), *, config=None, plugins=()):
        config = Config.load(config, home=None)
        return await materialize(reference, args, config, Registry(config.plugins, plugins))

    return load


@pytest.fixture
async def local():
    """A Runner that leaves no job behind."""
    async with Runner() as runner:
        yield runner
        for handle in await runner.handles():
            await runner.cancel(handle)


@pytest.fixture
def finish(local):
    """Runs an app, or waits for a handle. Gives its final status and all that it printed."""

    async def finish(app):
        handle = app if isinstance(app, str) else await local.submit(app)
        status = await local.wait(handle, timeout=240)
        async with local.logs(handle) as lines:
            text = [line.text + line.end async for line in lines if isinstance(line, LogLine)]
        return status, "".join(text)

    return finish
