from asyncjobx_hydra import folders
from asyncjobx_hydra.job import REMOTE_SWEEP_DIR
from asyncjobx_hydra.record import Entry


def test_no_trial_replaces_what_another_wrote_beside_the_trials_folders(tmp_path):
    """Each remote trial appends to a results.csv of its own, where local ones would share one."""
    sweep, kept = tmp_path / "sweep", []
    for arrival, num in enumerate([0, 1, 1]):
        remote = tmp_path / f"pulled{arrival}" / REMOTE_SWEEP_DIR
        (remote / f"runs/{num}").mkdir(parents=True)
        (remote / f"runs/{num}/log").write_text(f"{arrival}")
        (remote / "results.csv").write_text(f"{arrival}")
        (remote / "vocabulary").write_text("same")
        entry = Entry(num, f"{num}", "", "", str(sweep), f"runs/{num}")
        kept += folders.place_outputs(remote.parent, entry)
    files = {str(p.relative_to(sweep)): p.read_text() for p in sweep.rglob("*") if p.is_file()}
    assert files == {
        "runs/0/log": "0",
        "runs/1/log": "2",
        "results.csv~2": "0",
        "results.csv~3": "1",
        "results.csv": "2",
        "vocabulary": "same",
    }
    assert kept == [sweep / "results.csv"] * 2
