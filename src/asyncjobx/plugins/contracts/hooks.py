"""The hooks of the `asyncjobx` entry-point group. They are synchronous, and should be cheap."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from asyncjobx.model.app import AppDef
    from asyncjobx.model.events import CallEvent, StatusChange

PROJECT = "asyncjobx"
POLICY_GROUP = "asyncjobx.policy"
ADMIT = "asyncjobx_admit"
"""A policy's hook; see `AdmissionRequest`. The Runner calls it itself, as it may be async."""
KINDS = ("schedulers", "workspaces", "trackers", "components", "named_resources", "commands")

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True)
class Provider:
    """One name that a plugin offers.

    `target` is the object, or `"package.module:attribute"` to import it on first use. Of several
    providers of a name, the highest `priority` wins. `help` is a line for listings.

    A bridge to another plugin system names the `distribution` that the target really comes from,
    and gives `adapt`, which turns the imported target into one of ours. A listing does not
    import such a target.
    """

    name: str
    target: object
    priority: int = 0
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    help: str = ""
    distribution: str | None = None
    adapt: Callable[[Any], object] | None = None


class Hooks:
    """What a plugin may implement, each marked with `@hookimpl`."""

    @_hookspec
    def asyncjobx_schedulers(self) -> Iterable[Provider] | None:
        """Targets are subclasses of `Scheduler`."""

    @_hookspec
    def asyncjobx_workspaces(self) -> Iterable[Provider] | None:
        """Targets are subclasses of `WorkspaceBuilder`."""

    @_hookspec
    def asyncjobx_trackers(self) -> Iterable[Provider] | None:
        """Targets are subclasses of `Tracker`."""

    @_hookspec
    def asyncjobx_components(self) -> Iterable[Provider] | None:
        """Targets are typed functions that return an `AppDef`."""

    @_hookspec
    def asyncjobx_named_resources(self) -> Iterable[Provider] | None:
        """Targets are functions that take nothing and return a `Resource`."""

    @_hookspec
    def asyncjobx_commands(self) -> Iterable[Provider] | None:
        """Targets have `add_arguments(parser)` and `run(args)`, which may be async."""

    @_hookspec(firstresult=True)
    def asyncjobx_convert_app(self, app: object) -> AppDef | None:
        """Turns another library's app into ours; None for one that this plugin does not know."""

    @_hookspec
    def asyncjobx_event(self, event: CallEvent | StatusChange) -> None:
        """Hears a Runner's calls and the state changes that it sees, on its event loop."""
