"""`--metadata`, and `-s` on commands that choose apps."""

import asyncio
import dataclasses
from datetime import timedelta

import pytest

from asyncjobx import AppDef, AppState, Role, Runner


@pytest.fixture
def tenants(cli, fake):
    for app_id in ("a1", "a2", "b1"):
        flags = ["-s", "fake", "--workspace=", "--id", app_id, "--metadata", f"team={app_id[0]}"]
        assert cli("run", *flags, "--", "true").code == 0
    return fake


@pytest.fixture
def empty_home(tenants, monkeypatch, tmp_path):
    monkeypatch.setenv("ASYNCJOBX_HOME", str(tmp_path / "empty"))


def ids(result):
    return [row["handle"].rpartition("/")[2] for row in result.objects]


def cancelled(fake):
    return [app_id for app_id, job in fake.jobs.items() if job.state is AppState.CANCELLED]


def test_run_and_sweep_set_it_and_list_filters_by_it(cli, tenants):
    flags = ["--metadata", "team=a,note='x, y=1'", "--metadata", "lr={lr}", "--over", "lr=1,2"]
    assert cli("sweep", "-s", "fake", "-d", "--id", "s", *flags, "--", "true").code == 0
    [row] = cli("list", "--json", "--metadata", "lr=2").objects
    assert row["metadata"] == {"team": "a", "note": "x, y=1", "lr": "2"}
    assert ids(cli("list", "--json", "-s", "fake", "--metadata", "team=a", "?1")) == ["a1"]
    assert len(cli("list", "--json", "--metadata", "team=a").objects) == 4


@pytest.mark.parametrize(
    "words",
    [
        ["--metadata", ""],
        ["--metadata", "team"],
        ["--metadata", "team="],
        ["--metadata", "team=a,team=b"],
        ["--metadata", "team=a", "--metadata", "team=b"],
        ["-s", "fake"],
        ["-s", "", "--metadata", "team=a"],
        ["-s", "fake", "-cfg", "queue=gpu", "--metadata", "team=a"],
        ["-s", "fake", "--metadata", "team=a", "b1"],
        ["--metadata", "team=a", "b1"],
    ],
    ids=" ".join,
)
def test_a_doubtful_filter_touches_nothing(cli, tenants, words):
    assert [cli(command, *words).code for command in ("cancel", "delete")] == [2, 2]
    assert (cancelled(tenants), len(tenants.jobs)) == ([], 3)


@pytest.mark.parametrize("scope", [[], ["*"], ["-s", "fake"], ["-s", "fake", "*"]], ids=" ".join)
def test_cancel_and_delete_take_only_what_matches(cli, tenants, scope):
    for command in ("cancel", "delete"):
        cli(command, "--metadata", "team=c", *scope)
    assert (cancelled(tenants), len(tenants.jobs)) == ([], 3)
    assert cli("cancel", "--metadata", "team=a", *scope).code == 0
    assert cancelled(tenants) == ["a1", "a2"]
    assert cli("delete", "--metadata", "team=a", *scope).code == 0
    assert [*tenants.jobs] == ["b1"]


@pytest.mark.parametrize("uids", [True, False])
@pytest.mark.parametrize("command", ["cancel", "delete"])
def test_another_tenant_that_takes_a_listed_id_is_left_alone(
    cli, tenants, empty_home, monkeypatch, command, uids
):
    scheduler, real = tenants._scheduler, Runner.list
    scheduler.capabilities = dataclasses.replace(scheduler.capabilities, uids=uids)
    for job in tenants.jobs.values():
        job._fields["uid"] = job._fields["uid"] if uids else None

    async def list_then_swap(*args, **kwargs):
        found = await real(*args, **kwargs)
        tenants.jobs["a1"] = tenants.jobs.pop("b1")
        return found

    monkeypatch.setattr(Runner, "list", list_then_swap)
    cli(command, "-s", "fake", "--metadata", "team=a")
    assert tenants["a1"].state is AppState.PENDING
    assert cancelled(tenants) == ["a2"] if command == "cancel" else "a2" not in tenants.jobs


def test_cancel_reaches_trials_that_are_not_submitted(cli, fake):
    async def start_one_of_two():
        apps = [AppDef("trial", [Role("main", entrypoint="true")], {"team": "a"})] * 2
        started = asyncio.Event()
        fake.on_submit = lambda job: started.set()
        async with Runner() as runner, runner.map(apps, "fake", limit=1, id_prefix="s") as results:
            reading = asyncio.ensure_future(anext(results))
            await started.wait()
            reading.cancel()

    asyncio.run(start_one_of_two())
    assert cli("cancel", "--metadata", "team=a").code == 0
    assert [row["state"] for row in cli("list", "--json").objects] == ["CANCELLED"] * 2


def test_old_apps_are_deleted_from_an_empty_home(cli, tenants, empty_home):
    for app_id, days in ("a1", 8), ("a2", 6):
        tenants[app_id].finish()
        tenants[app_id]._fields["end_time"] -= timedelta(days=days)
    assert cli("delete", "-s", "fake", "--older-than", "7d", "--dryrun").out == "fake:///a1\n"
    assert cli("delete", "-s", "fake", "--older-than", "7d").code == 0
    assert [*tenants.jobs] == ["a2", "b1"]


def test_watch_follows_a_schedulers_unfinished_apps(cli, tenants, empty_home):
    tenants["a1"].finish(1)
    real = tenants._scheduler.poll

    async def finish_and_poll(self, app_ids):
        tenants["a2"].finish()
        return await real(self, app_ids)

    tenants._scheduler.poll = finish_and_poll
    assert cli("watch", "-s", "fake", "--metadata", "team=a")[:2] == (0, "a2 SUCCEEDED\n")
    assert cli("watch", "-s", "fake", "--metadata", "team=a", "*1").code == 1


@pytest.mark.parametrize("scope", [[], ["-s", "local"]], ids=" ".join)
def test_watch_forever_picks_up_only_matching_apps(cli, spawn, gated, scope):
    def run(app_id, *command):
        flags = ["-d", "--id", app_id, "--metadata", f"team={app_id[0]}"]
        assert cli("run", *flags, "--", *command).code == 0

    def read_until(line):
        while line not in seen:
            seen.append(watcher.stdout.readline().strip())
            assert seen[-1]

    seen = []
    run("a0", "true")
    cli("wait", "a0")
    run("a1", "sh", "-c", gated.script("echo up"))
    watcher = spawn("watch", "--forever", "--metadata", "team=a", *scope)
    read_until("a1/main/0 up")
    run("b1", "true")
    run("a2", "echo", "new")
    read_until("a2 SUCCEEDED")
    assert "a2/main/0 new" in seen
    assert {line[:2] for line in seen} == {"a1", "a2"}
