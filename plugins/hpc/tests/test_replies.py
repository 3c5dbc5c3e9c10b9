"""Reading what the batch systems print, and what the scripts record."""

import contextlib
import json

import pytest
from asyncjobx_hpc import Job
from asyncjobx_hpc.lsf import replies as lsf
from asyncjobx_hpc.slurm import replies as slurm
from asyncjobx_hpc.status import build_status, infer_outcome, status_of
from asyncjobx_hpc.storage.logs import read_sizes, sources_of
from asyncjobx_hpc.storage.records import read_records
from asyncjobx_hpc.transport.location import Location
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncjobx import AppState, AsyncJobXError, BackendRefusedError, BackendUnavailableError

HEADER = "JOBID|STATE|REASON|NAME|WORK_DIR\n"
APP = (
    'a/state/app:{"format":1,"name":"train","metadata":{"k":"v"},"roles":{"w.x":2},'
    '"after":[],"time":1700000000.5}\n'
)
FORMAT_1 = APP + (
    "a/state/batch:1700000001 begin\n"
    "a/state/batch:1700000001 start w.x\n"
    "a/state/batch:1700000009 end replica w.x 1 -9 out of memory\n"
    "a/state/job:17\n"
    "a/state/replica.w.x.0:1700000002 0 start n1\n"
    "a/state/replica.w.x.0:1700000008 0 stop -15\n"
    "a/state/replica.w.x.1:1700000002 0 start n2\n"
    "a/state/replica.w.x.1:1700000003 0 exit 1\n"
    "a/state/replica.w.x.1:1700000003 1 restart\n"
    "a/state/replica.w.x.1:1700000003 1 start n2\n"
    'a/state/replica.w.x.1:1700000007 1 error {"message": "boom"}\n'
    "a/state/replica.w.x.1:1700000007 1 exit -9\n"
)


@pytest.mark.parametrize(
    ("raw", "state", "said"),
    [
        ("CANCELLED+", AppState.CANCELLED, ""),
        ("CANCELLED by 1000", AppState.CANCELLED, ""),
        ("OUT_OF_MEMORY", AppState.FAILED, "out of memory"),
        ("FAILED", AppState.FAILED, "FAILED"),
        ("TIMEOUT", AppState.FAILED, "time limit"),
        ("REQUEUE_HOLD", AppState.PENDING, "REQUEUE_HOLD"),
        ("COMPLETING", AppState.RUNNING, ""),
        ("NEW_THING", AppState.UNKNOWN, "NEW_THING"),
    ],
)
def test_slurm_states(raw, state, said):
    for jobs in slurm.read_squeue(f"{HEADER}7|{raw}|None|a"), slurm.read_sacct(f"7|{raw}|0:0|a"):
        assert jobs["7"].state is state
        assert said in jobs["7"].cause


def test_squeue_is_read_among_warnings_arrays_and_odd_names():
    jobs = slurm.read_squeue(
        f"squeue: warning: something\nCLUSTER: east\n{HEADER}"
        "5_[1-9]|PENDING|Priority|shell\n6_1|RUNNING|None|shell\n7|RUNNING|None|x|y|/a|b/c\n"
        "8+1|COMPLETED|None|het\n8+0|PENDING|ReqNodeNotAvail, UnavailableNodes:n[1-2]|het|/\n"
        "9_2|RUNNING|None|s|/j/.arrays/s.0f\n"
    )
    assert jobs == {
        "6_1": Job("shell", AppState.RUNNING),
        "9_2": Job("s", AppState.RUNNING, directory="/j/.arrays/s.0f", task="s.0f/2"),
        "7": Job("x|y", AppState.RUNNING, directory="/a|b/c"),
        "8": Job("het", AppState.PENDING, "ReqNodeNotAvail, UnavailableNodes:n[1-2]", "/"),
    }
    assert slurm.read_squeue(HEADER) == {}
    assert slurm.read_squeue("") is None


def test_the_latest_accounting_record_counts():
    assert slurm.read_sacct("7|NODE_FAIL|0:0|a\n7|CANCELLED by 0|0:15|a\n")["7"].state.name == (
        "CANCELLED"
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT T DUE TO TIME LIMIT ***", "time limit"),
        ("[T] error: *** JOB 7 ON n1 CANCELLED AT T DUE TO PREEMPTION ***", "preempted"),
        ("*** JOB 7 ON n1 CANCELLED AT T DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***", "node"),
        ("[T] error: *** JOB 7 ON n1 CANCELLED AT T DUE to SIGNAL Terminated ***", None),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT T ***", None),
    ],
)
def test_slurms_last_words(line, said):
    job = slurm.read_farewell(f"*** JOB 7 ON n1 CANCELLED AT T DUE TO JOB REQUEUE ***\n{line}\n")
    assert job.state is (AppState.FAILED if said else AppState.CANCELLED)
    assert (said or "") in job.cause


def test_bjobs_is_read_after_its_chatter():
    rows = [
        {"JOBID": "1", "STAT": "EXIT", "JOB_NAME": "a", "EXIT_REASON": "TERM_MEMLIMIT: killed"},
        {"JOBID": "2", "STAT": "EXIT", "JOB_NAME": "b", "EXIT_CODE": "130"},
        {"JOBID": "3", "ERROR": "Job <3> is not found"},
    ]
    jobs = lsf.read_bjobs(f"LSF is down. Please wait ...\n{json.dumps({'RECORDS': rows})}\nbye")
    assert {n: job.state for n, job in jobs.items()} == dict.fromkeys("12", AppState.FAILED)
    assert "TERM_MEMLIMIT" in jobs["1"].cause
    assert lsf.read_bjobs("No job found\n") == {}
    assert lsf.read_bjobs('{"COMMAND": "bjobs", "RECORDS": [{"JOBID"') is None


def test_records_of_format_1_are_read():
    status = status_of(read_records(FORMAT_1)["a"], None)
    assert (status.state, status.name, status.metadata) == (AppState.FAILED, "train", {"k": "v"})
    assert status.msg == "w.x[1] was killed by SIGKILL: out of memory"
    assert (status.num_restarts, status.structured_error_msg) == (1, '{"message": "boom"}')
    assert (status.end_time - status.start_time).total_seconds() == 8
    assert [
        (r.state.name, r.exit_code, r.attempt, r.hostname) for r in status.roles[0].replicas
    ] == [
        ("CANCELLED", -15, 0, "n1"),
        ("FAILED", -9, 1, "n2"),
    ]


def test_only_the_scripts_own_record_means_success():
    record = read_records(f"{APP}a/state/job:7\na/state/batch:1700000009 end succ")["a"]
    completed = Job("a", AppState.SUCCEEDED)
    assert status_of(record, completed) is None
    assert infer_outcome(record, completed, {})[0] is AppState.FAILED


def test_a_folder_that_cannot_be_read_is_not_a_missing_app():
    assert read_records("grep: a/state/*: No such file or directory\n") == {}
    denied = read_records("grep: a/state/*: Permission denied\n")["a"].error
    stale = read_records(f"{APP}grep: a/state/batch: Stale file handle\n")["a"].error
    newer = read_records(APP.replace('"format":1', '"format":3'))["a"].error
    kinds = [BackendRefusedError, BackendUnavailableError, BackendRefusedError]
    assert list(map(type, (denied, stale, newer))) == kinds
    with pytest.raises(BackendUnavailableError, match="fork"):
        read_records("bash: fork: retry: Resource temporarily unavailable\n")


SAMPLES = [
    FORMAT_1,
    f'{APP}a/state/verdict:["FAILED","x",1]\na/state/cancel:1\na/state/sending:h 1 2\n',
    f"{HEADER}7+0|RUNNING|None|a\n",
    '{"RECORDS":[{"JOBID":"1","STAT":"EXIT","JOB_NAME":"a","EXIT_REASON":"TERM_OWNER"}]}',
    "Job <1>, Job Name <a>\nSubmitted from host <h>\nExited with exit code 1. TERM_RUNLIMIT: x",
    "*** JOB 7 ON n1 CANCELLED AT T DUE TO TIME LIMIT ***",
    "me@[::1]:2200:~/jobs",
    " 12 a/logs/x\nwc: a/logs/y: No such file or directory\n",
]
SPLICES = st.text(max_size=6) | st.sampled_from(
    ["null", "[]", "{}", '"x"', "1e999", "nan", "-1", "9" * 30, "9" * 5000, "[" * 5000, "\n", "٣"]
)


@st.composite
def damaged_replies(draw):
    text = draw(st.sampled_from(SAMPLES))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(SPLICES) + text[at + draw(st.integers(0, 12)) :]
    return text


@settings(max_examples=600, deadline=None, database=None, derandomize=True)
@given(damaged_replies() | st.text())
def test_only_our_own_errors_come_out(text):
    for read in slurm.read_squeue, slurm.read_sacct, lsf.read_bjobs, lsf.read_bhist:
        assert all(isinstance(job, Job) for job in (read(text) or {}).values())
    for read in slurm.read_farewell, lsf.read_farewell:
        assert (read(text) or Job("", AppState.FAILED)).state is not AppState.SUCCEEDED
    assert isinstance(read_sizes(text, ["a/logs/x"])[0], int | AsyncJobXError)
    with contextlib.suppress(AsyncJobXError):
        assert not Location.parse(text).host.startswith("-")
    with contextlib.suppress(AsyncJobXError):
        for record in read_records(text).values():
            outcome = infer_outcome(record, None, {}) or (AppState.FAILED, "")
            status = status_of(record, None) or build_status(record, *outcome)
            json.dumps(status.to_json())
            assert all("/" not in source.key for source in sources_of(status))


def test_like_apps_keep_their_own_uid_time_and_metadata():
    line = '{"format":1,"uid":"%s","name":"a","metadata":{"time":"1"},"roles":{"main":1},"after":[]'
    text = "".join(f'{u}/state/app:{line % u},"time":{t}}}\n' for u, t in (("a1", 1.5), ("b2", 7)))
    first, second = (build_status(r, AppState.PENDING, "") for r in read_records(text).values())
    first.metadata.clear()
    assert [(s.uid, s.submit_time.timestamp()) for s in (first, second)] == [("a1", 1.5), ("b2", 7)]
    assert second.metadata == {"time": "1"}
