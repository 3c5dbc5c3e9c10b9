"""Deletes one run: never a later one with its id, and its outputs only when asked."""

from __future__ import annotations

import asyncio
import contextlib

from asyncjobx.home.deleted import KeptOutputs
from asyncjobx.model.errors import AsyncJobXError, BackendError, OutputError, UnknownAppError
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.outputs.storage import RunOutputs
from asyncjobx.runner.statuses.sightings import as_deleted
from asyncjobx.runner.submitting.workspace_cleanup import Cleanup
from asyncjobx.runner.tasks import log

_STOP_TIMEOUT = 180  # for a cancelled app to end before it is deleted anyway


async def delete(
    backend: Backend, app_id: str, uid: str | None, *, outputs: bool
) -> tuple[AppStatus | None, str | None]:
    """Returns the run's last status, if there was a run, and where its outputs are kept."""
    records = backend.records
    # Listed before the status is asked, so that none of them is of a run that came after it.
    journals = await records.journals(app_id)
    try:
        status, sighting = await backend.sight(app_id, uid)
    except UnknownAppError:
        found = outputs and await _remove_kept_outputs(backend, app_id, uid)
        if uid is None:  # a submit that was cut short may have left a claim and a record
            await backend.call_for_run(backend.scheduler.delete, app_id, None)
            await records.remove(app_id, None, journals, is_latest=True)
        was_trial = uid is None and await records.mark_trial(app_id, "deleted")
        if found or was_trial or (journals and uid is None):
            return None, None
        raise
    if not status.is_terminal():
        await backend.cancel(app_id, status)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT):
                status = await backend.wait(app_id, status.uid)
    has_ended, status = status.is_terminal(), as_deleted(status)
    run = await RunOutputs.of(backend, app_id, status)
    # This spares other apps a listing of their outputs, which can be slow.
    has_inputs = not outputs and backend.capabilities.inputs and await run.has_inputs()

    if outputs:  # first, so that it makes room on a full disk
        await run.remove()
    if status.uid:  # before the run goes, so that every waiter can learn its outcome
        await records.add_outcome(app_id, status)
    if not sighting.deleted:  # likewise, so that no reader takes it for an unsubmitted trial
        await records.mark_trial(app_id, "deleted")
    if uid is None or not sighting.deleted:  # and no reader takes an earlier run for the last
        await records.supersede_outputs(app_id, status.uid)
    location = await backend.call_for_run(backend.scheduler.delete, app_id, status.uid)
    if outputs:
        if location:
            await run.remove()
        location = None
        await records.forget_outputs(app_id, status.uid)
    elif backend.capabilities.outputs != "own":
        location = await _kept(run, status.output_dir, tidy=has_ended)
    elif has_inputs:
        location = await _kept(run, location, tidy=has_ended)
    # A run that is deleted a second time keeps its record, or it would pass for the last run.
    if location and not (uid and await records.outputs(app_id, uid)):
        await records.add_outputs(app_id, KeptOutputs(status, location, run.connection))
    await records.remove(app_id, status.uid, journals, is_latest=not sighting.deleted)
    backend.observer.forget(app_id, status.uid)
    return status, location


async def free_workspaces(
    cleanup: Cleanup, backend: Backend, app_id: str, deleted: AppStatus | None
) -> None:
    """Remove the workspaces that only the deleted run used."""

    async def is_taken() -> bool:
        if backend.records.has_index:
            return bool(await backend.records.read([app_id]))
        with contextlib.suppress(UnknownAppError):
            return bool(await backend.status(app_id))
        return False

    handle = backend.prefix + app_id
    try:
        await cleanup.deleted(handle, deleted.uid if deleted else None, is_taken)
    except AsyncJobXError as error:
        log.warning("%s is deleted, but its workspace stays: %s", handle, error)


async def _remove_kept_outputs(backend: Backend, app_id: str, uid: str | None) -> bool:
    kept = await backend.records.outputs(app_id, uid)
    for left in kept:
        await RunOutputs(backend, app_id, left.status, left.connection).remove()
        await backend.records.forget_outputs(app_id, left.status.uid)
    return bool(kept)


async def _kept(run: RunOutputs, location: str | None, *, tidy: bool) -> str | None:
    """`location`, unless it has no output and no result. Then `tidy` removes our own files."""
    if not location:
        return None
    from asyncjobx.runner.outputs.results import holds_result

    try:
        files = await run.list()
        if files and not (tidy and all(f.is_internal and not holds_result(f) for f in files)):
            return location
        if files:
            await run.remove()
    except (OutputError, BackendError):  # this machine cannot look, or cannot write there
        return location
    return None
