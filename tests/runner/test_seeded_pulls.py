"""Seeded faults against `pull`. `ASYNCJOBX_TEST_SEEDS=200` runs them for longer."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import pytest

from asyncjobx import BackendUnavailableError, OutputError
from asyncjobx.plugins import Backoff, FolderOutputs

SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 2)))
NAMES = ["last.pt", "log", "ckpt/1.pt", "ckpt/2.pt", "ckpt/deep/é \n"]


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("seed", SEEDS)
async def test_cut_and_cancelled_pulls_leave_whole_files_of_one_run(
    runner, fake, app, tmp_path, monkeypatch, seed
):
    chance, read, to = random.Random(seed), FolderOutputs.read, tmp_path / "to"
    cfg = {"output_root": str(tmp_path / "storage"), "output_url": str(tmp_path / "storage")}
    versions, pulling = set(), None

    async def unreliable(self, wanted):
        async with contextlib.aclosing(read(self, wanted)) as pieces:
            async for piece in pieces:
                yield piece
                if (luck := chance.random()) < 0.1:
                    raise BackendUnavailableError("cut")
                if luck < 0.2:
                    asyncio.get_running_loop().call_later(chance.random() / 500, pulling.cancel)

    monkeypatch.setattr(FolderOutputs, "read", unreliable)
    monkeypatch.setattr(Backoff, "delay", lambda self, error=None: 0)
    for run in range(3):
        handle = await runner.submit(app, cfg=cfg, app_id="a")
        source = Path(fake["a"].submission.output_dir)
        for step in range(2):
            for name in chance.sample(NAMES, 3):
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                size = chance.choice([1, 9, 600_000])
                (source / name).write_bytes(f"{run}{step}".encode() * size)
                os.utime(source / name, (step, step))
            versions |= files(source).items()
            while True:
                await asyncio.wait([pulling := asyncio.create_task(runner.pull(handle, to))])
                if not (pulling.cancelled() or pulling.exception()):
                    break
                assert pulling.cancelled() or not isinstance(pulling.exception(), OutputError)
            assert files(to / "a") == files(source)
        await runner.delete(handle)
    for run, name in enumerate(["a~1", "a~2", "a"]):
        assert files(to / name).items() <= versions
        assert {content[:1] for content in files(to / name).values()} == {str(run).encode()}
