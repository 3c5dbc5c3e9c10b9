"""The queue for GPUs, on a real dockerd. Scripts stand in for NVIDIA's hook and `nvidia-smi`."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from asyncjobx import (
    AppState,
    BackendRefusedError,
    PlanWarning,
    Reason,
    Resource,
    Runner,
    Secret,
)

pytestmark = [pytest.mark.service("dockerd"), pytest.mark.usefixtures("dockerd")]
CFG = {"network": "host", "grace_period": 0}
SHOW = "echo $NVIDIA_VISIBLE_DEVICES $WORD"  # dockerd sets it from the request, for the hook
HOLD = f"{SHOW}; exec sleep 900"
IMAGE = "localhost/three-gpus:1"


@pytest.fixture(scope="module", autouse=True)
def _three_gpus(tmp_path_factory):
    """dockerd takes requests for GPUs if it finds the hook when it starts."""
    hook = Path(os.environ["ASYNCJOBX_TEST_LAB"], "dockerd/bin/nvidia-container-runtime-hook")
    program = (folder := tmp_path_factory.mktemp("image")) / "nvidia-smi"
    listing = 'for n in 0 1 2; do echo "GPU $n: NVIDIA A100 (UUID: GPU-$n$n$n-abc)"; done'
    for path, script in (hook, "cat >/dev/null"), (program, listing):
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    subprocess.run([os.environ["ASYNCJOBX_TEST_CONTROL"], "restart", "dockerd"], check=True)
    base = os.environ["ASYNCJOBX_TEST_BUSYBOX_IMAGE"]
    (folder / "Dockerfile").write_text(f"FROM {base}\nCOPY nvidia-smi /bin/")
    subprocess.run(["docker", "build", "-q", "-t", IMAGE, folder], check=True)


def on_gpus(lab, count, script=HOLD, image=IMAGE, **fields):
    lab.image = image
    return lab.app(script, resource=Resource(-1, count, -1), **fields)


async def first_line(lab, handle):
    async with asyncio.timeout(120), lab.runner.logs(handle, follow=True) as lines:
        return (await anext(lines)).text


async def test_apps_get_separate_gpus_and_wait_for_them(lab, monkeypatch):
    runner = lab.runner
    async with Runner({"schedulers": {"docker": CFG}}) as other:
        submits = (each.submit(on_gpus(lab, 1), "docker") for each in (runner, other))
        handles = await asyncio.gather(*submits)
    holders = {await first_line(lab, handle): handle for handle in handles}
    assert sorted(holders) == ["0", "1"]

    monkeypatch.setenv("WORD", "kept")
    secret = {"WORD": Secret.from_env("WORD")}
    retried = on_gpus(lab, 2, f"{SHOW}; [ $ASYNCJOBX_ATTEMPT = 1 ]", max_retries=1, env=secret)
    waiting = await runner.submit(retried, "docker")
    behind = await runner.submit(on_gpus(lab, 1), "docker")
    status = await runner.status(waiting)
    assert (status.state, status.msg) == (AppState.PENDING, "waiting for 2 GPUs")
    assert await lab.texts(waiting) == []
    await runner.cancel(behind)
    status = await lab.wait(behind)
    assert (status.reason, status.start_time) == (Reason.CANCELLED, None)

    await runner.cancel(holders["0"])
    status = await lab.wait(waiting)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1)
    assert status.start_time > (await lab.wait(holders["0"])).end_time
    assert await lab.texts(waiting) == ["0,2 kept", "0,2 kept"]


async def test_named_gpus_are_shared_at_once_and_given_to_no_further_app(lab):
    for visible in "0", "0,GPU-111":
        app = on_gpus(lab, 1, env={"CUDA_VISIBLE_DEVICES": visible})
        assert await first_line(lab, await lab.runner.submit(app, "docker")) == "all"
    assert (await lab.run(on_gpus(lab, 1, SHOW)))[1] == ["2"]


async def test_an_app_that_can_never_fit_is_refused(lab, dockerd):
    with pytest.raises(
        BackendRefusedError, match="asks for 4 GPUs, and the daemon's machine has 3"
    ):
        await lab.submit(on_gpus(lab, 2, num_replicas=2))
    assert lab.id not in dockerd("ps", "-a", "--format", "{{.Labels}}")


async def test_without_a_list_of_gpus_an_app_takes_the_first(lab, busybox):
    with pytest.warns(PlanWarning, match="lists no GPUs"):
        _, texts = await lab.run(on_gpus(lab, 1, SHOW, busybox, num_replicas=2))
    assert sorted(texts) == ["0", "1"]
