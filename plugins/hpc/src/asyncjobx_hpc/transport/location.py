"""Where a cluster's job folders are: `[USER@]HOST[:PORT][:JOB_DIR]`."""

from __future__ import annotations

import os
import re
import shlex
import socket
from typing import NamedTuple

from asyncjobx import InvalidHandleError, InvalidOptionError
from asyncjobx_hpc.contract import BatchOptions

# No part can start with a dash, and none holds what a ProxyCommand's shell would act on.
_HOST = (
    r"(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+)\])"
    r"(?::(?P<port>[1-9][0-9]{0,4}))?"
)
# Batch systems expand `%` and `\` in paths, and `:` and `,` separate a container's mounts.
_FOLDER = r"(?P<folder>~?/[^\x00-\x1f%\\:,]*)"
_DEFAULT_FOLDER = "~/.asyncjobx-jobs"


class Location(NamedTuple):
    user: str | None
    host: str
    port: int | None
    folder: str

    @classmethod
    def parse(cls, text: str) -> Location:
        parts = re.fullmatch(f"{_HOST}(?::{_FOLDER})?", text, re.ASCII)
        if not parts or int(parts["port"] or 0) > 65535:
            raise InvalidHandleError(f"{text!r} is not of the form [USER@]HOST[:PORT][:JOB_DIR]")
        port = int(parts["port"]) if parts["port"] else None
        host = parts["host"] or parts["ipv6"]
        return cls(parts["user"], host, port, parts["folder"] or _DEFAULT_FOLDER)

    def path(self, *parts: str) -> str:
        """A shell word for a path below the folder."""
        path = "/".join([self.folder, *parts])
        return f'"$HOME"{shlex.quote(path[1:])}' if path[0] == "~" else shlex.quote(path)

    def is_named(self, options: BatchOptions) -> bool:
        """Whether the option `host` names this login, and not only a handle."""
        return options.host is not None and Location.parse(options.host)[:3] == self[:3]

    def is_here(self, options: BatchOptions) -> bool:
        """Whether this machine's own commands reach the cluster."""
        if options.transport == "local":
            return True
        return not self.is_named(options) and self[:3] == (None, socket.gethostname(), None)


def locate(options: BatchOptions) -> str:
    """The location for handles. Without `host` it names this machine, for others to reach."""
    host, folder = options.host, options.job_dir
    if host is not None and not re.fullmatch(_HOST, host, re.ASCII):
        raise InvalidOptionError("host", f"option host: expected [USER@]HOST[:PORT], not {host!r}")
    location = host or socket.gethostname()
    if not folder:
        return location
    if folder.partition("/")[0] not in ("", "~"):
        here = host is None or options.transport == "local"
        folder = os.path.abspath(os.path.expanduser(folder)) if here else f"~/{folder}"
    folder = re.sub(r"/(\.?/)+", "/", f"{folder}/")
    folder = folder if folder in ("/", "~/") else folder[:-1]
    if not re.fullmatch(_FOLDER, folder):
        rule = r"cannot hold a control character or any of % \ : ,"
        raise InvalidOptionError("job_dir", f"option job_dir {rule}: {options.job_dir!r}")
    return location if folder == _DEFAULT_FOLDER else f"{location}:{folder}"
