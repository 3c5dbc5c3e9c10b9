"""A launcher outside the cluster. A private mount hides its folder from the jobs."""

import sys

import pytest

# Its stderr is a file in the workspace, as under nohup.
HIDDEN = 'mount --bind "$PWD" "$0" && cd "$0" && exec "$@" 2>stderr'


@pytest.mark.service("slurm", "sshd")
@pytest.mark.parametrize("scheduler, chdir", [("slurm", True), ("ssh", False)])
def test_every_trial_comes_home(scheduler, chdir, project, over_ssh, tmp_path, monkeypatch):
    (laptop := tmp_path / "laptop").mkdir()
    monkeypatch.setenv("TOKEN", "for-the-job")
    project.run(
        "x=raises,a,dies",
        f"hydra.job.chdir={chdir}",
        f"hydra.launcher.scheduler={scheduler}",
        "hydra.launcher.secrets=[TOKEN]",
        f"+hydra.launcher.cfg.setup=['export KEY=hunter2 ASYNCJOBX_PYTHON={sys.executable}']",
        *over_ssh,
        prefix=["unshare", "--mount", "sh", "-c", HIDDEN, laptop],
        code=1,
    )
    said = (project.folder / "stderr").read_text()
    assert "x=raises: failed: ValueError: diverged" in said
    assert "x=a: succeeded" in said
    assert "x=dies: failed" in said
    assert list(laptop.iterdir()) == []

    [sweep] = project.sweep_dirs()
    for num, x in enumerate(["raises", "a", "dies"]):
        folder = sweep / str(num)
        names = {path.name for path in folder.iterdir()}
        assert names == {".hydra", "train.log", "seen", "data", "beside-the-code"}
        assert f"twice {x}{x}" in (folder / "train.log").read_text()
        assert (folder / "data").read_text() == "rows"
        cwd, _, token = (folder / "seen").read_text().split("\n")
        assert cwd.startswith(str(tmp_path / "jobs"))
        assert (cwd.endswith(f"/hydra-sweep/{num}"), token) == (chdir, "for-the-job")

    written = [*sweep.rglob("*.yaml"), *(tmp_path / "jobs").rglob(".asyncjobx/call")]
    assert len(written) == 1 + 3 * 3 + 3
    assert [path for path in written if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in said
    # The job would have to import these classes, and so need the plugins installed.
    for schema in (b"LauncherOptions", b"BasicSweeperConf"):
        assert schema not in written[-1].read_bytes()
