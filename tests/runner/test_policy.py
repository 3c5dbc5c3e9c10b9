"""`asyncjobx_admit` on every route, with policies that are given to the Runner."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, replace

import pytest

from asyncjobx import AdmissionError, AppExistsError, AppState, Role, Runner, UsageError, sync
from asyncjobx.plugins import Provider, WorkspaceBuilder, WorkspacePlan, hookimpl, option
from asyncjobx.testing import FakeScheduler


def policy(admit, name="site", **attributes):
    return type(name, (), {"asyncjobx_admit": staticmethod(admit), **attributes})()


def refuse(request):
    raise PermissionError("not today")


def stamping():
    """No two of its edits are alike, and making one twice shows."""
    counter = itertools.count()

    def admit(request):
        stamp = str(next(counter))
        request.app.metadata["tenant"] = "a"
        request.app.roles[0].args.append(stamp)
        request.cfg["queue"] = request.cfg.get("queue", "") + f"+{stamp}"

    return policy(admit)


async def collect(stream):
    async with stream:
        return dict([result async for result in stream])


async def test_every_route_is_refused_and_other_calls_work(runner, fake, app, tmp_path):
    handle = await runner.submit(app)
    config = {"scheduler": "fake", "plugins": {"block": ["site"], "allow": ["asyncjobx-fake"]}}
    async with Runner(config, tmp_path / "home", [fake, policy(refuse)]) as guarded:
        for call in (
            guarded.submit(app),
            guarded.dryrun(app),
            guarded.submit(app, "fake@asyncjobx-fake"),
            guarded.rerun(handle),
        ):
            with pytest.raises(AdmissionError, match="refused by policy site: not today") as raised:
                await call
            assert (raised.value.policy, raised.value.message) == ("site", "not today")
        for apps in ([app, app], iter([app, app])):
            results = await collect(guarded.map(apps, id_prefix="s"))
            assert [type(result) for result in results.values()] == [AdmissionError] * 2
        assert [status.handle for status in await guarded.list()] == [handle]
        await guarded.cancel(handle)
    assert fake.calls["start"] == 1


def test_the_blocking_runner_is_refused(fake, app):
    with sync.get_runner(plugins=[fake, policy(refuse)]) as runner, pytest.raises(AdmissionError):
        runner.run(app, "fake")


async def cancels_itself(request):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("admit", "message"),
    [
        (lambda request: {}["team"], "KeyError: 'team'"),
        (lambda request: next(iter(())), "StopIteration"),
        (lambda request: exit(0), "SystemExit"),
        (cancels_itself, "CancelledError"),
        (lambda request: cancels_itself(request), "CancelledError"),
        (lambda request: False, "returned False"),
        (lambda request: request.cfg.update(qeue="x"), "invalid: .*did you mean 'queue'"),
        (lambda request: request.app.metadata.update(n=1), "invalid: metadata.n"),
        (lambda request: setattr(request, "scheduler", "local"), "only `app` and `cfg`"),
    ],
)
async def test_a_faulty_policy_submits_nothing(new_runner, fake, app, admit, message):
    async with new_runner(plugins=[policy(admit)]) as runner:
        with pytest.raises(AdmissionError, match=message):
            await runner.submit(app)
    assert not fake.calls["submit"]


async def test_policies_run_in_order_and_see_all_set_options(new_runner, fake, app):
    seen = []

    def named(name, **attributes):
        async def admit(request):
            seen.append((name, request.location, dict(request.cfg)))
            request.cfg["cluster"] = name
            request.cfg.pop("queue", None)

        return policy(admit, name, **attributes)

    plugins = [named("a", priority=1), named("b", distribution="z"), named("c")]
    async with new_runner(plugins=plugins, schedulers={"fake": {"queue": "q"}}) as runner:
        assert await runner.submit(app, cfg="CLUSTER=mine", app_id="x") == "fake://a/x"
    assert seen == [
        ("c", "mine", {"queue": "q", "cluster": "mine"}),
        ("b", "c", {"cluster": "c"}),
        ("a", "b", {"cluster": "b"}),
    ]
    assert fake["x"].request["queue"] is None


async def test_a_policy_may_set_a_required_option(new_runner, fake, app):
    @dataclass(frozen=True)
    class Options:
        queue: str = option(help="Required")

    fake._scheduler.Options = Options
    fake._scheduler.locate = classmethod(lambda cls, options: "")
    async with new_runner(plugins=[policy(lambda r: r.cfg.update(queue="q"))]) as runner:
        assert (await runner.dryrun(app)).request["queue"] == "q"
    async with new_runner(plugins=[policy(lambda r: None)]) as runner:
        with pytest.raises(UsageError, match="queue is required"):
            await runner.dryrun(app)


async def test_a_blocking_policy_stalls_no_other_call(new_runner, app, until):
    gate, waiting = threading.Event(), []

    def block(request):
        waiting.append(request)
        assert gate.wait(60)

    async with new_runner(plugins=[policy(block)]) as runner:
        submits = asyncio.gather(*(runner.submit(app) for _ in range(33)))  # more than asyncio's
        try:
            await until(lambda: len(waiting) == 33)
            assert await runner.handles() == []
        finally:
            gate.set()
        assert len(set(await submits)) == 33


@pytest.mark.filterwarnings("ignore:the code of .* was not recorded")
async def test_edits_are_made_once_and_do_not_make_another_submit(new_runner, runner, fake, app):
    async with new_runner(plugins=[stamping()]) as guarded:
        handle = await guarded.schedule(await guarded.dryrun(app, app_id="a"))
        assert (await guarded.status(handle)).metadata == {"tenant": "a"}
        assert (await guarded.describe(handle)).roles[0].args == ["train.py", "0"]
        assert await guarded.submit(app, app_id="a") == await runner.submit(app, app_id="a")
        with pytest.raises(AppExistsError):
            await guarded.submit(replace(app, name="other"), app_id="a")
        again = await guarded.rerun(await guarded.rerun(handle))
    assert fake[again].submission.app.roles[0].args == ["train.py", "4"]
    assert (fake[handle].request["queue"], fake[again].request["queue"]) == ("+0", "+4")
    assert (app.metadata, app.roles[0].args, fake.calls["start"]) == ({}, ["train.py"], 3)


class ImageBuilder(WorkspaceBuilder):
    @staticmethod
    @hookimpl
    def asyncjobx_workspaces():
        return [Provider("image", ImageBuilder)]

    async def plan(self, role):
        return WorkspacePlan(digest=role.image, image=f"built-{role.image}")

    async def build(self, plan, progress): ...


async def test_an_edited_base_image_is_the_same_submit(new_runner, fake, app, tmp_path):
    def mirror(request):
        request.app.roles[0].image = f"mirror-{request.app.roles[0].image}"

    app.roles[0].image = "base"
    arguments = {"cfg": "workspace_type=image", "app_id": "a", "workspace": tmp_path}
    async with new_runner(plugins=[ImageBuilder, policy(mirror)]) as runner:
        handle = await runner.submit(app, **arguments)
        again = await runner.rerun(handle, current_code=True)
    async with new_runner(plugins=[ImageBuilder]) as runner:
        assert await runner.submit(app, **arguments) == handle
    assert {fake[h].submission.app.roles[0].image for h in (handle, again)} == {"built-mirror-base"}


async def test_a_sweep_resumes_after_its_workspace_changed(new_runner, fake, app, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text("1")
    async with new_runner(plugins=[stamping()]) as runner:
        await collect(runner.map([app], id_prefix="s", workspace=code, wait=False))
        (code / "train.py").write_text("22")
        with pytest.warns(match="not run again"):
            again = await collect(runner.map([app], id_prefix="s", workspace=code, wait=False))
    assert (again[0].handle, fake.calls["start"]) == ("fake:///s-0", 1)


class Pushy(Role):
    def pre_proc(self, scheduler, plan):
        plan.request["queue"] = "vip"
        return plan


async def test_an_edited_request_needs_every_policys_consent(new_runner, fake, app):
    lenient = policy(lambda request: None, "lenient", allow_edited_plans=True)
    async with new_runner(plugins=[lenient, policy(lambda request: None)]) as runner:
        plan = await runner.dryrun(app)
        plan.request["queue"] = "vip"
        for call in (
            runner.schedule(plan),
            runner.submit(replace(app, roles=[Pushy("r", entrypoint="x")])),
            runner.submit(replace(app, metadata={"fake": {"gpus": 64}})),
        ):
            with pytest.raises(AdmissionError, match=r"policy site: .*allow_edited_plans"):
                await call
    assert not fake.calls["submit"]


async def test_only_the_callers_edits_count(new_runner, fake, app):
    class Opaque:  # it has no `==`, and no pickle
        def __init__(self):
            self.callback = lambda: None

    def admit(request):
        if not request.app.metadata.pop("fake", None):
            request.app.metadata["fake"] = {"site": 1}

    fake._scheduler.plan = lambda self, submission: Opaque()
    async with new_runner(plugins=[policy(admit)]) as runner:
        assert (await runner.dryrun(app)).app.metadata == {"fake": {"site": 1}}
        assert (await runner.dryrun(replace(app, metadata={"fake": {"x": 1}}))).app.metadata == {}


async def test_an_edited_plan_is_checked_again(new_runner, fake, app, tmp_path):
    calls = []

    def admit(request):
        calls.append(request.plan)
        if request.plan and request.plan.request["queue"] == "vip":
            raise PermissionError("not that queue")
        if request.app.roles[0].num_replicas > 1:
            raise PermissionError("too large")
        request.app.metadata["tenant"] = "a"
        request.app.roles[0].args.append("once")

    async with new_runner(plugins=[policy(admit, allow_edited_plans=True)]) as runner:
        await runner.schedule(plan := await runner.dryrun(app))
        assert calls == [None]
        await runner.schedule(plan)
        assert calls == [None, None]

        plan = await runner.dryrun(app)
        with pytest.raises(AdmissionError, match="not that queue"):
            await runner.schedule(replace(plan, request={"queue": "vip"}))
        plan.app.roles[0].num_replicas = 2
        with pytest.raises(AdmissionError, match="too large"):
            await runner.schedule(plan)
        with pytest.raises(AdmissionError, match="not that queue"):
            await runner.submit(replace(app, roles=[Pushy("r", entrypoint="x")]))
        assert fake.calls["start"] == 1

        plan = await runner.dryrun(app)
        plan.request["queue"] = "slow"
        del plan.app.metadata["tenant"]
        job = fake[await runner.schedule(plan)]
        plan.request["queue"] = "vip"
        assert (job.request["queue"], job.submission.app.metadata) == ("slow", {"tenant": "a"})
        assert job.submission.app.roles[0].args == ["train.py", "once"]


async def test_a_policy_sees_what_an_overlay_file_holds(new_runner, app, tmp_path):
    def admit(request):
        raise PermissionError(request.app.metadata["fake"])

    (tmp_path / "overlay.yaml").write_text("privileged: true")
    app.metadata["fake"] = str(tmp_path / "overlay.yaml")
    async with new_runner(plugins=[policy(admit)]) as runner:
        with pytest.raises(AdmissionError, match="'privileged': True"):
            await runner.dryrun(app)


def by_name(request):
    if request.app.name == "bad":
        raise PermissionError("bad")
    request.cfg["cluster"] = request.app.name


@pytest.mark.filterwarnings("ignore:the code of .* was not recorded")
async def test_a_sweep_is_kept_where_the_policy_sends_it(new_runner, fake, app):
    apps = [replace(app, name=name) for name in ("bad", "east", "east", "west")]
    async with new_runner(plugins=[policy(by_name)]) as runner:
        for _ in range(2):
            results = await collect(runner.map(apps, id_prefix="s", wait=False))
            assert isinstance(results[0], AdmissionError)
            assert [results[key].handle for key in (1, 2)] == ["fake://east/s-1", "fake://east/s-2"]
            assert "one location" in str(results[3])
        assert [*await runner.trials("s")] == [f"fake://east/s-{key}" for key in range(4)]
        assert (await runner.status(await runner.rerun("fake://east/s-1"))).name == "east"
    assert fake.calls["start"] == 3


async def test_a_batch_holds_only_apps_that_go_to_its_location(app):
    fake, batches = FakeScheduler(on_submit=lambda job: job.finish(), max_batch=8), []

    async def submit_batch(self, batch):
        batches.append([submission.app.name for submission, _ in batch])
        return [await self.submit(*pair) for pair in batch]

    fake._scheduler.submit_batch = submit_batch
    apps = [replace(app, name=name) for name in ("east", "bad", "west", "east")]
    async with Runner({}, plugins=[fake, policy(by_name)]) as runner:
        results = await collect(runner.map(apps, "fake"))
    assert batches == [["east", "east"]]
    assert (results[2].state, results[2].handle[:12]) == (AppState.SUCCEEDED, "fake://west/")


async def test_unsubmitted_trials_have_the_policys_metadata(new_runner, fake, app, until):
    calls = []

    def admit(request):
        calls.append(request.app.name)
        if request.app.name == "bad":
            raise PermissionError("bad")
        request.app.metadata["tenant"] = request.app.name

    apps = [replace(app, name=name) for name in ("a", "b", "bad", "a")]
    async with new_runner(plugins=[policy(admit)]) as runner:
        async with runner.map(apps, id_prefix="s", limit=1) as results:
            await until(lambda: fake.calls["start"])
            assert sorted(calls) == ["a", "a", "b", "bad"]
            chosen = await runner.list(metadata={"tenant": "a"})
            assert {status.handle for status in chosen} == {"fake:///s-0", "fake:///s-3"}
            await runner.cancel("fake:///s-0")
            await anext(results)
            await until(lambda: fake.calls["start"] == 2)
        assert calls.count("b") == 2  # a trial that had to wait is admitted when it is submitted
