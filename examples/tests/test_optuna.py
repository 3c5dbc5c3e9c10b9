"""examples/optuna_search.py, with real jobs on `local`."""

import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import optuna

EXAMPLE = Path(__file__).parents[1] / "optuna_search.py"


def test_it_runs_as_a_script(tmp_path):
    command = [sys.executable, EXAMPLE, "local", "3", "2"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("best loss ")


def test_a_trial_starts_as_soon_as_one_ends(tmp_path, monkeypatch):
    def objective(rate, layers):
        Path(f"started-{layers}").touch()
        while layers == 1 and not os.path.exists("started-4"):  # it outlasts the two after it
            time.sleep(0.02)
        return 1 / (layers - 2)

    monkeypatch.chdir(tmp_path)
    study = optuna.create_study()
    for layers in (1, 2, 3, 4):
        study.enqueue_trial({"layers": layers})
    runpy.run_path(str(EXAMPLE))["search"](study, objective, "local", trials=4, at_once=2)

    assert [trial.value for trial in study.trials] == [-1, None, 1, 0.5]
    _, failed, third, _ = study.trials
    assert failed.state is optuna.trial.TrialState.FAIL
    assert third.datetime_start >= failed.datetime_complete
