"""One table of failures, for `asyncjobx.gang` and for every scheduler's own code or shell."""

from __future__ import annotations

from dataclasses import dataclass

from asyncjobx.gang import RoleRules


@dataclass(frozen=True)
class Scenario:
    """The roles are named a, b and so on, and `a1` is replica 1 of the first."""

    name: str
    roles: list[RoleRules]
    exits: str
    """In order, each as `REPLICA#ATTEMPT=CODE`. All other attempts run until they are stopped."""
    state: str
    attempts: str
    """Each replica's last attempt, as a digit."""
    restarts: int = 0
    culprit: str = ""

    def replicas(self) -> list[str]:
        named = zip("abcdef", self.roles, strict=False)
        return [f"{name}{k}" for name, role in named for k in range(role.num_replicas)]

    def steps(self) -> list[tuple[str, int, int]]:
        """The replica, the attempt and the exit code."""
        words = (word.replace("=", "#").split("#") for word in self.exits.split())
        return [(replica, int(attempt), int(code)) for replica, attempt, code in words]


def _retrying(policy: str) -> RoleRules:
    return RoleRules(2, max_retries=1, retry_policy=policy)


_ONE, _ELASTIC = RoleRules(), RoleRules(3, min_replicas=2)
SCENARIOS = [
    Scenario(
        "a REPLICA retry leaves the others alone",
        [_retrying("REPLICA"), _ONE],
        "a0#0=3 a0#1=0 a1#0=0 b0#0=0",
        "SUCCEEDED",
        "100",
        restarts=1,
    ),
    Scenario(
        "a ROLE retry restarts a peer that had succeeded",
        [_retrying("ROLE"), _ONE],
        "a1#0=0 a0#0=3 a0#1=0 a1#1=0 b0#0=0",
        "SUCCEEDED",
        "110",
        restarts=1,
    ),
    Scenario(
        "an APPLICATION retry restarts a role that has no retries",
        [_retrying("APPLICATION"), _ONE],
        "a1#0=3 a0#1=0 a1#1=0 b0#1=0",
        "SUCCEEDED",
        "111",
        restarts=1,
    ),
    Scenario(
        "a role's replicas share its retries",
        [_retrying("REPLICA")],
        "a0#0=3 a1#0=4",
        "FAILED",
        "10",
        restarts=1,
        culprit="a1",
    ),
    Scenario(
        "a failure spends only its own role's retries",
        [RoleRules(max_retries=5), _ONE],
        "b0#0=3",
        "FAILED",
        "00",
        culprit="b0",
    ),
    Scenario(
        "an elastic role goes on at its minimum",
        [_ELASTIC],
        "a0#0=0 a1#0=0 a2#0=3",
        "SUCCEEDED",
        "000",
    ),
    Scenario(
        "an elastic role fails below its minimum",
        [_ELASTIC],
        "a2#0=3 a1#0=4",
        "FAILED",
        "000",
        culprit="a1",
    ),
    Scenario(
        "an APPLICATION retry brings a dropped replica back",
        [_ELASTIC, RoleRules(max_retries=1)],
        "a2#0=3 b0#0=4 a1#1=5 a2#1=0 a0#1=0 b0#1=0",
        "SUCCEEDED",
        "1111",
        restarts=1,
    ),
    Scenario(
        "a sidecar's own failure counts, and its retry is not waited for",
        [_ONE, RoleRules(max_retries=1, sidecar=True)],
        "b0#0=3 a0#1=0",
        "SUCCEEDED",
        "11",
        restarts=1,
    ),
]
