"""Jobs that were queued before an upgrade. Commit 0d3ee57 wrote released_jobs.json."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from asyncjobx import AppDef, AppState, Role

RELEASED = json.loads(Path(__file__).with_name("released_jobs.json").read_text())


@pytest.mark.parametrize(
    "system", ["lsf", pytest.param("slurm", marks=pytest.mark.service("slurm"))]
)
async def test_a_running_job_is_read_and_its_results_are_kept(
    bench_for, lsf, tmp_path, monkeypatch, files_in, system
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    job_dir = tmp_path / ".asyncjobx-jobs"
    for name, text in RELEASED["files"].items():
        if name.startswith((system, "workspaces")) and not name.endswith("state/job"):
            (job_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (job_dir / name).write_text(text)
    [upload], folder = (job_dir / "workspaces").iterdir(), job_dir / system / "old"
    shutil.copytree(upload, "project")
    for name in ("logs", "tokens"):
        (folder / name).mkdir()
    shutil.copytree(folder, folder.with_name("other"))  # it needs the same upload
    (folder.with_name("other") / "state/batch").write_text("1700000000 end succeeded\n")
    with (folder / "batch.sh").open() as script:
        subprocess.run(RELEASED["commands"][system], stdin=script, cwd=folder, check=True)

    bench = await bench_for(system, {"host": "login", "transport": "local", "poll_interval": 0.1})
    runner, handle = bench.runner, f"{system}://login/old"
    await bench.until_line(handle, "saved")
    status = await runner.status(handle)
    assert (status.state, status.metadata) == (AppState.RUNNING, {"team": "vision"})
    assert [s.uid for s in await runner.list(system) if s.handle == handle] == [status.uid]
    assert (await runner.describe(handle)).roles[0].args == ["train.sh"]
    app = AppDef("train", [Role("main", entrypoint="sh", args=["train.sh"])], {"team": "vision"})
    assert await runner.submit(app, system, app_id="old", workspace="project") == handle
    assert (await runner.status(handle)).uid == status.uid

    # An upload of that release may have been tainted, so a new job gets its own.
    (upload / "tainted").touch()
    assert (await bench.run(bench.app("ls"), workspace="project")).texts == ["notes", "train.sh"]

    results = {"notes": b"first\nmore\n", "outputs/last.pt": b"weights\n"}
    assert files_in(await runner.pull(handle, "pulled")).items() >= results.items()
    await runner.cancel(handle)
    assert (await bench.wait(handle)).state is AppState.CANCELLED
    assert files_in(await runner.delete(handle)) == results
    assert upload.exists()
    assert await runner.delete(f"{system}://login/other") is None
    assert not upload.exists()
