import asyncio
import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from asyncjobx import AppDef, LogLine, Role, Runner

PATIENCE = 60


def _read(path):
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _processes_of(home):
    """Supervisors name the home in their arguments, and jobs in their environment."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [
        pid
        for pid in pids
        if f"\0{home}/apps/".encode() in _read(f"/proc/{pid}/cmdline")
        or f"\0ASYNCJOBX_HOME={home}\0".encode() in b"\0" + _read(f"/proc/{pid}/environ")
    ]


@pytest.fixture(autouse=True)
def _no_process_is_left(_test_home):
    home = os.environ["ASYNCJOBX_HOME"]
    yield
    deadline = time.monotonic() + 30
    while (left := _processes_of(home)) and time.monotonic() < deadline:
        time.sleep(0.01)
    commands = [_read(f"/proc/{pid}/cmdline") for pid in left]
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not commands
    crashes = [path.read_text() for path in Path(home).glob("apps/*/*/.supervisors/*")]
    assert not any(crashes), "".join(crashes)


class Lab:
    """A Runner, and ways to look behind it. Jobs run in the test's own folder."""

    def __init__(self, runner):
        self.runner = runner
        self.home = Path(os.environ["ASYNCJOBX_HOME"])

    @staticmethod
    def role(script, name="w", **fields):
        # `hold NAME` waits for a file, and gives up in time if the test has failed.
        hold = 'hold() { t=0; while [ ! -e "$1" ] && [ $((t+=1)) -lt 3000 ]; do sleep .02; done; }'
        return Role(name, entrypoint="sh", args=["-c", f"{hold}\n{script}"], **fields)

    async def start(self, script, cfg=None, *, app_id=None, after=(), time_limit=None, **fields):
        app = AppDef("job", [self.role(script, **fields)], time_limit=time_limit)
        return await self.runner.submit(app, "local", cfg, app_id=app_id, after=after)

    async def wait(self, handle):
        return await self.runner.wait(handle, timeout=PATIENCE)

    async def lines(self, handle, **query):
        async with self.runner.logs(handle, **query) as lines:
            return [line.text async for line in lines if isinstance(line, LogLine)]

    async def output(self, script, cfg=None, **fields):
        handle = await self.start(script, cfg, **fields)
        (await self.wait(handle)).raise_for_status()
        return await self.lines(handle)

    def folder(self, handle):
        return self.home / "apps/local@asyncjobx/@" / handle.rpartition("/")[2]

    def records(self, handle):
        lines = (self.folder(handle) / "journal").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line]

    def supervisor_and_standby(self, handle):
        return [r["owner"]["pids"] for r in self.records(handle) if "owner" in r][-1]

    @staticmethod
    def is_alive(pid):
        return _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in (b"", b"Z", b"X")

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(PATIENCE):
            while not (value := condition()):
                await asyncio.sleep(0.005)
        return value

    async def pids(self, name, count=1):
        """The pids that jobs append to a file, once there are so many."""
        await self.until(lambda: _read(name).count(b"\n") >= count)
        return [int(word) for word in _read(name).split()]

    async def sleepers(self, name, count=1):
        """Their `pids`, once each is `sleep`: amid an exec, /proc shows no environment."""
        pids = await self.pids(name, count)
        await self.until(
            lambda: all(_read(f"/proc/{p}/cmdline").startswith(b"sleep") for p in pids)
        )
        return pids

    async def kill(self, *pids):
        """All at once: none of them sees another die."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        await self.until(lambda: not any(map(self.is_alive, pids)))


@pytest.fixture
async def lab(_no_process_is_left, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Runner() as runner:
        yield Lab(runner)


@pytest.fixture
async def two_workers():
    """For tests that count threads: left alone, the loop's pool grows whenever a worker is late."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))


@pytest.fixture
def patch_supervisor(monkeypatch):
    """Has supervisors run some Python first, to stand in for a fault or another system."""
    from asyncjobx.builtin.local import client

    entry = "main.main("
    original = client._BOOTSTRAP
    assert entry in original

    def patch(code):
        monkeypatch.setattr(
            client, "_BOOTSTRAP", original.replace(entry, f"exec({code!r});{entry}")
        )

    return patch
