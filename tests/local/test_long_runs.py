"""Checkpoints, shutdowns and causes, as far as the conformance suite cannot know of them."""

import json
import os
import signal
from pathlib import Path

import pytest

from asyncjobx import AppDef, AppState, Checkpoint, Reason
from asyncjobx.builtin.local.records import journal, owners
from asyncjobx.builtin.local.status import status_of
from asyncjobx.gang import processes

# It saves slowly, with a child that a signal would kill. Its second attempt is the last.
SAVER = """
[ $ASYNCJOBX_ATTEMPT = 1 ] && exit
sleep 300 & child=$!
trap 'echo $$ >> signalled' USR1
echo $$ >> pids
hold saved$ASYNCJOBX_REPLICA_ID
grep -q 'State:.[RSD]' /proc/$child/status && echo child lives
exit $((3 * ASYNCJOBX_REPLICA_ID))
"""
# The supervisor's time runs only once the file exists, so no trap is ever set too late.
WAITS_FOR_A_FILE = """
import os
from asyncjobx.builtin.local.supervisor.app import App
App._elapsed = lambda app, real=App._elapsed: real(app) * os.path.exists({path!r})
"""


async def start_saver(lab, patch_supervisor):
    patch_supervisor(WAITS_FOR_A_FILE.format(path=str(Path.cwd() / "due")))
    app = AppDef("job", [lab.role(SAVER, num_replicas=2)], time_limit=100.1)
    app.checkpoint = Checkpoint("USR1", before=100)
    handle = await lab.runner.submit(app)
    return handle, await lab.pids("pids", 2)


@pytest.mark.parametrize("moment", ["before the signal", "after it", "after an exit"])
async def test_the_standby_goes_on_with_a_checkpoint(lab, patch_supervisor, moment):
    handle, pids = await start_saver(lab, patch_supervisor)

    async def reach(now):
        if now == moment:
            await lab.kill(lab.supervisor_and_standby(handle)[0])

    await reach("before the signal")
    Path("due").touch()
    await lab.pids("signalled", 2)
    Path("due").unlink()
    await reach("after it")
    Path("saved1").touch()
    await lab.until(lambda: any(record.get("code") == 3 for record in lab.records(handle)))
    await reach("after an exit")
    Path("saved0").touch()
    status = await lab.wait(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1)
    assert sorted(await lab.pids("signalled")) == sorted(pids)
    assert await lab.lines(handle) == ["child lives"] * 2


async def test_a_program_that_ignores_the_signal_is_stopped_and_continued(lab):
    app = AppDef("job", [lab.role("trap '' USR1; exec sleep 300")], time_limit=0.6)
    app.checkpoint = Checkpoint("USR1", before=0.2, max_continuations=1)
    status = await lab.wait(await lab.runner.submit(app))
    assert (status.reason, status.num_restarts) == (Reason.TIME_LIMIT, 1)
    assert (status.end_time - status.start_time).total_seconds() > 0.79  # a fresh limit each time


async def canary(lab, handle):
    marker = f"supervisor:canary-{lab.records(handle)[0]['owner']['id']}"
    (pid,) = await lab.until(
        lambda: [pid for pid in processes.table() if owners.marker_of(pid) == marker]
    )
    return pid


async def test_a_success_after_a_stray_signal_to_the_supervisor_is_a_success(lab):
    handle = await lab.start("echo $$ >> pids; hold go")
    await lab.pids("pids")
    for pid in lab.supervisor_and_standby(handle):
        os.kill(pid, signal.SIGTERM)
    watcher = await canary(lab, handle)
    Path("go").touch()
    (await lab.wait(handle)).raise_for_status()
    await lab.until(lambda: not lab.is_alive(watcher))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
async def test_a_shutdown_is_no_success(lab, number):
    script = "trap 'exit 0' TERM HUP; echo $$ >> pids; hold never"
    handle = await lab.start(script, max_retries=1)
    later, jobs = await lab.start("true", after=handle), await lab.pids("pids")
    for pid in [*lab.supervisor_and_standby(handle), await canary(lab, handle), *jobs]:
        os.kill(pid, number)
    status = await lab.wait(handle)
    assert (status.reason, status.num_restarts) == (Reason.INTERRUPTED, 0)
    assert status.msg.startswith("w[0] was interrupted")
    assert (await lab.wait(later)).reason is Reason.DEPENDENCY
    await lab.until(lambda: not any(map(lab.is_alive, lab.supervisor_and_standby(handle))))


async def test_sigterm_to_the_supervisor_alone_stops_no_job(lab):
    handle = await lab.start("echo $$ >> pids; exec sleep 300")
    (job,) = await lab.pids("pids")
    for pid in lab.supervisor_and_standby(handle):
        os.kill(pid, signal.SIGTERM)
    assert await lab.output("echo new") == ["new"]
    assert lab.is_alive(job)
    await lab.runner.cancel(handle)
    assert (await lab.wait(handle)).reason is Reason.CANCELLED


async def test_the_cause_waits_for_the_relay_and_outlasts_the_log(lab):
    handle = await lab.start("echo $$ >> pids; hold go; echo 'KeyError: lr' >&2; exit 1")
    await lab.pids("pids")
    supervisor = lab.supervisor_and_standby(handle)[0]

    def relays():  # it sets its name a moment after it has started
        return [pid for pid in processes.children(supervisor) if b"relay" in processes.name_of(pid)]

    (relay,) = await lab.until(relays)
    os.kill(relay, signal.SIGSTOP)
    try:
        Path("go").touch()
        await lab.until(lambda: any("code" in record for record in lab.records(handle)))
        await lab.kill(supervisor)
    finally:
        os.kill(relay, signal.SIGCONT)
    await lab.wait(handle)
    (lab.folder(handle) / "w.0.0.stderr").unlink()
    status = status_of(journal.load(str(lab.folder(handle))))
    assert status.msg == "w[0] exited with code 1: KeyError: lr"


@pytest.mark.parametrize(
    ("state", "cause", "replica", "reason"),
    [
        ("FAILED", "", 0, "ERROR"),
        ("FAILED", "cannot start 'x': not found on PATH", 0, "START_FAILED"),
        ("FAILED", "the app ran past its time limit of 2 s", None, "TIME_LIMIT"),
        ("FAILED", "its supervisor was lost before it could start", None, "LOST"),
        ("FAILED", "its supervisor was killed or the host restarted", 0, "LOST"),
        ("CANCELLED", "a, which it was to run after, ended FAILED", None, "DEPENDENCY"),
        ("CANCELLED", "", None, "CANCELLED"),
    ],
)
def test_an_app_of_the_first_release_has_a_reason(state, cause, replica, reason):
    data = Path(__file__).with_name("format-1").joinpath("journal").read_bytes()
    end = {"event": "end", "state": state, "cause": cause, "replica": replica, "time": 1}
    assert status_of(journal.replay(data + json.dumps(end).encode())).reason == reason
