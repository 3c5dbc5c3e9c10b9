"""Brings an app's inputs to its run's output folder."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import UnsupportedError
from asyncjobx.plugins.contracts.scheduler import Submission
from asyncjobx.runner.routing import Target


def check_inputs(app: AppDef, target: Target) -> None:
    """Raise if the inputs could not reach the job."""
    if app.inputs and not target.capabilities.inputs:
        raise UnsupportedError(f"{target.name} cannot give files to a job")


async def send_with_inputs(
    send: Callable[[], Awaitable[str | None]], submission: Submission[Any], target: Target
) -> str | None:
    """Returns what `send` does: the uid of the run that has the id."""
    given = submission.app.inputs.items()
    submission.inputs = {name: item.content for name, item in given if item.content is not None}
    try:
        return await send()
    finally:
        submission.inputs = {}
