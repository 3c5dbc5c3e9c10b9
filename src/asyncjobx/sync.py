"""The blocking Runner: TorchX's Runner methods over the asynchronous Runner."""

from __future__ import annotations

import atexit
import builtins
import functools
import logging
import os
import time
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast, overload

from asyncjobx._portal import Portal
from asyncjobx.components.loading import Arguments, materialize
from asyncjobx.config.settings import ConfigSource
from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import BackendError, UnknownAppError
from asyncjobx.model.events import Notice
from asyncjobx.model.handles import parse_handle
from asyncjobx.model.options import Cfg, Option, OptionSet, find_option, read_cfg
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.runner import runner as core
from asyncjobx.runner.engine import Engine, HomeSource
from asyncjobx.runner.logs.lines import Lines
from asyncjobx.runner.options import option_sets, resolve_options
from asyncjobx.runner.streams.base import batches
from asyncjobx.runner.streams.log_stream import LogStream
from asyncjobx.runner.submitting.planner import WorkspaceLike

__all__ = ["ListAppResponse", "RunOption", "RunOptions", "Runner", "get_runner"]

T = TypeVar("T")
_EXIT_TIMEOUT = 5.0  # seconds that the Runners left open may take to close at exit
_portals: weakref.WeakSet[Portal] = weakref.WeakSet()


@dataclass(frozen=True)
class ListAppResponse:
    """One app of `Runner.list`."""

    app_id: str
    state: AppState
    app_handle: str
    name: str


@dataclass(frozen=True)
class RunOption:
    """One option of a scheduler."""

    default: Any
    opt_type: Any
    is_required: bool
    help: str


class RunOptions:
    """A scheduler's options. It iterates over `(key, RunOption)`."""

    def __init__(self, scheduler: str, sets: list[OptionSet]) -> None:
        self._owner = f"scheduler {scheduler}"
        self._sets = sets
        self._options = [option for options in sets for option in options.options]

    def __iter__(self) -> Iterator[tuple[str, RunOption]]:
        return ((option.key, _run_option(option)) for option in self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return "\n".join(
            f"{o.key} ({o.type_name}, {'required' if o.required else o.default}): {o.help}"
            for o in self._options
        )

    def get(self, name: str) -> RunOption | None:
        """The option with this name or alias, or None."""
        return next((_run_option(o) for options in self._sets if (o := options.find(name))), None)

    def cfg_from_str(self, cfg_str: str) -> dict[str, Any]:
        """The values in `-cfg` text, converted to their types.

        Raises:
            InvalidOptionError: An option is unknown or of the wrong type.
        """
        return self._convert(cfg_str)

    def resolve(self, cfg: Cfg) -> dict[str, Any]:
        """`cfg`, checked and with the scheduler's defaults filled in.

        Raises:
            InvalidOptionError: An option is unknown, missing or of the wrong type.
        """
        values = self._convert(cfg)
        for options in self._sets:
            options.build(values)
        return {option.key: values.get(option.key, option.default) for option in self._options}

    def _convert(self, cfg: Cfg) -> dict[str, Any]:
        found = [(find_option(k, self._sets, self._owner), v) for k, v in read_cfg(cfg).items()]
        return {option.key: option.convert(value) for option, value in found if value is not None}


class Runner:
    """Made by `get_runner`. Any thread may call it. Closing it never stops a job.

    An `app_handle` is what `run` returned. Any call may raise the errors that are common to the
    calls of the [asynchronous Runner][asyncjobx.Runner].
    """

    def __init__(
        self,
        runner: core.Runner,
        name: str = "",
        component_defaults: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._runner = runner
        self._name = name
        self._component_defaults = component_defaults or {}
        self._portal = Portal(runner.aclose)
        _portals.add(self._portal)
        weakref.finalize(self, self._portal.stop).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish the submits under way, and release all connections."""
        self._portal.close()

    def name(self) -> str:
        """The name that was given to `get_runner`."""
        return self._name

    @overload
    def run(
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        workspace: WorkspaceLike = None,
        parent_run_id: str | None = None,
        *,
        dryrun: Literal[False] = False,
        app_id: str | None = None,
        after: str | Iterable[str] = (),
    ) -> str: ...

    @overload
    def run(self, *args: Any, dryrun: Literal[True], **kwargs: Any) -> Plan: ...

    def run(  # type: ignore[misc]
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        workspace: WorkspaceLike = None,
        parent_run_id: str | None = None,
        *,
        dryrun: bool = False,
        app_id: str | None = None,
        after: str | Iterable[str] = (),
    ) -> str | Plan:
        """Start `app` and return its handle, or with `dryrun` only return the `Plan`.

        The other arguments and the errors are those of [`Runner.submit`][asyncjobx.Runner.submit].
        """
        method: Callable[..., Awaitable[Any]]
        method = self._runner.dryrun if dryrun else self._runner.submit
        more: dict[str, Any] = {"app_id": app_id, "after": after, "parent_run_id": parent_run_id}
        submit = functools.partial(method, app, scheduler, cfg, workspace=workspace, **more)
        return cast(str | Plan, self._portal.call(submit))

    def dryrun(
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        workspace: WorkspaceLike = None,
        parent_run_id: str | None = None,
        *,
        app_id: str | None = None,
        after: str | Iterable[str] = (),
    ) -> Plan:
        """The `Plan` that `run` would send for these arguments.

        The arguments and errors are those of [`Runner.dryrun`][asyncjobx.Runner.dryrun].
        """
        return self.run(
            app, scheduler, cfg, workspace, parent_run_id, dryrun=True, app_id=app_id, after=after
        )

    def schedule(self, dryrun_info: Plan) -> str:
        """Submit a plan from this Runner's `dryrun`, and return the handle.

        The errors are those of [`Runner.submit`][asyncjobx.Runner.submit].
        """
        return self._portal.call(lambda: self._runner.schedule(dryrun_info))

    def rerun(
        self,
        app_handle: str,
        cfg: Cfg = None,
        *,
        app_id: str | None = None,
        current_code: bool = False,
    ) -> str:
        """Submit the run's app again, with its options and its code, and return the new handle.

        The arguments and errors are those of [`Runner.rerun`][asyncjobx.Runner.rerun].
        """
        more: dict[str, Any] = {"app_id": app_id, "current_code": current_code}
        return self._portal.call(lambda: self._runner.rerun(app_handle, cfg, **more))

    def run_component(
        self,
        component: str,
        component_args: Arguments = (),
        scheduler: str | None = None,
        cfg: Cfg = None,
        workspace: WorkspaceLike = None,
        parent_run_id: str | None = None,
    ) -> str:
        """Start the app that a component makes, and return its handle.

        The other arguments and errors are those of `run`.

        Args:
            component: A registered name, `file.py:function` or `package.module:function`.
            component_args: The words of a command line, or values by parameter.

        Raises:
            ComponentError: The component cannot be loaded, refuses its arguments or fails.
        """
        app = self._materialize(component, component_args)
        return self.run(app, scheduler, cfg, workspace, parent_run_id)

    def dryrun_component(
        self,
        component: str,
        component_args: Arguments = (),
        scheduler: str | None = None,
        cfg: Cfg = None,
        workspace: WorkspaceLike = None,
        parent_run_id: str | None = None,
    ) -> Plan:
        """The `Plan` that `run_component` would send. It has the same arguments and errors."""
        app = self._materialize(component, component_args)
        return self.dryrun(app, scheduler, cfg, workspace, parent_run_id)

    def build_workspace(self, app: AppDef, scheduler: str | None = None, cfg: Cfg = None) -> AppDef:
        """A copy of `app` that is pinned to its workspaces as they are now.

        The arguments and errors are those of
        [`Runner.build_workspace`][asyncjobx.Runner.build_workspace].
        """
        return self._portal.call(lambda: self._runner.build_workspace(app, scheduler, cfg))

    def status(self, app_handle: str) -> AppStatus | None:
        """As [`Runner.status`][asyncjobx.Runner.status], but None for an unknown app."""
        return self._if_known(lambda: self._runner.status(app_handle))

    def wait(
        self, app_handle: str, wait_interval: float = 10, *, timeout: float | None = None
    ) -> AppStatus | None:
        """Return the app's final status as soon as it is known, or None for an unknown app.

        Args:
            wait_interval: It has no effect.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The time ran out. The app keeps running.
        """
        return self._if_known(lambda: self._runner.wait(app_handle, timeout), endless=True)

    def result(self, app_handle: str, timeout: float | None = None) -> Any:
        """Wait for an app made by `function_app`, and return its value or raise its exception.

        The arguments and errors are those of [`Runner.result`][asyncjobx.Runner.result].
        """
        return self._portal.call(lambda: self._runner.result(app_handle, timeout), endless=True)

    def describe(self, app_handle: str) -> AppDef | None:
        """As [`Runner.describe`][asyncjobx.Runner.describe], but None for an unknown app."""
        return self._if_known(lambda: self._runner.describe(app_handle))

    def cancel(self, app_handle: str) -> None:
        """As [`Runner.cancel`][asyncjobx.Runner.cancel], but it does nothing for an unknown app."""
        self._if_known(lambda: self._runner.cancel(app_handle))

    def stop(self, app_handle: str) -> None:
        """Another name for `cancel`."""
        self.cancel(app_handle)

    def delete(self, app_handle: str, *, outputs: bool = False) -> str | None:
        """Remove the app, and return where its outputs are kept, or None.

        It is [`Runner.delete`][asyncjobx.Runner.delete], but does nothing for an unknown app.
        """
        return self._if_known(lambda: self._runner.delete(app_handle, outputs=outputs))

    def pull(
        self,
        app_handle: str,
        to: str | os.PathLike[str],
        *,
        include: str | Iterable[str] = (),
        uid: str | None = None,
    ) -> Path:
        """Copy the app's outputs to `to/APP_ID`, and return that folder.

        The arguments and errors are those of [`Runner.pull`][asyncjobx.Runner.pull].
        """
        pull = functools.partial(self._runner.pull, app_handle, to, include=include, uid=uid)
        return self._portal.call(pull)

    def log_lines(
        self,
        app_handle: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: str | None = None,
    ) -> Iterator[str]:
        """Return an iterator over one replica's lines, with their line ends.

        `regex`, `since`, `until` and `streams` are as for [`Runner.logs`][asyncjobx.Runner.logs].

        Args:
            role_name: The replica's role.
            k: The replica's number.
            should_tail: Go on until the app ends.

        Raises:
            UnknownAppError: There is no such app. The call itself raises it.
            BackendError: The log cannot be read. The iterator raises it.
        """

        async def enter() -> LogStream:
            return await self._runner.logs(
                app_handle,
                role=role_name,
                replica=k,
                streams=streams,
                follow=should_tail,
                regex=regex,
                since=since,
                until=until,
            ).__aenter__()

        stream = self._portal.call(enter)
        lines = self._read(stream)
        # A generator that was never started does not run its `finally`.
        weakref.finalize(lines, self._portal.start, stream.__aexit__).atexit = False
        return lines

    def list(
        self,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> builtins.list[ListAppResponse]:
        """The scheduler's apps; with none named, this home's apps on all of them.

        The arguments and errors are those of [`Runner.list`][asyncjobx.Runner.list].
        """
        return [
            ListAppResponse(parse_handle(s.handle).app_id, s.state, s.handle, s.name)
            for s in self._portal.call(lambda: self._runner.list(scheduler, cfg, metadata=metadata))
        ]

    def scheduler_backends(self) -> builtins.list[str]:
        """Every scheduler's name and aliases, the default first."""
        engine = self._engine()
        names = engine.registry.offers("schedulers")
        return sorted(names, key=lambda name: (name != engine.config.scheduler, name))

    def scheduler_run_opts(self, scheduler: str) -> RunOptions:
        """The options that a scheduler takes. An unknown name raises `UnknownPluginError`."""
        registry = self._engine().registry
        cls = registry.find("schedulers", scheduler).load_class(Scheduler)
        return RunOptions(scheduler, option_sets(registry, cls))

    def cfg_from_str(self, scheduler: str, *cfg_literal: str) -> dict[str, Any]:
        """The values in `-cfg` texts, converted to their types. Later texts win.

        Raises:
            UnknownPluginError: There is no such scheduler.
            InvalidOptionError: An option is unknown or of the wrong type.
        """
        engine = self._engine()
        entry = engine.registry.find("schedulers", scheduler)
        cfg: dict[str, Any] = {}
        for text in cfg_literal:
            cfg |= resolve_options(engine.config, engine.registry, entry, read_cfg(text)).explicit
        return cfg

    def _engine(self) -> Engine:
        return self._portal.call(lambda: core.engine_of(self._runner))

    def _if_known(self, function: Callable[[], Awaitable[T]], *, endless: bool = False) -> T | None:
        try:
            return self._portal.call(function, endless=endless)
        except UnknownAppError:
            return None

    def _materialize(self, component: str, args: Arguments) -> AppDef:
        engine, defaults = self._engine(), self._component_defaults.get(component)
        return self._portal.call(
            lambda: materialize(component, args, engine.config, engine.registry, defaults=defaults)
        )

    def _read(self, stream: LogStream) -> Iterator[str]:
        items = batches(stream)  # a trip to the loop for each line would be slow
        try:
            while (item := self._portal.call(lambda: anext(items, None), endless=True)) is not None:
                if isinstance(item, Lines):
                    yield from (line.text + line.end for line in item.objects())
                elif isinstance(item, Notice):
                    _raise_or_log(item)
        finally:
            self._portal.start(stream.__aexit__)


def get_runner(
    name: str | None = None,
    component_defaults: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    config: ConfigSource = None,
    home: HomeSource = None,
    plugins: Iterable[object] = (),
    profile: str | None = None,
    **scheduler_params: object,
) -> Runner:
    """A blocking Runner, which works inside a running event loop too.

    `config`, `home`, `plugins` and `profile` are those of [`Runner`][asyncjobx.Runner].

    Args:
        name: What the Runner's `name()` returns. It is no part of a handle.
        component_defaults: Arguments by component. They win over the configuration.
        **scheduler_params: They are ignored, with a warning.
    """
    if scheduler_params:
        unused = ", ".join(scheduler_params)
        message = f"get_runner ignores {unused}: schedulers take their options from cfg or config"
        warnings.warn(message, stacklevel=2)
    runner = core.Runner(config, home, plugins, profile=profile)
    return Runner(runner, name or "asyncjobx", component_defaults)


def _run_option(option: Option) -> RunOption:
    return RunOption(option.default, option.type, option.required, option.help)


def _raise_or_log(notice: Notice) -> None:
    if notice.kind == "unknown":
        raise UnknownAppError(notice.handle)
    if notice.kind == "error":
        raise BackendError(f"{notice.handle}: {notice.message}")
    logging.getLogger("asyncjobx").warning("%s: %s", notice.handle, notice.message)


@atexit.register
def _close_all() -> None:
    """Gives submits and tracker writes that are under way a little time to finish."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    portals = list(_portals)
    for portal in portals:
        portal.stop()
    for portal in portals:
        portal.close(max(0, deadline - time.monotonic()))
