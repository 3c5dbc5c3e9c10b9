"""The job's entrypoint: runs the app that `gang.json` describes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import ray  # type: ignore[import-not-found]

from . import cluster, formats
from .replica import write_log
from .supervisor import Supervisor


async def run(spec: dict[str, Any], entry: cluster.JobEntry) -> bool:
    _heartbeat()
    return await Supervisor(spec, entry.write).run()


def _heartbeat() -> None:
    """Log empty lines, as the head notices that a reader has left only when it sends it data.

    Until then that reader holds one of the 100 connections that submits and stops need too.
    """
    write_log(b"\n")
    asyncio.get_running_loop().call_later(formats.HEARTBEAT, _heartbeat)


def main() -> int:
    spec = json.loads(Path(__file__).with_name("gang.json").read_bytes())
    ray.init(log_to_driver=False, logging_level="ERROR")
    entry = cluster.JobEntry(spec["macros"]["app_id"])
    write_log(formats.heading(entry.run))
    succeeded = asyncio.run(run(spec, entry))
    if spec["output_dir"]:
        with contextlib.suppress(OSError):  # it fails if the run wrote any file
            os.rmdir(spec["output_dir"])
    ray.shutdown()  # Ray's own exit handler would sleep first
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
