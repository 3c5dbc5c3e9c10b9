"""Starts an app at most once on a scheduler that cannot be asked whether it has it."""

from __future__ import annotations

import copy
import time
from typing import Any

from asyncjobx import AppExistsError, BackendError, HomeError, UnsupportedError
from asyncjobx.plugins import JobRecord, Submission
from asyncjobx_torchx.apps import Request
from asyncjobx_torchx.ledger import Ledger
from asyncjobx_torchx.native import Native, is_outage

_GUIDE = "(see docs/migration.md)"


def warn_of_limits(native: Native, submission: Submission[Any], *, has_home: bool) -> None:
    name = f"TorchX scheduler {native.name}"
    if not submission.id_is_new:
        if not has_home:
            raise UnsupportedError(f"{name} chooses its own ids, so yours needs a home {_GUIDE}")
        submission.warn(f"{name} never sees your id: only this home keeps it from running twice")
    where = "with this home" if has_home else "in this process"
    submission.warn(f"{name} names its jobs itself, so the handle works only {where} {_GUIDE}")
    if native.overrides("close"):
        submission.warn(f"{name} keeps state in this process, and its jobs may end with it")
    if submission.output_dir:
        submission.warn(f"{name} starts each role through sh, which creates the output folder")
    for role in submission.app.roles:
        asked = {
            "max_retries": role.max_retries,
            "min_replicas": role.min_replicas not in (None, role.num_replicas),
            "mounts": role.mounts,
        }
        if fields := " and ".join(field for field, given in asked.items() if given):
            submission.warn(f"role {role.name}: {name} decides whether {fields} have any effect")


def submit_once(
    native: Native, ledger: Ledger, submission: Submission[Any], request: Request
) -> str | None:
    """Returns the uid of the run that has the id. Blocks."""
    app_id, roles = submission.app_id, submission.app.roles
    with ledger.locked(app_id):
        if earlier := ledger.read(app_id):
            if earlier.record.fingerprint != submission.fingerprint:
                raise AppExistsError(submission.handle)
            if not earlier.job_id:
                raise _in_doubt(native, submission, "an earlier submit was cut short")
            return earlier.run_uid
        try:
            folders = {r.name: d for r in roles if r.workspace and (d := r.workspace.directory)}
            rendered = native.render(_copy_for_scheduler(request.app), request.cfg, folders)
        except Exception as error:
            ledger.remove(app_id)
            raise native.translate(error, "prepare the app") from error
        ledger.add(
            app_id,
            fingerprint=submission.fingerprint,
            name=submission.app.name,
            metadata=JobRecord.of(submission).metadata,
            roles={role.name: role.num_replicas for role in request.app.roles},
            submitted=time.time(),
            uid=submission.uid,
            output_dir=submission.output_dir,
        )
        try:
            job_id = str(native.scheduler.schedule(rendered))
        except Exception as error:
            if is_outage(error):
                raise _in_doubt(native, submission, f"{type(error).__name__}: {error}") from error
            ledger.remove(app_id)
            raise native.translate(error, "submit") from error
        try:
            ledger.add(app_id, job_id=job_id)
        except HomeError as error:
            raise HomeError(f"{error}; the app has started, as {native.name}:///{job_id}") from None
        return submission.uid


def _copy_for_scheduler(app: Any) -> Any:
    """Schedulers edit roles, and a retry must start afresh. Overrides forbid a deep copy."""
    app = copy.copy(app)
    app.roles = [copy.copy(role) for role in app.roles]
    for role in app.roles:
        role.args, role.env = list(role.args), dict(role.env)
    return app


def _in_doubt(native: Native, submission: Submission[Any], cause: str) -> BackendError:
    """Not `SubmitUnknownError`, which promises that submitting again will settle it."""
    return BackendError(
        f"cannot tell whether {submission.handle} was submitted ({cause}). Look for it with "
        f"`asyncjobx list -s {native.name}`; if it is not there, submit under another id"
    )
