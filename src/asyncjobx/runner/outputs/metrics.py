"""A run's metrics: its metadata in the tracker, and `metrics.json` among its outputs."""

from __future__ import annotations

import asyncio
import contextlib
import json
import posixpath
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from asyncjobx.model.errors import OutputError
from asyncjobx.plugins.contracts.outputs import OutputFile
from asyncjobx.plugins.tracking.runs import RunReader
from asyncjobx.plugins.tracking.urls import without_credentials
from asyncjobx.plugins.tracking.writers import DEFAULT_TRACKER, IN_OUTPUTS, TrackerSetup
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.outputs.storage import RunOutputs
from asyncjobx.runner.tasks import log, plugin_errors

_FILE = "metrics.json"
_MAX_BYTES = 64 << 20


async def read_metrics(engine: Engine, handle: str) -> dict[str, Any]:
    run = await RunOutputs.latest(*await engine.router.route(handle))
    files = await _download(run) if run.status.output_dir else {}
    own = files.pop(_FILE, b"")
    with plugin_errors("the tracker"):
        metadata = await asyncio.to_thread(_metadata, engine, run.handle, run.status.uid, files)
    metrics = {key: value for key, value in metadata.items() if not key.startswith("asyncjobx.")}
    try:
        return {**metrics, **json.loads(own or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        problem = "it is not a JSON object" if isinstance(error, TypeError) else error
        raise OutputError(f"cannot read {_FILE} of {handle}: {problem}") from None


async def _download(run: RunOutputs) -> dict[str, bytes]:
    listed: dict[str, OutputFile] = {}
    for file in await run.list():
        listed.setdefault(file.path, file)  # the output folder's comes before the workspace's
    wanted = {
        path: file
        for path, file in listed.items()
        if file.target is None and path.startswith(f"{IN_OUTPUTS}/") and ".." not in path.split("/")
    }
    if _FILE in listed:
        wanted[_FILE] = _followed(listed[_FILE], listed, run)
    if sum(file.size for file in wanted.values()) > _MAX_BYTES:
        raise OutputError(f"the metrics of {run.handle} are over {_MAX_BYTES >> 20} MiB")
    contents: dict[str, bytearray] = defaultdict(bytearray)
    if wanted:
        async with contextlib.aclosing(run.read(list(wanted.values()))) as pieces:
            async for file, data in pieces:
                contents[file.path] += data
    return {
        path: bytes(contents[file.path]) for path, file in wanted.items() if file.path in contents
    }


def _followed(file: OutputFile, listed: dict[str, OutputFile], run: RunOutputs) -> OutputFile:
    """A job may link the file to that of its best epoch. No link leads out of the outputs."""
    folder, unseen = run.status.output_dir or "/", dict(listed)
    while file.target is not None:
        place = posixpath.join(folder, posixpath.dirname(file.path), file.target)
        if (found := unseen.pop(posixpath.relpath(place, folder), None)) is None:
            problem = f"it links to {file.target}, which is not a file among the outputs"
            raise OutputError(f"cannot read {_FILE} of {run.handle}: {problem}")
        file = found
    return file


def _metadata(
    engine: Engine, handle: str, uid: str | None, files: dict[str, bytes]
) -> dict[str, Any]:
    """From the user's tracker, and then from the one that the job kept with its outputs."""
    if not files:
        return engine.tracking.metadata(handle, uid)
    earlier: dict[str, Any] = {}
    try:
        earlier = engine.tracking.metadata(handle, uid)
    except Exception as error:  # the job may have used its outputs because the tracker is down
        log.warning(
            "%s may lack metrics, as the tracker cannot be read: %s",
            handle,
            without_credentials(str(error)),
        )
    with tempfile.TemporaryDirectory() as folder:
        for path, data in files.items():
            (copy := Path(folder, path)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        setup = TrackerSetup(
            engine.registry, DEFAULT_TRACKER, {"root": f"{folder}/{IN_OUTPUTS}"}, None
        )
        return earlier | RunReader(setup.make()).run_metadata(handle, uid)
