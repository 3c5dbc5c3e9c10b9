"""The apps in a namespace: from the mirrors while they are up to date, else from the server."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence

from asyncjobx import AppState, AsyncJobXError, BackendRefusedError
from asyncjobx.plugins import Batcher, HttpRefusedError, ignoring, list_at, text_at, together
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client, is_inaccessible
from asyncjobx_kubernetes.api.mirror import Mirror, Table, list_records
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.records import Workload
from asyncjobx_kubernetes.schema import Kind

Found = dict[str, App | AsyncJobXError]
_NAMED_IDS = 100  # the most ids in one selector; for more, all apps are listed
_PING_AFTER = 0.5  # seconds
_WATCH_LAG = 2  # seconds that a watch gets to catch up with a list
APPS_PER_YIELD = 250  # to the event loop


class Inventory:
    def __init__(self, client: Client, scheduler: str, custom_kinds: Sequence[Kind]) -> None:
        self._client = client
        self._scheduler = scheduler
        self._custom_kinds = custom_kinds
        self._mirrors: list[Mirror] = []
        self._awaited: dict[str, str | None] = {}
        self.fetch_one: Batcher[str, App | None] = Batcher(self._fetch_batch)
        """One app straight from the server, or None. Concurrent calls share one list."""

    def selector(self, app_ids: Collection[str] | None = None) -> str:
        ours = f"{schema.SCHEDULER}={self._scheduler}"
        if app_ids is None or len(app_ids) > _NAMED_IDS:
            return ours
        return f"{ours},{schema.APP_ID} in ({','.join(app_ids)})"

    async def changes(self) -> AsyncGenerator[Collection[str], None]:
        """Runs the mirrors for as long as it is open."""
        changed: set[str] = set()
        wake = asyncio.Event()

        def note(app_ids: Iterable[str]) -> None:
            changed.update(app_ids)
            wake.set()

        kinds = (schema.JOB, schema.POD, *self._custom_kinds)
        self._mirrors = [Mirror(self._client, kind, self.selector(), note) for kind in kinds]
        # Plain tasks, because a task group must not stay open across a generator's `yield`.
        tasks = [asyncio.create_task(mirror.run()) for mirror in self._mirrors]
        for task in tasks:
            task.add_done_callback(lambda _: wake.set())
        try:
            while True:
                await wake.wait()
                wake.clear()
                for task in tasks:
                    if task.done():
                        task.result()  # a mirror ends only with an exception
                batch = changed.copy()
                changed.clear()
                for app_id in batch & self._awaited.keys():
                    self._is_awaited(app_id)
                yield batch
        finally:
            for mirror, task in zip(self._mirrors, tasks, strict=True):
                task.cancel()
                mirror.started.set()
            self._mirrors = []
            self._awaited.clear()
            await asyncio.gather(*tasks, return_exceptions=True)

    def expect(self, app_id: str, uid: str | None) -> None:
        """Bypass the mirrors for an app until they show this run, or, with None, no app."""
        if self._mirrors:
            self._awaited[app_id] = uid
            self._is_awaited(app_id)

    def mirrored(self, app_id: str) -> App | None:
        if self._is_synced() and not self._is_awaited(app_id):
            return self._from_mirrors(app_id)
        return None

    async def last_seen(self, app_id: str, uid: str) -> App | None:
        """A deleted run's root workloads, in the state in which a watch saw them deleted."""
        await self._until_gone([app_id], uid)
        seen = [
            root for mirror in self._mirrors for root in mirror.deleted if root.app_id == app_id
        ]
        app = App.of([root for root in seen if root.run == uid] or [t for t in seen if not t.run])
        return app if app and app.uid == uid else None

    async def _until_gone(self, app_ids: Sequence[str], uid: str | None = None) -> None:
        """Give the watches a moment to see a deletion that a list has shown."""
        deadline = time.monotonic() + _WATCH_LAG
        for app_id in app_ids:
            while (app := self._from_mirrors(app_id)) and uid in (None, app.uid):
                if not self._is_synced() or time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.02)

    async def _collected(self, app_ids: Sequence[str]) -> Found:
        """Apps that had ended when something else removed them, such as a TTL. Each is given
        once, so that those who wait on it learn its end."""
        await self._until_gone(app_ids)
        seen: dict[str, list[Workload]] = {app_id: [] for app_id in app_ids}
        for mirror in self._mirrors:
            for root in [root for root in mirror.deleted if root.app_id in seen]:
                seen[root.app_id].append(root)
                if not root.outcome:
                    mirror.deleted.remove(root)
        apps = {app_id: App.of(roots) for app_id, roots in seen.items()}
        return {
            app_id: app
            for app_id, app in apps.items()
            if app and all(root.finished and not root.outcome for root in app.roots)
        }

    async def read(self, app_ids: Sequence[str]) -> Found:
        if len(app_ids) > _NAMED_IDS:  # mirrors that are starting are making the same list
            for mirror in self._mirrors:
                await mirror.started.wait()
        last_heard = max((mirror.last_heard for mirror in self._mirrors), default=0)
        if self._is_synced() and time.monotonic() - last_heard > _PING_AFTER:
            await self._ping()
        found: Found = {}
        for count, app_id in enumerate(app_ids, 1):
            if (app := self.mirrored(app_id)) and _is_consistent(app):
                found[app_id] = app
            if count % APPS_PER_YIELD == 0:
                await asyncio.sleep(0)
        # Only the server can say that an app does not exist.
        if rest := [app_id for app_id in app_ids if app_id not in found]:
            found |= await self.fetch(rest)
            if gone := [app_id for app_id in rest if app_id not in found]:
                found |= await self._collected(gone)
        return found

    async def fetch(
        self, app_ids: Collection[str] | None = None, metadata: Mapping[str, str] | None = None
    ) -> Found:
        """Straight from the server: some apps, those that have this metadata, or all."""
        if app_ids is not None:
            app_ids = {app_id for app_id in app_ids if schema.DNS_LABEL.fullmatch(app_id)}
            if not app_ids:
                return {}
        inaccessible: dict[Kind, AsyncJobXError] = {}
        awaited = self._awaited.copy()
        tables = await self._list([schema.JOB, schema.POD], app_ids, metadata, inaccessible)
        found = await _gather(tables, app_ids)
        if app_ids is None or (others := app_ids - found.keys()):
            wanted = None if app_ids is None else others
            tables += await self._list(self._custom_kinds, wanted, metadata, inaccessible)
            found |= await _gather(tables, wanted)
        if metadata:  # any other app may have been listed only in part
            found = {i: app for i, app in found.items() if _may_have(app, metadata)}
        # The lists were made side by side, so an app may have ended between them.
        apps = {i: app for i, app in found.items() if isinstance(app, App)}
        if lagging := [
            i for i, app in apps.items() if _pods_lag(app) and schema.POD not in inaccessible
        ]:
            pods, _ = await list_records(self._client, schema.POD, self.selector(lagging))
            found |= await _gather([tables[0], pods, *tables[2:]], lagging)
        if app_ids is None:
            if inaccessible.keys() >= {schema.JOB, *self._custom_kinds}:
                raise inaccessible[schema.JOB]
        elif inaccessible and (missing := app_ids - found.keys()):
            found |= await self._explain_missing(missing, inaccessible)
        # A watch that lags must not bring back the run that had an id before. A submit or a delete
        # that ended during these lists is newer than they are.
        for app_id in (app_ids or found) if self._mirrors else ():
            app = found.get(app_id)
            overtaken = self._awaited.get(app_id, "") != awaited.get(app_id, "")
            if not (overtaken or isinstance(app, AsyncJobXError)):
                self.expect(app_id, app.uid if app else None)
        return found

    async def _fetch_batch(self, app_ids: list[str]) -> list[App | AsyncJobXError | None]:
        found = await self.fetch(app_ids)
        return [found.get(app_id) for app_id in app_ids]

    async def _list(
        self,
        kinds: Sequence[Kind],
        app_ids: Collection[str] | None,
        metadata: Mapping[str, str] | None,
        inaccessible: dict[Kind, AsyncJobXError],
    ) -> list[Table]:
        selectors = _narrowed(self.selector(app_ids), metadata)

        async def list_kind(kind: Kind) -> Table:
            try:
                table, _ = await list_records(self._client, kind, selectors[0])
                for selector in selectors[1:]:
                    more, _ = await list_records(self._client, kind, selector)
                    table |= {i: table.get(i, {}) | records for i, records in more.items()}
                return table
            except HttpRefusedError as error:
                if not is_inaccessible(error):
                    raise
                inaccessible[kind] = error
                return {}

        return await together(map(list_kind, kinds))

    async def _explain_missing(
        self, app_ids: Collection[str], inaccessible: dict[Kind, AsyncJobXError]
    ) -> Found:
        """An app of a kind that cannot be read is not missing. Its Service tells the kind."""
        errors = {kind.api_version: error for kind, error in inaccessible.items()}
        found: Found = {}
        query = {"labelSelector": self.selector(app_ids)}
        try:
            async for page in self._client.pages(schema.SERVICE, query):
                for service in list_at(page, "items"):
                    app_id = text_at(service, "metadata", "labels", schema.APP_ID)
                    kind = text_at(service, "metadata", "annotations", schema.KIND)
                    if app_id in app_ids and kind in errors:
                        found[app_id] = BackendRefusedError(f"cannot read {kind}: {errors[kind]}")
        except HttpRefusedError as error:  # this must not fail the apps that were found
            return dict.fromkeys(app_ids, inaccessible.get(schema.JOB, error))
        return found

    async def _ping(self) -> None:
        """Check that the server is still there, which a quiet watch does not show."""
        with ignoring(403, 404):
            await self._client.call("GET", "/version")

    def _is_synced(self) -> bool:
        return bool(self._mirrors) and all(mirror.synced for mirror in self._mirrors)

    def _from_mirrors(self, app_id: str) -> App | None:
        return _assemble([mirror.table for mirror in self._mirrors], app_id)

    def _is_awaited(self, app_id: str) -> bool:
        if app_id not in self._awaited:
            return False
        app, uid = self._from_mirrors(app_id), self._awaited[app_id]
        if (app.uid == uid) if app else (uid is None and self._is_synced()):
            del self._awaited[app_id]
        return app_id in self._awaited


def _narrowed(selector: str, metadata: Mapping[str, str] | None) -> list[str]:
    """Selectors have no "or", so the apps without labels for their metadata take a second one."""
    if not metadata:
        return [selector]
    terms = [f"{key}={value}" for key, value in schema.metadata_labels(metadata).items()]
    labelled = ",".join([selector, *terms[: schema.MAX_METADATA_LABELS]])
    return [labelled, f"{selector},!{schema.METADATA_LABELLED}"]


def _may_have(app: App | AsyncJobXError, metadata: Mapping[str, str]) -> bool:
    """An app that cannot be read may have it, so it stays in the listing, as UNKNOWN."""
    with contextlib.suppress(BackendRefusedError):
        return not isinstance(app, App) or metadata.items() <= app.summary.metadata.items()
    return True


def _assemble(tables: Iterable[Table], app_id: str) -> App | None:
    return App.of(record for table in tables for record in table.get(app_id, {}).values())


async def _gather(tables: list[Table], app_ids: Collection[str] | None) -> Found:
    found: Found = {}
    every = {app_id for table in tables for app_id in table} if app_ids is None else app_ids
    for count, app_id in enumerate(every, 1):
        if schema.DNS_LABEL.fullmatch(app_id) and (app := _assemble(tables, app_id)):
            found[app_id] = app
        if count % APPS_PER_YIELD == 0:
            await asyncio.sleep(0)
    return found


def _pods_lag(app: App) -> bool:
    """Whether the controller has counted pods as ended that were still listed as live."""
    counted = sum(job.succeeded + job.failed for job in app.jobs)
    ended = sum(not pod.live for pod in app.pods)
    return all(root.finished for root in app.roots) and (
        ended < len(app.pods) or ended < min(counted, 1)
    )


def _is_consistent(app: App) -> bool:
    """Each kind's watch lags on its own, so trust an end only if every pod confirms it."""
    if not any(workload.finished for workload in (*app.roots, *app.jobs)):
        return True
    if any(pod.live for pod in app.pods) and not all(root.finished for root in app.roots):
        return True
    counted = sum(job.succeeded + job.failed for job in app.jobs)
    ended = sum(pod.state not in (AppState.PENDING, AppState.RUNNING) for pod in app.pods)
    return 0 < counted == ended == len(app.pods)
