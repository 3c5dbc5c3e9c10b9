"""The job's entrypoint: runs the app that `gang.json` describes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from . import cluster, formats
from .replica import write_log
from .supervisor import Supervisor


async def run(spec: dict[str, Any], record: cluster.Record) -> bool:
    interrupted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, interrupted.set)
    _beat()
    return await Supervisor(spec, record.write).run(interrupted)


def _beat() -> None:
    """The head lets go of a reader that has left only when it has something to send it.

    Until then that reader holds one of the 100 connections that submits and stops need too.
    """
    write_log(b"\n")
    asyncio.get_running_loop().call_later(formats.HEARTBEAT, _beat)


def main() -> int:
    spec = json.loads(Path(__file__).with_name("gang.json").read_bytes())
    cluster.connect()
    record = cluster.Record(spec["macros"]["app_id"])
    write_log(formats.heading(record.run))
    succeeded = asyncio.run(run(spec, record))
    if spec["output_dir"]:
        with contextlib.suppress(OSError):  # it goes only if the run wrote nothing
            os.rmdir(spec["output_dir"])
    cluster.disconnect()
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
