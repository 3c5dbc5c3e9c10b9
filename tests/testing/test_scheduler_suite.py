"""`SchedulerConformance` catches a scheduler that breaks a promise."""

import asyncio
import contextlib
import inspect
import os
import shutil
import signal
from pathlib import Path

import pytest

from asyncjobx import RetryPolicy
from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import RUNNING
from asyncjobx.testing import Bench, SchedulerConformance, Subject
from asyncjobx.testing.checks import launcher

OUTLIVES = "a_job_outlives_its_launcher"
LINES = "lines_arrive_once_and_resume_from_a_cursor"
TEXT = "arguments_and_env_arrive_byte_for_byte"
GUEST = "it_is_a_good_guest"
LATE = "a_late_call_leaves_the_next_run_alone"
CAUSE = "a_failure_tells_its_cause"
INTERRUPTION = "an_interruption_is_no_success_and_spends_no_retry"
CONTINUED = "a_checkpoint_is_continued_whatever_its_exit_code"
BREAKS = [  # the promise, the scheduler, the test that catches it and a part of the failing line
    (1, "StopsJobsOnClose", OUTLIVES, "take_over"),
    (1, "KeepsJobsInMemory", OUTLIVES, "until_line"),
    (1, "OnlySaysCancelled", OUTLIVES, "_until_silent"),
    (2, "TakesAnyAppForTheSame", "an_id_starts_one_job", "raises(AppExistsError)"),
    (2, "RunsAnEndedAppAgain", "an_id_starts_one_job", 'said("run")'),
    (2, "CutsIdsShort", "an_id_is_exact_or_refused", "raises(UnknownAppError)"),
    (3, "TakesAnyEndForSuccess", "a_failure_names_its_replica_and_exit_code", "FAILED"),
    (3, "GoesByRankZero", "success_needs_every_replica", "FAILED"),
    (3, "TakesAnOutageForNoApps", "an_outage_changes_no_state", "status.stale"),
    (3, "BlamesEveryEndOnAnError", CAUSE, "check_reason"),
    (3, "TellsNoCause", CAUSE, "status.msg"),
    (3, "TellsAnEarlierAttemptsCause", CAUSE, "check_reason"),
    (3, "ForgetsADeletedDependency", "a_dependent_of_a_deleted_app_says_so", "in status.msg"),
    (3, "FailsAStoppedSidecar", "a_sidecar_ends_with_the_other_roles", "states <="),
    (3, "TakesAnInterruptionForSuccess", INTERRUPTION, "until_line"),
    (3, "TakesAnInterruptionForAnError", INTERRUPTION, "Reason.INTERRUPTED"),
    (3, "NeverContinues", CONTINUED, "SUCCEEDED"),
    (3, "TakesALastCheckpointForSuccess", "a_last_checkpoint_is_no_success", "FAILED"),
    (4, "RepeatsLinesOnResuming", LINES, "assert"),
    (4, "LosesStderr", LINES, 'said("err")'),
    (4, "CallsEverythingStdout", LINES, "labels"),
    (4, "GivesWholeLinesOnly", "an_unfinished_last_line_arrives", "last words"),
    (5, "CountsAttemptsAsRetries", "n_retries_are_n_plus_one_attempts", "num_restarts"),
    (5, "SharesOneBudget", "a_failure_spends_its_own_roles_budget", "num_restarts"),
    (5, "AlwaysRestartsTheApp", "a_retry_restarts_what_its_policy_says", "num_restarts"),
    (6, "ExpandsVariables", TEXT, "_TEXTS"),
    (6, "DropsEmptyArguments", TEXT, "_TEXTS"),
    (6, "LosesLastNewlines", TEXT, "_TEXTS"),
    (7, "Sleeps", GUEST, "offences"),
    (7, "WaitsForACommand", GUEST, "offences"),
    (7, "SetsUpLogging", GUEST, "offences"),
    (7, "HandlesSignals", GUEST, "_process_settings"),
    (7, "StartsAThreadPerJob", GUEST, "a thread per job"),
    ("runs", "GivesEveryRunOneUid", "a_waiter_stays_with_its_run", "second.uid"),
    ("runs", "CancelsWhicheverHasTheId", LATE, "new.state"),
    ("runs", "DeletesWhicheverHasTheId", LATE, "bench.until(old.handle"),
    ("outputs", "DeletesOutputs", "outputs_outlast_delete", 'tmp_path / "2"'),
    ("outputs", "SharesTheSnapshot", "a_changed_workspace_is_an_output", "_files(pulled)"),
    ("outputs", "ImportsLiveFiles", "python_is_led_to_the_copy", 'said("path")'),
    ("outputs", "LogsToAPlainFile", "opening_dev_stderr_loses_no_line", 'said("e")'),
    ("limits", "IgnoresTheLimit", "a_limit_holds_with_nobody_attached", "in waiting"),
    ("secrets", "StoresSecrets", "a_secret_reaches_the_job_alone", "canary in text"),
]


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    info = tmp_path / "site" / "broken-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[asyncjobx]\nbroken = broken_schedulers\n")
    shutil.copy(Path(__file__).with_name("broken_schedulers.py"), info.parent)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    hangup = signal.getsignal(signal.SIGHUP)
    yield
    signal.signal(signal.SIGHUP, hangup)


@pytest.mark.parametrize(
    ("name", "test", "line"), [pytest.param(*row[1:], id=f"{row[0]}-{row[1]}") for row in BREAKS]
)
async def test_a_broken_promise_is_caught(name, test, line, caught_at, tmp_path, monkeypatch):
    @contextlib.asynccontextmanager
    async def outage():
        with monkeypatch.context() as patch:
            patch.setenv("OUTAGE", "1")
            yield

    async def interrupt(status):
        (path,) = tmp_path.glob("home/apps/*/*/*/journal")
        while (replica := journal.load(str(path.parent)).replicas[0]).phase != RUNNING:
            await asyncio.sleep(0.01)
        os.kill(replica.pid, signal.SIGTERM)

    # It would wait out the subject's whole timeout.
    until_silent = launcher._until_silent
    monkeypatch.setattr(
        launcher, "_until_silent", lambda *args: asyncio.wait_for(until_silent(*args), 2)
    )
    check = getattr(SchedulerConformance(), f"test_{test}")
    fixtures = {"monkeypatch": monkeypatch, "tmp_path": tmp_path, "policy": RetryPolicy.ROLE}
    arguments = [fixtures[name] for name in [*inspect.signature(check).parameters][1:]]
    subject = Subject(name, {"grace_period": 0}, outage=outage, interrupt=interrupt)
    async with Bench(subject, tmp_path / "home") as bench:
        with caught_at(line):
            await check(bench, *arguments)
