"""The six rules, with distributions that are really built and installed."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from asyncjobx import AppDef, PluginConflictError, PluginError, Role, Runner, UnknownPluginError
from asyncjobx.config.policy import PluginPolicy
from asyncjobx.plugins import Provider, hookimpl
from asyncjobx.plugins.loading.registry import Registry, use_registry
from asyncjobx.specs import Resource, resource
from asyncjobx.testing import FakeScheduler

PLUGIN = """
    from asyncjobx.plugins import Provider, hookimpl
    LOCAL = "asyncjobx.builtin.local.scheduler:LocalScheduler"

    @hookimpl(tryfirst={tryfirst})
    def asyncjobx_schedulers():
        return [{providers}]
"""
SOURCES = {
    "acme-jobs": PLUGIN.format(
        tryfirst=True,
        providers="Provider('acme', LOCAL), Provider('shared', LOCAL), Provider('local', LOCAL), "
        "Provider('ranked', LOCAL), Provider('cracked', 'acme_jobs:Absent', priority=5)",
    ),
    "zeta-jobs": PLUGIN.format(
        tryfirst=False,
        providers="Provider('shared', LOCAL), Provider('ranked', LOCAL, priority=1), "
        "Provider('cracked', LOCAL)",
    ),
    "broken-jobs": "import a_library_that_is_not_installed",
}


def uv(*arguments):
    command = [
        sys.executable,
        "-m",
        "uv",
        "--quiet",
        "--offline",
        "--no-cache",
        *map(str, arguments),
    ]
    subprocess.run([*command, "--python", sys.executable], check=True)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    root = tmp_path_factory.mktemp("wheels")
    for name, source in SOURCES.items():
        module = name.replace("-", "_")
        (root / name).mkdir()
        (root / name / f"{module}.py").write_text(textwrap.dedent(source))
        (root / name / "pyproject.toml").write_text(
            f'[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n'
            f'[project]\nname = "{name}"\nversion = "1"\n'
            f'[project.entry-points.asyncjobx]\nplugin = "{module}"\n'  # one name for all three
        )
        uv("build", "--wheel", "--no-build-isolation", "--out-dir", root, root / name)
    return sorted(root.glob("*.whl"))


@pytest.fixture(scope="module", params=["in order", "reversed"])
def site(request, wheels, tmp_path_factory):
    """A folder per distribution, so that the order on the path is the order of installing."""
    folders = []
    for wheel in wheels[:: 1 if request.param == "in order" else -1]:
        folders.append(tmp_path_factory.mktemp("site"))
        uv("pip", "install", "--no-deps", "--target", folders[-1], wheel)
    return os.pathsep.join(map(str, folders))


@pytest.fixture
def cli(site, tmp_path):
    def run(*arguments):
        env = {**os.environ, "PYTHONPATH": site}
        command = ["asyncjobx", *arguments]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def states(cli):
    rows = json.loads(cli("plugins", "--json").stdout)
    return {(row["name"], row["distribution"]): row["state"] for row in rows}


def test_names_add_up_whatever_the_order(cli):
    assert (
        states(cli).items()
        >= {
            ("local", "asyncjobx"): "active",
            ("local", "acme-jobs"): "shadowed",
            ("acme", "acme-jobs"): "active",
            ("shared", "acme-jobs"): "conflict",
            ("shared", "zeta-jobs"): "conflict",
            ("ranked", "acme-jobs"): "shadowed",
            ("ranked", "zeta-jobs"): "active",
            ("cracked", "acme-jobs"): "broken",
            ("cracked", "zeta-jobs"): "shadowed",
            ("plugin", "broken-jobs"): "broken",
        }.items()
    )
    assert cli("run", "--id", "a", "--", "true").stdout == "local@asyncjobx:///a\n"
    assert cli("run", "-s", "acme", "--id", "a", "--", "true").stdout == "acme:///a\n"


def test_a_conflict_says_how_to_settle_it(cli, tmp_path):
    conflict = cli("run", "-s", "shared", "--", "true")
    assert conflict.returncode == 2
    assert "acme-jobs and zeta-jobs" in conflict.stderr
    (tmp_path / "asyncjobx.toml").write_text("\n".join(conflict.stderr.splitlines()[-2:]))
    assert cli("run", "-s", "shared", "--id", "a", "--", "true").stdout == "shared@acme-jobs:///a\n"


def test_a_broken_winner_does_not_fall_through(cli):
    broken = cli("run", "-s", "cracked", "--", "true")
    assert (broken.stdout, "Absent" in broken.stderr) == ("", True)
    assert cli("run", "-s", "cracked@zeta_jobs", "--", "true").returncode == 0
    assert "a_library_that_is_not_installed" in cli("run", "-s", "theirs", "--", "true").stderr


def test_a_project_cannot_widen_what_the_site_allows(cli, tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text('[plugins]\nallow = ["asyncjobx", "schedulers:acme"]')
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "site.toml"))
    (tmp_path / "asyncjobx.toml").write_text(
        '[plugins]\nallow = ["asyncjobx", "acme-jobs", "zeta-jobs"]'
    )
    found = states(cli)
    assert (found["acme", "acme-jobs"], found["ranked", "zeta-jobs"]) == ("active", "blocked")
    assert "blocked" in cli("run", "-s", "ranked@zeta-jobs", "--", "true").stderr


def offering(distribution, *providers):
    class Plugin:
        @hookimpl
        def asyncjobx_named_resources(self):
            return providers

    Plugin.distribution = distribution
    return Plugin()


def test_the_rules_hold_for_named_resources():
    plugins = [
        offering(name, Provider("gpu.big", lambda cpu=cpu: Resource(cpu, 8, 1), priority))
        for name, cpu, priority in [("a", 1, 0), ("b", 2, 5), ("c", 3, 5)]
    ]

    def cpus(name, **policy):
        with use_registry(Registry(PluginPolicy(**policy), plugins)):
            return resource(h=name).cpu

    with pytest.raises(PluginConflictError, match="b and c"):
        cpus("gpu.big")
    assert cpus("gpu.big@a") == cpus("gpu.big", pins={"named_resources": {"gpu.big": "A"}}) == 1
    assert cpus("gpu.big", block=["b"]) == 3
    assert cpus("GPU.small", allow=[["schedulers:local"]]) == 8
    with pytest.raises(UnknownPluginError, match="blocked"):
        cpus("gpu.small", block=["named_resources:gpu.*"])
    with pytest.raises(UnknownPluginError, match=r"did you mean 'gpu.small'"):
        cpus("gpu.smal")


class Misspelt:
    @hookimpl
    def asyncjobx_scheduler(self): ...


class Unmarked:
    def asyncjobx_schedulers(self): ...


class Async:
    @hookimpl
    async def asyncjobx_schedulers(self): ...


class WrongItems:
    @hookimpl
    def asyncjobx_schedulers(self):
        return ["slurm"]


class Exits:
    @hookimpl
    def asyncjobx_schedulers(self):
        sys.exit("bye")


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Misspelt, "did you mean 'asyncjobx_schedulers'"),
        (Unmarked, "lacks @hookimpl"),
        (Async, "never awaited"),
        (WrongItems, "expected a Provider"),
        (Exits, "bye"),
    ],
)
def test_a_faulty_hook_breaks_only_its_plugin(plugin, message):
    registry = Registry(PluginPolicy(), [plugin()])
    assert registry.find("schedulers", "local").distribution == "asyncjobx"
    with pytest.raises(PluginError, match=message):
        registry.find("schedulers", f"theirs@{plugin.__name__}")


async def test_a_submitted_app_stays_with_its_provider():
    app, first, later = AppDef("a", [Role("r", entrypoint="x")]), FakeScheduler(), FakeScheduler()
    later.distribution = "later"
    async with Runner({}, plugins=[first]) as runner:
        handle = await runner.submit(app, "fake", app_id="a")
    config = {"plugins": {"pin": {"schedulers": {"fake": "later"}}}}
    async with Runner(config, plugins=[first, later]) as runner:
        assert await runner.submit(app, "fake", app_id="a") == "fake@later:///a"
        await runner.cancel(handle)
    assert (first.calls["cancel"], later.calls["cancel"]) == (1, 0)
