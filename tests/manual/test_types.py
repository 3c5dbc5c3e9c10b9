"""mypy sees exactly what the streams yield, so it catches a caller who forgets a case."""

import re
import subprocess
import sys

PROGRAM = """
from typing import assert_type
from asyncjobx import AppDef, AppStatus, AsyncJobXError, LogLine, Notice, Runner, StatusChange

async def main(runner: Runner, app: AppDef) -> None:
    async with runner.watch(["a"], logs=True) as events:
        async for event in events:
            assert_type(event, StatusChange | LogLine | Notice)
            if not isinstance(event, LogLine):
                event.status  # wrong: it may be a Notice
    async with runner.logs("a") as lines:
        async for line in lines:
            assert_type(line, LogLine | Notice)
            line.text  # wrong: it may be a Notice
    async with runner.map({0.1: app}, limit=2) as results:
        async for rate, result in results:
            assert_type(rate, float)
            assert_type(result, AppStatus | AsyncJobXError)
            result.state  # wrong: it may be an error
    async with runner.map([app]) as numbered:
        assert_type((await anext(numbered))[0], int)
    runner.map([app], limit="2")  # wrong: it is a number
"""


def test_mypy_rejects_exactly_the_wrong_uses(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"^program.py:(\d+): error", report, re.MULTILINE)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
    assert rejected == wrong, report
