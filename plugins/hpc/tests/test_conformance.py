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


def rows(*names):
    return [f"failures_follow_the_gang_rules[{name}]" for name in names]


def slurm_state():
    return Path(os.environ["SLURM_CONF"]).with_name("state")


@pytest.mark.service("slurm")
@pytest.mark.slow_subject
class TestSlurm(SchedulerConformance):
    repeats = (
        "a_limit_holds_with_nobody_attached",  # test_arrays.py
        "an_outage_changes_no_state",  # test_faults.py
        *rows(  # LSF runs these, which only count retries and replicas
            "a failure spends only its own role's retries",
            "a role's replicas share its retries",
            "an APPLICATION retry restarts a role that has no retries",
            "an elastic role fails below its minimum",
        ),
    )

    @pytest.fixture
    def subject(self, local_cfg, lab, dump):
        return Subject(
            "slurm",
            local_cfg,
            timeout=180,
            outage=lambda: lab.without("slurmctld"),
            interrupt=lambda status: lab.requeue(status.native_id),
            dump=dump(slurm_state()),
        )


@pytest.mark.service("slurm", "sshd")
class TestSlurmOverSsh(SchedulerConformance):
    # Those in which the connection plays a part. Other files test uploads and pulls over it.
    only = (
        "a_cancelled_submit_can_be_repeated",
        "a_job_outlives_its_launcher",
        "a_secret_reaches_the_job_alone",
        "an_outage_changes_no_state",
        "arguments_and_env_arrive_byte_for_byte",
        "exec_runs_where_the_replica_does",
        "it_is_a_good_guest",
        "lines_arrive_once_across_broken_streams",
        "lines_arrive_once_and_resume_from_a_cursor",
    )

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
    # Slurm runs these. They test the folders and scripts, which all batch systems share.
    repeats = (
        "a_cancelled_submit_can_be_repeated",
        "a_changed_workspace_is_an_output",
        "a_dry_run_starts_nothing",
        "a_failure_tells_its_cause",
        "a_last_checkpoint_is_no_success",
        "a_late_call_leaves_the_next_run_alone",
        "a_listing_is_filtered_by_metadata",
        "a_missing_program_fails_the_app",
        "a_run_has_one_uid_for_everyone",
        "a_sidecar_ends_with_the_other_roles",
        "a_waiter_stays_with_its_run",
        "an_unfinished_last_line_arrives",
        "attempts_share_the_output_folder",
        "it_is_a_good_guest",
        "lines_arrive_once_and_resume_from_a_cursor",
        "n_retries_are_n_plus_one_attempts",
        "no_status_has_a_secret_that_the_job_printed",
        "opening_dev_stderr_loses_no_line",
        "outputs_outlast_delete",
        "python_is_led_to_the_copy",
        *rows(
            "a REPLICA retry leaves the others alone",
            "a sidecar's own failure counts, and its retry is not waited for",
            "an APPLICATION retry brings a dropped replica back",
        ),
    )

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
