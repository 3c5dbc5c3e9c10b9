"""Reads and writes apps in the daemon; `state` says how they are laid out."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator, Collection, Mapping
from dataclasses import replace
from typing import Any

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps import state
from asyncjobx_docker.apps.error_file import read_error_file
from asyncjobx_docker.apps.state import APP_LABEL, UID_LABEL, App, Container, Rules, Step
from asyncjobx_docker.scheduler.request import network_name

_SUBMISSION_LABEL = "asyncjobx.submission"
_OWNER_LABEL = "asyncjobx.submission-of"
_TOMBSTONE_LABEL = "asyncjobx.trace"
_DELETED_LABEL = "asyncjobx.deleted"
_TOMBSTONE_LIFETIME = 3600  # seconds
_TOMBSTONES_KEPT = 300  # Podman has 2,048 locks for all its volumes and containers
_EXPIRY_INTERVAL = 10  # seconds, so that a burst of deletes does not list the traces each time
_LISTED_APART = 3  # up to this many apps are asked for by name; for more, all are listed
_INSPECTIONS_KEPT = 10_000
_REPLAY = 2  # seconds of past events, to cover the time that subscribing takes
_CHANGES = ("start", "die", "died", "cleanup", "destroy", "remove")  # with Podman's names


class Store:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._inspected: dict[str, Container] = {}
        self._next_expiry = 0.0

    async def read(self, app_ids: Collection[str] | None) -> dict[str, App | AsyncJobXError]:
        """Those of the apps that exist; with None, all."""
        if app_ids is None or len(app_ids) > _LISTED_APART:
            return await self._read(None, None if app_ids is None else set(app_ids))
        parts = await all_of(self._read(app_id, {app_id}) for app_id in app_ids)
        return {app_id: app for part in parts for app_id, app in part.items()}

    async def read_one(self, app_id: str, uid: str | None = None) -> App | None:
        """With `uid`, None also if another run has the id."""
        app = (await self._read(app_id, {app_id})).get(app_id)
        if isinstance(app, AsyncJobXError):
            raise app
        return app if app and uid in (None, app.rules.life) else None

    async def current_uid(self, app_id: str) -> str | None:
        first = await self._daemon.find(f"volumes/{_volume(app_id, 'launch')}")
        found = state.read_steps([first] if first else []).get(app_id)
        return found[0].life if isinstance(found, tuple) else None

    async def containers(self, app_id: str | None) -> list[Container]:
        reply = await self._daemon.call("GET", "containers/json", all=True, filters=_of(app_id))
        return state.read_containers(reply)

    async def changes(self) -> AsyncGenerator[set[str], None]:
        """The ids of apps, as their containers start and end."""
        since, filters = int(self._daemon.now()) - _REPLAY, {"type": ["container"]}
        events = self._daemon.objects("GET", "events", since=since, filters=filters)
        async with contextlib.aclosing(events) as batches:
            async for batch in batches:
                with reading("an event"):
                    changed = [e["Actor"]["Attributes"] for e in batch if e["Action"] in _CHANGES]
                    app_ids = {labels[APP_LABEL] for labels in changed if APP_LABEL in labels}
                if app_ids:
                    yield app_ids

    async def begin(self, app_id: str, rules: Rules, submission: Mapping[str, Any]) -> None:
        """Make the app exist. The submission is large, and so is kept out of the lists."""
        labels = {_SUBMISSION_LABEL: json.dumps(submission)}
        await self._create(
            _volume(app_id, f"submission-{rules.life}"), {**labels, _OWNER_LABEL: app_id}
        )
        first = Step(0, rules.time, [0] * len(rules.replicas))
        labels = state.step_labels(app_id, rules, first)
        if await self._create(_volume(app_id, "launch"), labels) != labels:
            raise BackendUnavailableError(f"another process submitted {app_id} meanwhile")

    async def submission(self, app: App) -> dict[str, Any]:
        name = _volume(app.id, f"submission-{app.rules.life}")
        volume = await self._daemon.call("GET", f"volumes/{name}")
        with reading(name):
            return dict(json.loads(volume["Labels"][_SUBMISSION_LABEL]))

    async def write(self, app: App, step: Step) -> App | None:
        """Offer the next step. Returns the app after the step that won; None if it was deleted."""
        name = _volume(app.id, f"step-{app.rules.life}-{step.number}")
        labels = state.step_labels(app.id, app.rules, step)
        stored = await self._create(name, labels)
        if await self.current_uid(app.id) != app.rules.life:
            await self._daemon.remove(f"volumes/{name}")
        elif stored == labels:
            return replace(app, step=step)
        return await self.read_one(app.id, app.rules.life)

    async def purge(self, app_id: str) -> None:
        """Remove all but an app's outputs. It ceases to exist first, so nobody sees it in part."""
        remove = self._daemon.remove
        await remove(f"volumes/{_volume(app_id, 'launch')}")
        await self.remove_containers(await self.containers(app_id))
        await remove(f"networks/{network_name(app_id)}")
        for volume in [*await self._volumes(app_id), *await self._volumes(app_id, _OWNER_LABEL)]:
            with reading("a volume"):
                path = f"volumes/{volume['Name']}"
            await remove(path)

    async def remove_containers(self, containers: Collection[Container]) -> None:
        paths = [f"containers/{container.id}" for container in containers]
        await all_of(self._daemon.remove(path, force=True, v=True) for path in paths)

    async def remove_network(self, app_id: str, uid: str) -> None:
        """By its id, since the next run's network has the same name."""
        if network := await self._daemon.find(f"networks/{network_name(app_id)}"):
            with reading("a network"):
                path, owner = f"networks/{network['Id']}", network["Labels"].get(UID_LABEL, uid)
            if owner == uid:
                await self._daemon.remove(path)

    async def write_tombstone(self, app: App) -> None:
        """Keep the outcome of a run that is about to be deleted, for those who wait on it."""
        text = state.step_text(app.rules, replace(app.step, error=""), with_rules=True)
        now = self._daemon.now()
        await self._create(
            _tombstone(app.rules.life), {_TOMBSTONE_LABEL: text, _DELETED_LABEL: str(now)}
        )
        if now >= self._next_expiry:
            self._next_expiry = now + _EXPIRY_INTERVAL
            with reading("the list of volumes"):
                volumes = await self._volumes(None, _TOMBSTONE_LABEL)
                ages = sorted(
                    (now - float(v["Labels"][_DELETED_LABEL]), v["Name"]) for v in volumes
                )
            for rank, (age, name) in enumerate(ages):
                if rank >= _TOMBSTONES_KEPT or age > _TOMBSTONE_LIFETIME:
                    await self._daemon.remove(f"volumes/{name}")

    async def tombstone(self, app_id: str, uid: str) -> App | None:
        volume = await self._daemon.find(f"volumes/{_tombstone(uid)}")
        with reading("a deleted run"):
            found = volume and state.latest_step([volume["Labels"][_TOMBSTONE_LABEL]])
        return App(app_id, found[0], found[1], []) if found else None

    async def _read(
        self, app_id: str | None, wanted: set[str] | None
    ) -> dict[str, App | AsyncJobXError]:
        # Steps first: a step is written after its containers are made, so one that is missing
        # from the later list was removed.
        steps = state.read_steps(await self._volumes(app_id))
        steps = {key: value for key, value in steps.items() if wanted is None or key in wanted}
        containers: dict[str, list[Container]] = {}
        for container in await self.containers(app_id) if steps else ():
            containers.setdefault(container.app_id, []).append(container)
        apps: dict[str, App | AsyncJobXError] = {}
        for key, found in steps.items():
            if isinstance(found, tuple):  # the id may have changed hands between the two lists
                own = [c for c in containers.get(key, []) if c.belongs_to(found[0].life)]
                apps[key] = App(key, *found, own)
            else:
                apps[key] = found
        undecided = [a for a in apps.values() if isinstance(a, App) and a.step.verdict is None]
        apps |= {app.id: app for app in await all_of(map(self._detailed, undecided))}
        return apps

    async def _detailed(self, app: App) -> App:
        """Lists tell neither when a container ended nor why. That is asked once for each."""
        ended = [container for container in app.current() if container and container.ended]
        if not ended:
            return app
        details = dict(zip([c.id for c in ended], await all_of(map(self._end, ended)), strict=True))
        containers = [details.get(container.id, container) for container in app.containers]
        return replace(app, containers=[container for container in containers if container])

    async def _end(self, container: Container) -> Container | None:
        if known := self._inspected.get(container.id):
            return known
        if not (inspection := await self._daemon.find(f"containers/{container.id}/json")):
            return None
        if not state.has_ended(inspection):  # someone started it again by hand
            return replace(container, ended=False, exit_code=None)
        container = state.with_details(container, inspection)
        if container.exit_code != 0:
            container = replace(container, error=await read_error_file(self._daemon, inspection))
        if len(self._inspected) >= _INSPECTIONS_KEPT:
            del self._inspected[next(iter(self._inspected))]
        self._inspected[container.id] = container
        return container

    async def _volumes(self, app_id: str | None, label: str = APP_LABEL) -> list[Any]:
        reply = await self._daemon.call("GET", "volumes", filters=_of(app_id, label))
        with reading("the list of volumes"):
            return list(reply["Volumes"] or ())

    async def _create(self, name: str, labels: dict[str, str]) -> dict[str, str]:
        """Returns the labels of the first volume of that name."""
        try:
            body = {"Name": name, "Labels": labels}
            volume = await self._daemon.call("POST", "volumes/create", body)
        except BackendRefusedError:
            # Podman refuses the loser of a close race.
            if not (volume := await self._daemon.find(f"volumes/{name}")):
                raise
        with reading(name):
            return {key: volume["Labels"].get(key) for key in labels}


def _volume(app_id: str, part: str) -> str:
    return f"asyncjobx.{app_id}.{part}"


def _tombstone(uid: str) -> str:
    return f"asyncjobx.deleted-{uid}"


def _of(app_id: str | None, label: str = APP_LABEL) -> dict[str, list[str]]:
    # One label only: of several, Docker wants all to match and Podman's volumes any.
    return {"label": [label if app_id is None else f"{label}={app_id}"]}
