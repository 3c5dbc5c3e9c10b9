"""What a poll's reply means, given what was known of the app before. Nothing here does I/O."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from asyncjobx.home.sweeps import Sweep, Trial
from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendRefusedError,
    RunnerClosedError,
    UnknownAppError,
)
from asyncjobx.model.status import AppState, AppStatus, Reason, other_run

LOST = "the backend no longer has this app, and its outcome was not recorded"
DELETED = "it was deleted before its end was seen"


class Sighting(NamedTuple):
    """A status, an error, or both: then the status is stale, and the error says why."""

    status: AppStatus | None
    error: AsyncJobXError | None = None
    deleted: bool = False
    """The status is how a run ended that has been deleted, with its logs."""
    unlisted: bool = False
    """The status is a recorded end of a run that the backend's poll no longer gives."""
    unsubmitted: bool = False
    """The status is of a sweep's trial that the backend has never had. With an error, the sweep
    was interrupted, and nobody is going to submit it."""

    def is_last(self) -> bool:
        if self.status and not (self.unsubmitted and self.error):
            return self.status.is_terminal()
        return isinstance(self.error, UnknownAppError | RunnerClosedError)

    def is_failure(self) -> bool:
        """Whether a caller gets the error. A stale status hides an outage, but no refusal."""
        refused = isinstance(self.error, BackendRefusedError)
        return self.status is None or (refused and not self.status.is_terminal())


@dataclass
class Evidence:
    """All that is known of one id whose reply is not simply the next status of the same run."""

    handle: str
    reply: AppStatus | AsyncJobXError | None
    """None if the backend answered, and has no such app."""
    known: list[AppStatus]
    """Earlier statuses under the id, the freshest first."""
    listed_if_before: float
    """A Unix time. The reply may still miss an app that was submitted after it."""
    outcomes: dict[str, AppStatus] = field(default_factory=dict)
    """How deleted runs ended, by uid."""
    trial: Sighting | None = None
    """What a sweep's record says of the id, if nothing else knows it."""

    def present(self) -> Sighting:
        """The sighting of whichever run has the id."""
        if self.trial and self.reply is None:
            return self.trial
        latest = self.known[0] if self.known else None
        if isinstance(self.reply, AppStatus):
            # A backend that lags may still show the run that had the id before our submit.
            lags = latest and self._is_too_new(latest) and latest.uid not in self.outcomes
            return self.of(latest.uid) if latest and lags else Sighting(self.reply)
        return self.of(latest.uid if latest else None)

    def of(self, uid: str | None) -> Sighting:
        """The sighting of one run, which may have been deleted."""
        reply = self.reply
        if isinstance(reply, AppStatus) and not other_run(reply.uid, uid):
            return Sighting(reply)
        if outcome := self.outcomes.get(uid or ""):
            return Sighting(outcome, deleted=True)
        statuses = [status for status in self.known if not other_run(status.uid, uid)]
        known = next((s for s in statuses if s.is_terminal()), statuses[0] if statuses else None)
        if isinstance(reply, AsyncJobXError):
            return Sighting(known and replace(known, stale=True), reply)
        if known is None:
            return Sighting(None, UnknownAppError(self.handle))
        known = replace(known, stale=False)
        if self._is_too_new(known):
            return Sighting(known)
        if reply:  # another run has the id, so this one was deleted
            return Sighting(as_deleted(known), deleted=True)
        if known.is_terminal():
            return Sighting(known, unlisted=True)
        return Sighting(_ended(known, AppState.FAILED, Reason.LOST, LOST))

    def _is_too_new(self, status: AppStatus) -> bool:
        accepted = status.submit_time.timestamp() if status.submit_time else 0
        return status.state is AppState.SUBMITTED and accepted > self.listed_if_before


def of_trial(handle: str, sweep: Sweep, trial: Trial, polled_at: float) -> Sighting:
    """Of a trial that the backend did not have at the Unix time `polled_at`."""
    status, error = AppStatus(AppState.UNSUBMITTED, name=trial.name, metadata=trial.metadata), None
    if trial.cancelled:
        msg = "it was cancelled before it was submitted"
        status = _ended(status, AppState.CANCELLED, Reason.CANCELLED, msg)
    elif sweep.last_attended >= polled_at:
        status.msg = f"waiting for its turn in the sweep {sweep.id}"
    else:
        status.msg = f"the sweep {sweep.id} has stopped submitting; {sweep.resume}, or delete it"
        error = UnknownAppError(handle, f"{handle} is not submitted: {status.msg}")
    return Sighting(status, error, unsubmitted=True)


def as_deleted(status: AppStatus) -> AppStatus:
    """What those who wait on a deleted run get, if this is the last that was seen of it."""
    if status.is_terminal():
        return replace(status, stale=False)
    return _ended(status, AppState.CANCELLED, Reason.CANCELLED, DELETED)


def _ended(status: AppStatus, state: AppState, reason: Reason, msg: str) -> AppStatus:
    return replace(status, state=state, reason=reason, msg=msg, roles=[], stale=False)


def addressed(status: AppStatus, handle: str) -> AppStatus:
    """A shallow copy for one reader, under the handle as that reader spells it."""
    copy = object.__new__(AppStatus)
    vars(copy).update(vars(status), handle=handle)
    return copy
