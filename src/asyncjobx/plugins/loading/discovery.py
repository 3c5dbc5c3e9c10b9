"""Finds installed plugins and loads each by itself, so that a broken one breaks only itself.

pluggy's own loader stops at the first error and skips a repeated entry-point name in silence.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import pluggy

from asyncjobx.config.policy import normalize_distribution
from asyncjobx.model.errors import suggestion
from asyncjobx.plugins.contracts.hooks import PROJECT, Hooks, Provider

_HOOKS = [name for name in vars(Hooks) if name.startswith(PROJECT)]
# A module that calls sys.exit() as it is imported is a broken plugin too.
PLUGIN_FAILURES = (Exception, SystemExit)


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Plugin:
    """One entry point or plugin object. It is imported when first asked for something."""

    def __init__(self, name: str, distribution: str, load: Callable[[], object]) -> None:
        self.name = name
        self.distribution = normalize_distribution(distribution)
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
        except PLUGIN_FAILURES as error:
            self.errors[""] = describe_failure(error)
            return None
        return manager.hook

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
    from importlib.metadata import entry_points

    plugins = [
        Plugin(point.name, point.dist.name if point.dist else point.module, point.load)
        for point in entry_points(group=PROJECT)
    ]
    return sorted(plugins, key=lambda plugin: (plugin.distribution, plugin.name))


def _from_object(plugin: object) -> Plugin:
    name = getattr(plugin, "__name__", type(plugin).__name__)
    distribution = getattr(plugin, "distribution", None)
    return Plugin(name, distribution if isinstance(distribution, str) else name, lambda: plugin)


def _check_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    for hook in manager.get_hookcallers(plugin) or ():
        for implementation in hook.get_hookimpls():
            if not hook.has_spec() and not implementation.optionalhook:
                raise TypeError(f"there is no hook {hook.name!r}{suggestion(hook.name, _HOOKS)}")
            if inspect.iscoroutinefunction(implementation.function):
                raise TypeError(f"{hook.name} is async, and hooks are never awaited")
    for name in _HOOKS:
        if hasattr(plugin, name) and not getattr(manager.hook, name).get_hookimpls():
            raise TypeError(f"{name} lacks @hookimpl")


def _checked(provider: object) -> Provider:
    if not isinstance(provider, Provider) or not isinstance(provider.priority, int):
        raise TypeError(f"expected a Provider with a whole priority, not {provider!r}")
    for name in (provider.name, *provider.aliases):
        if not isinstance(name, str) or not name or set(name) & set("@/: "):
            raise ValueError(f"{name!r} cannot be a name: it is empty, or has a space, @, / or :")
    return provider
