import subprocess
import sys
import textwrap

import pytest

from asyncjobx import Runner


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
async def runner():
    async with Runner() as runner:
        yield runner


@pytest.fixture
def script(tmp_path):
    """Runs a user's script, and gives what it printed."""

    def run(text, *args, path="script.py", **options):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        command = [sys.executable, file, *args]
        done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
