"""An app that is still running during the upgrade.

`released_app.json` holds the create calls that commit 0d3ee57 sent to the daemon for `APP`.
"""

import json
import os
from pathlib import Path

import pytest
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps.lock import app_lock

from asyncjobx import AppDef, AppState, Reason, Role

pytestmark = pytest.mark.service("podman")

SCRIPT = (
    "echo $ASYNCJOBX_ATTEMPT > result; echo up $ASYNCJOBX_ATTEMPT; "
    "[ $ASYNCJOBX_ATTEMPT = 1 ] && exec sleep 900"
)
ROLE = {"entrypoint": "sh", "args": ["-c", SCRIPT], "max_retries": 1, "env": {"A": "b"}}
APP = AppDef("old", [Role("w", "localhost/busybox:1", **ROLE)], {"team": "released"})


async def test_it_is_read_retried_cancelled_and_deleted_with_its_files_kept(lab):
    daemon, runner, lab.id = Daemon(os.environ["DOCKER_HOST"]), lab.runner, "released"
    # A submitter holds the lock, or a supervisor that an earlier test left could start it too.
    async with app_lock(daemon, lab.id):
        for call in json.loads(Path(__file__).with_name("released_app.json").read_text()):
            body, headers = json.dumps(call["body"]), {"Content-Type": "application/json"}
            async with daemon.request(
                "POST", call["path"], data=body, headers=headers, **call["params"]
            ):
                pass
        lab.podman("start", *lab.containers())
    await daemon.close()

    [status] = [s for s in await runner.list("docker") if s.handle.endswith("/released")]
    handle = status.handle
    assert (status.name, status.uid, status.output_dir) == ("old", "61e0fa5d6bb1", None)
    async with runner.logs(handle, follow=True) as lines:
        assert [(await anext(lines)).text for _ in range(2)] == ["up 0", "up 1"]
    assert await runner.describe(handle) == APP
    assert await lab.submit(APP) == handle
    found = await runner.list("docker", metadata=APP.metadata)
    assert [status.handle for status in found] == [handle]
    assert len(lab.containers()) == 2
    # The released code may be reading too, and knows only its own format.
    steps = lab.podman("volume", "inspect", "asyncjobx.released.step-61e0fa5d6bb1-1")
    assert json.loads(json.loads(steps)[0]["Labels"]["asyncjobx.step"])["format"] == 1

    await runner.cancel(handle)
    ended = await lab.wait(handle)
    assert (ended.state, ended.uid, ended.num_restarts) == (AppState.CANCELLED, status.uid, 1)
    assert ended.reason is Reason.CANCELLED
    assert await runner.delete(handle)
    assert await lab.pull(handle) == {"result": "1\n", "result~2": "0\n"}
    await runner.delete(handle, outputs=True)
    await lab.until(lambda: not lab.traces())
