"""Installed policies, `require`, and what a broken plugin does to a submit."""

import json
import sys

import pytest

from asyncjobx import AdmissionError, AppDef, ConfigError, PluginError, Role, Runner
from asyncjobx.cli import main
from asyncjobx.plugins import hookimpl
from asyncjobx.testing import FakeScheduler

APP = AppDef("a", [Role("r", entrypoint="true")])
REFUSES = "def asyncjobx_admit(request): raise PermissionError('not today')"
BROKEN = "import a_missing_library"
POLICY, HOOKS = "[asyncjobx.policy]\nquota = acme", "[asyncjobx]\nacme = acme"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "site.toml"))
    (tmp_path / "site.toml").touch()

    def install(source, *groups):
        (info := tmp_path / "packages/acme_jobs-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: Acme_Jobs\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join(groups))
        (info.parent / "acme.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    yield install
    sys.modules.pop("acme", None)


def runner(**plugins):
    return Runner({"scheduler": "fake", "plugins": plugins}, plugins=[FakeScheduler()])


def listed(capfd):
    capfd.readouterr()
    assert main(["plugins", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)
    return {(r["kind"], r["name"], r["distribution"]): r["state"] for r in rows}


@pytest.mark.parametrize(
    ("source", "message", "state"),
    [
        (REFUSES, "not today", "active"),
        (BROKEN, "it cannot be loaded: ModuleNotFoundError", "broken"),
        ("def asyncjobx_admitt(request): ...", "did you mean 'asyncjobx_admit'", "broken"),
        ("def admit(request): ...", "it has no asyncjobx_admit", "broken"),
    ],
)
def test_no_configuration_switches_a_policy_off(install, tmp_path, capfd, source, message, state):
    install(source, POLICY)
    (tmp_path / "asyncjobx.toml").write_text('[plugins]\nblock = ["acme-jobs"]')
    for words in (["run"], ["run", "--dryrun"], ["sweep", "--over", "n=1"]):
        assert main([*words, "--", "echo", "{n}"]) == 2
        printed = "".join(capfd.readouterr())
        assert "refused by policy quota of acme-jobs: " in printed
        assert message in printed
    assert main(["list", "--json"]) == 0
    assert "local://" not in capfd.readouterr().out
    assert listed(capfd)["policy", "quota", "acme-jobs"] == state


@pytest.mark.parametrize(
    ("source", "own", "message"),
    [
        (None, {"require": []}, "not installed"),
        (BROKEN, {}, "it is broken: ModuleNotFoundError"),
        ("", {"block": ["acme-jobs"]}, "shuts it out"),
    ],
)
async def test_the_sites_require_holds(install, tmp_path, source, own, message):
    (tmp_path / "site.toml").write_text('[plugins]\nrequire = ["acme.jobs"]')
    if source is not None:
        install(source, HOOKS)
    async with runner(**own) as guarded:
        with pytest.raises(AdmissionError, match=message):
            await guarded.submit(APP)
        assert await guarded.list("fake") == []


async def test_a_met_requirement_and_an_idle_policy_let_apps_through(install):
    install("asyncjobx_admit = None", POLICY)
    async with runner(require=["acme-jobs"]) as guarded:
        assert (await guarded.dryrun(APP))._launch.admitted is None
    with pytest.raises(ConfigError, match="not the name of a distribution"):
        await runner(require=["schedulers:x"]).dryrun(APP)


@pytest.mark.parametrize(
    ("source", "groups", "cause"),
    [(BROKEN, HOOKS, "a_missing_library"), ("", HOOKS, "does not offer"), ("", "", "no entry")],
)
async def test_a_broken_takeover_raises(install, source, groups, cause):
    fake = FakeScheduler()
    async with Runner({}, plugins=[fake]) as before:
        earlier = await before.submit(APP, "fake")
    install(source, groups, "[asyncjobx.schedulers]\nfake = acme")
    async with Runner({}, plugins=[fake]) as after:
        with pytest.raises(PluginError, match=f"'fake' belongs to acme-jobs.*{cause}"):
            await after.submit(APP, "fake")
        plan = await after.dryrun(APP, "fake@asyncjobx-fake", app_id="b")
        assert (plan.handle, plan.warnings) == ("fake@asyncjobx-fake:///b", [])
        await after.cancel(earlier)
    assert fake.calls["cancel"] == 1


def test_the_listing_shows_a_broken_takeover(install, capfd):
    install(BROKEN, HOOKS, "[asyncjobx.schedulers]\nlocal = acme")
    states = listed(capfd)
    assert states["schedulers", "local", "acme-jobs"] == "broken"
    assert states["schedulers", "local", "asyncjobx"] == "shadowed"


@pytest.mark.parametrize(
    ("source", "cause"), [(BROKEN, "a_missing_library"), (REFUSES, "group asyncjobx.policy")]
)
async def test_a_broken_plugin_that_declares_nothing_is_warned_of(install, source, cause):
    install(source, HOOKS)
    async with runner() as warned, runner(block=["acme-jobs"]) as quiet:
        for _ in range(2):
            [warning] = (await warned.dryrun(APP)).warnings
            assert "acme-jobs is broken" in warning
            assert cause in warning
        assert (await quiet.dryrun(APP)).warnings == []


@pytest.mark.parametrize("mark", [hookimpl, lambda function: function])
async def test_a_misspelt_hook_on_an_object_is_an_error(mark):
    class Quota:
        @mark
        def asyncjobx_admitt(self, request): ...

    with pytest.raises(PluginError, match=r"Quota is broken.*did you mean 'asyncjobx_admit'"):
        await Runner({}, plugins=[Quota()]).dryrun(APP)
