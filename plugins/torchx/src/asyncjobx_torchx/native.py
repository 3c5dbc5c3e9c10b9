"""One TorchX scheduler, behind the same calls in every release of TorchX."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchx.schedulers.api import Scheduler
from torchx.workspace.api import WorkspaceMixin

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx_torchx.threads import DaemonPool

_SESSION = "torchx"  # TorchX's default, which some schedulers have in their paths


class Native:
    """There is one for the whole process, closed at exit: closing one may kill its jobs.

    Submits run one at a time, as in TorchX. Reads overlap, as they do under `torchx log`.
    """

    def __init__(self, factory: Callable[..., Any], name: str) -> None:
        self.name = name
        self.submits = DaemonPool(f"torchx {name} submits", 1)
        self.queries = DaemonPool(f"torchx {name} queries", 4)
        self.logs = DaemonPool(f"torchx {name} logs", 4)
        self.memory: dict[str, dict[str, Any]] = {}
        """The ledger of Runners that have no home."""
        # On the main thread, TorchX's local scheduler would take over SIGINT and SIGTERM.
        self.scheduler = self.submits.start(
            lambda: factory(_SESSION, **_parameters(factory))
        ).result()
        if not isinstance(self.scheduler, Scheduler):
            raise TypeError(f"its factory gave {self.scheduler!r:.80}, not a TorchX Scheduler")
        self.run_opts = dict(iter(self.scheduler.run_opts()))
        self.takes_workspace = isinstance(self.scheduler, WorkspaceMixin)
        self.lists_by_cfg = "cfg" in inspect.signature(self.scheduler.list).parameters
        is_local = _is_a(self.scheduler, "local_scheduler", "LocalScheduler")
        self.is_local = is_local or name.startswith("local")  # `torchx run` goes by the name
        self.ids_hold_hosts = any(
            c.__name__ == "RayScheduler" for c in type(self.scheduler).__mro__
        )
        """It sends the user's token to whichever host a job's id begins with."""
        atexit.register(self._close)

    def overrides(self, method: str) -> bool:
        return getattr(type(self.scheduler), method) is not getattr(Scheduler, method)

    def render(self, app: Any, cfg: Mapping[str, Any], folders: Mapping[str, str]) -> Any:
        """Builds the workspaces, which `folders` has by role, and makes the native request."""
        scheduler = self.scheduler
        cfg = scheduler.run_opts().resolve(cfg)
        if hasattr(scheduler, "_pre_build_validate"):
            scheduler._pre_build_validate(app, self.name, cfg)
        if folders and hasattr(scheduler, "build_workspaces"):
            scheduler.build_workspaces(app.roles, cfg)
        else:
            for role in app.roles:
                if role.name in folders:
                    scheduler.build_workspace_and_update_role(role, folders[role.name], cfg)
        takes_cfg = len(inspect.signature(scheduler._validate).parameters) > 2
        scheduler._validate(app, self.name, *([cfg] if takes_cfg else []))
        request = scheduler.submit_dryrun(app, cfg)
        request._scheduler = self.name
        return request

    def describe(self, job_id: str) -> Any:
        reply = self.scheduler.describe(job_id)
        if reply and _is_a(self.scheduler, "docker_scheduler", "DockerScheduler"):
            return reply if reply.roles_statuses else None  # in 0.7, an unknown job has SUCCEEDED
        return reply

    def list_jobs(self, cfg: Mapping[str, Any]) -> list[Any]:
        return list(self.scheduler.list(cfg=cfg) if self.lists_by_cfg else self.scheduler.list())

    def delete(self, job_id: str) -> None:
        # Where deleting is only cancelling again, it would turn an outcome into CANCELLED.
        if hasattr(Scheduler, "delete") and any(
            map(self.overrides, ("delete", "_delete_existing"))
        ):
            self.scheduler.delete(job_id)

    def translate(self, error: Exception, doing: str) -> AsyncJobXError:
        if isinstance(error, AsyncJobXError):
            return error
        message = f"TorchX scheduler {self.name} failed to {doing}: {type(error).__name__}: {error}"
        return (BackendUnavailableError if is_outage(error) else BackendRefusedError)(message)

    def _close(self) -> None:
        with contextlib.suppress(Exception):
            self.scheduler.close()


def is_outage(error: BaseException | None) -> bool:
    """TorchX has no exception for outages, so go by the client library's class name or status."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        names = " ".join(cls.__name__ for cls in type(error).__mro__)
        if any(word in names for word in ("Connect", "Timeout", "Unavailable")):
            return True
        status = getattr(error, "status", None) or getattr(error, "status_code", None)
        if isinstance(status, int) and 500 <= status < 600:
            return True
        error = error.__cause__ or error.__context__
    return False


def _parameters(factory: Callable[..., Any]) -> dict[str, str]:
    """`$TORCHX_FOO` is the factory's parameter `foo`."""
    declared = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    variables = {key.lower(): value for key, value in os.environ.items()}
    named = {k.removeprefix("torchx_"): v for k, v in variables.items() if k.startswith("torchx_")}
    return {key: value for key, value in named.items() if takes_any or key in declared}


def _is_a(scheduler: object, module: str, name: str) -> bool:
    """Without importing one of TorchX's schedulers that nothing has imported."""
    return isinstance(scheduler, getattr(sys.modules.get(f"torchx.schedulers.{module}"), name, ()))
