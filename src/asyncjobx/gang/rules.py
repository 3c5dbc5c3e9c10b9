"""Retries, elastic roles, the time limit and the verdict. Nothing here does I/O or reads a clock.

Tell a `Gang` what has happened, and it answers with the next step, if there is one. Carry the step
out, and store it if it must outlive the process: a later release may decide differently.
A replica is named by its index in the whole app.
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
    ) -> None:
        self.num_replicas = num_replicas
        self.min_replicas = min_replicas or num_replicas
        self.max_retries = max_retries
        self.retry_policy = retry_policy


class Restart(_Value):
    """Stop `replicas`, and then start their next attempts together. `failed` caused it."""

    def __init__(self, replicas: Sequence[int], failed: int) -> None:
        self.replicas = list(replicas)
        self.failed = failed


class Drop(_Value):
    """The elastic role of `failed` goes on without it, until the whole app is restarted."""

    def __init__(self, failed: int) -> None:
        self.failed = failed


class End(_Value):
    """Stop what still runs. The app is SUCCEEDED or FAILED, because of `failed` or for `cause`."""

    def __init__(self, state: str, failed: int | None = None, cause: str = "") -> None:
        self.state = state
        self.failed = failed
        self.cause = cause


class Gang:
    """One app. Report only the exits that a replica came to by itself, in the order of their times.

    Each answer is already applied. `apply` brings a new `Gang` up to date from stored steps, and
    `retries` does so from stored counts.
    """

    def __init__(
        self,
        roles: Sequence[RoleRules],
        time_limit: float | None = None,
        retries: Iterable[int] = (),
    ) -> None:
        self.roles = roles
        self.time_limit = time_limit
        self.retries = list(retries) or [0] * len(roles)
        """How many each role has spent."""
        self.end: End | None = None
        self._role_of = [at for at, role in enumerate(roles) for _ in range(role.num_replicas)]
        self._awaited = set(range(len(self._role_of)))
        self._absent: list[set[int]] = [set() for _ in roles]  # dropped, or not placed
        self._unplaced: set[int] = set()
        self._lost: set[int] = set()

    def succeeded(self, replica: int) -> End | None:
        self._awaited.discard(replica)
        return self._end_if_done()

    def failed(self, replica: int, elapsed: float = 0.0) -> Restart | Drop | End | None:
        """`elapsed` is the time since the app's start, as no retry begins past the limit."""
        if self.end:
            return None
        at = self._role_of[replica]
        role = self.roles[at]
        if self.retries[at] < role.max_retries:
            if overdue := self.time_passed(elapsed):
                return overdue
            self.apply(restart := Restart(self._restarted(replica), replica))
            return restart
        self.apply(drop := Drop(replica))
        if role.num_replicas - len(self._absent[at]) < role.min_replicas:
            return self._finish(End("FAILED", replica))
        return self._end_if_done() or drop

    def lost(self, replica: int) -> End | None:
        """It has ended, and nobody saw how. It may have succeeded, so the others may finish."""
        self._lost.add(replica)
        return self.succeeded(replica)

    def cannot_run(self, replica: int, cause: str) -> End | None:
        """Another attempt would fare no better, as with a program that does not exist."""
        return None if self.end else self._finish(End("FAILED", replica, cause))

    def time_passed(self, elapsed: float) -> End | None:
        if self.end or self.time_limit is None or elapsed < self.time_limit:
            return None
        cause = f"the app ran past its time limit of {self.time_limit:g} s"
        return self._finish(End("FAILED", None, cause))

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

    def apply(self, step: Restart | Drop | End) -> None:
        if isinstance(step, End):
            self.end = self.end or step
        elif isinstance(step, Drop):
            self._awaited.discard(step.failed)
            self._absent[self._role_of[step.failed]].add(step.failed)
        else:
            self.retries[self._role_of[step.failed]] += 1
            for replica in set(step.replicas) - self._unplaced:
                self._awaited.add(replica)
                self._absent[self._role_of[replica]].discard(replica)
                self._lost.discard(replica)

    def _restarted(self, failed: int) -> list[int]:
        at = self._role_of[failed]
        policy = self.roles[at].retry_policy
        if policy == "REPLICA":
            return [failed]
        return [i for i, role in enumerate(self._role_of) if role == at or policy == "APPLICATION"]

    def _finish(self, end: End) -> End:
        self.end = end
        return end

    def _end_if_done(self) -> End | None:
        if self.end or self._awaited:
            return None
        if self._lost:
            return self._finish(End("FAILED", min(self._lost), "its outcome is lost"))
        return self._finish(End("SUCCEEDED"))
