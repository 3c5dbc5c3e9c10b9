"""Stops from outside, and what only Docker's own daemon does."""

import copy
import dataclasses
import json
import os
from pathlib import Path

import pytest
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.supervision import supervisor
from asyncjobx_docker.supervision.control import Control

from asyncjobx import AppState, Checkpoint, DeviceMount, PlanWarning, Reason, Runner

pytestmark = [pytest.mark.service("dockerd"), pytest.mark.usefixtures("dockerd")]

UP = "echo up $ASYNCJOBX_ATTEMPT; sleep 900 & while ! wait; do :; done"
FIRST_ONLY = '[ $ASYNCJOBX_ATTEMPT = 0 ] || exit 0; trap "exit $CODE" TERM; ' + UP


@pytest.fixture
def without_live_restore(control):
    """Docker's default, under which a shutdown stops the containers. Logs rotate too."""
    config = Path(os.environ["ASYNCJOBX_TEST_LAB"], "dockerd/daemon.json")
    usual, rotating = config.read_text(), {"log-opts": {"max-size": "1k"}}
    config.write_text(json.dumps({**json.loads(usual), "live-restore": False, **rotating}))
    control("restart", "dockerd")
    yield
    config.write_text(usual)
    control("restart", "dockerd")


async def test_the_daemons_shutdown_is_no_success(without_live_restore, lab, control):
    """Each step has its own Runner, as an open one would hear events and revive supervisors."""

    async def running(code):
        async with Runner() as other.runner:
            handle = await other.runner.submit(lab.app(FIRST_ONLY, env={"CODE": code}), "docker")
            await other.until_line(handle, "up 0")
        return handle

    async def ended(handle):
        async with Runner() as other.runner:
            status = await other.wait(handle)
        return status.state, status.reason, status.num_restarts

    other = copy.copy(lab)
    heard = await running("0")
    # After a retry, we know that the supervisor listens.
    await ended(await lab.submit(lab.app("false", max_retries=1)))
    control("restart", "dockerd")
    assert await ended(heard) == (AppState.SUCCEEDED, None, 1)

    # As when the machine shuts down, nobody hears of the stop.
    trapped, killed = await running("0"), await running("143")
    await lab.kill_the_supervisor()
    control("restart", "dockerd")
    assert await ended(trapped) == (AppState.FAILED, Reason.LOST, 0)
    assert await ended(killed) == (AppState.SUCCEEDED, None, 1)


async def test_a_stop_counts_after_the_daemon_has_forgotten_its_events(lab, dockerd):
    script, names = f"trap 'exit 0' TERM USR2; {UP}", {}
    for ending in "stopped", "finished":
        async with Runner() as runner:  # an open one would revive the supervisor
            app = dataclasses.replace(lab.app(script), max_interruptions=0)
            handle = await runner.submit(app, "docker", {"network": "host"})
            names[ending] = handle, (await runner.status(handle)).native_id
    await lab.until(lambda: all(dockerd("logs", name) for _, name in names.values()))
    await lab.kill_the_supervisor()
    dockerd("stop", names["stopped"][1])
    dockerd("exec", "-d", names["finished"][1], "sh", "-c", "kill -USR2 1")
    assert dockerd("wait", *(name for _, name in names.values())) == "0\n0\n"
    daemon = Daemon(os.environ["DOCKER_HOST"])
    for _ in range(256):  # an event each
        await daemon.call(lambda api: api.images.tag(lab.image, "localhost/noise"))
    await daemon.close()
    dockerd("rmi", "localhost/noise")
    statuses = [await lab.wait(handle) for handle, _ in names.values()]
    assert [(status.state, status.reason) for status in statuses] == [
        (AppState.FAILED, Reason.INTERRUPTED),
        (AppState.SUCCEEDED, None),
    ]


async def test_the_daemons_log_rotation_loses_no_line(without_live_restore, lab):
    _, lines = await lab.run(lab.app("seq 100"))
    assert lines == [str(number) for number in range(1, 101)]


async def test_a_stop_sends_the_checkpoints_signal_and_a_cancel_sigterm(lab, dockerd):
    app = lab.app(f"trap 'echo save; exit 0' USR1; trap 'echo term' TERM; {UP}")
    app.time_limit, app.checkpoint = 900, Checkpoint("USR1")
    handle = await lab.submit(app, grace_period=1)
    await lab.until_line(handle, "up 0")
    name = (await lab.runner.status(handle)).native_id
    assert dockerd("inspect", "--format", "{{.Config.StopTimeout}}", name) == "1\n"
    dockerd("stop", name)
    await lab.until_line(handle, "up 1")
    await lab.runner.cancel(handle)
    assert (await lab.wait(handle)).reason is Reason.CANCELLED
    assert await lab.texts(handle) == ["up 0", "save", "up 1", "term"]


async def test_a_supervisor_that_finishes_a_cancel_sends_no_second_sigterm(lab, monkeypatch):
    signals, kill = [], Control._kill

    async def noted(control, container, name):
        signals.append(name)
        await kill(control, container, name)

    app = lab.app("exec sleep 900")
    app.time_limit, app.checkpoint = 900, Checkpoint("USR1")
    handle = await lab.submit(app, grace_period=0, network="host")
    monkeypatch.setattr(Control, "_kill", noted)
    monkeypatch.setattr(supervisor, "_CANCELLER_FIRST", -60)
    daemon = Daemon(os.environ["DOCKER_HOST"])
    await Control(Store(daemon)).end(lab.id, None, Reason.CANCELLED)
    await supervisor.Supervisor(daemon)._act(lab.id)
    await daemon.close()
    [replica] = (await lab.wait(handle)).roles[0].replicas
    assert ("TERM" in signals, replica.exit_code) == (False, 137)


async def test_another_signal_leaves_the_outcome_to_the_program(lab, dockerd):
    handle = await lab.submit(lab.app(f"trap 'exit 0' HUP; {UP}"))
    await lab.until_line(handle, "up 0")
    dockerd("kill", "--signal", "HUP", (await lab.runner.status(handle)).native_id)
    status = await lab.wait(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 0)


async def test_a_missing_device_fails_the_app_at_its_start(lab):
    status, _ = await lab.run(lab.app("true", mounts=[DeviceMount("/dev/absent", "/dev/absent")]))
    assert (status.reason, "/dev/absent" in status.msg) == (Reason.START_FAILED, True)


async def test_the_daemons_warnings_are_passed_on(lab):
    plan = await lab.runner.dryrun(lab.app("true", port_map={"http": 80}), "docker")
    plan.request["containers"][0]["HostConfig"]["NetworkMode"] = "host"
    with pytest.warns(PlanWarning, match="Docker: Published ports are discarded"):
        await lab.runner.schedule(plan)
