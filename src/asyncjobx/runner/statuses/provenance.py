"""Adds each run's source and options, which the home has recorded, to a backend's statuses."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from asyncjobx.model.errors import HomeError
from asyncjobx.model.status import AppState, AppStatus, other_run, provenance_fields
from asyncjobx.runner.records import Records
from asyncjobx.runner.statuses.sightings import addressed

T = TypeVar("T")


async def with_provenance(
    replies: Mapping[str, T], records: Records, last_of: Callable[[str], AppStatus | None]
) -> dict[str, T]:
    """A run's record is read only if its last status cannot tell."""
    statuses: dict[str, AppStatus] = {i: r for i, r in replies.items() if isinstance(r, AppStatus)}
    known: dict[str, dict[str, Any]] = {}
    unread = []
    for app_id, reply in statuses.items():
        if (last := last_of(app_id)) is None or last.uid != reply.uid:
            unread.append(app_id)
            continue
        known[app_id] = vars(last)
        # Without uids, only a change of state can hint that another run has the id.
        may_be_new = reply.uid is None and last.state is not reply.state
        if may_be_new or (last.options is None and last.state is AppState.SUBMITTED):
            unread.append(app_id)
    with contextlib.suppress(HomeError):  # the backend's answer is still good
        for app_id, record in (await records.read(unread)).items():
            if not other_run(record.run, statuses[app_id].uid):
                known[app_id] = provenance_fields(record.provenance)
    result = dict(replies)
    for app_id, fields in known.items():
        if fields.get("options") is None:
            continue
        status = addressed(statuses[app_id], statuses[app_id].handle)
        recorded, status.options = fields["source"], fields["options"]
        if recorded and status.source:  # the scheduler knows the code of the roles in place
            status.source = dataclasses.replace(status.source, workspace=recorded.workspace)
        status.source = status.source or recorded
        result[app_id] = cast(T, status)
    return result
