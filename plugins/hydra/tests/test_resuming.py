import re
import signal
import subprocess
from pathlib import Path

import pytest
from asyncjobx_hydra import folders
from asyncjobx_hydra.record import Entry, Header, Record
from asyncjobx_hydra.resuming import can_resume
from asyncjobx_hydra.sources import source_digests
from hydra import compose, initialize_config_module
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.types import HydraContext

from asyncjobx import AppState, AppStatus, HomeError


def test_a_killed_launcher_resumes_and_a_finished_sweep_runs_again(project):
    command = "x=a,b,c", "hydra.sweeper.max_batch_size=1"
    project.hold("b")
    first = project.start(*command)
    project.wait_for_starts("b")
    assert "running in another process" in project.run(*command, code=1)
    first.kill()
    first.wait()

    helper = project.folder / "helper.py"
    original = helper.read_text()
    helper.write_text(original.replace("2", "3"))
    assert "helper.py changed" in project.run(*command, code=1)
    helper.write_text(original)

    project.release()
    assert "Resuming the sweep" in project.run(*command, "hydra.launcher.limit=5")
    assert project.starts() == ["a", "b", "c"]
    [sweep] = {path.parents[1].resolve() for path in project.folder.glob("multirun/*/*/*/seen")}
    times = [(sweep / f"{num}/seen").read_text().split("\n")[1] for num in range(3)]
    assert times == [sweep.name] * 3

    assert "Resuming" not in project.run(*command)
    assert project.starts() == ["a", "a", "b", "b", "c", "c"]


def test_ctrl_c_says_how_to_stop_and_only_cancelled_trials_run_again(project):
    command = ["x=raises,a"]
    project.hold("a")
    launcher = project.start(*command)
    project.wait_for_starts("raises", "a")
    launcher.send_signal(signal.SIGINT)
    said = project.finish(launcher, code=130)
    assert "Traceback" not in said
    cancel = re.search(r"asyncjobx cancel (\S+)", said)
    subprocess.run(["asyncjobx", "wait", f"{cancel[1]}-0"])
    subprocess.run(cancel[0].split(), check=True)
    subprocess.run(["asyncjobx", "wait", cancel[1]])

    project.release()
    said = project.run(*command, code=1)
    assert project.starts() == ["a", "a", "raises"]
    assert "x=raises: failed: ValueError: diverged" in said
    assert "x=a: succeeded" in said


RUNNING, SUCCEEDED = AppState.RUNNING, AppState.SUCCEEDED


@pytest.mark.parametrize(
    "states, change, resume, expected",
    [
        ([RUNNING], None, None, True),
        ([AppState.UNSUBMITTED], None, None, True),
        ([AppState.UNSUBMITTED], "code", None, False),
        ([], None, None, False),
        ([RUNNING], "config", None, "refused"),
        ([RUNNING], "trial's config", None, "refused"),
        ([SUCCEEDED], "code", None, "refused"),
        ([SUCCEEDED], "folder", None, "refused"),
        ([SUCCEEDED], "code", True, True),
        ([SUCCEEDED, AppState.CANCELLED], "code", None, False),
        ([AppState.FAILED], "code", None, False),
        ([RUNNING], "overrides", None, False),
        ([RUNNING], "overrides", True, False),
    ],
)
def test_what_is_resumed(states, change, resume, expected, tmp_path):
    def mark(what):
        return "new" if change == what else "old"

    class Trial:
        num, overrides_digest, config_digest = 0, mark("overrides"), mark("trial's config")

    folders.prepare(tmp_path / "old", "a")
    old = Header("a", str(tmp_path / mark("folder")), "[]", "old", {"train.py": "old"})
    new = Header("b", "", "[]", mark("config"), {"train.py": mark("code")})
    entries, said = {0: Entry(0, "0", "old", "old", "", "0")}, []
    try:
        found = can_resume(
            old, new, entries, [*map(AppStatus, states)], [Trial], resume, said.append
        )
    except CompactHydraException:
        found = "refused"
    assert found == expected
    if expected != "refused" and change:
        assert said


def test_a_sweeper_that_made_no_dir_writes_its_summary_into_the_resumed_one(tmp_path):
    old, new = tmp_path / "monday/10-00", tmp_path / "tuesday/09-00"
    folders.prepare(old, "a")
    folders.redirect(new, old)
    (new / "optimization_results.yaml").touch()
    assert (old / "optimization_results.yaml").exists()


def test_a_record_skips_a_torn_line_and_refuses_a_newer_format(tmp_path):
    path, header = tmp_path / "record", Header("a", "/sweep", "[]", "c", {})
    first, second = (Entry(num, str(num), "o", "c", "/sweep", str(num)) for num in (0, 1))
    writer = Record(path)
    writer.open()
    writer.begin(header, first)
    with path.open("a") as file:
        file.write('\n{"num": 7, "ke')
    writer.save(second)
    writer.close(finished=False)

    reader = Record(path)
    reader.open()
    assert (reader.header, reader.entries) == (header, {0: first, 1: second})
    reader.close(finished=False)

    path.write_text('{"format": 2}')
    with pytest.raises(HomeError, match="newer release"):
        reader = Record(path)
        reader.open()
    reader.close(finished=False)


def test_code_is_the_modules_and_not_outputs_or_environments(tmp_path, monkeypatch):
    code = ["scripts/train.py", "src/models/net.py", "../editable/tools.py"]
    others = ["results/code.py", "multirun/2026-01-01/0/code.py", "env/lib.py", "env/pyvenv.cfg"]
    others += ["data/images/cats/x.py", "../site-packages/library.py", "metrics.json"]
    for path in map((root := tmp_path / "project").joinpath, [*code, *others]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.chdir(root)
    monkeypatch.setattr("sys.path", ["scripts", "../editable", "../site-packages"])
    assert set(source_digests([Path.cwd() / "results"])) == set(code)


@pytest.fixture
def launcher_for(hydra_restore_singletons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(task):
        overrides = ["hydra/launcher=asyncjobx", "hydra.sweep.dir=results"]
        config = compose("compose", overrides, return_hydra_config=True)
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
        return Plugins.instance().instantiate_launcher(context, task, config)

    with initialize_config_module("hydra.test_utils.configs", version_base="1.3"):
        yield make


def test_a_later_batch_never_gets_the_result_of_other_overrides(launcher_for, tmp_path):
    """As when a sweeper proposes the same first trial after a restart, and then another."""
    first = launcher_for(lambda cfg: cfg.bar)
    first.launch([["bar=1"]], 0)
    first.launch([["bar=2"]], 1)
    with pytest.raises(CompactHydraException):  # it stops, with the sweep unfinished
        first.launch([["bar=3", "hydra.launcher.limit=1"]], 2)

    second = launcher_for(lambda cfg: -cfg.bar)
    [kept], [new] = second.launch([["bar=1"]], 0), second.launch([["bar=5"]], 1)
    assert (kept.return_value, new.return_value) == (1, -5)
    assert "bar: 2" in (tmp_path / "results/1/.hydra/config.yaml").read_text()
    assert (
        "bar: 5" in Path(new.hydra_cfg.hydra.runtime.output_dir, ".hydra/config.yaml").read_text()
    )
