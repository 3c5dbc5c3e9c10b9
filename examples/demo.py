"""Follows a small pipeline of real local jobs with `watch`, then queues a sweep and ranks it.

One job fails on purpose. All of it happens in a temporary home, which is removed afterwards.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from asyncjobx import AppDef, AppState, Role, Runner

PREPARE = """
import time
for shard in range(1, 5):
    time.sleep(0.4)
    print(f"shard {shard}/4 written")
"""
TRAIN = """
import os, random, time
random.seed(os.environ["ASYNCJOBX_REPLICA_ID"])
weight = 0.0
for epoch in range(1, 5):
    for step in range(1, 21):
        x = random.random()
        error = weight * x - 3 * x
        weight -= 0.15 * error * x
        print(f"epoch {epoch} [{'#' * step:<20}] {step * 5}%", end="\\r")
        time.sleep(0.06)
    print(f"epoch {epoch}  weight {weight:.3f}  loss {(weight - 3) ** 2:.4f}")
"""
DOWNLOAD = """
import os, sys, time
print("fetching the tokenizer")
time.sleep(1)
if os.environ["ASYNCJOBX_ATTEMPT"] == "0":
    sys.exit("connection reset")
print("done")
"""
EXPORT = """
import sys, time
print("tracing the model")
time.sleep(3)
print("unsupported operator: fancy_attention", file=sys.stderr)
sys.exit(3)
"""
EVALUATE = """
import time
for split in ("validation", "test"):
    time.sleep(0.5)
    print(f"{split} split scored")
"""
FIT = """
import json, os, sys
lr, weight = float(sys.argv[1]), 0.0
for step in range(20):
    weight -= lr * 2 * (weight - 3)
print(f"weight {weight:.3f}")
with open(os.environ["ASYNCJOBX_OUTPUT_DIR"] + "/metrics.json", "w") as metrics:
    json.dump({"loss": (weight - 3) ** 2}, metrics)
"""
SWEEP = "sweep -s local --id lr --over lr=0.01,0.1,0.3,1.05 --limit 2 -d -- python fit.py {lr}"


def python_app(name: str, code: str, **role: int) -> AppDef:
    return AppDef(name, [Role("worker", entrypoint=sys.executable, args=["-uc", code], **role)])


async def submit_pipeline(runner: Runner) -> list[str]:
    """Returns the apps' ids."""

    async def submit(app: AppDef, *after: str) -> str:
        handles = [f"local:///{app_id}" for app_id in after]
        await runner.submit(app, "local", app_id=app.name, after=handles)
        return app.name

    prepare = await submit(python_app("prepare", PREPARE))
    train = await submit(python_app("train", TRAIN, num_replicas=2), prepare)
    return [
        prepare,
        train,
        await submit(python_app("download", DOWNLOAD, max_retries=1)),
        await submit(python_app("export", EXPORT)),
        await submit(python_app("evaluate", EVALUATE), train),
    ]


async def command(line: str, folder: str) -> None:
    print(f"$ asyncjobx {line}", flush=True)
    environment = {
        **os.environ,
        "ASYNCJOBX_HOME": f"{folder}/home",
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
    }
    words = [sys.executable, "-m", "asyncjobx", *line.split()]
    await asyncio.to_thread(subprocess.run, words, env=environment, cwd=folder, check=False)
    print()


async def main(folder: str) -> None:
    async with Runner(config={}, home=f"{folder}/home") as runner:
        try:
            await command(f"watch {' '.join(await submit_pipeline(runner))}", folder)
            # `sweep -d` only queues the trials. They run two at a time, with nobody attached.
            for line in (SWEEP, "watch lr", "results lr --sort loss"):
                await command(line, folder)
            states = {status.handle: status.state for status in await runner.list()}
        finally:
            # Jobs outlive their launcher, so after a Ctrl-C they have to be stopped.
            await asyncio.gather(*map(runner.delete, await runner.handles()))
    export = states.pop("local:///export")
    if export is not AppState.FAILED or set(states.values()) != {AppState.SUCCEEDED}:
        sys.exit(f"The demo did not go as planned: {states}")
    print("export failed on purpose. Now try your own: asyncjobx run -- python train.py")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="asyncjobx-demo-", ignore_cleanup_errors=True) as folder,
        contextlib.suppress(KeyboardInterrupt),
    ):
        Path(folder, "fit.py").write_text(FIT)
        asyncio.run(main(folder))
