"""From a component's name and arguments to its app."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from asyncjobx.components.finding import explain, find_component
from asyncjobx.components.flags import read_flags, read_mapping
from asyncjobx.components.signature import Component
from asyncjobx.config.settings import Config
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import AsyncJobXError, ComponentError, ConfigError
from asyncjobx.plugins.loading.discovery import PLUGIN_FAILURES
from asyncjobx.plugins.loading.registry import Registry, use_registry

Arguments = Sequence[str] | Mapping[str, Any]


async def materialize(
    reference: str,
    args: Arguments,
    config: Config,
    registry: Registry,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> AppDef:
    """Call a component. `args` win over `defaults`, and those over the configuration.

    `--help` raises `HelpWanted`.
    """

    def call() -> Any:
        component = find_component(reference, registry)
        values = _values(component, args, defaults or {}, config)
        with _blaming(reference):
            made = component.call(values)
        return made if inspect.isawaitable(made) else _as_app(reference, made, registry)

    with use_registry(registry):
        made = await asyncio.to_thread(call)
        if isinstance(made, AppDef):
            return made
        with _blaming(reference):
            made = await made
        return await asyncio.to_thread(_as_app, reference, made, registry)


def _values(
    component: Component, args: Arguments, defaults: Mapping[str, Any], config: Config
) -> dict[str, Any]:
    values = read_mapping(component, defaults) | _given(component, args)
    for key, setting in config.component_defaults(component.name).items():
        name = key.replace("-", "_")
        try:
            if name not in values:
                values |= read_mapping(component, {key: setting.value})
        except ComponentError as error:
            if name in component.parameters or not setting.lenient:
                raise ConfigError(f"{setting.origin}: {error}") from None
            logging.getLogger("asyncjobx").warning("%s: %s", setting.origin, error)
    parameters = component.parameters.values()
    if missing := [p.flags[-1] for p in parameters if p.required and p.name not in values]:
        raise ComponentError(f"{component.name} needs {' and '.join(missing)}")
    return values


def _given(component: Component, args: Arguments) -> dict[str, Any]:
    if isinstance(args, Mapping):
        return read_mapping(component, args)
    if not (isinstance(args, list | tuple) and all(isinstance(word, str) for word in args)):
        raise ComponentError(f"expected a list of strings or a mapping, not {args!r:.80}")
    return read_flags(component, args)


def _as_app(reference: str, made: object, registry: Registry) -> AppDef:
    app = registry.to_app(made)
    if not isinstance(app, AppDef):
        raise ComponentError(f"{reference} returned {made!r:.80}, not an AppDef")
    return app


@contextlib.contextmanager
def _blaming(reference: str) -> Iterator[None]:
    try:
        yield
    except AsyncJobXError:
        raise
    except PLUGIN_FAILURES as error:
        raise ComponentError(f"{reference} failed: {explain(error)}") from error
