"""Retries, interruptions, sidecars, checkpoints and the verdict. No I/O, and no clock.

Tell a `Gang` what has happened, and it answers with the next step, if there is one. Carry the step
out, and store it if it must outlive the process: a later release may decide differently.
A replica is named by its index in the whole app, and a reason by its name in `asyncjobx.Reason`.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


class _Value:
    """Stands in for a dataclass, whose import takes longer than starting a job."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class RoleRules(_Value):
    """The fields of a `Role` that the rules need."""

    def __init__(
        self,
        num_replicas: int = 1,
        min_replicas: int | None = None,
        max_retries: int = 0,
        retry_policy: str = "APPLICATION",
        sidecar: bool = False,
    ) -> None:
        self.num_replicas = num_replicas
        self.min_replicas = min_replicas or num_replicas
        self.max_retries = max_retries
        self.retry_policy = retry_policy
        self.sidecar = sidecar


class CheckpointRules(_Value):
    """The fields of a `Checkpoint`."""

    def __init__(self, signal: str, before: float, max_continuations: int) -> None:
        self.signal = signal
        self.before = before
        self.max_continuations = max_continuations


class Restart(_Value):
    """Stop `replicas`, and then start their next attempts together.

    For the reason ERROR it is a retry after the failure of `failed`, and for INTERRUPTED it follows
    that replica's interruption. For TIME_LIMIT it is a continuation: count `elapsed` from 0 again.
    """

    def __init__(self, replicas: Sequence[int], failed: int | None, reason: str = "ERROR") -> None:
        self.replicas = list(replicas)
        self.failed = failed
        self.reason = reason


class Drop(_Value):
    """The elastic role of `failed` goes on without it, until the whole app is restarted."""

    def __init__(self, failed: int) -> None:
        self.failed = failed


class Signal(_Value):
    """Send the checkpoint's signal to each running replica's program, and not to its children."""

    def __init__(self, name: str, elapsed: float) -> None:
        self.name = name
        self.elapsed = elapsed


class End(_Value):
    """Stop what still runs. The app is SUCCEEDED or FAILED, because of `failed` or for `cause`."""

    def __init__(
        self, state: str, failed: int | None = None, cause: str = "", reason: str = "ERROR"
    ) -> None:
        self.state = state
        self.failed = failed
        self.cause = cause
        self.reason = reason if state == "FAILED" else None


class Gang:
    """One app. Report only the exits that a replica came to by itself, in the order of their times.

    Each answer is already applied. To bring a new `Gang` up to date, `apply` the stored steps, or
    set `retries`, `interruptions`, `continuations` and `signalled` from stored values.
    `elapsed` is the time in seconds since the app's start or its latest continuation.
    """

    def __init__(
        self,
        roles: Sequence[RoleRules],
        time_limit: float | None = None,
        retries: Iterable[int] = (),
        *,
        max_interruptions: int = 10,
        checkpoint: CheckpointRules | None = None,
    ) -> None:
        self.roles = roles
        self.time_limit = time_limit
        self.max_interruptions = max_interruptions
        self.checkpoint = checkpoint
        self.retries = list(retries) or [0] * len(roles)
        """How many each role has spent."""
        self.interruptions = 0
        self.continuations = 0
        self.signalled: float | None = None
        """When this attempt got the checkpoint's signal. From then on, exit codes do not count."""
        self.end: End | None = None
        self._role_of = [at for at, role in enumerate(roles) for _ in range(role.num_replicas)]
        self._sidecars = {i for i, at in enumerate(self._role_of) if roles[at].sidecar}
        self._awaited = set(range(len(self._role_of)))
        self._absent: list[set[int]] = [set() for _ in roles]  # dropped, or not placed
        self._unplaced: set[int] = set()
        self._lost: set[int] = set()

    @property
    def restarts(self) -> int:
        """For `AppStatus.num_restarts`."""
        return sum(self.retries) + self.interruptions + self.continuations

    @property
    def deadline(self) -> float | None:
        """The `elapsed` at which `time_passed` next has a step."""
        if self.end or self.time_limit is None:
            return None
        if self.checkpoint is None:
            return self.time_limit
        if self.signalled is None:
            return self.time_limit - self.checkpoint.before
        return self.signalled + self.checkpoint.before  # full time to save, even if it was late

    def succeeded(self, replica: int) -> Restart | End | None:
        """Take note of a replica's exit with code 0, and return the next step, if any."""
        self._awaited.discard(replica)
        return self._end_if_done()

    def failed(self, replica: int, elapsed: float = 0.0) -> Restart | Drop | End | None:
        """Take note of a failure at `elapsed` seconds, and return the next step."""
        at = self._role_of[replica]
        may_restart = self.retries[at] < self.roles[at].max_retries
        return self._recover(replica, elapsed, "ERROR", may_restart)

    def interrupted(self, replica: int, elapsed: float = 0.0) -> Restart | Drop | End | None:
        """Take note of a preemption, an eviction or a lost node, and return the next step."""
        may_restart = self.interruptions < self.max_interruptions
        return self._recover(replica, elapsed, "INTERRUPTED", may_restart)

    def lost(self, replica: int) -> Restart | End | None:
        """Take note of an exit that nobody saw. It may be a success, so the others may finish."""
        self._lost |= {replica} - self._sidecars
        return self.succeeded(replica)

    def cannot_run(self, replica: int, cause: str) -> End | None:
        """Fail the app with no retry, as when the replica's program does not exist."""
        return None if self.end else self._finish(End("FAILED", replica, cause, "START_FAILED"))

    def time_passed(self, elapsed: float) -> Signal | Restart | End | None:
        """Return the step that is due `elapsed` seconds into the time limit, if any."""
        if (deadline := self.deadline) is None or elapsed < deadline:
            return None
        if self.checkpoint and self.signalled is None:
            self.apply(signal := Signal(self.checkpoint.signal, elapsed))
            return signal
        return self._out_of_time()

    def set_placed(self, replica: int, placed: bool) -> None:
        """A spare replica that the cluster has no room for is neither counted nor waited for."""
        absent = self._absent[self._role_of[replica]]
        if not placed:
            self._unplaced.add(replica)
            self._awaited.discard(replica)
            absent.add(replica)
        elif replica in self._unplaced:
            self._unplaced.remove(replica)
            self._awaited.add(replica)
            absent.remove(replica)

    def apply(self, step: Restart | Drop | Signal | End) -> None:
        """Take note of a step, as when a stored app is restored."""
        if isinstance(step, End):
            self.end = self.end or step
        elif isinstance(step, Signal):
            self.signalled = step.elapsed
        elif isinstance(step, Drop):
            self._awaited.discard(step.failed)
            self._absent[self._role_of[step.failed]].add(step.failed)
        else:
            if step.failed is None:
                self.continuations += 1
                self.signalled = None
            elif step.reason == "INTERRUPTED":
                self.interruptions += 1
            else:
                self.retries[self._role_of[step.failed]] += 1
            for replica in set(step.replicas) - self._unplaced:
                self._awaited.add(replica)
                self._absent[self._role_of[replica]].discard(replica)
                self._lost.discard(replica)

    def _recover(
        self, replica: int, elapsed: float, reason: str, may_restart: bool
    ) -> Restart | Drop | End | None:
        if self.end or self.signalled is not None:  # the others still need their time to save
            return self.succeeded(replica)
        if may_restart:
            if not self.checkpoint and self.time_limit is not None and elapsed >= self.time_limit:
                return self._out_of_time()
            self.apply(restart := Restart(self._restarted(replica), replica, reason))
            return restart
        self.apply(drop := Drop(replica))
        at = self._role_of[replica]
        if self.roles[at].num_replicas - len(self._absent[at]) < self.roles[at].min_replicas:
            return self._finish(End("FAILED", replica, reason=reason))
        return self._end_if_done() or drop

    def _restarted(self, failed: int) -> list[int]:
        at = self._role_of[failed]
        policy = self.roles[at].retry_policy
        if policy == "REPLICA":
            return [failed]
        return [i for i, role in enumerate(self._role_of) if role == at or policy == "APPLICATION"]

    def _out_of_time(self) -> Restart | End:
        if self.checkpoint and self.continuations < self.checkpoint.max_continuations:
            self.apply(restart := Restart(range(len(self._role_of)), None, "TIME_LIMIT"))
            return restart
        cause = f"the app ran past its time limit of {self.time_limit:g} s"
        if self.checkpoint:
            cause = f"the app reached its time limit of {self.time_limit:g} s"
            cause += " with no continuation left"
        return self._finish(End("FAILED", None, cause, "TIME_LIMIT"))

    def _finish(self, end: End) -> End:
        self.end = end
        return end

    def _end_if_done(self) -> Restart | End | None:
        if self.end or not self._awaited <= self._sidecars:
            return None
        if self.signalled is not None:
            return self._out_of_time()
        if self._lost:
            return self._finish(End("FAILED", min(self._lost), "its outcome is lost", "LOST"))
        return self._finish(End("SUCCEEDED"))
