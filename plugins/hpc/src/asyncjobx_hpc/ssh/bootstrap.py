"""Starts the agent on a host, and first sends its code if the host lacks this version."""

from __future__ import annotations

import functools
import json
import os
import shlex
import zlib
from importlib.resources import files
from typing import NamedTuple

from anyio.streams.buffered import BufferedByteReceiveStream

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.local import portable_sources
from asyncjobx_hpc.ssh.host import loader
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import Pipe, login_error

# Never under `job_dir`: a handle could name a folder in which someone else has put code.
_CODE_FOLDER = '"$HOME"/.asyncjobx-jobs/ssh/code'
_CANNOT_START = b"asyncjobx cannot start there: "
_PYTHON = '#!/bin/sh\nexec python3 "$@"\n'  # Debian and Ubuntu have no `python`
_LONGEST_GREETING = 1 << 20


class Code(NamedTuple):
    digest: str
    archive: bytes
    start: str
    loader: str


@functools.cache
def agent_code() -> Code:
    """It blocks."""
    package = files("asyncjobx_hpc")
    modules = ("__init__", "agent", "commands", "environments", "wire")
    names = [f"ssh/host/{module}.py" for module in modules]
    sources = portable_sources() | {"bin/python": _PYTHON}
    for name in (*names, "scripts/setup.sh"):
        sources[f"asyncjobx_hpc/{name}"] = (package / name).read_text("utf-8")
    return Code(
        loader.digest_of(sources),
        zlib.compress(json.dumps(sources).encode(), 3),
        (package / "ssh/start.sh").read_text("utf-8"),
        (package / "ssh/host/loader.py").read_text("utf-8"),
    )


async def start_agent(
    pipe: Pipe, code: Code, location: Location, python: str | None
) -> BufferedByteReceiveStream:
    """Turn a shell into the agent, and return its output."""
    mark, output = os.urandom(12).hex(), BufferedByteReceiveStream(pipe)
    program = shlex.quote(python or "")
    if python and python.startswith("~/"):
        program = f'"$HOME"{shlex.quote(python[1:])}'
    arguments = [program, shlex.quote(code.loader), mark, _CODE_FOLDER, code.digest]
    has_job_dir = location.folder != Location.parse("host").folder
    command = " ".join(["start_agent", *arguments, location.path("ssh") if has_job_dir else "''"])
    try:
        await pipe.send(os.fsencode(f"{code.start}\n{command}; exit\n"))
        while True:
            await output.receive_until(mark.encode(), _LONGEST_GREETING)
            if await output.receive_exactly(1) == loader.READY:
                return output
            await pipe.send(b"%d\n%s" % (len(code.archive), code.archive))
    except BackendUnavailableError as error:
        # The complaint is in the output or, from the system's ssh, in the error.
        _, cannot, why = (os.fsencode(str(error)) + output.buffer).rpartition(_CANNOT_START)
        if cannot:
            said = (cannot + why).decode(errors="replace").strip()
            raise BackendRefusedError(f"{location.host}: {said}") from None
        raise login_error(error, output.buffer) from error
