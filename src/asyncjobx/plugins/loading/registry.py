"""Decides which provider a name means. Its methods may import plugins, and so may block."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncjobx._torchx.hints import BRIDGE, how_to_install, is_torchx_app, torchx_hint
from asyncjobx.config.policy import PluginPolicy, normalize_distribution
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import (
    AdmissionError,
    AsyncJobXError,
    PluginConflictError,
    PluginError,
    UnknownPluginError,
    UsageError,
    suggestion,
)
from asyncjobx.plugins.contracts.hooks import KINDS, PROJECT, Provider
from asyncjobx.plugins.loading.discovery import (
    PLUGIN_FAILURES,
    Plugin,
    describe_failure,
    find_plugins,
)

# The project's own plugins, to say what to install when one of their names is missed.
_SHIPPED_IN: dict[str, dict[str, tuple[str, ...]]] = {
    "schedulers": {
        "hpc": ("slurm", "lsf", "ssh"),
        "docker": ("docker", "local_docker"),
        "kubernetes": ("kubernetes", "kubernetes_mcad"),
        "aws": ("aws_batch", "aws_sagemaker"),
        "gcp": ("gcp_batch",),
        "ray": ("ray",),
    },
    "workspaces": {"docker": ("docker",)},
    "trackers": {"mlflow": ("mlflow",)},
    "commands": {"ui": ("ui",)},
    "named_resources": {"aws": ("aws_",)},
}


@dataclass(frozen=True, eq=False)
class Entry:
    """A provider, with the distribution that it belongs to."""

    kind: str
    provider: Provider
    distribution: str

    @property
    def names(self) -> tuple[str, ...]:
        return (self.provider.name, *self.provider.aliases)

    def __str__(self) -> str:
        return f"{_noun(self.kind)} {self.provider.name!r} of {self.distribution}"

    def load(self) -> Any:
        """The provider's target, imported."""
        target, adapt = self.provider.target, self.provider.adapt
        with self._as_plugin_error():
            found = pkgutil.resolve_name(target) if isinstance(target, str) else target
            return adapt(found) if adapt else found

    def check(self) -> None:
        """Raises if it is broken. A bridged one is only probed, as its import can take seconds."""
        if not self.provider.adapt:
            self.load()
        elif isinstance(self.provider.target, str):
            from asyncjobx.plugins.loading.probing import probe

            with self._as_plugin_error():
                probe(self.provider.target.partition(":")[0])

    def load_class(self, base: type) -> Any:
        target = self.load()
        if not (isinstance(target, type) and issubclass(target, base)):
            raise PluginError(f"{self} is broken: {target!r} is no subclass of {base.__name__}")
        return target

    @contextlib.contextmanager
    def _as_plugin_error(self) -> Iterator[None]:
        try:
            yield
        except PLUGIN_FAILURES as error:
            raise PluginError(f"{self} is broken: {describe_failure(error)}") from error


class Row(NamedTuple):
    """A line of `asyncjobx plugins`. One that did not load at all has the kind `plugin`."""

    kind: str
    name: str
    distribution: str
    priority: int
    state: str
    detail: str = ""


class Registry:
    def __init__(self, policy: PluginPolicy, objects: Iterable[object] = ()) -> None:
        self._policy = policy
        found = find_plugins(objects)
        self._plugins = [plugin for plugin in found if plugin.origin != "policy"]
        # `allow` and `block` are any user's to set, so they never apply to a policy.
        self._policies = [plugin for plugin in found if plugin.origin != "hooks"]
        self._admitted = [p for p in self._plugins if not policy.shuts_out(p.distribution)]
        self._offers: dict[str, dict[str, list[Entry]]] = {}

    def offers(self, kind: str) -> dict[str, list[Entry]]:
        """The providers that the policy lets through, under each of their names."""
        if kind not in self._offers:
            by_name: dict[str, list[Entry]] = {}
            for entry in _entries(kind, self._admitted):
                if self._policy.offers(kind, entry.names, entry.distribution):
                    for name in entry.names:
                        by_name.setdefault(name, []).append(entry)
            self._offers[kind] = by_name
        return self._offers[kind]

    def names(self, kind: str) -> list[str]:
        """The names on offer, without those that are only aliases."""
        offers = self.offers(kind).values()
        return sorted({entry.provider.name for entries in offers for entry in entries})

    def find(self, kind: str, reference: str) -> Entry:
        """The provider that `NAME` or `NAME@DISTRIBUTION` means. Its target is not imported."""
        name, _, given = reference.partition("@")
        wanted = normalize_distribution(given) or self._policy.pinned(kind, name)
        entries = [e for e in self.offers(kind).get(name, ()) if wanted in (None, e.distribution)]
        for distribution, cause in self._failed_takeovers(kind, name).items():
            if wanted in (None, distribution):
                owner = f"the {_noun(kind)} {name!r} belongs to {distribution}"
                raise PluginError(f"{owner}, which is broken: {cause}")
        if not entries:
            raise self._explain_miss(kind, name, wanted)
        best = max(map(_rank, entries))
        winners = [entry for entry in entries if _rank(entry) == best]
        if len(winners) > 1:
            rivals = [entry.distribution for entry in winners]
            raise PluginConflictError(
                f"{' and '.join(rivals)} offer the {_noun(kind)} {name!r} at the same priority; "
                f"write {name}@{rivals[0]}, or choose in asyncjobx.toml:\n"
                f'  [plugins.pin.{kind}]\n  "{name}" = "{rivals[0]}"'
            )
        return winners[0]

    def distributions(self, kind: str, name: str) -> set[str]:
        """The distributions that offer the name, or would if they were not broken."""
        offered = {entry.distribution for entry in self.offers(kind).get(name, ())}
        return offered | self._failed_takeovers(kind, name).keys()

    def check_objects(self) -> None:
        """Raise for a faulty plugin object, which unlike an installed one is the caller's own."""
        for plugin in self._plugins:
            if plugin.origin == "object" and (error := plugin.load_error()):
                raise PluginError(f"the plugin {plugin.name} is broken: {error}")

    def policies(self) -> list[Plugin]:
        """In the order in which they run. Raises `AdmissionError` if nothing may be submitted."""
        for plugin in self._policies:
            if error := plugin.load_error():
                raise plugin.refusal(f"it cannot be loaded: {error}")
        for distribution, problem in self._unmet_requirements().items():
            raise AdmissionError(distribution, problem)
        active = (plugin for plugin in self._policies if plugin.admit)
        return sorted(active, key=lambda plugin: (plugin.priority, plugin.distribution))

    def warnings(self) -> list[str]:
        """Warn of broken plugins that declare no names, as any name may have been theirs."""
        return [
            f"the plugin {plugin.distribution} is broken, and may have changed how this app "
            f"runs: {error}"
            for plugin in self._admitted
            if not plugin.declared
            for error in list(plugin.errors.values())[:1]
        ]

    def hooks(self, name: str) -> list[tuple[str, Callable[..., object]]]:
        """Each plugin's implementation of a hook that offers no names, with its distribution."""
        return [
            (plugin.distribution, hook)
            for plugin in self._admitted
            if self._policy.offers(name, (), plugin.distribution) and (hook := plugin.hook(name))
        ]

    def to_app(self, app: object) -> Any:
        """`app` as our `AppDef`, if it is one or a plugin can convert it; else as it is."""
        converters = () if isinstance(app, AppDef) else self.hooks("asyncjobx_convert_app")
        for distribution, convert in converters:
            try:
                if converted := convert(app=app):
                    return converted
            except AsyncJobXError:
                raise
            except Exception as error:
                failure = describe_failure(error)
                raise PluginError(f"{distribution} failed to convert an app: {failure}") from error
        if is_torchx_app(app):
            raise UsageError(f"a TorchX AppDef needs {BRIDGE}: {self._how_to_get_bridge()}")
        return app

    def report(self) -> list[Row]:
        """Every provider and its state. Imports all but the bridged, to find the broken."""
        rows = [self._row(entry) for kind in KINDS for entry in _entries(kind, self._plugins)]
        for plugin in self._plugins:
            state = "broken" if plugin in self._admitted else "blocked"
            for kind, error in plugin.errors.items():
                rows.append(
                    Row(kind or "plugin", plugin.name, plugin.distribution, 0, state, error)
                )
        rows += self._takeover_rows() + self._policy_rows()
        order = [*KINDS, "policy", "plugin"]
        return sorted(
            rows, key=lambda r: (order.index(r.kind), r.name, -r.priority, r.distribution)
        )

    def _failed_takeovers(self, kind: str, name: str) -> dict[str, str]:
        """The cause for each distribution that declares the name, and has failed to offer it."""
        failed: dict[str, list[Plugin]] = {}
        offered = {entry.distribution for entry in self.offers(kind).get(name, ())}
        for plugin in self._admitted:
            if (kind, name) in plugin.declared and plugin.distribution not in offered:
                failed.setdefault(plugin.distribution, []).append(plugin)
        return {
            distribution: _first_error(plugins, ["", kind]) or "its hook does not offer that name"
            for distribution, plugins in failed.items()
            if self._policy.offers(kind, [name], distribution)
            and not any(name in entry.names for entry in _entries(kind, plugins))
        }

    def _unmet_requirements(self) -> dict[str, str]:
        problems = {}
        for name in map(normalize_distribution, self._policy.require):
            own = [plugin for plugin in self._plugins if plugin.distribution == name]
            if not own and not any(plugin.distribution == name for plugin in self._policies):
                problems[name] = "it is not installed, or has no entry point for asyncjobx"
            elif own and self._policy.shuts_out(name):
                problems[name] = "`allow` or `block` shuts it out"
            else:
                for kind in KINDS:  # so that a hook that fails is known
                    list(_entries(kind, own))
                if error := _first_error(own, ["", *KINDS]):
                    problems[name] = f"it is broken: {error}"
        return {name: f"[plugins] require names it, but {why}" for name, why in problems.items()}

    def _takeover_rows(self) -> list[Row]:
        return [
            Row(kind, name, distribution, 0, "broken", cause)
            for kind, name in {pair for plugin in self._admitted for pair in plugin.declared}
            for distribution, cause in self._failed_takeovers(kind, name).items()
        ]

    def _policy_rows(self) -> list[Row]:
        unmet = self._unmet_requirements()
        rows = [Row("policy", name, name, 0, "broken", why) for name, why in unmet.items()]
        for plugin in self._policies:
            error = plugin.load_error()
            if plugin.admit or plugin.origin == "policy":
                state = "broken" if error else "active" if plugin.admit else "off"
                name, source = plugin.name, plugin.distribution
                rows.append(Row("policy", name, source, plugin.priority, state, error or ""))
        return rows

    def _row(self, entry: Entry) -> Row:
        kind, name = entry.kind, entry.provider.name
        row = functools.partial(Row, kind, name, entry.distribution, entry.provider.priority)
        rivals = self.offers(kind).get(name, [])
        if not any(e.provider is entry.provider for e in rivals):
            return row("blocked")
        try:
            entry.check()
            if not self._policy.pinned(kind, name) and (lost := self._failed_takeovers(kind, name)):
                return row("shadowed", f"by {min(lost)}")
            winner = self.find(kind, name)
        except PluginConflictError as error:
            if _rank(entry) < max(map(_rank, rivals)):
                return row("shadowed")
            return row("conflict", str(error))
        except UnknownPluginError as error:
            return row("shadowed", str(error))
        except PluginError as error:
            return row("broken" if error.__cause__ else "shadowed", str(error))
        if winner.provider is entry.provider:
            return row("active", "imported on first use" if entry.provider.adapt else "")
        return row("shadowed", f"by {winner.distribution}")

    def _explain_miss(self, kind: str, name: str, wanted: str | None) -> Exception:
        sought = f"{_noun(kind)} {name!r}" + (f" of {wanted}" if wanted else "")
        for entry in _entries(kind, self._plugins):
            if name in entry.names and wanted in (None, entry.distribution):
                return UnknownPluginError(f"the {sought} is blocked by the [plugins] configuration")
        broken = {
            plugin.distribution: error
            for plugin in self._admitted
            if (error := plugin.errors.get("") or plugin.errors.get(kind))
        }
        if wanted in broken:
            return PluginError(f"the {sought} is needed, but {wanted} is broken: {broken[wanted]}")
        hint = suggestion(name, self.offers(kind))
        if others := self.offers(kind).get(name):
            hint = f"; it comes from {' and '.join(entry.distribution for entry in others)}"
        elif kind != "components" and not hint:
            hint = f"; there are: {', '.join(self.names(kind)[:20]) or 'none'}"
        for folder, names in _SHIPPED_IN.get(kind, {}).items():
            if not self._has(f"{PROJECT}-{folder}") and (name in names or name[:4] in names):
                hint = f"; it comes with {PROJECT}-{folder}: {how_to_install(folder)}"
        hint += torchx_hint(kind, name, bridged=self._has(BRIDGE))
        failures = "".join(f"\n{source} failed to load: {why}" for source, why in broken.items())
        return UnknownPluginError(f"no {sought}{hint}{failures}")

    def _has(self, distribution: str) -> bool:
        return any(plugin.distribution == distribution for plugin in self._plugins)

    def _how_to_get_bridge(self) -> str:
        if self._has(BRIDGE):
            return "it is blocked by the [plugins] configuration, or broken"
        return how_to_install("torchx")


def _entries(kind: str, plugins: Iterable[Plugin]) -> Iterator[Entry]:
    for plugin in plugins:
        for provider in plugin.providers(kind):
            distribution = provider.distribution and normalize_distribution(provider.distribution)
            yield Entry(kind, provider, distribution or plugin.distribution)


def _first_error(plugins: Iterable[Plugin], kinds: list[str]) -> str | None:
    return next((p.errors[kind] for p in plugins for kind in kinds if kind in p.errors), None)


def _rank(entry: Entry) -> tuple[int, bool]:
    return entry.provider.priority, entry.distribution == PROJECT


def _noun(kind: str) -> str:
    return "workspace builder" if kind == "workspaces" else kind[:-1].replace("_", " ")


_current: ContextVar[Registry | None] = ContextVar("asyncjobx_registry", default=None)


def current_registry() -> Registry:
    """For code that has no Runner at hand, such as a component that names a resource."""
    return _current.get() or _default_registry()


@contextlib.contextmanager
def use_registry(registry: Registry) -> Iterator[None]:
    token = _current.set(registry)
    try:
        yield
    finally:
        _current.reset(token)


@functools.cache
def _default_registry() -> Registry:
    from asyncjobx.config.settings import Config
    from asyncjobx.home.layout import default_home

    return Registry(Config.load(home=default_home()).plugins)
