"""Runs bash on the login node, whether that is this machine or another."""

from __future__ import annotations

import warnings

from asyncjobx_hpc.contract import BatchOptions
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.processes import Local, SystemSsh
from asyncjobx_hpc.transport.shells import Transport


def choose_transport(location: Location, options: BatchOptions) -> Transport:
    """Call it off the event loop, as it may import asyncssh, which is slow."""
    if location.is_here(options):
        return Local()
    # A handle can come from anyone. Its host gets only what the SSH config gives it by name.
    is_named = location.is_named(options)
    if options.transport == "ssh":
        return SystemSsh(location, options.ssh_config, is_named=is_named)
    # The import makes `cryptography` warn about ciphers that are not used here.
    warnings.filterwarnings("ignore", ".*deprecated", UserWarning, r"asyncssh\.crypto\.")
    from asyncjobx_hpc.transport.asyncssh_client import AsyncSsh

    return AsyncSsh(location, options.ssh_config, is_named=is_named)
