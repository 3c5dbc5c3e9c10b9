import asyncio
import os
import re
import signal
import subprocess
import tempfile
import uuid

import pytest
from aiohttp import BytesPayload
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.supervision.spawning import lock_path, take_lock

from asyncjobx import AppDef, LogLine, Role, Runner

PATIENCE = 120


@pytest.fixture(scope="session", autouse=True)
def _own_supervisor_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setattr(tempfile, "tempdir", None)
        yield


@pytest.fixture
def busybox():
    return os.environ["ASYNCJOBX_TEST_BUSYBOX_IMAGE"]


@pytest.fixture
def podman():
    return lambda *arguments: subprocess.check_output(["podman", *arguments], text=True)


@pytest.fixture
def dockerd(monkeypatch):
    """Makes Docker's own daemon the default one, in place of Podman. Returns its command."""
    monkeypatch.setenv("DOCKER_HOST", os.environ["ASYNCJOBX_TEST_DOCKERD"])
    return lambda *arguments: subprocess.check_output(["docker", *arguments], text=True)


@pytest.fixture
def control():
    command = os.environ["ASYNCJOBX_TEST_CONTROL"]
    return lambda *arguments: subprocess.run([command, *arguments], check=True)


@pytest.fixture
def intercept(monkeypatch):
    """Call it with `hook(daemon, line, send)`. A line is `METHOD PATH` and the body, if JSON."""
    hooks, send = [], Daemon._send

    async def intercepted(daemon, request, handler):
        if not hooks:
            return await send(daemon, request, handler)
        body = request.body.decode() if type(request.body) is BytesPayload else ""
        line = f"{request.method} {request.url.path.split('/', 2)[-1]} {body}".strip()
        return await hooks[-1](daemon, line, lambda: send(daemon, request, handler))

    monkeypatch.setattr(Daemon, "_send", intercepted)
    return hooks.append


class Lab:
    """A Runner, and one app id that no other test has."""

    def __init__(self, runner, image, podman, folder):
        self.runner, self.image, self.podman, self.folder = runner, image, podman, folder
        self.id = f"t{uuid.uuid4().hex[:10]}"

    def app(self, script, entrypoint="sh", **fields):
        role = Role("w", self.image, entrypoint=entrypoint, args=["-c", script], **fields)
        return AppDef("test", [role])

    async def submit(self, app, **cfg):
        return await self.runner.submit(app, "docker", cfg, app_id=self.id)

    async def wait(self, handle):
        return await self.runner.wait(handle, PATIENCE)

    async def texts(self, handle, **selection):
        async with self.runner.logs(handle, **selection) as lines:
            return [line.text async for line in lines if isinstance(line, LogLine)]

    async def run(self, app, **cfg):
        handle = await self.submit(app, **cfg)
        return await self.wait(handle), await self.texts(handle)

    async def pull(self, handle):
        """Each pulled file's text, or where a link points."""
        folder = await self.runner.pull(handle, tempfile.mkdtemp(dir=self.folder))
        return {
            str(path.relative_to(folder)): f"-> {path.readlink()}"
            if path.is_symlink()
            else path.read_text()
            for path in folder.rglob("*")
            if path.is_symlink() or path.is_file()
        }

    def image_with(self, *lines):
        (self.folder / "image").mkdir()
        (self.folder / "image/Dockerfile").write_text("\n".join([f"FROM {self.image}", *lines]))
        self.image = f"localhost/{self.id}:1"
        self.podman("build", "-q", "-t", self.image, str(self.folder / "image"))

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while not (result := await asyncio.to_thread(condition)):
                await asyncio.sleep(0.1)
        return result

    async def until_line(self, handle, text):
        async with asyncio.timeout(PATIENCE), self.runner.logs(handle, follow=True) as lines:
            assert await anext((x async for x in lines if getattr(x, "text", "") == text), None)

    async def kill_the_supervisor(self):
        def lock_is_free():
            if (descriptor := take_lock(host)) is not None:
                os.close(descriptor)
            return descriptor is not None

        log = lock_path(host := os.environ["DOCKER_HOST"])
        found = await self.until(lambda: re.search(r"supervisor (\d+) serves", log.read_text()))
        os.kill(int(found[1]), signal.SIGKILL)
        await self.until(lock_is_free)

    def containers(self):
        """Names and states, asked past the plugin."""
        listed = self._list("ps", "-a", "--format", "{{.Names}} {{.State}}")
        pairs = (line.split()[:2] for line in listed.splitlines() if self.id in line)
        return {name: state.lower() for name, state in pairs}

    def traces(self):
        listed = self._list("volume", "ls", "-q") + self._list("network", "ls", "-q")
        return [*self.containers(), *(name for name in listed.split() if self.id in name)]

    def _list(self, *arguments):
        """Podman's listing fails if an entry goes meanwhile, as the supervisor's leases do."""
        for _ in range(20):
            run = subprocess.run(["podman", *arguments], capture_output=True, text=True)
            if not (run.returncode and re.search("no such|not found|been removed", run.stderr)):
                break
        assert run.returncode == 0, run.stderr
        return run.stdout


@pytest.fixture
async def lab(request, busybox, podman, tmp_path):
    """A module may set `CFG`. A network is a third of a container's cost, so some do without."""
    async with Runner({"schedulers": {"docker": getattr(request.module, "CFG", {})}}) as runner:
        yield Lab(runner, busybox, podman, tmp_path)
        for handle in await runner.handles():
            await runner.delete(handle, outputs=True)
