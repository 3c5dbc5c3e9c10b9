"""Signals, requeues and checkpoints, beyond the conformance suite."""

import asyncio
import os
import re
import select
import shlex
import signal
import sys

import pytest
from asyncjobx_hpc import Job
from asyncjobx_hpc.scripts import REPLICA
from asyncjobx_hpc.status import build_status, infer_outcome, status_of
from asyncjobx_hpc.storage.records import read_records

from asyncjobx import AppState, Checkpoint, Reason, Resource, UnsupportedError
from asyncjobx.components.dist import ddp

slurm = pytest.mark.service("slurm")
KEYBOARD_SIGNALS = signal.SIGINT, signal.SIGQUIT
# Says which signals it gets, and leaves with 0 a while after the first. It says so at once, since
# Slurm may kill it meanwhile, and again at the end if there is more to say.
LISTENER = """
import os, signal, subprocess, sys, time
if os.environ.get("ASYNCJOBX_ATTEMPT", "0") != "0":
    sys.exit()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
got = []
for name in "USR1 USR2 TERM INT ALRM XCPU QUIT URG RTMIN".split():
    number = signal.Signals[f"SIG{name}"]
    signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
child = subprocess.Popen(["sleep", "900"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print("started", flush=True)
while not got:
    time.sleep(0.05)
def report():
    return " ".join(["got", *got, "child", "alive" if child.poll() is None else "dead"])
print(first := report(), flush=True)
time.sleep(2)
if report() != first:
    print(report())
"""
APP = (
    'a/state/app:{"format":1,"name":"a","metadata":{},"roles":{"main":1},"after":["b"],"time":1}\n'
)


def listener(bench):
    return bench.app('exec "$1" -c "$2"', sys.executable, LISTENER)


async def schedule_with_quick_replans(bench, app, **arguments):
    """The job then notices within a second that its time limit was changed."""
    plan = await bench.runner.dryrun(app, "slurm", **arguments)
    files = plan.request.files
    files["batch.sh"] = files["batch.sh"].replace("replan_interval=60", "replan_interval=1")
    return await bench.runner.schedule(plan)


async def start_task(folder, program, settings=""):
    for name in ("state", "logs", "tokens"):
        (folder / name).mkdir()
    (folder / "replica.sh").write_text(f"{settings}\n{REPLICA}")
    (folder / "role-main.sh").write_text(program)
    return await asyncio.create_subprocess_exec(
        *("sh", folder / "replica.sh", "main", "0", "0", "ROLE", "0", "host", "0", "0"),
        # A suite that is run in the background has these ignored.
        preexec_fn=lambda: [signal.signal(s, signal.SIG_DFL) for s in KEYBOARD_SIGNALS],
    )


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGINT", "SIGTERM", "SIGQUIT", "SIGRTMIN"])
async def test_a_signal_for_the_task_alone_reaches_the_program(tmp_path, eventually, name):
    """That is how Slurm signals a step where it tracks processes with cgroups."""
    task = await start_task(tmp_path, "exec " + shlex.join([sys.executable, "-c", LISTENER]))
    out, ask = tmp_path / "logs/main.0.0.out", tmp_path / "tokens/main@0@0@ask"
    await eventually(lambda: out.exists() and out.read_text())
    task.send_signal(signal.Signals[name])
    if name in ("SIGINT", "SIGTERM"):
        await eventually(ask.exists)
        ask.unlink()  # the batch script's answer that the job runs on
    assert await task.wait() == 0
    assert out.read_text() == f"started\ngot {name} child alive\n"


async def test_a_program_ends_when_its_task_is_killed(tmp_path, eventually):
    """With a checkpoint it is no descendant of the task, so Slurm may not find it."""
    task = await start_task(tmp_path, "echo $$; exec sleep 900", "_checkpoint=USR1")
    out = tmp_path / "logs/main.0.0.out"
    program = os.pidfd_open(int(await eventually(lambda: out.exists() and out.read_text())))
    task.kill()
    await task.wait()
    await eventually(lambda: select.select([program], [], [], 0)[0])
    os.close(program)


@slurm
async def test_a_signal_reaches_the_program_once_and_decides_nothing(bench_for, local_cfg, lab):
    bench = await bench_for("slurm", local_cfg)

    async def check(name, *flags):
        handle = await bench.submit(listener(bench))
        await bench.until_line(handle, "started")
        job = (await bench.runner.status(handle)).native_id
        await lab.run("scancel", f"--signal={name}", *flags, job)
        outcome = await bench.outcome(handle)
        assert (outcome.status.state, outcome.status.num_restarts) == (AppState.SUCCEEDED, 0)
        assert outcome.said("got")[-1].startswith(f"SIG{name} child"), flags

    # `--signal=B:USR1@90` is delivered as `scancel --batch` is, but up to 30 seconds later.
    cases = ["USR1 --batch", "USR2 --batch", "TERM --batch", "TERM", "USR1", "USR1 --full"]
    cases += ["ALRM", "XCPU --batch", "QUIT --full", "URG --batch"]
    await asyncio.gather(*(check(*case.split()) for case in cases))


@slurm
async def test_a_preemption_signals_requeues_and_says_so(bench_for, local_cfg, lab):
    spare = await bench_for("slurm", local_cfg, partition="spare", sbatch_flags=["--nodelist=n2"])
    main = await bench_for("slurm", local_cfg, sbatch_flags=["--nodelist=n2"])
    saver, last = listener(spare), listener(spare)
    saver.checkpoint, last.max_interruptions = Checkpoint("USR1"), 0
    # With no checkpoint it gets SIGTERM, and leaving with 0 is then no success.
    # It loops, since Slurm may signal the child first.
    first = "trap 'echo saved; exit 0' TERM; echo started; while :; do sleep 900 & wait; done"
    plain = spare.app(f"[ $ASYNCJOBX_ATTEMPT = 0 ] || exit 3; {first}")
    handles = [await spare.submit(app) for app in (saver, last, plain)]
    for handle in handles:
        await spare.until_line(handle, "started")
    watching = asyncio.create_task(spare.outcome(handles[2]))
    await main.submit(main.app("true", resource=Resource(32, 0, 64)))
    waiting = await spare.until(handles[0], lambda status: "to run again" in status.msg)
    assert waiting.state is AppState.PENDING
    assert waiting.msg.startswith("the job was preempted; waiting to run again")
    for handle in handles:
        await lab.hurry((await spare.runner.status(handle)).native_id)
    saved, failed = [await spare.outcome(handle) for handle in handles[:2]]
    assert (saved.status.state, saved.status.num_restarts) == (AppState.SUCCEEDED, 1)
    assert saved.said("got") == ["SIGUSR1 child alive"]
    assert (failed.status.reason, failed.status.num_restarts) == (Reason.INTERRUPTED, 0)
    assert failed.status.msg == "main[0] was interrupted: the job was preempted"
    again = await watching
    assert (again.status.msg, again.status.num_restarts) == ("main[0] exited with code 3", 1)
    assert again.status.roles[0].replicas[0].attempt == 1
    assert [(line.text, line.attempt) for line in again.lines] == [("started", 0), ("saved", 0)]


@slurm
async def test_a_lost_node_is_an_interruption(bench_for, local_cfg, lab):
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--nodelist=n3,n4"])
    app = bench.app("trap 'exit 0' TERM; echo started; sleep 900 & wait", num_replicas=2)
    app.max_interruptions = 0
    handle = await bench.submit(app)
    await bench.until_line(handle, "started")
    await lab.run("scontrol", "update", "node=n4", "state=down", "reason=test")
    # A node that answers a ping meanwhile is back already, and Slurm refuses to resume it.
    resume = "scontrol update node=n4 state=resume || ! sinfo -hn n4 -o %T | grep down"
    await lab.run("sh", "-c", resume)
    status = await bench.wait(handle)
    assert (status.reason, status.num_restarts) == (Reason.INTERRUPTED, 0), status.msg
    assert status.msg == "main[0] was interrupted: a node failed"


@slurm
async def test_a_job_that_requeues_itself_is_requeued_once(bench_for, local_cfg, lab, shims):
    shims.add("scontrol", '[ "$1" != requeue ] || echo requeue >>"$here/calls"; exec "$real" "$@"')
    bench = await bench_for("slurm", local_cfg, time="60")
    app = bench.app(
        "[ $ASYNCJOBX_ATTEMPT = 0 ] || exit 0; "
        "limit() { scontrol update job=$SLURM_JOB_ID TimeLimit=$1; }; "
        "trap 'limit 60; scontrol requeue $SLURM_JOB_ID; exit 0' USR1; limit 2; sleep 900 & wait"
    )
    # The program brings the limit forward once it is ready, and puts it back for the next run.
    app.checkpoint, app.max_interruptions = Checkpoint("USR1", before=120), 0
    handle = await schedule_with_quick_replans(bench, app)
    waiting = await bench.until(handle, lambda s: "time limit" in s.msg or s.is_terminal())
    await lab.hurry(waiting.native_id)
    status = await bench.wait(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg
    assert shims.calls() == ["requeue"]


@slurm
async def test_a_checkpoint_that_cannot_work_is_refused(bench_for, local_cfg, sh):
    app = sh()
    app.checkpoint = Checkpoint(before=120)
    bench = await bench_for("slurm", local_cfg, time="2")
    with pytest.raises(UnsupportedError, match="--no-requeue"):
        await bench.runner.dryrun(app, "slurm", {"sbatch_flags": ["--no-requeue"]})
    status = await bench.wait(await bench.submit(app))
    assert (status.reason, "no time to run" in status.msg) == (Reason.START_FAILED, True)


async def test_only_its_own_attempts_lack_of_memory_labels_a_failure(
    bench_for, local_cfg, lsf, job_dir
):
    bench = await bench_for("lsf", local_cfg)
    script = (
        '[ $ASYNCJOBX_ATTEMPT != $1 ] || echo "Detected 1 oom-kill event(s)" '
        '>>"${TORCHELASTIC_ERROR_FILE%/logs/*}/batch.log"; exit 1'
    )
    earlier, own = await asyncio.gather(
        *(bench.run(bench.app(script, attempt, max_retries=1)) for attempt in "01")
    )
    assert (earlier.status.reason, own.status.reason) == (Reason.ERROR, Reason.OUT_OF_MEMORY)


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("batch", "2 end failed the app ran past its time limit of 5 s", "TIME_LIMIT"),
        ("batch", "2 end failed set-up line failed with code 1: false", "START_FAILED"),
        ("batch", "2 end cancelled it never started, as b had not succeeded", "DEPENDENCY"),
        ("verdict", '["FAILED","the time limit was reached (Slurm: TIMEOUT)",2]', "TIME_LIMIT"),
        ("verdict", '["FAILED","a node failed (Slurm: NODE_FAIL)",2]', "INTERRUPTED"),
        ("verdict", '["FAILED","out of memory (Slurm: OUT_OF_MEMORY)",2]', "OUT_OF_MEMORY"),
        ("verdict", '["FAILED","the job was ended (LSF: EXIT, TERM_RUNLIMIT: x)",2]', "TIME_LIMIT"),
        ("verdict", '["FAILED","job 7 ended without recording its outcome",2]', "LOST"),
        ("verdict", '["CANCELLED","",2]', "CANCELLED"),
    ],
)
def test_the_first_releases_records_have_reasons(file, text, reason):
    record = read_records(f"{APP}a/state/{file}:{text}\n")["a"]
    assert status_of(record, None).reason is Reason[reason]


def test_a_dependency_that_left_no_trace_is_named():
    record = read_records(f"{APP}a/state/job:7\n")["a"]
    status = build_status(record, *infer_outcome(record, Job("a", AppState.CANCELLED), {}))
    assert (status.reason, " b " in status.msg) == (Reason.DEPENDENCY, True)


TRAIN = """
import os, signal, sys, time
import torch, torch.distributed as dist

due = []
signal.signal(signal.SIGUSR1, lambda *_: due.append(True))
dist.init_process_group("gloo")
path = os.path.join(os.environ["ASYNCJOBX_OUTPUT_DIR"], "last.pt")
attempt = int(os.environ["ASYNCJOBX_ATTEMPT"])
torch.manual_seed(0)
model = torch.nn.Linear(1, 1, bias=False)
step = 0
if os.path.exists(path):
    step, weights = torch.load(path)
    model.load_state_dict(weights)
print("resumed", attempt, step)
# Each attempt trains for 20 steps, and the first two then wait for their signal.
while step < 60:
    if step < 20 * (attempt + 1):
        model.zero_grad()
        ((model(torch.ones(1)) - 3) ** 2).sum().backward()
        dist.all_reduce(model.weight.grad)  # by hand, as DistributedDataParallel is slow to load
        model.weight.data -= 0.1 * model.weight.grad / dist.get_world_size()
        if (step := step + 1) % 20 == 0:
            print("reached", step)
        continue
    dist.all_reduce(votes := torch.tensor(len(due)))
    if votes == dist.get_world_size():
        if dist.get_rank() == 0:
            torch.save((step, model.state_dict()), path)
        sys.exit()
    time.sleep(0.05)
print("weight", round(model.weight.item(), 2))
dist.destroy_process_group()
"""


@pytest.mark.service("slurm", "torch")
async def test_training_outlasts_a_preemption_and_its_time_limit(
    bench_for, local_cfg, lab, tmp_path, job_dir, eventually
):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAIN)
    bench = await bench_for("slurm", local_cfg, partition="spare", time="1:00:00")
    app = ddp(script="train.py", j="1x2")
    app.checkpoint = Checkpoint("USR1", before=120)
    handle = await schedule_with_quick_replans(bench, app, workspace=project)

    async def reach(step):
        async with bench.deadline(), bench.runner.logs(handle, follow=True) as lines:
            async for line in lines:
                if line.text.endswith(f"reached {step}"):
                    return await bench.runner.status(handle)

    async def hurry(restart):
        await bench.until(
            handle, lambda s: s.state is AppState.PENDING or s.num_restarts == restart
        )
        await lab.hurry(job)

    job = (await reach(20)).native_id
    node = (await lab.run("squeue", "-h", "-j", job, "-o", "%N")).strip()
    await lab.run("sbatch", "-p", "main", "-w", node, "-c", "32", "-o", os.devnull, "--wrap=true")
    await hurry(1)
    await reach(40)
    # Bring the limit forward, since a short one would depend on how quickly PyTorch loads.
    await lab.run("scontrol", "update", f"job={job}", "TimeLimit=2")
    [journal] = job_dir.glob("slurm/*/state/batch")
    await eventually(lambda: " checkpoint\n" in journal.read_text())
    await lab.run("scontrol", "update", f"job={job}", "TimeLimit=60")
    await hurry(2)
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.status.num_restarts) == (AppState.SUCCEEDED, 2)
    said = set(re.findall(r"resumed \d+ \d+|weight \S+", "\n".join(outcome.texts)))
    assert said == {"resumed 0 0", "resumed 1 20", "resumed 2 40", "weight 3.0"}
