"""Functions as real jobs on `local`. They are local functions, so the jobs import no test."""

import asyncio
import dataclasses
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatusError,
    Checkpoint,
    FunctionError,
    InvalidAppError,
    LogLine,
    Reason,
    Role,
    UnknownAppError,
    UsageError,
    function_app,
)


async def call(runner, function, *args, **role):
    app = function_app(function, *args)
    vars(app["main"]).update(role)
    return await runner.result(await runner.submit(app, "local"))


async def test_a_value_comes_back_as_an_instance_of_the_callers_class(runner):
    @dataclasses.dataclass
    class Score:
        value: float

        def double(self):
            return self.value * 2

    async def train(rate, *, epochs):
        await asyncio.sleep(0)
        assert "asyncjobx" not in sys.modules
        assert ".zip/" in sys.modules["cloudpickle"].__file__
        return Score(rate * epochs), sys.executable

    method, app = Score.double, function_app(train, 0.5, epochs=4)
    app["main"].env["PATH"] = "/usr/bin:/bin"
    handle = await runner.submit(app, "local")
    assert await runner.result(handle) == (Score(2), sys.executable)
    assert Score.double is method
    assert (await runner.status(handle)).name == "train"


async def test_an_exception_comes_with_its_traceback_and_shows_in_the_status(runner):
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    def train():
        raise Diverged(7, "nan")

    handle = await runner.submit(function_app(train), "local")
    with pytest.raises(Diverged, match=r"^loss nan at step 7$") as caught:
        await runner.result(handle)
    assert caught.value.step == 7
    assert 'in train\n    raise Diverged(7, "nan")' in str(caught.value.__cause__)
    message = (await runner.status(handle)).msg
    assert "code 1" in message
    assert "Diverged: loss nan" in message


async def test_what_cannot_be_handed_over_is_still_reported(runner):
    def holds_a_lock():
        error = KeyError("boom")
        error.lock = threading.Lock()
        raise error

    def imports_what_only_it_has():
        Path("only_there.py").write_text("class Odd(Exception): ...")
        sys.path.append(".")
        raise __import__("only_there").Odd("boom")

    def interrupted():
        raise KeyboardInterrupt("boom")

    cases = [
        (holds_a_lock, FunctionError, "KeyError: 'boom'"),
        (imports_what_only_it_has, FunctionError, "only_there.Odd: boom"),
        (interrupted, FunctionError, "KeyboardInterrupt: boom"),
        (lambda: next(iter(())), FunctionError, "StopIteration"),
        (lambda: threading.Lock(), TypeError, "its value could not be saved"),
        (lambda: sys.exit(0), AppStatusError, "called sys.exit"),
        (lambda: sys.exit(3), AppStatusError, "code 3"),
        (lambda: os._exit(0), AppStatusError, "ended before the function returned"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), AppStatusError, "SIGKILL"),
    ]
    calls = (call(runner, function) for function, *_ in cases)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    for error, (function, kind, text) in zip(errors, cases, strict=True):
        assert type(error) is kind
        assert text in "".join(traceback.format_exception_only(error))
        assert kind is not FunctionError or f"in {function.__name__}" in str(error.__cause__)


async def test_another_version_of_python_is_named(runner):
    app = function_app(print)
    given, here = app.inputs["call"], "cpython {}.{}".format(*sys.version_info)
    content = given.content.replace(here.encode(), b"cpython 3.99", 1)
    app.inputs["call"] = dataclasses.replace(given, content=content)
    with pytest.raises(AppStatusError, match=f"pickled by cpython 3.99, and the job runs {here}"):
        await runner.result(await runner.submit(app, "local"))


async def test_only_the_last_attempt_counts(runner):
    def fails_then(last):
        if os.environ["ASYNCJOBX_ATTEMPT"] == "0":
            raise ValueError("first")
        return last()

    assert await call(runner, fails_then, lambda: "second", max_retries=1) == "second"
    with pytest.raises(AppStatusError, match="code 9"):
        await call(runner, fails_then, lambda: os._exit(9), max_retries=1)

    def half_trained():
        if os.environ["ASYNCJOBX_ATTEMPT"] != "0":
            os._exit(0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.sigwait([signal.SIGUSR1])
        return "half"

    app = function_app(half_trained)
    app.time_limit, app.checkpoint = 200, Checkpoint(before=198)
    with pytest.raises(AppStatusError, match="SUCCEEDED"):
        await runner.result(await runner.submit(app, "local"))


async def test_replica_0_gives_the_value_only_if_the_app_succeeds(runner):
    def work(second):
        if os.environ["ASYNCJOBX_REPLICA_ID"] == "0":
            return "zero"
        first = Path(os.environ["ASYNCJOBX_OUTPUT_DIR"], ".asyncjobx/outcome.main.0")
        while not (first.exists() and first.read_bytes().startswith(b"value")):
            time.sleep(0.02)
        print("zero has returned")
        return second()

    assert await call(runner, work, threading.Lock, num_replicas=2) == "zero"
    with pytest.raises(ZeroDivisionError) as caught:
        await call(runner, work, lambda: 1 / 0, num_replicas=2)
    assert "in main[1] of" in str(caught.value.__cause__)

    app = function_app(work, signal.pause)
    app["main"].num_replicas = 2
    handle = await runner.submit(app, "local")
    async with runner.logs(handle, follow=True) as lines:
        while not isinstance(await anext(lines), LogLine):
            pass
    await runner.cancel(handle)
    with pytest.raises(AppStatusError) as stopped:
        await runner.result(handle)
    assert stopped.value.status.state is AppState.CANCELLED


async def test_a_time_limit_is_reported_and_not_the_exception_that_it_causes(runner):
    def slow():
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        signal.pause()

    app = function_app(slow)
    app.time_limit = 0.5
    with pytest.raises(AppStatusError) as caught:
        await runner.result(await runner.submit(app, "local"))
    assert caught.value.status.reason is Reason.TIME_LIMIT


async def test_100_mb_travel_outside_the_record(runner, read_all):
    data = os.urandom(1 << 20) * 100
    handle = await runner.submit(function_app(lambda given: given + b"!", data), "local")
    value = await runner.result(handle)
    assert (len(value), value.startswith(data)) == (len(data) + 1, True)
    folder = Path((await runner.status(handle)).output_dir)
    files = read_all(os.environ["ASYNCJOBX_HOME"])
    assert sum(len(files[path]) for path in files if folder not in path.parents) < 1 << 20
    assert await runner.delete(handle, outputs=True) is None
    assert not folder.exists()


async def test_delete_keeps_the_result(runner):
    await runner.submit(function_app(abs, -1), "local", app_id="a")
    first = await runner.wait(handle := "local:///a")
    assert await runner.delete(handle) == first.output_dir
    assert await runner.result(handle) == 1

    await runner.wait(await runner.submit(function_app(divmod, 1, 0), "local", app_id="a"))
    await runner.delete(handle)
    with pytest.raises(ZeroDivisionError):
        await runner.result(handle)
    assert await runner.result(handle, uid=first.uid) == 1

    await runner.delete(handle, outputs=True)
    with pytest.raises(UnknownAppError):
        await runner.result(handle)
    await runner.wait(await runner.submit(function_app(os._exit, 3), "local", app_id="a"))
    assert await runner.delete(handle) is None


@pytest.mark.parametrize("last, outputs", [(os._exit, False), (abs, True)])
async def test_an_earlier_run_never_stands_in_for_the_last(runner, tmp_path, last, outputs):
    first = await runner.wait(await runner.submit(function_app(abs, -1), "local", app_id="a"))
    await runner.delete(handle := first.handle)
    await runner.wait(await runner.submit(function_app(last, 3), "local", app_id="a"))
    await runner.delete(handle, outputs=outputs)
    for read in (runner.result, runner.metrics, lambda handle: runner.pull(handle, tmp_path)):
        with pytest.raises(UnknownAppError, match=f"left nothing.*{first.uid}"):
            await read(handle)
    assert await runner.result(handle, uid=first.uid) == 1


async def test_ids_reruns_and_outputs(runner, tmp_path):
    def save(text):
        Path(os.environ["ASYNCJOBX_OUTPUT_DIR"], "saved").write_text(text)
        return text, os.environ["ASYNCJOBX_UID"]

    handle = await runner.submit(function_app(save, "a"), "local", app_id="one")
    first = await runner.result(handle)
    assert await runner.submit(function_app(save, "a"), "local", app_id="one") == handle
    assert await runner.result(handle) == first
    with pytest.raises(AppExistsError):
        await runner.submit(function_app(save, "b"), "local", app_id="one")
    with pytest.raises(InvalidAppError, match="use rerun"):
        await runner.submit(await runner.describe(handle), "local")

    text, uid = await runner.result(await runner.rerun(handle))
    assert (text, uid != first[1]) == ("a", True)
    assert os.listdir(await runner.pull(handle, tmp_path / "pulled")) == ["saved"]
    assert Path(await runner.delete(handle), "saved").read_text() == "a"

    plain = await runner.submit(AppDef("plain", [Role("main", entrypoint="true")]), "local")
    with pytest.raises(UsageError, match="not made by function_app"):
        await runner.result(plain)


def test_a_process_that_the_job_spawns_finds_the_scripts_definitions(script):
    text = """
        import concurrent.futures, dataclasses, multiprocessing
        from asyncjobx.futures import Executor

        @dataclasses.dataclass
        class Point:
            x: int

        def main(point): return Point(point.x * 2)

        def job(point):
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                return pool.submit(main, point).result()

        with Executor("local") as pool:
            print(pool.submit(job, Point(2)).result() == Point(4))
    """
    assert script(text) == "True\n"


def test_a_scripts_own_modules_come_from_the_workspace_or_from_beside_it(script, tmp_path):
    (tmp_path / "project/scripts").mkdir(parents=True)
    for name in ("helper", "late"):
        (tmp_path / f"project/scripts/{name}.py").write_text("def where(): return __file__")
    (tmp_path / "loaded.py").write_text("N = 4\ndef four(): return N")
    Path("colorsys.py").write_text("raise SystemExit('the script would not import this')")
    text = """
        import functools, importlib.util, os, pickle, sys
        import asyncjobx, helper
        from asyncjobx.sync import get_runner

        spec = importlib.util.spec_from_file_location("loaded", "../loaded.py")
        spec.loader.exec_module(sys.modules.setdefault("loaded", importlib.util.module_from_spec(spec)))
        from loaded import four

        class Model: ...

        @functools.cache
        def total(n): return n and n + total(n - 1)

        def job():
            import colorsys, late
            assert total(3) == 6
            assert four() == 4 and type(pickle.loads(pickle.dumps(Model()))) is Model
            return {os.path.dirname(file) for file in (helper.where(), late.where())}

        with get_runner() as runner:
            for workspace in (None, "../project"):
                [folder] = runner.result(runner.run(asyncjobx.function_app(job), "local", None, workspace))
                print(folder == sys.path[0], os.path.basename(folder))
    """  # noqa: E501
    assert script(text, path="project/scripts/main.py") == "True scripts\nFalse scripts\n"


def test_an_edit_after_the_submit_never_reaches_the_job(script, tmp_path):
    (tmp_path / "project/pkg").mkdir(parents=True)
    (tmp_path / "project/pkg/__init__.py").write_text("from . import late")
    (tmp_path / "project/pkg/late.py").write_text("N = 1")
    (tmp_path / "project/helper.py").write_text("def f(): import pkg; return pkg.late.N  # mine")
    Path("notes.txt").touch()
    text = """
        import concurrent.futures, inspect, multiprocessing, pathlib, sys
        import asyncjobx, helper
        from asyncjobx.sync import get_runner

        def job():
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                return helper.f(), pool.submit(helper.f).result(), inspect.getsource(helper.f)[-5:-1]

        app, project = asyncjobx.function_app(job), pathlib.Path(sys.path[0])
        (project / "helper.py").write_text("def f(): return 2")
        (project / "pkg/__init__.py").write_text("1 / 0")
        (project / "pkg/late.py").unlink()
        with get_runner() as runner:
            print(*runner.result(handle := runner.run(app, "local")))
            print(runner.result(runner.rerun(handle, current_code=True))[0])
            try:  # the workspace lacks the modules, and nothing is sent beside it
                runner.result(runner.run(app, "local", None, "."))
            except RuntimeError as error:
                print(str(error).startswith(f"{project}/helper.py has changed"))
    """  # noqa: E501
    assert script(text, path="project/main.py") == "1 1 mine\n2\nTrue\n"


def test_a_job_never_runs_the_bytecode_of_an_earlier_edit(script, tmp_path):
    text = """
        import os, pathlib, py_compile
        import asyncjobx
        from asyncjobx.sync import get_runner

        def job():
            import settings
            return settings.N

        # Both edits have the same size and the same second, which is all that Python compares.
        settings = pathlib.Path(__file__).with_name("settings.py")
        settings.write_text("N = 1")
        os.utime(settings, (1e9, 1e9 + 0.1))
        os.utime(py_compile.compile(settings), (1e9, 1e9 + 0.2))
        settings.write_text("N = 2")
        os.utime(settings, (1e9, 1e9 + 0.3))
        with get_runner() as runner:
            print(runner.result(runner.run(asyncjobx.function_app(job), "local")))
    """
    assert script(text) == "2\n"


def test_a_job_has_its_own_environment_and_random_numbers(script):
    text = """
        import random
        from os import environ
        from random import randint
        from asyncjobx import function_app
        from asyncjobx.futures import Executor

        def draw(seed):
            random.seed(seed)
            return randint(0, 10**9), environ.get("ASYNCJOBX_ROLE")

        environ["TOKEN"] = "canary"
        call = function_app(draw, 1).inputs["call"]
        assert b"canary" not in call.content
        expected = [(draw(seed)[0], "main") for seed in (1, 2)]
        assert function_app(draw, 1).inputs["call"].digest == call.digest
        with Executor("local") as pool:
            assert list(pool.map(draw, [1, 2])) == expected
            assert pool.submit(random.Random(5).random).result() == random.Random(5).random()
    """
    script(text)
