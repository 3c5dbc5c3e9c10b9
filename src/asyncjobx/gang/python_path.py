"""Makes a job import a project's modules from its copy of the workspace, not the live files."""

from __future__ import annotations

import os

MODULES_ENV = "ASYNCJOBX_MODULE_FOLDERS"
"""In a role's `env`: each original folder and then its place in the workspace, joined by colons."""


def take_module_folders(env: dict[str, str]) -> list[tuple[str, str]]:
    """Remove `MODULES_ENV` from `env`, and return its pairs of an original and a place."""
    fields = env.pop(MODULES_ENV, "").split(":")
    return list(zip(fields[::2], fields[1::2], strict=False))


def import_from_workspace(env: dict[str, str], workspace: str) -> None:
    """Put the copies that `MODULES_ENV` names on the `PYTHONPATH` of a replica.

    A copy goes in front of its original, which stays for the modules that are left out. If the
    original is not there, the copy goes last, and so still comes before an installed package.

    Args:
        env: The replica's whole environment, which is changed.
        workspace: The folder that holds the replica's copy of the workspace.
    """
    for original, place in take_module_folders(env):
        entries = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
        index = entries.index(original) if original in entries else len(entries)
        entries.insert(index, os.path.join(workspace, place))
        env["PYTHONPATH"] = ":".join(entries)
