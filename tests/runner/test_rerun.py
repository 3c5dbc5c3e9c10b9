import contextlib
from dataclasses import dataclass

import pytest

from asyncjobx import AppDef, AppState, AppStatus, PlanWarning, Role, UsageError, WorkspaceError
from asyncjobx.plugins import Capabilities, Provider, Scheduler, hookimpl, option


@dataclass(frozen=True)
class Options:
    queue: str = option("default", help="")
    account: str | None = option(None, help="")
    token: str | None = option(None, help="", secret=True)


@pytest.fixture
def jobs():
    return {}


@pytest.fixture
def plain(jobs):
    """A scheduler that knows nothing of sources."""

    class Plain(Scheduler):
        capabilities = Capabilities(in_place=True)

        def plan(self, submission):
            return None

        async def submit(self, submission, request):
            jobs[submission.app_id] = submission.options

        async def poll(self, app_ids):
            return {app_id: AppStatus(AppState.RUNNING) for app_id in app_ids if app_id in jobs}

        async def list(self):
            return await self.poll(jobs)

        async def cancel(self, app_id):
            pass

        async def describe(self, app_id):
            return AppDef("other", [Role("main", entrypoint="true")])

    class Plugin:
        @hookimpl
        def asyncjobx_schedulers(self):
            return [Provider("plain", Plain)]

    Plain.Options = Options
    return Plugin()


async def test_a_rerun_keeps_the_options_whatever_is_configured_now(
    new_runner, plain, jobs, app, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("1")
    then = {"plain": {"queue": "old"}}
    async with new_runner(plugins=[plain], schedulers=then) as runner:
        handle = await runner.submit(app, "plain", {"token": "canary"})
        first = await runner.status(handle)
    assert first.options == {"queue": "old"}
    assert first.source.version
    assert not any("canary" in path.read_text() for path in tmp_path.glob("home/**/*.jsonl"))

    now = {"plain": {"queue": "new", "account": "new", "token": "renewed"}}
    async with new_runner(plugins=[plain], schedulers=now) as runner:
        seen = [await runner.status(handle), *await runner.list(), *await runner.list("plain")]
        assert [(s.source, s.options) for s in seen] == [(first.source, first.options)] * 3
        await runner.rerun(handle, app_id="same")
        await runner.rerun(handle, "Queue=other", app_id="moved")
        assert jobs["same"] == Options(queue="old", token="renewed")
        assert jobs["moved"] == Options(queue="other", token="renewed")
        (tmp_path / "train.py").write_text("2")
        with pytest.raises(WorkspaceError, match="has changed since"):
            await runner.rerun(handle)
        monkeypatch.chdir(tmp_path / "home")
        with pytest.raises(UsageError, match="from that folder"):
            await runner.rerun(handle, current_code=True)
    assert len(jobs) == 3


async def test_a_run_with_no_record_of_its_code_needs_current_code(new_runner, plain, jobs):
    jobs["foreign"] = None
    async with new_runner(plugins=[plain]) as runner:
        assert (await runner.status("plain:///foreign")).source is None
        with pytest.raises(UsageError, match="no record of the code"):
            await runner.rerun("plain:///foreign")
        with pytest.warns(PlanWarning, match="today's are used"):
            await runner.rerun("plain:///foreign", app_id="again", current_code=True)
    assert "again" in jobs


@pytest.mark.filterwarnings("error::asyncjobx.PlanWarning")
@pytest.mark.parametrize(
    "image, program, warning",
    [
        ("trainer:latest", "python", "image trainer:latest may have changed"),
        (None, "python", "files that are on the backend now"),
        ("trainer@sha256:0a1b", "python", None),
        (None, "sleep", None),
    ],
)
async def test_a_rerun_says_what_it_cannot_check(runner, image, program, warning):
    handle = await runner.submit(AppDef("a", [Role("main", image, entrypoint=program)]))
    with pytest.warns(PlanWarning, match=warning) if warning else contextlib.nullcontext():
        await runner.rerun(handle)
    await runner.rerun(handle, current_code=True)
