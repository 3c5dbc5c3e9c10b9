"""The paths that belong to one run and outlive its id. A run's token is its uid."""

from __future__ import annotations

import os

OUTPUTS = ".outputs"
WORKSPACES = ".workspaces"
OUTCOMES = ".outcomes"
QUEUES = ".queues"


def output_folder(directory: str, app_id: str, token: str) -> str:
    return f"{directory}/{OUTPUTS}/{app_id}-{token}"


def workspace_folder(directory: str, token: str) -> str:
    """Holds the run's copies of its workspaces. It has no id, as a `:` would split `PATH`."""
    return f"{directory}/{WORKSPACES}/{token}"


def outcome_link(directory: str, token: str) -> str:
    return f"{directory}/{OUTCOMES}/{token}"


def deleted_outcome(directory: str, token: str) -> tuple[str, str]:
    """The names of the state and the reason with which a deleted run ended; empty if unknown."""
    try:
        state, _, reason = os.readlink(outcome_link(directory, token)).partition(":")
    except FileNotFoundError:
        return "", ""
    return state, reason
