import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncjobx import (
    AppState,
    ComponentError,
    InvalidOptionError,
    RunnerClosedError,
    UnknownAppError,
    WaitTimeoutError,
)
from asyncjobx.components import utils
from asyncjobx.sync import get_runner

SLEEPER = utils.sh("sh", "-c", "echo up; exec sleep 300")


@pytest.fixture
def runner():
    with get_runner() as runner:
        yield runner
    with get_runner() as cleaner:
        for app in cleaner.list():
            cleaner.cancel(app.app_handle)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def python(program, *args):
    command = [sys.executable, "-u", "-c", f"from asyncjobx.sync import *\n{program}", *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_life_cycle(runner):
    handle = runner.run(utils.sh("printf", r"a\nb\r\nc", num_replicas=2), "local_cwd")
    assert runner.wait(handle, wait_interval=1).state is AppState.SUCCEEDED
    assert list(runner.log_lines(handle, "sh", 1)) == ["a\n", "b\r\n", "c"]
    assert list(runner.log_lines(handle, "sh", regex="b", streams="combined")) == ["b\r\n"]
    assert runner.describe(handle).roles[0].num_replicas == 2
    (listed,) = runner.list("local")
    assert (listed.app_handle, listed.name, listed.state) == (handle, "sh", AppState.SUCCEEDED)
    assert handle.endswith(f"/{listed.app_id}")
    runner.cancel(handle)
    assert runner.status(handle).state is AppState.SUCCEEDED
    runner.delete(handle)
    assert runner.status(handle) is None


def test_stop(runner):
    handle = runner.schedule(runner.dryrun(SLEEPER, "local"))
    with pytest.raises(WaitTimeoutError):
        runner.wait(handle, timeout=0)
    runner.stop(handle)
    assert runner.wait(handle).state is AppState.CANCELLED


def test_unknown_apps(runner):
    for call in (runner.status, runner.wait, runner.describe, runner.cancel, runner.delete):
        assert call(app_handle="local:///nothing") is None
    with pytest.raises(UnknownAppError):
        runner.log_lines("local:///nothing", "role")


def test_components():
    config = {"components": {"utils.echo": {"msg": "config", "num_replicas": 2}}}
    with get_runner("mine", {"utils.echo": {"msg": "default"}}, config=config) as runner:
        (role,) = runner.dryrun_component("utils.echo", [], "local").app.roles
        assert (runner.name(), role.args, role.num_replicas) == ("mine", ["default"], 2)
        with pytest.raises(ComponentError, match="--msg"):
            runner.run_component("utils.echo", ["--help"], "local")
        handle = runner.run_component("utils.echo", {"msg": "given"}, "local")
        assert list(runner.log_lines(handle, "echo", should_tail=True)) == ["given\n"]


def test_options(runner):
    assert runner.scheduler_backends()[0] == "local"
    assert "local_cwd" in runner.scheduler_backends()
    texts = "prepend_cwd=no,grace_period=2", "prepend_cwd=1"
    assert runner.cfg_from_str("local", *texts) == {"prepend_cwd": True, "grace_period": 2}
    with pytest.raises(InvalidOptionError, match="did you mean 'prepend_cwd'"):
        runner.cfg_from_str("local", "prepend_cdw=1")
    options = runner.scheduler_run_opts("local")
    assert dict(options)["grace_period"] == options.get("grace_period")
    assert options.resolve({})["grace_period"] == options.get("grace_period").default == 10


async def test_inside_a_running_loop(runner):
    assert runner.wait(runner.run(utils.echo())).state is AppState.SUCCEEDED


@pytest.mark.parametrize("started", [False, True])
def test_an_abandoned_log_iterator_is_closed(runner, started):
    lines = runner.log_lines(runner.run(SLEEPER), "sh", should_tail=True)
    assert not started or next(lines) == "up\n"
    streams = runner._engine().streams
    assert len(streams) == 1
    del lines
    until(lambda: not streams)


def test_closing_ends_the_calls_of_other_threads_and_no_job(runner):
    handle = runner.run(SLEEPER)
    lines = runner.log_lines(handle, "sh", should_tail=True)
    assert next(lines) == "up\n"
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(runner.wait, handle), pool.submit(next, lines)]
        until(lambda: all(call.running() for call in calls))
        runner.close()
        assert [type(call.exception(60)) for call in calls] == [RunnerClosedError] * 2
    with pytest.raises(RunnerClosedError):
        runner.status(handle)
    with get_runner() as other:
        assert other.status(handle).state is AppState.RUNNING


def test_a_forgotten_runner_leaves_no_thread():
    before = set(threading.enumerate())
    assert get_runner().list() == []
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("start", ["main().send(None)", "asyncio.run(main())"])
def test_ctrl_c_interrupts_a_wait_and_leaves_the_job(runner, start):
    program = f"""import asyncio, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
runner = get_runner()
async def main():
    print("waiting")
    runner.wait(sys.argv[1])
try:
    {start}
except KeyboardInterrupt:
    print(runner.status(sys.argv[1]).is_terminal())"""
    with python(program, runner.run(SLEEPER)) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "False\n"


def test_ctrl_c_at_any_line_of_a_call_leaves_the_runner_usable():
    program = """import contextlib, itertools, sys
sys.unraisablehook = lambda args: None  # for an interrupt within a finalizer
def trace(frame, event, arg):
    global left
    if (left := left - 1) == 0:
        raise KeyboardInterrupt
    return trace
runner = get_runner()
runner.list()
for line in itertools.count(1):
    left = line
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        runner.list()
        sys.settrace(None)
    assert runner.list() == []
    if left > 0:
        sys.exit(print(line > 50))"""
    with python(program) as process:
        try:
            assert process.communicate(timeout=120)[0] == "True\n"
        finally:
            process.kill()


def test_a_cancellation_just_before_a_call_interrupts_it_once(runner):
    handle = runner.run(SLEEPER)

    async def main():
        asyncio.current_task().cancel()
        with pytest.raises(asyncio.CancelledError):
            runner.wait(handle, timeout=30)
        with pytest.raises(WaitTimeoutError):
            runner.wait(handle, timeout=0.5)
        finished.append(True)

    finished = []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert finished


@pytest.mark.parametrize("swallowed", [False, True])
def test_a_cancelled_task_can_clean_up(runner, swallowed):
    handle = runner.run(SLEEPER)

    async def main():
        asyncio.current_task().cancel()
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            if not swallowed:
                with pytest.raises(WaitTimeoutError):
                    runner.wait(handle, timeout=0.5)
        return runner._portal.call(lambda: asyncio.sleep(0.5, "finished"))

    assert asyncio.run(main()) == "finished"


def test_a_component_that_exits_leaves_the_runner_usable(runner, tmp_path):
    (tmp_path / "quits.py").write_text("def c():\n raise SystemExit(3)")
    with pytest.raises((SystemExit, ComponentError)):
        runner.run_component(f"{tmp_path}/quits.py:c")
    assert runner.list() == []


def test_a_forked_child_is_refused_the_runner_and_can_make_its_own():
    program = """import os, asyncjobx
runner = get_runner()
runner.list()
if os.fork() == 0:
    try:
        runner.list()
    except asyncjobx.UsageError as error:
        print("fork" in str(error), get_runner().list())
else:
    os.wait()
    print(runner.list())"""
    with python(program) as process:
        assert process.communicate(timeout=60)[0].endswith("True []\n[]\n")


def test_an_open_runner_does_not_hold_up_the_exit(runner, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import __main__, time\ndef c():\n __main__.stuck.set(); time.sleep(300)"
    )
    program = """import atexit, sys, threading
runner, stuck = get_runner(), threading.Event()
lines = runner.log_lines(sys.argv[1], "sh", should_tail=True)
print(next(lines), end="")
threading.Thread(target=runner.run_component, args=[sys.argv[2]], daemon=True).start()
threading.excepthook = lambda args: None
stuck.wait()
atexit.register(lambda: print(runner.status(sys.argv[1]).state))"""
    with python(program, runner.run(SLEEPER), f"{tmp_path}/stuck.py:c") as process:
        assert process.communicate(timeout=60)[0] == "up\nRUNNING\n"
        assert process.returncode == 0
