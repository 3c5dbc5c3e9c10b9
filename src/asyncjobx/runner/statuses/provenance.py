"""Adds each run's source and options, which the home has recorded, to a backend's statuses."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

from asyncjobx.model.errors import HomeError
from asyncjobx.model.status import AppStatus, Source, other_run, provenance_fields
from asyncjobx.runner.records import Records

T = TypeVar("T")
_REMEMBERED = 20_000


class Provenances:
    """A run's record is read once."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._known: OrderedDict[str, tuple[str | None, dict[str, Any]]] = OrderedDict()

    def remember(self, app_id: str, uid: str | None, provenance: Mapping[str, Any] | None) -> None:
        self._known[app_id] = uid, provenance_fields(provenance)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)

    def forget(self, app_id: str) -> None:
        self._known.pop(app_id, None)

    async def added_to(self, replies: Mapping[str, T]) -> dict[str, T]:
        """A source that the scheduler reports, of a job in place, is kept."""
        statuses = {i: reply for i, reply in replies.items() if isinstance(reply, AppStatus)}
        known, result = self._known, dict(replies)
        new = [i for i, status in statuses.items() if i not in known or known[i][0] != status.uid]
        with contextlib.suppress(HomeError):  # the backend's answer is still good
            records = await self._records.read(new)
            for app_id in new:
                uid, record = statuses[app_id].uid, records.get(app_id)
                is_ours = record and not other_run(record.run, uid)
                self.remember(app_id, uid, record.provenance if record and is_ours else None)
        for app_id, status in statuses.items():
            uid, fields = known.get(app_id, (None, {}))
            if fields and uid == status.uid:
                result[app_id] = copied = copy.copy(status)
                copied.source = _joined(fields["source"], status.source)
                copied.options = fields["options"]
        return result


def _joined(recorded: Source | None, reported: Source | None) -> Source | None:
    if recorded and reported:
        return dataclasses.replace(reported, workspace=recorded.workspace)
    return reported or recorded
