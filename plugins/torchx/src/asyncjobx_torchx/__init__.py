"""The bridge from TorchX to asyncjobx.

It reads TorchX's entry-point groups, and imports TorchX or a plugin only once that is used.
"""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from asyncjobx.plugins import Provider, hookimpl

if TYPE_CHECKING:
    from asyncjobx import AppDef

__all__: list[str] = []

_PRIORITY = -10


@hookimpl
def asyncjobx_schedulers() -> list[Provider]:
    def adapt(factory: Any, name: str) -> object:
        from asyncjobx_torchx.scheduler import scheduler_class

        return scheduler_class(factory, name)

    return [
        _offer(point, functools.partial(adapt, name=point.name))
        for point in _points("torchx.schedulers")
    ]


@hookimpl
def asyncjobx_trackers() -> list[Provider]:
    def adapt(factory: Any) -> object:
        from asyncjobx_torchx.tracker import tracker_class

        return tracker_class(factory)

    return [_offer(point, adapt) for point in _points("torchx.tracker")]


@hookimpl
def asyncjobx_named_resources() -> list[Provider]:
    def adapt(factory: Any) -> object:
        from asyncjobx_torchx.apps import resource_from_torchx

        return lambda: resource_from_torchx(factory())

    return [_offer(point, adapt) for point in _points("torchx.named_resources")]


@hookimpl
def asyncjobx_components() -> list[Provider]:
    providers = []
    for point in _points("torchx.components"):
        from asyncjobx_torchx.components import find_components

        prefix = "" if point.name.startswith("_") else point.name
        for name, target in find_components(point.module, prefix):
            # What a component returns is converted as any TorchX app is.
            providers.append(_offer(point, lambda function: function, name, target))
    return providers


@hookimpl
def asyncjobx_convert_app(app: object) -> AppDef | None:
    # Whoever holds a TorchX app has imported its module.
    if not isinstance(app, getattr(sys.modules.get("torchx.specs.api"), "AppDef", ())):
        return None
    from asyncjobx_torchx.apps import from_torchx

    return from_torchx(app)


def _points(group: str) -> list[EntryPoint]:
    if "torchx" not in sys.modules and not importlib.util.find_spec("torchx"):
        return []
    return list(entry_points(group=group))


def _offer(
    point: EntryPoint, adapt: Callable[[Any], object], name: str = "", target: str = ""
) -> Provider:
    return Provider(
        re.sub(r"[@/:\s]", "_", name or point.name),  # these cannot be in a name of ours
        target or f"{point.module}:{point.attr or ''}",
        _PRIORITY,
        distribution=point.dist.name if point.dist else point.module,
        adapt=adapt,
    )
