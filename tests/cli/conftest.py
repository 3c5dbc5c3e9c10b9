"""Three ways to run the command: in this process, as a process, and on an emulated terminal."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios
import time
from json import loads
from typing import NamedTuple

import pyte
import pytest

from asyncjobx.cli import main
from asyncjobx.plugins.loading import registry
from asyncjobx.testing import FakeScheduler

PATIENCE = 60


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def objects(self):
        return [loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()  # an empty workspace would be warned of
    monkeypatch.delenv("LOGLEVEL", raising=False)
    return tmp_path


@pytest.fixture
def plugins(monkeypatch):
    """Objects put in this list count as installed, for commands that run in this process."""
    added, find = [], registry.find_plugins
    monkeypatch.setattr(registry, "find_plugins", lambda objects: find([*objects, *added]))
    return added


@pytest.fixture
def fake(plugins):
    plugins.append(FakeScheduler())
    return plugins[-1]


@pytest.fixture
def cli(capfd):
    def run(*words):
        capfd.readouterr()
        code = main([str(word) for word in words])
        return Result(code, *capfd.readouterr())

    yield run
    home = os.environ["ASYNCJOBX_HOME"]
    if os.path.isdir(f"{home}/apps/local@asyncjobx"):
        os.chdir(home)  # away from a test's broken configuration
        run("cancel", "local://*")


@pytest.fixture
def gated(cli, folder):
    """Starts a job that runs `before`, waits for `open()`, and runs `after`."""

    class Gate:
        def script(self, before=":", after=":"):
            return f"{before}; while [ ! -e {folder}/open ]; do sleep 0.05; done; {after}"

        def __call__(self, app_id, before=":", after=":"):
            result = cli("run", "-d", "--id", app_id, "--", "sh", "-c", self.script(before, after))
            assert result.code == 0, result.err

        def open(self):
            (folder / "open").touch()

    return Gate()


@pytest.fixture
def spawn():
    processes = []

    def start(*words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        # A suite that runs in the background would pass on an ignored SIGINT.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(["asyncjobx", *words], **options))
        signal.signal(signal.SIGINT, before)
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


class Terminal:
    def __init__(self, spawn, words, columns, rows):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        self.fd, theirs = os.openpty()
        self.resize(columns, rows)
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"}
        self.process = spawn(*words, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    @property
    def text(self):
        """All that has scrolled by, and all that is on the screen."""
        above = ("".join(row[x].data for x in sorted(row)) for row in self.screen.history.top)
        return "\n".join(line.rstrip() for line in [*above, *self.screen.display]).rstrip()

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self.fd)[3] & termios.ECHO)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.fd, (rows, columns))

    def until(self, *texts):
        deadline = time.monotonic() + PATIENCE
        while not all(text in self.text for text in texts):
            assert self._read(deadline), f"{texts} never showed in:\n{self.text}"

    def finish(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass
        return self.process.wait(PATIENCE)

    def _read(self, deadline):
        data, left = b"", deadline - time.monotonic()
        if left > 0 and select.select([self.fd], [], [], left)[0]:
            with contextlib.suppress(OSError):  # the other end has closed
                data = os.read(self.fd, 1 << 16)
        self.raw += data
        self._stream.feed(data)
        return bool(data)


@pytest.fixture
def terminal(spawn):
    opened = []

    def start(*words, columns=80, rows=24):
        opened.append(Terminal(spawn, words, columns, rows))
        return opened[-1]

    yield start
    for each in opened:
        os.close(each.fd)


@pytest.fixture
def imported():
    """The modules that a command line imports."""

    def run(*words):
        code = "import sys; from asyncjobx.cli import main; main(); print(*sys.modules)"
        out = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
        return set(out.splitlines()[-1].split())

    return run
