"""A job of the `FakeScheduler`: its state and its logs, as a test scripts them."""

from __future__ import annotations

import contextlib
import pickle
import struct
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Protocol, cast

from asyncjobx import AppState, AppStatus, Reason, ReplicaStatus, RoleStatus, Stream
from asyncjobx.plugins import LogSource, Submission, describe_exit

_RECORD = struct.Struct("qq")  # when it was written, and the offset of its end


class _Owner(Protocol):
    """The `FakeScheduler`, which passes a job's changes on to its Runners."""

    def _changed(self, *app_ids: str) -> None: ...

    def _wake_readers(self, *jobs: FakeJob) -> None: ...


class FakeJob:
    """One submitted app. It stays PENDING until told otherwise, and runs no command."""

    # Its parts are text and bytes where they can be. The garbage collector does not visit those,
    # so a test with 100,000 jobs measures the program, and not the fake.

    def __init__(self, submission: Submission[Any], request: Any, fake: _Owner) -> None:
        self.request = request
        self.secrets = submission.secret_values
        """The values that the job was given, by role and variable."""
        self.attempt = 0
        self.state = AppState.PENDING
        self._submission: Submission[Any] | bytes = submission
        app = submission.app
        self._id, self._fingerprint = submission.app_id, submission.fingerprint
        self._fields: dict[str, Any] = {  # of its statuses
            "name": app.name,
            "uid": submission.uid,
            "output_dir": submission.output_dir,
            "submit_time": datetime.now(UTC),
        }
        self._replicas = {role.name: role.num_replicas for role in app.roles}
        self._metadata = {key: v for key, v in app.metadata.items() if isinstance(v, str)}
        self._fake = fake
        self._failure: tuple[str, int, int] | None = None
        self._reason: Reason | None = None
        self._logs: dict[str, bytearray] = {}
        self._records: dict[str, bytearray] = {}  # a `_RECORD` for each write to the log

    @property
    def submission(self) -> Submission[Any]:
        """What the Runner gave to the scheduler: the app, its id and its options."""
        if isinstance(self._submission, bytes):
            self._submission = pickle.loads(self._submission)
        return cast(Submission[Any], self._submission)

    def start(self) -> None:
        """Enter RUNNING."""
        self._fields.setdefault("start_time", datetime.now(UTC))
        self._enter(AppState.RUNNING)

    def write(
        self,
        data: str | bytes,
        *,
        role: str | None = None,
        replica: int = 0,
        stream: str = "stdout",
        time_ns: int | None = None,
    ) -> None:
        """Add to a replica's log. A job that has not started does so first.

        Args:
            data: What the job prints, newlines included.
            role: By default the first role.
            stream: "stdout" or "stderr".
            time_ns: When it was printed, in nanoseconds since the epoch. By default now.
        """
        if self.state is AppState.PENDING:
            self.start()
        key = f"{role or next(iter(self._replicas))}/{replica}/{self.attempt}/{stream}"
        log = self._logs.setdefault(key, bytearray())
        records = self._records.setdefault(key, bytearray())
        log += data.encode() if isinstance(data, str) else data
        records += _RECORD.pack(time_ns or time.time_ns(), len(log))
        self._fake._wake_readers(self)

    def requeue(self) -> None:
        """Go back to PENDING for another attempt, as after a preemption. Logs are kept."""
        self.attempt += 1
        self._enter(AppState.PENDING)

    def finish(
        self,
        exit_code: int = 0,
        *,
        role: str | None = None,
        replica: int = 0,
        reason: Reason = Reason.ERROR,
    ) -> None:
        """End as SUCCEEDED, or as FAILED if `exit_code` is not 0.

        Args:
            exit_code: The exit code of the replica.
            role: The role that failed. By default it is the first.
            replica: The replica that failed.
            reason: The failed status's `reason`.
        """
        if exit_code:
            self._reason = reason
            self._failure = role or next(iter(self._replicas)), replica, exit_code
        self._end(AppState.FAILED if exit_code else AppState.SUCCEEDED)

    def cancel(self) -> None:
        """End as CANCELLED, unless the job has ended already."""
        if "end_time" not in self._fields:
            self._reason = Reason.CANCELLED
            self._end(AppState.CANCELLED)

    def _pack(self) -> None:
        with contextlib.suppress(Exception):  # a test's own classes may not be picklable
            self._submission = pickle.dumps(replace(self.submission, secret_values={}, inputs={}))

    def _end(self, state: AppState) -> None:
        self._fields["end_time"] = datetime.now(UTC)
        self._enter(state)

    def _enter(self, state: AppState) -> None:
        self.state = state
        self._fake._changed(self._id)

    def _status(self) -> AppStatus:
        failure = self._failure

        def replica(role: str, index: int) -> ReplicaStatus:
            state, code = self.state, 0 if self.state is AppState.SUCCEEDED else None
            if failure and failure[:2] == (role, index):
                code = failure[2]
            elif failure:
                state = AppState.CANCELLED
            return ReplicaStatus(index, state, role, exit_code=code, attempt=self.attempt)

        return AppStatus(
            self.state,
            num_restarts=self.attempt,
            msg=describe_exit(*failure) if failure else "",
            roles=[
                RoleStatus(role, [replica(role, k) for k in range(count)])
                for role, count in self._replicas.items()
            ],
            metadata=dict(self._metadata),
            reason=self._reason,
            **self._fields,
        )

    def _count(self, key: str) -> int:
        return len(self._records.get(key, b"")) // _RECORD.size

    def _record(self, key: str, index: int) -> tuple[int, int]:
        at = index * _RECORD.size
        return _RECORD.unpack(self._records[key][at : at + _RECORD.size])

    def _sources(self) -> list[LogSource]:
        started = self.attempt + (self.state is not AppState.PENDING)
        return [
            LogSource(f"{role}/{k}/{attempt}/{stream}", role, k, attempt, stream)
            for role, count in self._replicas.items()
            for k in range(count)
            for attempt in range(started)
            for stream in (Stream.STDOUT, Stream.STDERR)
        ]
