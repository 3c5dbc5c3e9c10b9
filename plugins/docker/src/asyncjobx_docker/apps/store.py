"""Reads and writes apps in the daemon; `state` says how they are laid out."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Collection, Mapping
from dataclasses import replace
from typing import Any

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import dict_at, parse_json, text_at
from asyncjobx_docker.api.daemon import Daemon, NotFoundError
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps import state
from asyncjobx_docker.apps.containers import (
    APP_LABEL,
    UID_LABEL,
    Container,
    metadata_labels,
    network_name,
    read_containers,
)
from asyncjobx_docker.apps.exits import Exits
from asyncjobx_docker.apps.state import App, Rules, Step

_SUBMISSION_LABEL = "asyncjobx.submission"
_OWNER_LABEL = "asyncjobx.submission-of"
_TOMBSTONE_LABEL = "asyncjobx.trace"
_DELETED_LABEL = "asyncjobx.deleted"
_TOMBSTONE_LIFETIME = 3600  # seconds
_TOMBSTONES_KEPT = 300  # Podman has 2,048 locks for all its volumes and containers
_EXPIRY_INTERVAL = 10  # seconds, so that a burst of deletes lists the tombstones only once
_LISTED_APART = 3  # up to this many apps are asked for by name; for more, all are listed
_MOST_NAMED = 50  # apps in one filter by name, which has to fit into a URL
# The first release set no labels for metadata. Only its uids have 12 digits.
_UNLABELLED = r"^asyncjobx\..*\.submission-[0-9a-f]{12}$"
_REPLAY = 2  # seconds of past events, to cover the time that subscribing takes
_CHANGES = ("start", "die", "died", "cleanup", "destroy", "remove")  # with Podman's names


class Store:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self._exits = Exits(daemon)
        self._next_expiry = 0.0

    async def read(self, app_ids: Collection[str] | None) -> dict[str, App | AsyncJobXError]:
        """Those of the apps that exist; with None, all."""
        if app_ids is None or len(app_ids) > _LISTED_APART:
            return await self._read(None, None if app_ids is None else set(app_ids))
        parts = await all_of(map(self._read, app_ids))
        return {app_id: app for part in parts for app_id, app in part.items()}

    async def read_matching(self, metadata: Mapping[str, str]) -> dict[str, App | AsyncJobXError]:
        """The apps that have all of this metadata, which is not empty."""
        wanted = metadata_labels(metadata)
        label = next(iter(wanted))
        launches = (await self.daemon.volumes(label)).values()
        ids = {found.get(APP_LABEL, "") for found in launches if wanted.keys() <= found.keys()}
        unlabelled = set()
        for labels in (await self.daemon.volumes(_UNLABELLED, by="name")).values():
            stored = dict_at(
                parse_json(labels.get(_SUBMISSION_LABEL, "")), "definition", "metadata"
            )
            if metadata.items() <= stored.items():
                unlabelled.add(labels.get(_OWNER_LABEL, ""))
        if unlabelled or not 0 < len(ids) <= _MOST_NAMED:
            return await self.read(ids | unlabelled)
        # By name, as an older release's supervisor may have written some of the steps.
        names = rf"^asyncjobx\.({'|'.join(map(re.escape, sorted(ids)))})\.(launch|step-)"
        if not (steps := await self.daemon.volumes(names, by="name")):
            return await self.read(ids)  # this daemon may match only whole names
        # Another run may have taken an id since the first list.
        ids = {
            found.get(APP_LABEL, "") for found in steps.values() if wanted.keys() <= found.keys()
        }
        return await self._with_containers(steps, label, ids)

    async def read_one(self, app_id: str, uid: str | None = None) -> App | None:
        """With `uid`, None also if another run has the id."""
        app = (await self._read(app_id)).get(app_id)
        if isinstance(app, AsyncJobXError):
            raise app
        return app if app and uid in (None, app.rules.uid) else None

    async def current_uid(self, app_id: str) -> str | None:
        first = await self.daemon.volume(_volume(app_id, "launch"))
        found = state.read_records([first] if first else []).get(app_id)
        return found.rules.uid if isinstance(found, App) else None

    async def containers(self, app_id: str | None) -> list[Container]:
        return await self._listed(_filter(app_id))

    async def changes(self) -> AsyncGenerator[set[str], None]:
        """The ids of apps, as their containers start and end."""
        since, filters = int(self.daemon.now()) - _REPLAY, {"type": ["container"]}
        events = self.daemon.objects("GET", "events", since=since, filters=filters)
        async with contextlib.aclosing(events):
            async for event in events:
                app_id = text_at(event, "Actor", "Attributes", APP_LABEL)
                if app_id:
                    self._exits.hear(event)
                if app_id and event.get("Action") in _CHANGES:
                    yield {app_id}

    async def begin(self, app_id: str, rules: Rules, submission: Mapping[str, Any]) -> None:
        """Make the app exist. The submission is large, and so is kept out of the lists."""
        labels = {_SUBMISSION_LABEL: json.dumps(submission), _OWNER_LABEL: app_id}
        await self._create(_volume(app_id, f"submission-{rules.uid}"), labels)
        first = Step(0, rules.time, [rules.first_attempt] * len(rules.replicas))
        labels = state.step_labels(app_id, rules, first) | metadata_labels(rules.metadata)
        if await self._create(_volume(app_id, "launch"), labels) != labels:
            raise BackendUnavailableError(f"another process submitted {app_id} meanwhile")

    async def submission(self, app: App) -> dict[str, Any]:
        name = _volume(app.id, f"submission-{app.rules.uid}")
        if not (labels := await self.daemon.volume(name)):
            raise NotFoundError(f"no such volume: {name}")
        with reading(name):
            return dict(json.loads(labels[_SUBMISSION_LABEL]))

    async def write(self, app: App, step: Step) -> App | None:
        """Try to store the next step. Returns the app after the step that won, if it exists."""
        name = _volume(app.id, f"step-{app.rules.uid}-{step.number}")
        labels = state.step_labels(app.id, app.rules, step)
        stored = await self._create(name, labels)
        if await self.current_uid(app.id) != app.rules.uid:
            await self.daemon.remove_volume(name)
        elif stored == labels:
            return replace(app, step=step)
        return await self.read_one(app.id, app.rules.uid)

    async def purge(self, app_id: str) -> None:
        """Remove all but an app's outputs. The record goes first, so nobody sees half an app."""
        await self.daemon.remove_volume(_volume(app_id, "launch"))
        await self.remove_containers(await self.containers(app_id))
        await self.remove_network(app_id)
        for label in APP_LABEL, _OWNER_LABEL:
            for name in await self.daemon.volumes(f"{label}={app_id}"):
                await self.daemon.remove_volume(name)

    async def remove_containers(self, containers: Collection[Container]) -> None:
        await all_of(self.daemon.remove_container(container.id) for container in containers)

    async def remove_network(self, app_id: str, uid: str | None = None) -> None:
        """With `uid`, only that run's. It is removed by id, as the next run reuses the name."""
        network = await self.daemon.find(lambda api: api.networks.get(network_name(app_id)))
        found = network and await self.daemon.find(lambda _: network.show())
        if found and (uid is None or text_at(found, "Labels", UID_LABEL) in ("", uid)):
            await self.daemon.remove(lambda _: network)

    async def write_tombstone(self, app: App) -> None:
        """Keep the outcome of a run that is about to be deleted, for those who wait on it."""
        text = state.step_text(app.rules, replace(app.step, error=""), with_rules=True)
        now = self.daemon.now()
        labels = {_TOMBSTONE_LABEL: text, _DELETED_LABEL: str(now)}
        await self._create(_tombstone(app.rules.uid), labels)
        if now >= self._next_expiry:
            self._next_expiry = now + _EXPIRY_INTERVAL
            found = await self.daemon.volumes(_TOMBSTONE_LABEL)
            with reading("the list of volumes"):
                ages = sorted((now - float(found[name][_DELETED_LABEL]), name) for name in found)
            for rank, (age, name) in enumerate(ages):
                if rank >= _TOMBSTONES_KEPT or age > _TOMBSTONE_LIFETIME:
                    await self.daemon.remove_volume(name)

    async def tombstone(self, app_id: str, uid: str) -> App | None:
        labels = await self.daemon.volume(_tombstone(uid))
        with reading("a deleted run"):
            return state.read_record(app_id, [labels[_TOMBSTONE_LABEL]]) if labels else None

    async def _read(
        self, app_id: str | None, wanted: set[str] | None = None
    ) -> dict[str, App | AsyncJobXError]:
        label = _filter(app_id)
        return await self._with_containers(await self.daemon.volumes(label), label, wanted)

    async def _with_containers(
        self, steps: Mapping[str, Any], label: str, wanted: set[str] | None
    ) -> dict[str, App | AsyncJobXError]:
        # Steps first: a step is written after its containers are made, so one that is missing
        # from the later list was removed.
        apps = state.read_records(steps.values())
        apps = {key: app for key, app in apps.items() if wanted is None or key in wanted}
        for container in await self._listed(label) if apps else ():
            app = apps.get(container.app_id)
            # Another run may have taken the id between the two lists.
            if isinstance(app, App) and container.belongs_to(app.rules.uid):
                app.containers.append(container)
        undecided = [a for a in apps.values() if isinstance(a, App) and a.step.verdict is None]
        apps |= {app.id: app for app in await all_of(map(self._with_details, undecided))}
        return apps

    async def _listed(self, label: str) -> list[Container]:
        containers = read_containers(await self.daemon.containers(label))
        if not (late := [c.id for c in containers if c.running and self._exits.has_died(c)]):
            return containers
        # No further event would come. An inspection waits until the daemon has recorded the end.
        with contextlib.suppress(NotFoundError):
            await all_of(map(self.daemon.inspect, late))
        return read_containers(await self.daemon.containers(label))

    async def _with_details(self, app: App) -> App:
        ended = [container for container in app.current() if container and container.ended]
        if not ended:
            return app

        async def secret_names(role: str) -> list[str]:
            return list((await self.submission(app)).get("secrets", {}).get(role, ()))

        examined = await all_of(self._exits.examine(c, app, secret_names) for c in ended)
        details = dict(zip(ended, examined, strict=True))
        containers = [details.get(container, container) for container in app.containers]
        return replace(app, containers=[container for container in containers if container])

    async def _create(self, name: str, labels: dict[str, str]) -> dict[str, Any]:
        """Returns these labels as the first volume of that name has them."""
        try:
            await self.daemon.create_volume(name, labels)
        except BackendRefusedError:
            # Podman refuses the loser of a close race.
            if not await self.daemon.volume(name):
                raise
        stored = await self.daemon.volume(name) or {}
        return {key: stored.get(key) for key in labels}


def _volume(app_id: str, part: str) -> str:
    return f"asyncjobx.{app_id}.{part}"


def _tombstone(uid: str) -> str:
    return f"asyncjobx.deleted-{uid}"


def _filter(app_id: str | None) -> str:
    return APP_LABEL if app_id is None else f"{APP_LABEL}={app_id}"
