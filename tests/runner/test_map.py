import asyncio
import itertools

import pytest

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    BackendRefusedError,
    InvalidAppError,
    InvalidHandleError,
    PlanWarning,
    Role,
    Runner,
    UsageError,
)
from asyncjobx.home.sweeps import Sweeps
from asyncjobx.testing import FakeScheduler


async def results(runner, apps, **arguments):
    async with runner.map(apps, **arguments) as stream:
        return {key: getattr(result, "state", type(result)) async for key, result in stream}


async def test_at_most_limit_are_unfinished(runner, fake, app):
    unfinished = []

    def finish_soon(job):
        unfinished.append(sum(other.state is AppState.PENDING for other in fake.jobs.values()))
        asyncio.get_running_loop().call_later(0.002, job.finish)

    fake.on_submit = finish_soon
    assert await results(runner, [app] * 20, limit=3) == dict.fromkeys(
        range(20), AppState.SUCCEEDED
    )
    assert max(unfinished) <= 3


async def test_one_failure_does_not_end_it(runner, fake, app):
    fake.on_submit = lambda job: job.finish()
    fake.refuse_submits(1)
    apps = {"refused": app, "bad": AppDef("x"), "no id": app, "good": app}
    assert await results(runner, apps, limit=1, id_prefix="s") == {
        "refused": BackendRefusedError,
        "bad": InvalidAppError,
        "no id": InvalidHandleError,
        "good": AppState.SUCCEEDED,
    }


async def test_a_second_call_picks_up(new_runner, fake, app):
    async with (
        new_runner() as runner,
        runner.map(itertools.repeat(app), limit=4, id_prefix="s") as stream,
    ):
        fake.on_submit = lambda job: job.submission.app_id < "s-3" and job.finish()
        for _ in range(3):
            await anext(stream)
    for job in fake.jobs.values():
        job.finish()
    fake.on_submit = lambda job: job.finish()
    async with new_runner() as runner:
        assert len(await results(runner, [app] * 10, id_prefix="s")) == 10
    assert fake.calls["start"] == 10


async def test_rerun_failed_keeps_the_old_records(runner, fake, app):
    apps = {"ok": app, "bad": app}
    fake.on_submit = lambda job: job.finish(job.submission.app_id in ("s-bad", "s-bad-rerun1"))
    for rerun, state, jobs in [
        (True, AppState.FAILED, 2),
        (False, AppState.FAILED, 2),
        (True, AppState.FAILED, 3),
        (False, AppState.FAILED, 3),
        (True, AppState.SUCCEEDED, 4),
        (False, AppState.SUCCEEDED, 4),
    ]:
        states = await results(runner, apps, id_prefix="s", rerun_failed=rerun)
        assert (states, len(fake.jobs)) == ({"ok": AppState.SUCCEEDED, "bad": state}, jobs)
    assert len(await runner.list(state="FAILED")) == 2


async def test_without_waiting(runner, app):
    assert await results(runner, [app] * 2, wait=False) == dict.fromkeys([0, 1], AppState.PENDING)


async def test_the_iterables_error_comes_after_the_results(runner, fake, app):
    def apps():
        yield app
        raise KeyError

    fake.on_submit = lambda job: job.finish()
    async with runner.map(apps()) as stream:
        assert (await anext(stream))[0] == 0
        with pytest.raises(KeyError):
            await anext(stream)


async def test_all_trials_get_the_code_as_it_was_at_first(runner, fake, app, tmp_path):
    (script := tmp_path / "code" / "train.py").parent.mkdir()
    script.write_text("first")
    fake.on_submit = lambda job: (script.write_text("edited"), job.finish())
    await results(runner, [app] * 3, limit=1, workspace=script.parent)
    [folder] = {job.submission.app.roles[0].workspace.directory for job in fake.jobs.values()}
    assert (tmp_path / folder / "train.py").read_text() == "first"


async def test_a_generator_may_reuse_one_app(runner, fake, app):
    def trials():
        for number in range(4):
            app.roles[0].args = [str(number)]
            yield app

    await results(runner, trials(), id_prefix="p", wait=False)
    assert [fake[f"p-{n}"].submission.app.roles[0].args for n in "0123"] == [[n] for n in "0123"]


async def test_what_is_no_set_of_apps_is_refused(runner, app):
    for apps in (app, None, {1: app, "1": app}):
        with pytest.raises(UsageError):
            runner.map(apps, id_prefix="p")


async def test_it_resumes_after_the_workspace_has_changed(runner, fake, app, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text("bug")
    sweep = {"id_prefix": "p", "workspace": folder, "rerun_failed": True}
    fake.on_submit = lambda job: job.finish(int(job.submission.app_id == "p-1"))
    await results(runner, [app] * 3, **sweep)
    (folder / "train.py").write_text("fixed")
    other = AppDef("other", app.roles)
    with pytest.warns(PlanWarning, match="p-0 was submitted with other workspace files"):
        outcomes = await results(runner, [app, app, other, app], **sweep)
    assert outcomes == {**dict.fromkeys(range(4), AppState.SUCCEEDED), 2: AppExistsError}
    assert sorted(fake.jobs) == ["p-0", "p-1", "p-1-rerun1", "p-2", "p-3"]


async def test_others_wait_for_trials_that_are_yet_to_be_submitted(tmp_path):
    fake = FakeScheduler(poll_interval=0.01, max_poll_interval=0.01)
    apps = {key: AppDef("trial", [Role("main", entrypoint=key)]) for key in "abc"}
    launcher, other = (Runner(home=tmp_path / "home", plugins=[fake]) for _ in range(2))
    async with launcher, other, launcher.map(apps, "fake", limit=1, id_prefix="w") as results:
        first, second, third = await other.trials("w")
        assert (await other.status(third)).state is AppState.UNSUBMITTED
        waiting = asyncio.create_task(other.wait(third))
        await other.cancel(second)
        fake.on_submit = lambda job: (job.write("hello\n"), job.finish())
        async with other.logs(third, follow=True, last=0) as lines:  # no line exists yet
            cursor = lines.cursor
            if "w-a" in fake.jobs:
                fake[first].finish()
            assert [line.text async for line in lines] == ["hello"]
        async with other.logs(third, cursor=cursor) as lines:
            assert [line.text async for line in lines] == ["hello"]
        ended = {key: status.state.name async for key, status in results}
        assert (await waiting).state is AppState.SUCCEEDED
    assert ended == {"a": "SUCCEEDED", "b": "CANCELLED", "c": "SUCCEEDED"}
    assert list(fake.jobs) == ["w-a", "w-c"]


async def test_a_resume_counts_running_trials_towards_its_limit(tmp_path):
    fake = FakeScheduler()
    apps = {key: AppDef("trial", [Role("main", entrypoint=key)]) for key in ("new", "old")}
    async with Runner(home=tmp_path / "home", plugins=[fake]) as runner:
        await results(runner, {"old": apps["old"]}, scheduler="fake", id_prefix="w", wait=False)
        fake.on_submit = lambda job: job.finish(fake["w-old"].state is not AppState.SUCCEEDED)
        resume = results(runner, apps, scheduler="fake", id_prefix="w", limit=1)
        resuming, submits = asyncio.create_task(resume), fake.calls["submit"]
        while fake.calls["submit"] == submits:
            await asyncio.sleep(0.001)
        fake["w-old"].finish()
        assert set((await resuming).values()) == {AppState.SUCCEEDED}


async def test_a_batch_shares_its_first_poll_and_its_reads_of_the_sweep(tmp_path, app, monkeypatch):
    fake, reads, read = FakeScheduler(max_batch=1000), [], Sweeps.read
    monkeypatch.setattr(Sweeps, "read", lambda *given: reads.append(1) or read(*given))

    async def submit_batch(self, batch):
        uids = [await self.submit(*pair) for pair in batch]
        fake.calls["poll"] = 0
        return uids

    fake._scheduler.submit_batch = submit_batch
    async with Runner(home=tmp_path / "home", plugins=[fake]) as runner:
        # The home records 200 at a time, so the last trial is accepted well after the first.
        states = await results(runner, [app] * 201, scheduler="fake", id_prefix="w", wait=False)
    assert states == dict.fromkeys(range(201), AppState.PENDING)
    assert fake.calls["poll"] == 1
    assert len(reads) < 100
