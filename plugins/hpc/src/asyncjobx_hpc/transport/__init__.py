"""Runs bash on the login node, whether that is this machine or another."""

from __future__ import annotations

from asyncjobx_hpc.contract import BatchOptions
from asyncjobx_hpc.transport.asyncssh_client import AsyncSsh
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.processes import Local, SystemSsh
from asyncjobx_hpc.transport.shells import Transport


def choose_transport(location: Location, options: BatchOptions) -> Transport:
    if location.is_here(options):
        return Local()
    kind = SystemSsh if options.transport == "ssh" else AsyncSsh
    # A handle can come from anyone. Its host gets only what the SSH config gives it by name.
    return kind(location, options.ssh_config, is_named=location.is_named(options))
