import asyncio
import os
import signal
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from asyncjobx_hydra import multirun
from asyncjobx_hydra.blocking import run_blocking
from hydra import version
from hydra.errors import CompactHydraException

from asyncjobx import BindMount, Resource, Runner, Workspace
from asyncjobx.plugins import list_workspace
from asyncjobx.specs import resource

PLUGIN = Path(__file__).parents[1]


@pytest.fixture
def sweep(hydra_sweep_runner, hydra_restore_singletons, tmp_path, monkeypatch):
    """Runs a multirun in this process, and gives its first batch's `JobReturn`s."""
    monkeypatch.chdir(tmp_path)
    version.setbase("1.3")

    def run(task, *overrides):
        multirun = hydra_sweep_runner(
            calling_file=None,
            calling_module="hydra.test_utils.a_module",
            task_function=task,
            config_path="configs",
            config_name="compose",
            overrides=["hydra/launcher=asyncjobx", *overrides],
            temp_dir=tmp_path / "results",
        )
        return multirun.__enter__().returns[0]  # its exit would remove the sweep dir

    return run


def test_options_may_depend_on_the_trial(sweep, tmp_path):
    returns = sweep(
        lambda cfg: os.environ["WORD"],
        "bar=1,2",
        "+password=hunter2",
        "hydra.launcher.cpus=${bar}",
        "hydra.launcher.time_limit=600",
        "+hydra.launcher.env.WORD=w${bar}",
    )
    assert [one.return_value for one in returns] == ["w1", "w2"]
    assert returns[1].hydra_cfg.hydra.runtime.output_dir == str(tmp_path / "results/1")

    async def submitted():
        async with Runner() as runner:
            trials = await runner.trials(returns[0].hydra_cfg.hydra.job.id.removesuffix("-0"))
            return [(values, await runner.describe(handle)) for handle, values in trials.items()]

    for cpus, (values, app) in zip([1, 2], asyncio.run(submitted()), strict=True):
        assert values == {"bar": str(cpus)}
        assert (app.roles[0].resource, app.time_limit) == (Resource(cpus, 0, -1), 600)
    next_workspace = list_workspace(Workspace({str(tmp_path): ""}), home=None)
    assert [file.path for file in next_workspace if file.kind == "file"] == []


def test_a_fixed_value_among_the_sweepers_params_is_not_shown(project):
    with (project.folder / "conf/config.yaml").open("a") as config:
        config.write("hydra: {sweeper: {params: {x: fixed, +password: hunter2}}}\n")
    said = project.run("x=choice(a)")
    assert "#0 x=a: succeeded" in said


async def test_it_runs_inside_an_event_loop_with_retries_and_a_limit(sweep):
    def second_try(cfg):
        if os.environ["ASYNCJOBX_ATTEMPT"] == "0":
            raise ValueError("flaky")
        return cfg.bar

    returns = sweep(second_try, "bar=1,2", "hydra.launcher.retries=1", "hydra.launcher.limit=1")
    assert [one.return_value for one in returns] == [1, 2]
    async with Runner() as runner:
        first, second = sorted(await runner.list(), key=lambda status: status.start_time)
    assert first.end_time <= second.start_time


async def test_an_interrupt_inside_an_event_loop_cancels_the_batch():
    cleaned = []

    async def batch():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code is not run_blocking.__code__:  # until it waits
            await asyncio.sleep(0.01)
        try:
            signal.pthread_kill(main, signal.SIGUSR1)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_blocking(batch())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert cleaned


def test_the_image_mounts_and_named_resource_reach_the_app(sweep, monkeypatch):
    roles = []

    class Policy:
        def asyncjobx_admit(self, request):
            roles.extend(request.app.roles)
            raise PermissionError("seen")

    monkeypatch.setattr(multirun, "Runner", lambda: Runner(plugins=[Policy()]))
    with pytest.raises(CompactHydraException, match="seen"):
        sweep(
            None,
            "bar=1,2",
            "hydra.launcher.image=trainer:${bar}",
            "hydra.launcher.mounts=['type=bind,src=/data,dst=/in,readonly']",
            "hydra.launcher.resource=gpu.small",
            "hydra.launcher.cpus=3",
        )
    assert (roles[0].image, roles[0].mounts) == ("trainer:1", [BindMount("/data", "/in", True)])
    assert roles[0].resource == replace(resource(h="gpu.small"), cpu=3)
    assert roles[0].resource.gpu == 1


@pytest.mark.parametrize(
    "override, message",
    [
        ("hydra.launcher.scheduler=slurn", "slurn"),
        ("+hydra.launcher.cfg.hots=a", "hots"),
        ("hydra.launcher.limit=0", "limit: expected a whole number above 0"),
        ("hydra.launcher.limit=${bar}", "limit is for the whole sweep"),
        ("hydra.launcher.resource=huge", "huge"),
        ("hydra.launcher.secrets=[NOT_SET]", "NOT_SET"),
    ],
)
def test_a_bad_option_is_one_short_error(sweep, override, message):
    with pytest.raises(CompactHydraException, match=message):
        sweep(None, "bar=1,2", override)


def test_hydra_finds_the_wheel_beside_other_plugins_without_importing_asyncjobx(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=PLUGIN, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert os.listdir(site / "hydra_plugins") == ["asyncjobx_launcher.py"]
    (site / "hydra_plugins/other.py").touch()
    script = f"""
import sys
sys.path[:] = [{str(site)!r}, *(path for path in sys.path if path != {str(PLUGIN / "src")!r})]
from hydra.core.plugins import Plugins
assert "AsyncJobXLauncher" in [plugin.__name__ for plugin in Plugins.instance().discover()]
print(*sorted(name for name in sys.modules if name.startswith(("asyncjobx", "hydra_plugins."))))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = ["asyncjobx_hydra", "asyncjobx_hydra.options", "hydra_plugins.asyncjobx_launcher"]
    assert loaded == [*ours, "hydra_plugins.other"]
