"""What containers ask of the daemon's GPUs, which are numbered from 0. Does no I/O.

A request has a `Count` until the queue has chosen its `DeviceIDs`. The containers' own requests are
the only record of who holds which GPU, so they also tell it for the apps of earlier releases.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from asyncjobx.plugins import int_at, list_at

ALL = -1  # as a `Count`
VISIBLE_ENV = "CUDA_VISIBLE_DEVICES"


def request(count: int) -> dict[str, Any]:
    return {"Count": count, "Capabilities": [["gpu"]]}


def requests_of(container: Any) -> list[Any]:
    """`container` is a body to create one with, or an inspection."""
    return list_at(container, "HostConfig", "DeviceRequests")


def wanted(body: Any) -> int:
    """How many GPUs the queue has to choose for it."""
    return sum(map(_count, requests_of(body)))


def with_requests(body: Mapping[str, Any], requests: list[Any]) -> dict[str, Any]:
    return {**body, "HostConfig": {**body.get("HostConfig", {}), "DeviceRequests": requests}}


def with_chosen(body: Mapping[str, Any], free: Iterator[int]) -> dict[str, Any]:
    def chosen(request: dict[str, Any]) -> dict[str, Any]:
        ids = [str(number) for number in itertools.islice(free, _count(request))]
        return {**request, "Count": 0, "DeviceIDs": ids} if ids else request

    return with_requests(body, list(map(chosen, requests_of(body))))


def names_held(container: Any) -> list[str] | None:
    """The numbers and UUIDs of the GPUs that the container uses. None stands for all."""
    variables = list_at(container, "Env") or list_at(container, "Config", "Env")
    visible = dict(str(entry).partition("=")[::2] for entry in variables).get(VISIBLE_ENV)
    names: list[object] = []
    for request in requests_of(container):
        if int_at(request, "Count") != ALL:
            # Given only a count, Docker hands every container the first GPUs.
            names += list_at(request, "DeviceIDs") or range(_count(request))
        elif visible is None:
            return None
        else:
            names += visible.split(",")
    return [str(name).strip() for name in names]


def named_by(bodies: Iterable[Any], uuids: Sequence[str]) -> set[int]:
    return {n for body in bodies if not wanted(body) for n in numbers(names_held(body), uuids)}


def numbers(names: Sequence[str] | None, uuids: Sequence[str]) -> set[int]:
    """CUDA takes the beginning of a UUID for the whole."""
    return {
        number
        for number, uuid in enumerate(uuids)
        if names is None or str(number) in names or uuid.startswith(tuple(filter(None, names)))
    }


def _count(request: Any) -> int:
    return max(0, int_at(request, "Count") or 0)
