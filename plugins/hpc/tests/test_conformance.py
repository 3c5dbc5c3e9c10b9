import contextlib
import os
from pathlib import Path

import pytest

from asyncjobx.testing import SchedulerConformance, Subject


@pytest.fixture
def dump(job_dir, files_in):
    """The job folders and all that the batch system has stored, scripts and environments too."""

    def of(folder):
        async def dump():
            files = {}
            while not files:
                with contextlib.suppress(FileNotFoundError):  # a file went while it was read
                    files = files_in(job_dir) | files_in(folder)
            return str({name: data for name, data in files.items() if "/secrets/" not in name})

        return dump

    return of


def slurm_state():
    return Path(os.environ["SLURM_CONF"]).with_name("state")


@pytest.mark.service("slurm")
@pytest.mark.slow_subject
class TestSlurm(SchedulerConformance):
    @pytest.fixture
    def subject(self, local_cfg, lab, dump):
        return Subject(
            "slurm",
            local_cfg,
            timeout=180,
            outage=lambda: lab.without("slurmctld"),
            interrupt=lambda status: lab.run("scontrol", "requeue", status.native_id),
            dump=dump(slurm_state()),
        )


@pytest.mark.service("slurm", "sshd")
@pytest.mark.second_subject
class TestSlurmOverSsh(SchedulerConformance):
    @pytest.fixture
    def subject(self, ssh_cfg, lab, dump):
        return Subject(
            "slurm",
            ssh_cfg,
            config={"schedulers": {"slurm": {"ssh_config": ssh_cfg["ssh_config"]}}},
            timeout=180,
            outage=lambda: lab.without("sshd"),
            cut_streams=lambda: lab.control("restart", "sshd"),
            dump=dump(slurm_state()),
        )


@pytest.mark.slow_subject
class TestLsf(SchedulerConformance):
    @pytest.fixture
    def subject(self, local_cfg, lsf, lab, dump):
        return Subject(
            "lsf",
            local_cfg,
            timeout=180,
            outage=lsf.outage,
            interrupt=lambda status: lab.run("brequeue", status.native_id),
            dump=dump(lsf.folder),
        )
