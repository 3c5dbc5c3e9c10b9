"""Delete a run's objects, and store its outcome for those who wait on it.

The outcome goes onto the run's workloads, where watches see it, and into an Event for readers
whose watch is down. The server expires Events, so they do not pile up.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from datetime import UTC, datetime

from asyncjobx import AppState, AppStatus, BackendRefusedError, Reason
from asyncjobx.plugins import ignoring, list_at, text_at, together
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client, is_inaccessible
from asyncjobx_kubernetes.api.mirror import list_records
from asyncjobx_kubernetes.inventory import Inventory
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.outcomes import read_outcome, write_outcome
from asyncjobx_kubernetes.read.records import Record, Workload
from asyncjobx_kubernetes.schema import Kind

_DEPENDENTS = (schema.JOB, schema.POD, schema.SERVICE)  # the Service claims the id, so it goes last


class Deleter:
    def __init__(self, client: Client, inventory: Inventory) -> None:
        self._client = client
        self._inventory = inventory

    async def delete(self, app_id: str, uid: str | None) -> None:
        """Delete one object at a time: fewer users have the permission to delete a collection."""
        # These are listed before the app is read, so none belongs to a later run than the app.
        listed = await together(self._list(kind, app_id) for kind in _DEPENDENTS)
        records = [record for part in listed for record in part]
        app = await self._inventory.fetch_one(app_id)
        if app and app.uid == uid:
            await self._store_outcome(app)
            await self._remove([*app.roots, *app.jobs, *app.pods, *records], launched=True)
            self._inventory.expect(app_id, None)
        elif uid:  # an earlier delete may have been cut short
            await self._remove([record for record in records if record.run == uid], launched=True)
        elif app is None:
            await self._remove(records, launched=False)

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        if status := await self._from_event(app_id, uid):
            return status
        app = await self._inventory.last_seen(app_id, uid)
        # An answer tells the Runner that someone freed the id, which a TTL does not do.
        status = app.status() if app and any(root.outcome for root in app.roots) else None
        return status if status and status.is_terminal() else None

    async def _list(self, kind: Kind, app_id: str) -> list[Record]:
        with ignoring(403, 404):
            table, _ = await list_records(self._client, kind, self._inventory.selector([app_id]))
            return [*table.get(app_id, {}).values()]
        return []

    async def _remove(self, records: list[Record], *, launched: bool) -> None:
        """Unless `launched`, keep a Service that a submit has completed since it was listed."""
        custom = {record.kind for record in records}.difference(_DEPENDENTS)
        for kind in (*custom, *_DEPENDENTS):
            by_uid = {record.uid: record for record in records if record.kind is kind}
            exact = kind is schema.SERVICE and not launched
            calls = (
                self._client.delete(r, r.version if exact and isinstance(r, Workload) else "")
                for r in by_uid.values()
            )
            for reply in await asyncio.gather(*calls, return_exceptions=True):
                # Pods go with their owner anyway, only later.
                if reply and not (kind is schema.POD and is_inaccessible(reply)):
                    raise reply

    async def _store_outcome(self, app: App) -> None:
        status = _as_ended(app.status())
        metadata = {
            # Without this label, a run's uid would be lost with its first Job.
            "labels": {schema.UID: app.uid},
            "annotations": {schema.OUTCOME: write_outcome(status)},
        }
        root = app.roots[0]
        event = schema.EVENT.new(
            {"name": schema.run_name(root.app_id, app.uid), **metadata},
            involvedObject={**root.reference(), "namespace": self._client.namespace},
            type="Normal",
            reason="Deleted",
            message=f"Deleted as {status.state}",
            source={"component": "asyncjobx"},
            lastTimestamp=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        )
        # A user who may delete an app does not need the permission to store its outcome.
        with contextlib.suppress(BackendRefusedError):
            await self._client.create(schema.EVENT, event)
        for root in app.roots:
            with contextlib.suppress(BackendRefusedError):
                await self._client.patch(root, {"metadata": metadata})

    async def _from_event(self, app_id: str, uid: str) -> AppStatus | None:
        query = {"fieldSelector": f"metadata.name={schema.run_name(app_id, uid)}"}
        with contextlib.suppress(BackendRefusedError):
            reply = await self._client.call("GET", self._client.path(schema.EVENT), query=query)
            for event in list_at(reply, "items"):
                return read_outcome(text_at(event, "metadata", "annotations", schema.OUTCOME))
        return None


def _as_ended(status: AppStatus) -> AppStatus:
    if status.is_terminal():
        return status
    for replica in (replica for role in status.roles for replica in role.replicas):
        if replica.state in (AppState.PENDING, AppState.RUNNING):
            replica.state = AppState.CANCELLED
    now = datetime.now(UTC)
    return replace(status, state=AppState.CANCELLED, reason=Reason.CANCELLED, msg="", end_time=now)
