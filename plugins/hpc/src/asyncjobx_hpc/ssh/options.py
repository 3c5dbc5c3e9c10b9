from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from asyncjobx.local import LocalOptions
from asyncjobx.plugins import option
from asyncjobx_hpc.contract import BatchOptions


@dataclass(frozen=True, kw_only=True)
class SshOptions(LocalOptions):
    host: str = option(
        connection=True, help="The machine, as [USER@]HOST[:PORT] or a name from the SSH config."
    )
    transport: Literal["asyncssh", "ssh"] = option(
        "asyncssh",
        connection=True,
        help="How `host` is reached. `ssh` runs the system's client, and so reuses a "
        "ControlMaster login.",
    )
    ssh_config: str | None = option(
        None, connection=True, help="An SSH config file to read in place of ~/.ssh/config."
    )
    python: str | None = option(
        None,
        connection=True,
        help="The Python, 3.10 or later, that supervises jobs there. By default the first on the "
        "login's PATH.",
    )
    job_dir: str | None = option(
        None,
        help="Holds records, logs, workspaces and outputs, in place of the account's asyncjobx "
        "home there. Like another home, it has a queue of its own.",
    )
    setup: list[str] = option(
        [], help="Lines of bash that run there at the submit. The app gets what they export."
    )

    def for_login(self) -> BatchOptions:
        return BatchOptions(
            host=self.host,
            transport=self.transport,
            ssh_config=self.ssh_config,
            job_dir=self.job_dir,
        )

    def for_host(self) -> LocalOptions:
        return LocalOptions(**{f.name: getattr(self, f.name) for f in fields(LocalOptions)})
