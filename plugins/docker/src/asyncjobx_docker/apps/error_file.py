"""The file in which a failing replica can leave its traceback, as torchelastic does."""

from __future__ import annotations

import contextlib
import io
import tarfile
from typing import Any

from asyncjobx import BackendError
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.apps.state import environment

ERROR_FILE_ENV = "TORCHELASTIC_ERROR_FILE"
ERROR_FILE = "/tmp/asyncjobx-error.json"
_LONGEST = 32 << 10  # it goes into the app's record, and so into every list


async def read_error_file(daemon: Daemon, inspection: Any) -> str:
    """Empty if there is none, or it cannot be had: a status never waits for it."""
    with contextlib.suppress(BackendError, tarfile.TarError), reading("an error file"):
        path, archive = f"containers/{inspection['Id']}/archive", b""
        stream = daemon.stream("GET", path, path=environment(inspection)[ERROR_FILE_ENV])
        async with contextlib.aclosing(stream) as chunks:
            async for chunk in chunks:
                if len(archive := archive + chunk) > _LONGEST:
                    return ""
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            member = tar.next()
            if member and member.isfile() and (file := tar.extractfile(member)):
                return file.read(_LONGEST).decode(errors="replace")
    return ""
