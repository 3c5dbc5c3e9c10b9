"""Finds installed plugins and loads each by itself, so that a broken one breaks only itself.

pluggy's own loader stops at the first error and skips a repeated entry-point name in silence.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

import pluggy

from asyncjobx.config.policy import normalize_distribution
from asyncjobx.model.errors import AdmissionError, suggestion
from asyncjobx.plugins.contracts.hooks import ADMIT, KINDS, POLICY_GROUP, PROJECT, Hooks, Provider

_HOOKS = [name for name in vars(Hooks) if name.startswith(PROJECT)]
# A module that calls sys.exit() as it is imported is a broken plugin too.
PLUGIN_FAILURES = (Exception, SystemExit)


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Plugin:
    """One entry point or plugin object. It is imported when first asked for something."""

    def __init__(
        self,
        name: str,
        distribution: str,
        load: Callable[[], object],
        origin: Literal["hooks", "policy", "object"] = "hooks",
    ) -> None:
        self.name = name
        self.distribution = normalize_distribution(distribution)
        self.origin = origin
        self.declared: set[tuple[str, str]] = set()
        """The kinds and names that its distribution's entry points say that it takes over."""
        self.has_policy = origin != "hooks"
        """Whether it may have `asyncjobx_admit`. A hook module needs a policy's entry point too."""
        self.admit: Callable[[Any], object] | None = None
        self.priority = 0
        self.allows_edited_plans = False
        """These three describe its policy, and are known once it is loaded."""
        self.errors: dict[str, str] = {}
        """By the kind whose hook failed, or under "" if the plugin did not load."""
        self._load = load
        self._providers: dict[str, list[Provider]] = {}

    @functools.cached_property
    def _hooks(self) -> Any:
        # Each plugin has its own manager, so that its failing hook cannot stop another's.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        try:
            plugin = self._load()
            manager.register(plugin, self.name)
            _check_hooks(manager, plugin)
            if self.origin != "hooks":
                _check_unmarked(plugin)
            self._read_policy(plugin)
        except PLUGIN_FAILURES as error:
            self.errors[""] = describe_failure(error)
            return None
        return manager.hook

    def load_error(self) -> str | None:
        """Imports it, and returns why that failed."""
        return None if self._hooks else self.errors[""]

    def refusal(self, message: str) -> AdmissionError:
        is_alike = normalize_distribution(self.name) == self.distribution
        return AdmissionError(self.name, message, None if is_alike else self.distribution)

    def providers(self, kind: str) -> list[Provider]:
        if kind not in self._providers:
            try:
                replies = getattr(self._hooks, f"{PROJECT}_{kind}")() if self._hooks else ()
                self._providers[kind] = [_checked(item) for reply in replies for item in reply]
            except PLUGIN_FAILURES as error:
                self.errors[kind] = describe_failure(error)
                self._providers[kind] = []
        return self._providers[kind]

    def hook(self, name: str) -> Callable[..., object] | None:
        hook = self._hooks and getattr(self._hooks, name)
        return hook if hook and hook.get_hookimpls() else None

    def _read_policy(self, plugin: object) -> None:
        if self.origin == "policy" and not hasattr(plugin, ADMIT):
            raise TypeError(f"it has no {ADMIT}")
        if (admit := getattr(plugin, ADMIT, None)) is None:
            return
        if not self.has_policy:
            raise TypeError(f"{ADMIT} needs an entry point in the group {POLICY_GROUP}")
        if not callable(admit):
            raise TypeError(f"{ADMIT} is not a function")
        if not isinstance(priority := getattr(plugin, "priority", 0), int):
            raise TypeError(f"its priority must be a whole number, not {priority!r:.80}")
        if not isinstance(allows := getattr(plugin, "allow_edited_plans", False), bool):
            raise TypeError(f"its allow_edited_plans must be True or False, not {allows!r:.80}")
        self.admit, self.priority, self.allows_edited_plans = admit, priority, allows


_installed: ContextVar[list[Plugin] | None] = ContextVar("asyncjobx_installed", default=None)


def find_plugins(objects: Iterable[object]) -> list[Plugin]:
    """The installed plugins in a fixed order, then `objects`."""
    return [*(_installed.get() or _find_installed()), *map(_from_object, objects)]


@contextlib.contextmanager
def finding_once() -> Iterator[None]:
    """Registries that are made inside share one search, which reads every distribution's files."""
    token = _installed.set(_find_installed())
    try:
        yield
    finally:
        _installed.reset(token)


def _find_installed() -> list[Plugin]:
    from importlib.metadata import EntryPoint, entry_points

    name_of = functools.cache(lambda dist: dist.name)  # each look parses the whole of METADATA

    def source(point: EntryPoint) -> str:
        return normalize_distribution(name_of(point.dist) if point.dist else point.module)

    points = entry_points()  # one search for all groups
    policies = points.select(group=POLICY_GROUP)
    plugins = [Plugin(point.name, source(point), point.load, "policy") for point in policies]
    for point in points.select(group=PROJECT):
        plugins.append(plugin := Plugin(point.name, source(point), point.load))
        plugin.has_policy = any(source(point) == source(other) for other in policies)
    for kind in KINDS:
        for point in points.select(group=f"{PROJECT}.{kind}"):
            distribution = source(point)
            own = [p for p in plugins if p.origin == "hooks" and p.distribution == distribution]
            if not own:
                own = [Plugin(point.name, distribution, _lacks_hooks)]
                plugins += own
            for plugin in own:
                plugin.declared.add((kind, point.name))
    return sorted(plugins, key=lambda plugin: (plugin.distribution, plugin.name))


def _lacks_hooks() -> None:
    raise LookupError(f"it has no entry point in the group {PROJECT}")


def _from_object(plugin: object) -> Plugin:
    name = getattr(plugin, "__name__", type(plugin).__name__)
    distribution = getattr(plugin, "distribution", None)
    source = distribution if isinstance(distribution, str) else name
    return Plugin(name, source, lambda: plugin, "object")


def _check_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    for hook in manager.get_hookcallers(plugin) or ():
        for implementation in hook.get_hookimpls() if hook.name != ADMIT else ():
            if not hook.has_spec() and not implementation.optionalhook:
                raise _no_such_hook(hook.name)
            if inspect.iscoroutinefunction(implementation.function):
                raise TypeError(f"{hook.name} is async, and hooks are never awaited")
    for name in _HOOKS:
        if hasattr(plugin, name) and not getattr(manager.hook, name).get_hookimpls():
            raise TypeError(f"{name} lacks @hookimpl")


def _check_unmarked(plugin: object) -> None:
    """Refuse a misspelt hook without `@hookimpl`, which pluggy would ignore.

    A policy's `asyncjobx_admit` needs no marker, so a typo in its name would turn the policy off.
    """
    for name in dir(plugin):
        if re.match(r"async_?jobx?_", name) and name not in (*_HOOKS, ADMIT):
            function = getattr(plugin, name)
            if inspect.isroutine(function) and not hasattr(function, f"{PROJECT}_impl"):
                raise _no_such_hook(name)


def _no_such_hook(name: str) -> TypeError:
    return TypeError(f"there is no hook {name!r}{suggestion(name, [*_HOOKS, ADMIT])}")


def _checked(provider: object) -> Provider:
    if not isinstance(provider, Provider) or not isinstance(provider.priority, int):
        raise TypeError(f"expected a Provider with a whole priority, not {provider!r}")
    for name in (provider.name, *provider.aliases):
        if not isinstance(name, str) or not name or set(name) & set("@/: "):
            raise ValueError(f"{name!r} cannot be a name: it is empty, or has a space, @, / or :")
    return provider
