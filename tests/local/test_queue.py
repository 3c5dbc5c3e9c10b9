"""The queue, with a script in the place of `nvidia-smi`. Each Runner has its own supervisor."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    Checkpoint,
    InvalidOptionError,
    PlanWarning,
    Reason,
    Resource,
    Runner,
    UnknownAppError,
    UnsupportedError,
)

SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 1)))
SHOW = "echo ${CUDA_VISIBLE_DEVICES-unset}"
HOLD = f"{SHOW}; hold $ASYNCJOBX_APP_ID.go"
QUEUEING = "from asyncjobx.builtin.local.supervisor import queueing, queue_file\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes the megabytes in use on each GPU, out of 1,000."""
    program, table = tmp_path / "bin/nvidia-smi", tmp_path / "bin/table"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\n[ "$1" = -L ] || exec cat {table}\n'
        f"for i in $(cut -d, -f1 {table}); do\n"
        'echo "GPU $i: X (UUID: GPU-${i}abc)"; echo "  MIG 1g Device 0: (UUID: MIG-$i)"; done\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_usage(*used):
        rows = [f"{index}, {megabytes}, 1000\n" for index, megabytes in enumerate(used)]
        table.with_suffix(".new").write_text("".join(rows))
        table.with_suffix(".new").rename(table)

    set_usage(0, 0)
    return set_usage


def gpus(count):
    return Resource(1, count, 1)


async def start(lab, app_id, count=1, script=HOLD, cfg=None, after=(), **fields):
    """As a command does: through a Runner that is closed afterwards."""
    app = AppDef("job", [lab.role(script, **{"resource": gpus(count)} | fields)])
    async with Runner() as runner:
        return await runner.submit(app, "local", cfg, app_id=app_id, after=after)


async def devices(lab, handle):
    async with asyncio.timeout(60), lab.runner.logs(handle, follow=True) as lines:
        return (await anext(lines)).text


async def finish(lab, *handles):
    for handle in handles:
        Path(f"{handle.rpartition('/')[2]}.go").touch()
    for handle in handles:
        (await lab.wait(handle)).raise_for_status()


async def waits(lab, handle):
    status = await lab.runner.status(handle)
    assert status.state is AppState.PENDING
    return status.msg


async def test_replicas_get_blocks_of_what_the_submitter_sees(lab, machine, monkeypatch):
    def shown(count, cfg=None, **fields):
        return lab.output(SHOW, cfg, resource=gpus(count), num_replicas=2, **fields)

    machine(0, 0, 0, 0)
    assert await shown(2) == ["0,1", "2,3"]
    assert await shown(3, env={"CUDA_VISIBLE_DEVICES": "7"}) == ["7", "7"]
    assert await shown(3, {"auto_set_cuda_visible_devices": False}) == ["unset", "unset"]
    with pytest.raises(UnsupportedError, match="asks for 6 GPUs, and this machine shows 4"):
        await lab.start("true", resource=gpus(3), num_replicas=2, app_id="never")
    with pytest.raises(UnknownAppError):
        await lab.runner.status("local:///never")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-1a")
    assert await shown(1) == ["3", "GPU-1a"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(PlanWarning, match="shows none"):
        assert await shown(1) == ["", ""]


async def test_a_gpu_is_taken_under_any_name_and_when_a_role_names_it(lab, machine, monkeypatch):
    pinned = await start(lab, "pinned", env={"CUDA_VISIBLE_DEVICES": "GPU-0a"})
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-1abc")
        named = await start(lab, "named")
    last = await start(lab, "last")
    assert await devices(lab, named) == "GPU-1abc"
    assert await waits(lab, last) == "waiting for 1 GPU"
    await finish(lab, named, last)
    await finish(lab, pinned)
    assert await lab.lines(last) == ["1"]


async def test_small_apps_fill_a_gap_and_do_not_starve_a_large_one(lab, machine):
    first, large, filler, late = [
        await start(lab, app_id, count)
        for app_id, count in {"first": 1, "large": 2, "filler": 1, "late": 1}.items()
    ]
    assert [await devices(lab, first), await devices(lab, filler)] == ["0", "1"]
    await finish(lab, first)
    later = await start(lab, "later")  # its submit returns once the queue has considered it
    assert await waits(lab, large) == "waiting for 2 GPUs"
    await finish(lab, filler)
    assert await devices(lab, large) == "0,1"
    assert await waits(lab, late) == await waits(lab, later) == "waiting for 1 GPU"
    await lab.runner.cancel(late)
    assert (await lab.wait(late)).reason is Reason.CANCELLED
    await finish(lab, large, later)
    assert await lab.lines(late) == []


async def test_a_gpu_that_someone_else_has_filled_is_skipped(lab, machine, patch_supervisor):
    patch_supervisor(QUEUEING + "queueing._RECHECK = 0.1")
    machine(900, 300, 0)
    emptiest, other, last = [await start(lab, app_id) for app_id in "abc"]
    assert [await devices(lab, emptiest), await devices(lab, other)] == ["2", "1"]
    await lab.until(lambda: any(record["event"] == "note" for record in lab.records(last)))
    assert await waits(lab, last) == "waiting for 1 GPU; other processes have filled GPU 0"
    machine(0, 990, 990)
    assert await devices(lab, last) == "0"
    await finish(lab, emptiest, other, last)
    assert (await lab.wait(last)).msg == ""


async def test_cpus_and_max_running(lab):
    three = await start(lab, "three", 0, cfg={"cpus": 4}, num_replicas=3)
    two = await start(lab, "two", cfg={"cpus": 4}, resource=Resource(1, 0, 1), num_replicas=2)
    one, other = [await start(lab, app_id, 0, cfg={"max_running": 1}) for app_id in "ab"]
    assert await waits(lab, two) == "waiting for 2 CPUs (cpus=4)"
    assert await waits(lab, other) == "waiting for its turn (max_running=1)"
    with pytest.raises(UnsupportedError, match="asks for 5 CPUs, and the option cpus is 4"):
        await start(lab, "five", 0, cfg={"cpus": 4}, num_replicas=5)
    with pytest.raises(InvalidOptionError, match="max_running must be at least 1"):
        await start(lab, "none", 0, cfg={"max_running": 0})
    await finish(lab, three, two, one, other)


async def test_restarts_keep_their_place_and_waiting_costs_no_time(lab, machine):
    machine(0)
    say = "echo $ASYNCJOBX_APP_ID $ASYNCJOBX_ATTEMPT >> ran"
    script = f"{say}; case $ASYNCJOBX_ATTEMPT in 0) exit 1;; 1) exec sleep 60;; esac"
    gate = await start(lab, "gate")
    long = AppDef("job", [lab.role(script, resource=gpus(1), max_retries=1)], time_limit=62)
    long.checkpoint = Checkpoint("TERM", before=60)
    restarted = await lab.runner.submit(long, app_id="long")
    # It would wait for longer than its limit. The dependent must not take the GPU before its turn.
    short = await lab.start(say, app_id="short", resource=gpus(1), time_limit=1.9)
    dependent = await start(lab, "dependent", script=say, after=[short])
    await finish(lab, gate, restarted, short, dependent)
    assert Path("ran").read_text().split("\n")[:-1] == [
        *("long 0", "long 1", "long 2", "short 0", "dependent 0")
    ]


async def test_a_wait_for_many_apps_names_a_few(lab, machine):
    machine(0)
    earlier = [await start(lab, name) for name in "abcde"]
    last = await start(lab, "last", after=earlier)
    assert (await lab.runner.status(last)).msg == "waiting for a, b, c and 2 more"
    await finish(lab, *earlier, last)


async def test_a_job_lends_its_gpu_to_an_app_that_it_submits(lab, machine):
    machine(0)
    inner = "asyncjobx run --gpus 1 -- sh -c 'echo $CUDA_VISIBLE_DEVICES > inner'"
    await lab.output(inner, resource=gpus(1))
    assert Path("inner").read_text() == "0\n"


async def test_a_job_without_a_supervisor_keeps_its_gpu_until_it_ends(lab, machine):
    machine(0)
    orphan, doomed = await start(lab, "orphan"), await start(lab, "doomed")
    await devices(lab, orphan)
    await lab.kill(*lab.supervisor_and_standby(orphan), *lab.supervisor_and_standby(doomed))
    last = await start(lab, "last", script="touch started")
    # Nobody reads a status, so only the supervisor of `last` can do this.
    await lab.until(lambda: lab.records(orphan)[-1]["event"] == "owner")
    assert await waits(lab, last) == "waiting for 1 GPU"
    Path("orphan.go").touch()
    await lab.until(Path("started").exists)
    assert [(await lab.wait(each)).reason for each in (orphan, doomed)] == [Reason.LOST] * 2


async def test_a_driver_that_hangs_is_not_taken_for_no_gpu(lab, machine, patch_supervisor):
    patch_supervisor("from asyncjobx.builtin.local.supervisor import gpus; gpus._TIMEOUT = 0.1")
    Path("bin/nvidia-smi").write_text("#!/bin/sh\nexec sleep 60\n")
    with pytest.raises(BackendRefusedError, match="nvidia-smi did not answer"):
        await start(lab, "a")


async def test_a_queue_that_cannot_be_written_is_named_and_tried_again(lab, machine):
    await lab.output("true")
    (obstacle := lab.folder(".queues")).touch()
    handle = await start(lab, "a")
    await lab.until(lambda: lab.records(handle)[-1]["event"] == "note")
    assert f"cannot use the queue in {obstacle}" in await waits(lab, handle)
    obstacle.unlink()
    await finish(lab, handle)


async def test_nothing_starts_during_a_shutdown(lab, machine, patch_supervisor):
    patch_supervisor("from asyncjobx.builtin.local.supervisor import shutdown as s; s._LONGEST = 2")
    machine(0)
    first, second = [await lab.start(HOLD, app_id=name, resource=gpus(1)) for name in "ab"]
    await devices(lab, first)
    began = asyncio.get_running_loop().time()
    os.kill(lab.supervisor_and_standby(first)[0], 15)
    await lab.runner.cancel(first)
    await finish(lab, second)
    assert asyncio.get_running_loop().time() - began >= 2


@pytest.mark.parametrize("seed", SEEDS)
async def test_racing_submitters_and_kills_neither_share_nor_lose_a_gpu(
    lab, machine, patch_supervisor, seed
):
    patch_supervisor(QUEUEING + "queue_file._SLACK = -40")  # the file is often rewritten too
    machine(0, 0, 0)
    chance = random.Random(seed)
    script = (
        'all=$(echo $CUDA_VISIBLE_DEVICES | tr , " "); '
        "for i in $all; do mkdir gpu$i || echo $i >> twice; done; echo $ASYNCJOBX_APP_ID >> ran; "
        "sleep .05; for i in $all; do rmdir gpu$i; done"
    )

    async def submit(name, counts):
        async with Runner() as runner:
            return [
                await runner.submit(
                    AppDef("job", [lab.role(script, resource=gpus(count))]), app_id=f"{name}{n}"
                )
                for n, count in enumerate(counts)
            ]

    Path("ran").touch()
    gate = await start(lab, "gate", 3)
    batches = await asyncio.gather(
        *(submit(name, chance.choices((1, 1, 2, 3), k=4)) for name in "abcdefgh")
    )
    Path("gate.go").touch()
    lost = set()
    for turn, batch in enumerate(chance.sample(batches, 6)):
        await lab.until(lambda turn=turn: Path("ran").read_text().count("\n") > 2 * turn)
        await asyncio.sleep(chance.random() / 20)
        supervisor, standby = lab.records(batch[0])[0]["owner"]["pids"]
        if all(lab.records(handle)[-1]["event"] != "end" for handle in batch[-2:]):
            both = turn % 3 == 1
            with contextlib.suppress(ProcessLookupError):  # its last apps have ended since
                await lab.kill(*(supervisor, standby)[: 1 + both])
                lost.update(batch if both else ())
    # It starts only if every GPU comes back, and no reader helps with that.
    whole = await start(lab, "whole", 3, f"{script}; touch whole")
    await lab.until(Path("whole").exists)
    for handle in (gate, whole, *(handle for batch in batches for handle in batch)):
        status = await lab.wait(handle)
        assert status.reason is None or (handle in lost and status.reason is Reason.LOST), status
    ran = Path("ran").read_text().split()
    assert len(ran) == len(set(ran)) >= 33 - len(lost)
    assert not Path("twice").exists()
