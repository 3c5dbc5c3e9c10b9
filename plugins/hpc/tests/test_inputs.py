"""Inputs of many apps at once, beyond the conformance suite."""

import hashlib
import os

import pytest
from asyncjobx_hpc.ssh.connection import Connection

from asyncjobx import AppState, BackendRefusedError, Input

SUMS = 'cd "$ASYNCJOBX_OUTPUT_DIR/.asyncjobx" && echo has $(cat common empty own | md5sum)'


def app_with(bench, **contents):
    app = bench.app(SUMS)
    app.inputs = {name: Input(hashlib.md5(c).hexdigest(), c) for name, c in contents.items()}
    return app


async def check_a_map(bench, common):
    owns = [b"\0'small\n", b"other", os.urandom(200_001)]
    apps = [app_with(bench, common=common, empty=b"", own=own) for own in owns]
    subject = bench.subject
    async with bench.deadline(), bench.runner.map(apps, subject.scheduler, subject.cfg) as stream:
        async for index, status in stream:
            expected = f"{hashlib.md5(common + owns[index]).hexdigest()} -"
            assert (await bench.outcome(status.handle)).said("has") == [expected]


@pytest.mark.service("slurm", "sshd")
async def test_an_array_takes_one_upload(bench_for, ssh_cfg, shims, job_dir):
    shims.count("tar", "sbatch")
    await check_a_map(await bench_for("slurm", ssh_cfg), os.urandom(3_000_000))
    assert shims.calls() == ["tar", "sbatch"]
    assert os.listdir(job_dir / "uploads") == []


@pytest.mark.service("sshd")
async def test_a_host_is_sent_a_common_input_once(bench_for, ssh_cfg, monkeypatch):
    sent, call = [], Connection.call

    async def counting(*arguments, data=b""):
        sent.append(len(data))
        return await call(*arguments, data=data)

    monkeypatch.setattr(Connection, "call", counting)
    del ssh_cfg["poll_interval"]
    await check_a_map(await bench_for("ssh", ssh_cfg), os.urandom(9_000_000))
    assert sum(sent) == 9_200_001


async def test_a_failed_upload_leaves_nothing(bench_for, local_cfg, lsf, shims, job_dir):
    bench = await bench_for("lsf", local_cfg)
    app = app_with(bench, common=bytes(1_000_000), empty=b"", own=b"")
    shims.add("tar", 'head -c 99999 | "$real" "$@"')
    with pytest.raises(BackendRefusedError, match=r"cannot upload the inputs: .*Unexpected EOF"):
        await bench.submit(app, app_id="cut")
    assert [*job_dir.glob("*/*")] == []
    shims.count("tar")
    for _ in range(2):
        handle = await bench.submit(app, app_id="cut")
    assert shims.calls() == ["tar"]
    assert (await bench.wait(handle)).state is AppState.SUCCEEDED
