"""The part of `SchedulerConformance` on runs, outputs and secrets."""

from __future__ import annotations

import asyncio
import contextlib
import json
from pathlib import Path

import pytest

from asyncjobx import AppState, Secret, UnknownAppError, UnsupportedError
from asyncjobx.gang import ERROR_FILE_ENV
from asyncjobx.plugins import LogRequest
from asyncjobx.runner.outputs.storage import RunOutputs
from asyncjobx.runner.runner import engine_of
from asyncjobx.testing.subject import Bench, new_id

_LONG = "echo started; sleep 900"
_OUT = '"$ASYNCJOBX_OUTPUT_DIR"'


class SafetyChecks:
    """Each is skipped where the scheduler's capabilities do not claim what it checks."""

    # One id is one run.

    async def test_a_waiter_stays_with_its_run(self, bench: Bench) -> None:
        _require_reusable_ids(bench)
        app_id = new_id()
        handle = await bench.submit(bench.app(_LONG), app_id=app_id)
        await bench.until_line(handle, "started")
        first = await bench.runner.status(handle)
        waiting = asyncio.create_task(
            bench.runner.wait(handle, bench.subject.timeout, uid=first.uid)
        )
        async with bench.deadline(), bench.stranger() as other:
            await other.delete(handle)
            await bench.submit(bench.app("echo second life"), other, app_id=app_id)
            second = await bench.wait(handle, other)
        assert first.uid
        assert second.uid not in (None, first.uid)
        ended = await waiting
        assert (ended.state, ended.uid) == (AppState.CANCELLED, first.uid)
        assert (await bench.runner.status(handle)).uid == second.uid
        with contextlib.suppress(UnsupportedError):  # where the backend keeps no definition
            assert (await bench.runner.describe(handle)).roles[0].args[1] == "echo second life"

    async def test_a_late_call_leaves_the_next_run_alone(self, bench: Bench) -> None:
        _require_reusable_ids(bench)
        app_id = new_id()
        old = (await bench.run(bench.app("echo first life"), app_id=app_id)).status
        backend, _ = await (await engine_of(bench.runner)).router.route(old.handle)
        sources = await backend.scheduler.log_sources(app_id, old)
        async with bench.deadline(), bench.new_runner() as other:
            await other.delete(old.handle)
            await bench.submit(bench.app(_LONG), other, app_id=app_id)
            await bench.until_line(old.handle, "started", other)

        async with bench.deadline():
            # As if the id had changed hands between the Runner's last poll and each call.
            await backend.scheduler.cancel(app_id, old.uid)
            await backend.scheduler.delete(app_id, old.uid)
            await backend.scheduler.delete(app_id, None)
            for source in sources:
                request = LogRequest(app_id=app_id, source=source, uid=old.uid)
                with contextlib.suppress(UnknownAppError):
                    assert "started" not in repr([i async for i in backend.scheduler.logs(request)])
            assert (await bench.runner.wait(old.handle, uid=old.uid)).state is AppState.SUCCEEDED
            await bench.runner.delete(old.handle, uid=old.uid)
        new = await bench.until(old.handle, lambda status: status.state >= AppState.RUNNING)
        assert (new.state, new.uid != old.uid) == (AppState.RUNNING, True)
        assert old.handle in await bench.runner.handles()

    async def test_a_run_has_one_uid_for_everyone(self, bench: Bench) -> None:
        if not bench.capabilities.uids:
            pytest.skip("the scheduler has no uids")
        app, app_id = bench.app("echo uid $ASYNCJOBX_UID"), new_id()
        outcome = await bench.run(app, app_id=app_id)
        handle, subject = outcome.status.handle, bench.subject
        assert outcome.said("uid") == [outcome.status.uid]
        async with bench.stranger() as stranger:
            await bench.submit(app, stranger, app_id=app_id)
            listed = await stranger.list(subject.scheduler, subject.cfg)
            statuses = [await stranger.status(handle), *await stranger.list(), *listed]
        assert {s.uid for s in statuses if s.handle == handle} == {outcome.status.uid}

    async def test_after_outlasts_the_deletion_of_a_success(self, bench: Bench) -> None:
        first = await bench.submit(bench.app("sleep 2"))
        await bench.require(bench.app("true"), after=[first])
        async with bench.new_runner() as other:
            second = await bench.submit(bench.app("true"), other, after=[first])
        assert (await bench.wait(first)).state is AppState.SUCCEEDED
        async with bench.deadline():
            await bench.runner.delete(first)
        status = await bench.wait(second)
        assert status.state is AppState.SUCCEEDED, status.msg

    # Results are kept.

    async def test_outputs_outlast_delete(self, bench: Bench, tmp_path: Path) -> None:
        _require_outputs(bench)
        script = f"mkdir {_OUT}/'a b' && printf 'x\\0y' > {_OUT}/'a b'/last.pt && : > {_OUT}/empty"
        app_id, runner = new_id(), bench.runner
        outcome = await bench.run(bench.app(f"{script} && echo dir {_OUT}"), app_id=app_id)
        handle, expected = outcome.status.handle, {"a b/last.pt": b"x\0y", "empty": b""}
        assert outcome.said("dir") == [outcome.status.output_dir]
        async with bench.deadline():
            async with bench.stranger() as stranger:
                assert _files(await stranger.pull(handle, tmp_path / "1")) == expected
            assert await runner.delete(handle)
            assert _files(await runner.pull(handle, tmp_path / "2")) == expected
            if bench.subject.frees_ids:
                await bench.run(bench.app("true"), app_id=app_id)
                assert _files(await runner.pull(handle, tmp_path / "3")) == {}
                assert await runner.delete(handle) is None
            backend, _ = await (await engine_of(runner)).router.route(handle)
            storage = await RunOutputs.latest(backend, app_id, outcome.status.uid)
            assert await runner.delete(handle, outputs=True) is None
            assert not await storage.list()

    async def test_attempts_share_the_output_folder(self, bench: Bench, tmp_path: Path) -> None:
        _require_outputs(bench)
        script = f"echo $ASYNCJOBX_ATTEMPT >> {_OUT}/log; [ $ASYNCJOBX_ATTEMPT = 1 ] || exit 1"
        app = bench.app(f"{script}; {_LONG}", max_retries=1)
        await bench.require(app)
        handle = await bench.submit(app)
        await bench.until_line(handle, "started")
        async with bench.deadline():
            assert _files(await bench.runner.pull(handle, tmp_path)) == {"log": b"0\n1\n"}

    async def test_a_changed_workspace_is_an_output(self, bench: Bench, tmp_path: Path) -> None:
        if bench.capabilities.outputs != "own" or not bench.capabilities.workspace:
            pytest.skip("the scheduler does not keep a copy of the workspace")
        (project := tmp_path / "project").mkdir()
        for name in ("same", "edited"):
            (project / name).write_text("old\n")
        script = (
            "echo was $(cat edited) $(ls out); mkdir out; echo 1 >out/last.pt; echo new >edited"
        )
        for attempt in ("first", "second"):  # of the same code, which must be as it was
            outcome = await bench.run(bench.app(script), workspace=project)
            assert outcome.said("was") == ["old"]
            async with bench.deadline():
                if attempt == "second":
                    assert await bench.runner.delete(outcome.status.handle)
                pulled = await bench.runner.pull(outcome.status.handle, tmp_path)
            assert _files(pulled) == {"out/last.pt": b"1\n", "edited": b"new\n"}
        await bench.runner.delete(outcome.status.handle, outputs=True)

    async def test_python_is_led_to_the_copy(
        self, bench: Bench, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
    ) -> None:
        if not bench.capabilities.outputs or bench.capabilities.workspace != "dir":
            pytest.skip("the scheduler has no outputs, or its workspace is no folder")
        project, site = tmp_path / "it's a project", tmp_path / "venv/lib/python3/site-packages"
        for folder in (project / "listed", project / "editable", site):
            folder.mkdir(parents=True)
            (folder / "module.txt").touch()
        (site / "project.pth").write_text(f"{project}/editable\n")
        monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
        script = 'echo "in $PWD"; echo "path $PYTHONPATH"'
        app = bench.app(script, env={"PYTHONPATH": f"/first:{project}/listed:/last"})
        outcome = await bench.run(app, workspace=project)
        (copy,) = outcome.said("in")
        expected = f"/first:{copy}/listed:{project}/listed:/last:{copy}/editable"
        assert outcome.said("path") == [expected]

    async def test_opening_dev_stderr_loses_no_line(self, bench: Bench) -> None:
        script = "echo e one >&2; echo e two > /dev/stderr; echo e three >&2"
        outcome = await bench.run(
            bench.app(f"{script}; echo o 1; echo o 2 > /dev/stdout; echo o 3")
        )
        assert (outcome.said("e"), outcome.said("o")) == (["one", "two", "three"], ["1", "2", "3"])

    # Secrets stay secret.

    async def test_a_secret_reaches_the_job_alone(
        self, bench: Bench, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
    ) -> None:
        canary = new_id()
        value = f'{canary} it\'s "$HOME" ${{app_id}} `id` \\ é\nmore'
        monkeypatch.setenv("CONFORMANCE_SECRET", value)
        (tmp_path / "token").write_text(f"{canary}\n")
        show = 'echo got x$(printf %s "$A,$B" | od -An -v -tx1 | tr -d " \n")'
        env = {
            "A": Secret.from_env("CONFORMANCE_SECRET"),
            "B": Secret.from_file(tmp_path / "token"),
        }
        # Where it can, the first attempt fails: a retry needs the secret too.
        retries = int(bool(bench.capabilities.retry_policies))
        script = f"[ $ASYNCJOBX_ATTEMPT = {retries} ] || exit 1; {show}; {_LONG}"
        app, subject = bench.app(script, env=env, max_retries=retries), bench.subject
        await bench.require(app, warned=True)
        plan = await bench.runner.dryrun(app, subject.scheduler, subject.cfg)
        async with bench.deadline():
            handle = await bench.runner.schedule(plan)
        monkeypatch.delenv("CONFORMANCE_SECRET")
        await bench.until_line(handle, "started")

        async def shown() -> dict[str, str]:
            async with bench.stranger() as stranger:
                listed = await stranger.list(subject.scheduler, subject.cfg)
            return {
                "the plan": f"{plan!r} {plan.request}",
                "statuses": repr(listed),
                "the backend": await subject.dump() if subject.dump else "",
                **await asyncio.to_thread(_home_and_processes, bench.home),
            }

        assert [place for place, text in (await shown()).items() if canary in text] == []
        await bench.runner.cancel(handle)
        outcome = await bench.outcome(handle)
        assert [place for place, text in (await shown()).items() if canary in text] == []
        assert [bytes.fromhex(x[1:]).decode() for x in outcome.said("got")] == [f"{value},{canary}"]
        assert await bench.runner.describe(handle) == app

    async def test_no_status_has_a_secret_that_the_job_printed(
        self, bench: Bench, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        canary = new_id()
        value = f'"\u00e9\\ {canary}\nmore {canary}'
        monkeypatch.setenv("CONFORMANCE_SECRET", value)
        env = {"A": Secret.from_env("CONFORMANCE_SECRET")}
        report = json.dumps({"message": f"HTTPError: {value}"}).replace(canary, "%s")
        scripts = [
            'printf "HTTPError: %s\\n" "$A" >&2',
            # The end of stderr begins within the value.
            'printf "%s%03990d" "$A" 0 >&2',
            f'printf "$1" "${{A##* }}" "${{A##* }}" >"${{{ERROR_FILE_ENV}:-/dev/null}}"',
        ]
        apps = [bench.app(f"{s}; exit 1", report.replace("\\", "\\\\"), env=env) for s in scripts]
        await bench.require(apps[0], warned=True)
        handles = await asyncio.gather(*map(bench.submit, apps))
        for status in [await bench.wait(handle) for handle in handles]:
            assert status.state is AppState.FAILED
            errors = [each.structured_error_msg for role in status.roles for each in role.replicas]
            assert canary[-8:] not in f"{status.msg} {status.structured_error_msg} {errors}"


def _require_reusable_ids(bench: Bench) -> None:
    if not (bench.capabilities.uids and bench.subject.frees_ids):
        pytest.skip("the scheduler has no uids, or never frees an id")


def _require_outputs(bench: Bench) -> None:
    if not bench.has_outputs:
        pytest.skip("the scheduler keeps no outputs, or the subject has no output_url")


def _files(folder: Path) -> dict[str, bytes]:
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _home_and_processes(home: Path) -> dict[str, str]:
    texts = {}
    for path in [*home.rglob("*"), *Path("/proc").glob("[0-9]*/cmdline")]:
        with contextlib.suppress(OSError):
            if path.is_file():
                texts[str(path)] = path.read_text(errors="replace")
    return texts
