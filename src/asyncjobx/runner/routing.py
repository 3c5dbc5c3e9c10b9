"""Finds the backend that a scheduler's name and options, or a handle, lead to."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from asyncjobx.config.settings import Config
from asyncjobx.home.deleted import DeletedRuns
from asyncjobx.home.index import Index
from asyncjobx.home.layout import Home, Place
from asyncjobx.model.errors import InvalidOptionError, RunnerClosedError, UsageError
from asyncjobx.model.handles import Handle, is_app_id, parse_handle
from asyncjobx.model.options import Cfg, option_set, read_cfg
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.scheduler import Capabilities, Scheduler, SchedulerContext
from asyncjobx.plugins.loading.registry import Entry, Registry
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.options import ResolvedOptions, resolve_options
from asyncjobx.runner.records import Records
from asyncjobx.runner.tasks import SharedCalls, log, plugin_errors

T = TypeVar("T")
_TARGETS_KEPT = 256


class Target(NamedTuple):
    """Where a submit goes, and with which options."""

    name: str
    backend: Backend
    capabilities: Capabilities
    place: Place
    options: Any
    resolved: ResolvedOptions
    shown: dict[str, Any]
    """Every option's value, secrets masked."""
    connection: dict[str, Any]
    """The caller's own connection options, but for secrets: later readers need them too."""
    is_partial: bool
    """Required options may be missing. A submit's target is partial until policies have run."""


class Router:
    """Plugins are imported and made in a thread, one at a time; what it finds is cached."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        home: Home | None,
        on_change: Callable[[AppStatus], None],
    ) -> None:
        self._config = config
        self._registry = registry
        self._home = home
        self._on_change = on_change
        self._loads = SharedCalls()
        self._loading = asyncio.Lock()
        self._closed = False
        self._targets: dict[tuple[str, str, bool | None], Target] = {}
        self._backends: dict[tuple[Place, str], Backend] = {}
        self._readers: dict[Place, Backend] = {}
        self._routes: dict[str, Place | None] = {}
        """By a handle's text before the id. None where the place depends on the app."""

    async def target(self, scheduler: str | None, cfg: Cfg, *, partial: bool = False) -> Target:
        """Unless `partial`, it is for a submit, and raises if a policy cannot be loaded."""
        name, values = scheduler or self._config.scheduler, read_cfg(cfg)
        if not isinstance(name, str):
            raise UsageError(f"expected a scheduler's name, not {name!r}")
        return await self._target(name, values, partial or None)

    async def edited(self, target: Target, changes: Mapping[str, Any], *, partial: bool) -> Target:
        """The same scheduler, with a policy's changes to its options."""
        name = f"{target.name}@{target.place.distribution}"
        return await self._target(name, {**target.resolved.explicit, **changes}, partial)

    async def _target(self, name: str, values: Mapping[str, Any], partial: bool | None) -> Target:
        key = (name, repr(dict(values)) if values else "", partial)
        target = self._targets.get(key)
        if target is None:
            target = await self._load(key, self._make_target, name, values, partial)
            self._targets[key] = target
            if len(self._targets) > _TARGETS_KEPT:
                del self._targets[next(iter(self._targets))]
        return target

    def use(self, target: Target) -> None:
        """From now on, read the apps at the target's location with the target's options."""
        self._readers[target.place] = target.backend

    async def route(self, handle: str) -> tuple[Backend, str]:
        """The backend of a handle, and the app's id there."""
        prefix, _, app_id = handle.rpartition("/") if isinstance(handle, str) else ("", "", "")
        place = self._routes.get(prefix)
        if place is None or not is_app_id(app_id):
            parsed = parse_handle(handle)
            if prefix not in self._routes:
                self._routes[prefix] = await self._load(prefix, self._usual_place, parsed)
            place = self._routes[prefix] or await self._load(handle, self._place_of_app, parsed)
        return await self.reader(place, app_id), app_id

    async def reader(self, place: Place, app_id: str) -> Backend:
        if place not in self._readers:
            backend = await self._load(("reader", place), self._make_reader, place, app_id)
            self._readers.setdefault(place, backend)
        return self._readers[place]

    def prefix(self, place: Place) -> str:
        """Handles name the distribution only where the name alone would not settle it. Blocks."""
        alone = self._registry.distributions("schedulers", place.scheduler) == {place.distribution}
        return str(
            Handle(place.scheduler, place.location, "", None if alone else place.distribution)
        )

    async def close(self) -> None:
        self._closed = True
        await self._loads.join()
        backends = list(self._backends.values())
        closings = await asyncio.gather(*(b.close() for b in backends), return_exceptions=True)
        for backend, error in zip(backends, closings, strict=True):
            if error:
                log.warning("closing %s failed", backend.prefix, exc_info=error)

    async def _load(self, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
        async def load() -> T:
            with plugin_errors(f"loading the scheduler for {arguments[0]}"):
                async with self._loading:
                    return await asyncio.to_thread(make, *arguments)

        if self._closed:
            raise RunnerClosedError
        return await self._loads.call(key, load)

    def _make_target(self, name: str, cfg: Mapping[str, Any], partial: bool | None) -> Target:
        if partial is None:  # a policy may yet set a required option
            partial = bool(self._registry.policies())
        entry = self._registry.find("schedulers", name)
        cls: type[Scheduler[Any]] = entry.load_class(Scheduler)
        resolved = resolve_options(self._config, self._registry, entry, cfg)
        specs = option_set(cls.Options)
        options = specs.build(resolved.values, partial=partial)
        place = Place(entry.provider.name, entry.distribution, cls.locate(options))
        connection = {
            spec.key: resolved.explicit[spec.key]
            for spec in specs.options
            if spec.connection and not spec.secret and spec.key in resolved.explicit
        }
        backend = self._backend(entry, place, options)
        connection |= _learn_output_url(backend, resolved)
        shown = {**resolved.values, **specs.dump(options)}
        capabilities = backend.scheduler.capabilities_for(options)
        resolved.warnings += self._registry.warnings()
        return Target(
            place.scheduler,
            backend,
            capabilities,
            place,
            options,
            resolved,
            shown,
            connection,
            partial,
        )

    def _usual_place(self, handle: Handle) -> Place | None:
        """The place of every app with this name and location, if there is just one."""
        providers = self._registry.distributions("schedulers", handle.scheduler)
        providers |= {place.distribution for place in self._earlier_places(handle)}
        return self._present_place(handle) if handle.distribution or len(providers) < 2 else None

    def _place_of_app(self, handle: Handle) -> Place:
        """A provider that was installed after the submit must not take the app over."""
        for place in self._earlier_places(handle):
            if self._home and os.path.isdir(self._home.folder(place) / handle.app_id):
                return place
        return self._present_place(handle)

    def _earlier_places(self, handle: Handle) -> list[Place]:
        places = self._home.places() if self._home else []
        return [p for p in places if (p.scheduler, p.location) == handle[:2]]

    def _present_place(self, handle: Handle) -> Place:
        entry = self._registry.find("schedulers", f"{handle.scheduler}@{handle.distribution or ''}")
        return Place(entry.provider.name, entry.distribution, handle.location)

    def _make_reader(self, place: Place, app_id: str) -> Backend:
        entry = self._registry.find("schedulers", f"{place.scheduler}@{place.distribution}")
        specs = option_set(entry.load_class(Scheduler).Options)
        cfg = {k: v for k, v in self._connection(place, app_id).items() if specs.find(k)}
        resolved = resolve_options(self._config, self._registry, entry, cfg)
        backend = self._backend(entry, place, specs.build(resolved.values, partial=True))
        _learn_output_url(backend, resolved)
        return backend

    def _connection(self, place: Place, app_id: str) -> Mapping[str, Any]:
        """The options with which the app, or else another at its place, was submitted from here.

        All apps at a place share one reader, so an unknown app must not leave it without them.
        """
        if self._home is None:
            return {}
        index = Index(self._home.folder(place))
        if record := index.read(app_id) or next(
            iter(DeletedRuns(self._home, place).outputs(app_id)), None
        ):
            return record.connection
        others = map(index.read, self._home.app_ids(place) if index.exists() else ())
        return next((other.connection for other in others if other), {})

    def _backend(self, entry: Entry, place: Place, options: object) -> Backend:
        cls: type[Scheduler[Any]] = entry.load_class(Scheduler)
        specs = option_set(cls.Options).options
        key = place, repr([getattr(options, spec.field) for spec in specs if spec.connection])
        if key not in self._backends:
            folder = self._home.folder(place) if self._home else None
            own_records = cls.capabilities.keeps_records
            if own_records and folder is None:
                raise UsageError(f"scheduler {place.scheduler} needs a home, and home is False")

            async def locate_outputs(app_id: str, status: AppStatus) -> str:
                from asyncjobx.runner.outputs.storage import RunOutputs

                return (await RunOutputs.of(self._backends[key], app_id, status)).url()

            context = SchedulerContext(
                location=place.location,
                options=options,
                directory=folder,
                locate_outputs=locate_outputs,
            )
            records = Records(self._home, place, has_index=not own_records)
            backend = Backend(cls(context), self.prefix(place), records, self._on_change)
            self._backends.setdefault(key, backend)
        return self._backends[key]


def _learn_output_url(backend: Backend, resolved: ResolvedOptions) -> dict[str, str]:
    """Tell the backend where outputs are read. Returns the options to store in the home."""
    root, url = resolved.values.get("output_root"), resolved.values.get("output_url")
    if backend.capabilities.outputs != "root" or not url:
        return {}
    if "://" not in url:
        url = os.path.abspath(os.path.expanduser(url))
    elif re.search(r"://[^/@]*:[^/]*@", url):
        problem = "it is stored and shown, so put its password in fsspec's own configuration"
        raise InvalidOptionError("output_url", f"option output_url: {problem}")
    backend.output_urls[posixpath.normpath(root) if root else None] = url
    return {"output_url": url}
