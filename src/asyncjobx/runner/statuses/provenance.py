"""Adds what the home has recorded of each run to a backend's statuses."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from asyncjobx.home.index import Record
from asyncjobx.model.errors import HomeError
from asyncjobx.model.status import AppState, AppStatus, provenance_fields
from asyncjobx.runner.records import Records
from asyncjobx.runner.statuses.filters import text_metadata
from asyncjobx.runner.statuses.sightings import addressed

T = TypeVar("T")


def with_definition(status: AppStatus, record: Record) -> AppStatus:
    """A copy that has the recorded app's name and metadata, where the status lacks them."""
    name = str(record.definition.get("name", ""))
    if status.name not in ("", name):  # without uids, only this shows that the id was used again
        return status
    status = addressed(status, status.handle)
    status.name = name
    status.metadata = {**text_metadata(record.definition.get("metadata")), **status.metadata}
    return status


async def with_provenance(
    replies: Mapping[str, T], records: Records, last_of: Callable[[str], AppStatus | None]
) -> dict[str, T]:
    """Add each run's source and options, and the name and metadata that its reply lacks.

    A run's record is read only if its last status cannot tell.
    """
    statuses: dict[str, AppStatus] = {i: r for i, r in replies.items() if isinstance(r, AppStatus)}
    known: dict[str, dict[str, Any]] = {}
    unread = []
    for app_id, reply in statuses.items():
        if (last := last_of(app_id)) is None or last.uid != reply.uid:
            unread.append(app_id)
            continue
        known[app_id] = vars(last)
        if last.name and not (reply.name and reply.metadata.keys() >= last.metadata.keys()):
            unread.append(app_id)
            continue
        # Without uids, only a change of state can hint that another run has the id.
        may_be_new = reply.uid is None and last.state is not reply.state
        if may_be_new or (last.options is None and last.state is AppState.SUBMITTED):
            unread.append(app_id)
    with contextlib.suppress(HomeError):  # the backend's answer is still good
        parsed: dict[int, dict[str, Any]] = {}  # many runs may share a record
        for app_id, record in (await records.origins({i: statuses[i].uid for i in unread})).items():
            if id(record) not in parsed:
                parsed[id(record)] = provenance_fields(record.provenance)
            known[app_id], status = parsed[id(record)], statuses[app_id]
            # With no status, the submit may have been refused, as the id was taken.
            if record.status and (not status.name or record.definition.get("metadata")):
                statuses[app_id] = with_definition(status, record)
    result = {**replies, **cast(dict[str, T], statuses)}
    for app_id, fields in known.items():
        if fields.get("options") is None:
            continue
        status = addressed(statuses[app_id], statuses[app_id].handle)
        recorded, status.options = fields["source"], dict(fields["options"])
        if recorded and status.source:  # the scheduler knows the code of the roles in place
            status.source = dataclasses.replace(status.source, workspace=recorded.workspace)
        status.source = status.source or recorded
        result[app_id] = cast(T, status)
    return result
