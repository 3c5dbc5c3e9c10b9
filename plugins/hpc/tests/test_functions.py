import os

import pytest

from asyncjobx.futures import Executor


@pytest.mark.service("slurm")
def test_an_executors_map_is_one_array_that_gives_its_slots_back(local_cfg):
    def square(n):
        return n * n, os.environ.get("SLURM_ARRAY_JOB_ID")

    with Executor("slurm", local_cfg, limit=2) as pool:
        values, later = pool.map(square, range(3)), pool.submit(square, 3)
        squares, arrays = zip(*values, strict=True)
    assert squares == (0, 1, 4)
    assert len({int(array) for array in arrays}) == 1
    assert later.result() == (9, None)


@pytest.mark.service("slurm")
def test_a_job_gets_the_environment_of_its_own_submit(local_cfg, monkeypatch):
    with Executor("slurm", local_cfg, limit=2) as pool:
        monkeypatch.setenv("TRIAL", "array")
        values = pool.map(os.getenv, ["TRIAL"] * 2)
        monkeypatch.setenv("TRIAL", "queued")
        queued = pool.submit(os.getenv, "TRIAL")
        monkeypatch.setenv("TRIAL", "later")
    assert [*values, queued.result()] == ["array", "array", "queued"]


@pytest.mark.service("slurm")
def test_an_array_runs_in_the_folder_of_its_own_map(local_cfg, tmp_path, monkeypatch):
    folders, values = [tmp_path / name for name in "ab"], []
    with Executor("slurm", local_cfg) as pool:
        for folder in folders:
            folder.mkdir()
            monkeypatch.chdir(folder)
            values.append(pool.map(os.path.abspath, [".", "."]))
        monkeypatch.chdir(tmp_path)
    assert [[*paths] for paths in values] == [[str(folder)] * 2 for folder in folders]
