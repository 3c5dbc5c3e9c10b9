"""Starts the supervisor. A file lock keeps it to one per user and daemon."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from asyncjobx import BackendRefusedError
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps.state import FORMAT

# The supervisor outlives the job, so it inherits none of the other variables: some may be secrets.
_INHERITED = re.compile(
    r"HOME|PATH|TMPDIR|TEMP|TMP|LANG|LC_\w+|(DY)?LD_LIBRARY_PATH|PYTHON(HOME|UTF8|USERBASE)"
    r"|SSL_CERT_(FILE|DIR)|DOCKER_(CONFIG|CERT_PATH|TLS_VERIFY)|(?i:(HTTPS?|NO)_PROXY)"
)


def lock_path(host: str) -> Path:
    """The lock is not in the home, which may be absent or shared with other machines."""
    folder = Path(tempfile.gettempdir(), f"asyncjobx-docker-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o022:
        raise PermissionError(f"{folder} is not this user's own folder")
    # An older release's supervisor cannot serve a newer format, so each format has its own lock.
    return folder / f"{hashlib.sha256(os.fsencode(host)).hexdigest()[:16]}-{FORMAT}.log"


def take_lock(host: str) -> int | None:
    """The locked file, which is also the supervisor's log; None if a supervisor has it."""
    path = lock_path(host)
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:  # else a supervisor removed it as it left
                os.ftruncate(descriptor, 0)
                return descriptor
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        os.close(descriptor)


async def spawn_supervisor(daemon: Daemon) -> None:
    """Start a supervisor for the daemon, unless one holds the lock."""
    try:
        await anyio.to_thread.run_sync(_spawn, daemon.host, daemon.trusted)
    except (OSError, subprocess.CalledProcessError) as error:
        message = f"cannot start the process that enforces retries and limits: {error}"
        raise BackendRefusedError(message) from error


def _spawn(host: str, trusted: bool) -> None:
    if (descriptor := take_lock(host)) is None:
        return
    command = [sys.executable, "-P", "-m", f"{__package__}.supervisor", host]
    env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    with open(descriptor, "ab") as log:
        # The shell exits at once, so the supervisor is no child that we would have to reap.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command, *(["--trusted"] if trusted else [])],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env={**env, "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            start_new_session=True,
            check=True,
        )
