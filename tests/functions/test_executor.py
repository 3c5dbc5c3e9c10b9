import asyncio
import concurrent.futures
import os
import queue
import signal
import threading
import time
from pathlib import Path

import pytest

from asyncjobx import (
    AdmissionError,
    AppState,
    InvalidAppError,
    Secret,
    UnknownPluginError,
    UnsupportedError,
)
from asyncjobx.futures import Executor, JobFuture
from asyncjobx.sync import get_runner
from asyncjobx.testing import FakeScheduler


def states():
    with get_runner() as runner:
        return sorted(runner.status(app.app_handle).state for app in runner.list("local"))


async def test_it_is_a_standard_executor():
    with Executor("local", env={"N": "7"}) as pool:
        futures = [pool.submit(pow, 2, n) for n in range(3)] + [pool.submit(divmod, 1, 0)]
        assert set(concurrent.futures.as_completed(futures)) == set(futures)
        assert [future.result() for future in futures[:3]] == [1, 2, 4]
        assert isinstance(futures[3].exception(), ZeroDivisionError)
        assert await asyncio.get_running_loop().run_in_executor(pool, os.getenv, "N") == "7"
        assert list(pool.map(pow, [2, 3, 4], [2, 2, 2, 2], chunksize=2)) == [4, 9, 16]
        with pytest.raises(InvalidAppError):
            pool.submit(print, threading.Lock())

        more = queue.SimpleQueue()
        pool.submit(abs, -1).add_done_callback(lambda f: more.put(pool.submit(str, f.result())))
        assert more.get(timeout=120).result() == "1"
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)
    with Executor("nowhere") as pool, pytest.raises(UnknownPluginError):
        pool.submit(print)


def test_a_policy_sees_each_call_as_it_was_given():
    class Policy:
        def asyncjobx_admit(self, request):
            if request.app.name == "print":
                raise PermissionError("no printing")
            request.app["main"].env["N"] += "+"

    with Executor("local", env={"N": "7"}, plugins=[Policy()]) as pool:
        assert [pool.submit(os.getenv, "N").result(), *pool.map(os.getenv, "NN")] == ["7+"] * 3
        with pytest.raises(AdmissionError, match="no printing"):
            pool.submit(print)


def test_the_limit_covers_submit_and_map_together():
    def alone(n):
        os.mkdir("running")
        time.sleep(0.1)
        os.rmdir("running")
        return n

    with Executor("local", limit=1) as pool:
        first, values, last = pool.submit(alone, 0), pool.map(alone, [1, 2]), pool.submit(alone, 3)
    assert [first.result(), *values, last.result()] == [0, 1, 2, 3]


def test_a_queued_call_gets_the_environment_of_its_own_submit(monkeypatch):
    futures = []
    with Executor("local", limit=1, env={"TOKEN": Secret.from_env("TRIAL")}) as pool:
        for number in "012":
            monkeypatch.setenv("TRIAL", number)
            futures.append(pool.submit(lambda: os.environ["TRIAL"] + os.environ["TOKEN"]))
        monkeypatch.delenv("TRIAL")
    assert [future.result() for future in futures] == ["00", "11", "22"]


def test_a_cancel_that_overtakes_the_result_logs_nothing(monkeypatch, caplog):
    real = JobFuture.set_result
    monkeypatch.setattr(JobFuture, "set_result", lambda f, value: f.cancel() and real(f, value))
    with Executor("local") as pool:
        future = pool.submit(int)
    assert future.cancelled()
    assert caplog.messages == []


def test_a_variable_arrives_even_if_a_shell_cannot_name_it():
    with Executor("local", env={"a.b": "é'\"", "IFS": "x"}) as pool:
        assert list(pool.map(os.getenv, ["a.b", "IFS"])) == ["é'\"", "x"]


def test_a_secret_that_a_shell_would_drop_is_refused():
    with (
        Executor("local", env={"a.b": Secret.from_env("PATH")}) as pool,
        pytest.raises(UnsupportedError, match=r"secret a\.b"),
    ):
        pool.submit(int)


def test_ctrl_c_while_an_array_is_planned_cancels_it(tmp_path):
    fake, interrupted = FakeScheduler(max_batch=2), threading.Event()

    async def submit_batch(self, batch):
        if not interrupted.is_set():  # the last calls are yet to be planned
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.to_thread(interrupted.wait)
        return [await self.submit(*each) for each in batch]

    fake._scheduler.submit_batch = submit_batch
    fake.on_submit = lambda job: job.start()
    cfg = dict.fromkeys(["output_root", "output_url"], str(tmp_path))
    pool = Executor("fake", cfg, plugins=[fake])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` has it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.map(abs, range(4))
        interrupted.set()
        pool.shutdown(wait=False)
        assert pool._pool.closed.wait(20)
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupted.set()
        pool.shutdown(cancel_futures=True)
    assert fake.calls["cancel"] == 4


def test_one_machine_runs_a_call_for_each_cpu_by_default(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    with Executor("local") as pool, get_runner() as runner:
        running, held = pool.submit(signal.pause), pool.submit(abs, -1)
        statuses = [runner.status(future.handle) for future in (running, held)]
        running.cancel()
    assert (bool(statuses[0]), statuses[1], held.result()) == (True, None, 1)


def test_cancel_stops_the_job_and_frees_its_slot():
    with Executor("local", limit=1) as pool, get_runner() as runner:
        running, held, last = pool.submit(signal.pause), pool.submit(print), pool.submit(abs, -1)
        assert not runner.status(running.handle).is_terminal()
        assert (running.running(), held.running()) == (True, False)
        assert runner.status(held.handle) is None
        assert held.cancel()
        assert running.cancel()
        assert not concurrent.futures.wait([running, held, last], 120).not_done
        assert (last.result(), last.cancel(), running.cancelled()) == (1, False, True)
    assert states() == [AppState.SUCCEEDED, AppState.CANCELLED]


def test_a_timeout_of_map_shutdown_and_ctrl_c_cancel_what_is_left():
    with Executor("local", limit=3) as pool:
        values = pool.map(time.sleep, [900, 900], timeout=0)
        assert pool.submit(abs, 1).result() == 1
        with pytest.raises(TimeoutError):
            next(values)
    pool = Executor("local")
    assert pool.submit(signal.pause).handle
    pool.shutdown(cancel_futures=True)
    with pytest.raises(KeyboardInterrupt), Executor("local") as pool:
        assert pool.submit(signal.pause).handle
        raise KeyboardInterrupt
    assert states() == [AppState.SUCCEEDED, *[AppState.CANCELLED] * 4]


def test_python_exits_once_every_call_is_sent_and_the_jobs_go_on(script):
    text = """
        import os, time, asyncjobx

        def gated():
            while not os.path.exists("go"):
                time.sleep(0.02)
            return "done"

        pool = asyncjobx.futures.Executor("local", limit=1)
        pool.submit(abs, 1)
        print(pool.submit(gated).handle)
    """
    handle = script(text).strip()
    Path("go").touch()
    with get_runner() as runner:
        assert runner.result(handle) == "done"


def test_chunks_await_whatever_returns_a_coroutine():
    with Executor("local") as pool:
        assert list(pool.map(lambda n: asyncio.sleep(0, n), [1, 2], chunksize=2)) == [1, 2]
