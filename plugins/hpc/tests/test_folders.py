"""Commands among the job folders, in this machine's bash."""

import os
import shlex

import pytest
from asyncjobx_hpc import scripts
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.processes import Local
from asyncjobx_hpc.transport.shells import ReplyLostError, Shells

from asyncjobx import BackendUnavailableError


@pytest.fixture
async def folders(job_dir):
    shells = Shells(Local(), scripts.LOGIN)
    (job_dir / "slurm").mkdir(parents=True)
    yield JobFolders(shells, Location.parse(f"login:{job_dir}"), "slurm")
    await shells.close()


async def test_a_result_comes_while_the_next_command_runs(folders, job_dir, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    results = folders.results("echo one", f"head -n 1 {shlex.quote(str(gate))}")
    with open(gate, "r+b", buffering=0) as writer:
        assert (await anext(results)).text == "one\n"
        assert folders.job_dir == str(job_dir)  # parsing that result needs it
        writer.write(b"two\n")
        assert [result.text async for result in results] == ["two\n"]


async def test_a_shell_that_dies_after_one_result_loses_the_reply(folders):
    with pytest.raises(ReplyLostError):
        await folders.run("echo one", "kill -9 $$")
    assert await folders.do("echo two") == "two\n"


async def test_a_missing_folder_is_an_outage_once_it_was_seen(folders, job_dir):
    away = job_dir.rename(job_dir.with_name("away"))
    assert await folders.run(":", ":") == [None, None]
    away.rename(job_dir)
    assert await folders.do("echo here") == "here\n"
    job_dir.rename(away)
    with pytest.raises(BackendUnavailableError, match="is gone"):
        await folders.run(":", ":")
