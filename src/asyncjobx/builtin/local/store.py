"""The apps' folders, as any process on any host reads and changes them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time
from typing import NamedTuple

from asyncjobx.builtin.local.outputs import RunOutputs
from asyncjobx.builtin.local.records import journal, layout, owners
from asyncjobx.builtin.local.records.state import EXITED, RUNNING, STARTING, State
from asyncjobx.builtin.local.status import shared_snapshots, status_of
from asyncjobx.builtin.local.sweep import size_of
from asyncjobx.home.layout import home_errors
from asyncjobx.model.errors import HomeError
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.status import AppState, AppStatus, Reason

_SHORT_JOURNAL = 64 * 1024
_KEPT_FOR = 24 * 3600  # outcomes of deleted runs, and drafts of workspaces

Progress = tuple[int | None, str | None]
"""The journal's size and the summary of what is unwritten. One changes when the app does."""


class Entry(NamedTuple):
    """An app as its journal has it. A damaged journal has no `state`."""

    status: AppStatus
    state: State | None = None
    progress: Progress = (None, None)


class LongJournalError(Exception):
    """Replaying it would stall the event loop."""


def read_entry(folder: str, short_only: bool = False) -> Entry | None:
    try:
        data = journal.read(folder)
        if data is None:
            return None
        if short_only and len(data) > _SHORT_JOURNAL:
            raise LongJournalError
        state = journal.replay(data)
        owners.check(state.owner)
        if not state.token.replace("-", "").isalnum():  # it becomes part of paths
            raise journal.DamagedError
        if unwritten := None if state.end else journal.read_unwritten(folder):
            _apply_unwritten(state, unwritten, folder)
        return Entry(status_of(state), state, (len(data), unwritten))
    except OSError as error:
        raise HomeError(f"cannot read the record of an app: {error}") from error
    except journal.NewerFormatError as error:
        raise HomeError(f"cannot read {folder}: {error}; upgrade asyncjobx") from None
    except (journal.DamagedError, *journal.MALFORMED):
        message = f"{folder}/{journal.JOURNAL} is damaged, so the app's outcome is lost"
        with home_errors("read the record of an app"):
            uid = journal.read_token(folder)
        status = AppStatus(AppState.FAILED, msg=message, uid=uid, native_id=uid, reason=Reason.LOST)
        return Entry(status) if uid else None


def _apply_unwritten(state: State, summary: str, folder: str) -> None:
    """Add what a supervisor could not write to the journal, as far as its summary tells."""
    number, *outcome = json.loads(summary)
    state.note = f"cannot write its record in {folder}: {os.strerror(number)}"
    if not outcome:
        return
    name, failed, code = outcome
    for index, replica in enumerate(state.replicas):
        if index == failed:
            replica.phase, replica.code = EXITED, code
        elif replica.phase in (STARTING, RUNNING):
            replica.phase, replica.stopped = EXITED, name != "SUCCEEDED"
            replica.code = None if replica.stopped else 0
    ended = time.time()
    with contextlib.suppress(FileNotFoundError):
        ended = os.lstat(f"{folder}/{journal.UNWRITTEN}").st_mtime
    state.end = state.verdict = {"state": name, "replica": failed, "time": ended}


def read_progress(folder: str) -> Progress:
    return size_of(f"{folder}/{journal.JOURNAL}"), journal.read_unwritten(folder)


def app_ids(directory: str) -> list[str]:
    with home_errors("list the apps"):
        try:
            return [name for name in os.listdir(directory) if is_app_id(name)]
        except FileNotFoundError:
            return []


def request_cancel(directory: str, state: State, here: dict[str, str]) -> None:
    with home_errors("ask for the cancel"):
        os.makedirs(f"{directory}/{journal.CANCELS}", exist_ok=True)
        request = _cancel_path(directory, state.token)
        try:
            os.close(os.open(request, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            try:  # a hard link needs no inode, of which the job may have taken the last
                os.link(f"{directory}/{state.app['id']}/{journal.JOURNAL}", request)
            except OSError:
                raise error from None
    owners.wake(state.owner, here)


def delete(directory: str, app_id: str, uid: str) -> str | None:
    """Remove that run, if it still has the id. Returns where its outputs are kept."""
    folder, trash = f"{directory}/{app_id}", f"{directory}/.deleted-{os.urandom(8).hex()}"
    outputs = RunOutputs(directory, app_id, uid)
    with home_errors("delete the app"), contextlib.ExitStack() as lock:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            descriptor = os.open(f"{folder}/{journal.JOURNAL}", os.O_RDWR)
            lock.callback(os.close, descriptor)
            # Only a delete frees an id, so with this lock the id cannot change hands.
            owners.hold_lock(descriptor)
        entry = read_entry(folder)
        if not entry or entry.status.uid != uid:
            return outputs.kept()
        try:
            outputs.gather()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _empty_logs(folder)
            outputs.gather()
        ended = entry.status.is_terminal()
        _leave_outcome(directory, uid, entry.status)
        os.rename(folder, trash)  # frees the id in one step, so that nobody sees half a folder
    if ended:  # else its supervisor may yet need the request
        journal.remove(_cancel_path(directory, uid))
    shutil.rmtree(trash, ignore_errors=True)
    return outputs.kept() or (shared_snapshots(entry.state) if entry.state else None)


def clean_up(directory: str) -> None:
    """Remove old outcomes, and the copies of workspaces that killed submitters left."""
    oldest = time.time() - _KEPT_FOR
    for kind, prefix in ((layout.OUTCOMES, ""), (layout.WORKSPACES, journal.DRAFT)):
        for name in journal.names(f"{directory}/{kind}"):
            path = f"{directory}/{kind}/{name}"
            with contextlib.suppress(OSError):
                if name.startswith(prefix) and os.lstat(path).st_mtime < oldest:
                    (os.unlink if os.path.islink(path) else shutil.rmtree)(path)


def _empty_logs(folder: str) -> None:
    """Make room for moving the outputs. The logs are about to go anyway."""
    for name in journal.names(folder):
        if name.endswith((".stdout", ".stderr")):
            os.truncate(f"{folder}/{name}", 0)


def _leave_outcome(directory: str, uid: str, status: AppStatus) -> None:
    """For the apps that come after this run. Failing to must not keep a full disk full."""
    ended = status.is_terminal()
    outcome = f"{status.state.name}:{status.reason or ''}" if ended else "CANCELLED:CANCELLED"
    with contextlib.suppress(OSError):
        os.makedirs(f"{directory}/{layout.OUTCOMES}", exist_ok=True)
        os.symlink(outcome, layout.outcome_link(directory, uid))


def _cancel_path(directory: str, token: str) -> str:
    return f"{directory}/{journal.CANCELS}/{token}"
