import traceback

import pytest

from asyncjobx import (
    BackendRefusedError,
    InvalidAppError,
    Secret,
    UnsupportedError,
    UsageError,
)
from asyncjobx.config.app_files import load_app
from asyncjobx.testing import FakeScheduler

CANARY = "hf_canary0123"


@pytest.fixture
def app(app, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", CANARY)
    app.roles[0].env = {"TOKEN": Secret.from_env("MY_TOKEN"), "PLAIN": "1"}
    return app


async def test_only_the_reference_is_shown_stored_and_hashed(
    runner, fake, app, monkeypatch, tmp_path, read_all
):
    plan = await runner.dryrun(app, app_id="a")
    assert plan.app.roles[0].env["TOKEN"] == Secret.from_env("MY_TOKEN")
    handle = await runner.schedule(plan)
    assert fake[handle].secrets == {"worker": {"TOKEN": CANARY}}
    assert "TOKEN" not in fake[handle].submission.app.roles[0].env
    assert not plan._launch.submission.secret_values
    assert await runner.describe(handle) == app
    stored = read_all(tmp_path / "home")
    assert CANARY not in repr([plan, fake[handle].submission, stored])
    monkeypatch.setenv("MY_TOKEN", "renewed")
    assert await runner.submit(app, app_id="a") == handle


async def test_the_value_is_read_at_submit(runner, fake, app, monkeypatch):
    monkeypatch.delenv("MY_TOKEN")
    plan = await runner.dryrun(app)
    with pytest.raises(InvalidAppError, match="MY_TOKEN is not set"):
        await runner.schedule(plan)
    assert (fake.jobs, await runner.handles()) == ({}, [])


@pytest.mark.parametrize(
    ("content", "value"),
    [(b"abc", "abc"), (b"\xef\xbb\xbfabc\r\n", "abc"), (b" a\nb \n\n", " a\nb")],
)
async def test_a_file_as_editors_save_it(runner, fake, app, tmp_path, content, value):
    (tmp_path / "token").write_bytes(content)
    app.roles[0].env = {"TOKEN": Secret.from_file(tmp_path / "token")}
    assert fake[await runner.submit(app)].secrets["worker"]["TOKEN"] == value


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (CANARY.encode("utf-16"), "not UTF-8"),
        (b"x" * 200_000, "too large"),
    ],
    ids=["missing", "empty", "utf-16", "large"],
)
async def test_a_file_that_cannot_be_used(runner, app, tmp_path, content, problem):
    if content:
        (tmp_path / "token").write_bytes(content)
    app.roles[0].env = {"TOKEN": Secret.from_file(tmp_path / "token")}
    with pytest.raises(InvalidAppError, match=problem):
        await runner.submit(app)


async def test_a_file_is_that_of_the_plans_folder(runner, fake, app, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("abc")
    app.roles[0].env = {"TOKEN": Secret.from_file("token")}
    monkeypatch.chdir(tmp_path)
    plan = await runner.dryrun(app)
    monkeypatch.chdir("/")
    assert fake[await runner.schedule(plan)].secrets["worker"]["TOKEN"] == "abc"


async def test_a_files_path_follows_links_as_the_system_does(runner, fake, app, tmp_path):
    (tmp_path / "real/sub").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/sub")
    (tmp_path / "real/token").write_text("right")
    (tmp_path / "token").write_text("wrong")
    app.roles[0].env = {"TOKEN": Secret.from_file(tmp_path / "link/../token")}
    assert fake[await runner.submit(app)].secrets["worker"]["TOKEN"] == "right"


async def test_a_refusal_that_quotes_the_value_is_masked(runner, fake, app):
    fake.refuse_submits(1, f"bad variable {CANARY!r}")
    with pytest.raises(BackendRefusedError, match=r"bad variable '\*\*\*'") as refusal:
        await runner.submit(app)
    assert CANARY not in "".join(traceback.format_exception(refusal.value))


async def test_a_scheduler_with_no_private_route_refuses(new_runner, app):
    public = FakeScheduler("public", secrets=False, secret_advice="use Acme Vault")
    async with new_runner(plugins=[public]) as runner:
        with pytest.raises(UnsupportedError, match=r"secret TOKEN.*use Acme Vault"):
            await runner.dryrun(app, "public")


async def test_a_secret_cannot_replace_the_launchers_variable(runner, app):
    app.roles[0].env = {"ASYNCJOBX_HANDLE": Secret.from_env("MY_TOKEN")}
    with pytest.raises(UsageError, match="the launcher sets ASYNCJOBX_HANDLE"):
        await runner.dryrun(app)


def test_in_an_app_file(tmp_path):
    def load(env):
        path = tmp_path / "app.yaml"
        path.write_text(f"name: a\nroles:\n- name: w\n  entrypoint: x\n  env:\n    T: {env}\n")
        return load_app(path).roles[0].env["T"]

    assert load("{from_env: NO}") == Secret.from_env("NO")
    assert load("{from_file: ~/token}") == Secret.from_file("~/token")
    for wrong in ("{from-env: A}", "{from_env: }", f"{{from_env: A={CANARY}}}", "{from_env: [a]}"):
        with pytest.raises(UsageError, match=r"app.yaml.*6.*env\.T") as refusal:
            load(wrong)
        assert CANARY not in str(refusal.value)
