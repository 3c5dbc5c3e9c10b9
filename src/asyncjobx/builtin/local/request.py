"""The options of `local`, and the request that its supervisor is sent."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from dataclasses import asdict, dataclass
from typing import Any

from asyncjobx.builtin.local.records import layout
from asyncjobx.model.app import Role
from asyncjobx.model.errors import InvalidOptionError, UnsupportedError, UsageError
from asyncjobx.model.macros import macros
from asyncjobx.model.mounts import BindMount
from asyncjobx.model.options import option
from asyncjobx.plugins.contracts.scheduler import Submission
from asyncjobx.plugins.kit.rendering import RANK0_ENV, replica_env

_TORCHX_IMAGE = "ghcr.io/pytorch/torchx:"  # the default of its components, which nobody chose
_REPLICA_ENV = replica_env(replica_id=macros.replica_id, attempt="0", rank0_host="localhost")
_ALWAYS_FITS = 8 * 1024  # characters: most roles are smaller, and need no exact count
_ADDED_AT_SPAWN = 2 * 1024  # bytes of the variables that the supervisor sets
_POINTER = 8


@dataclass(frozen=True)
class LocalOptions:
    """The options of `local`. Each field has its own help text."""

    log_dir: str | None = option(
        None, help="Write logs to LOG_DIR/APP_ID, not into the home. They are never deleted"
    )
    prepend_cwd: bool = option(
        False, help="Put the working directory first on PATH; by default it comes after the rest"
    )
    auto_set_cuda_visible_devices: bool = option(
        True,
        help="Queue until each replica can have its own `resource.gpu` devices, and name them in "
        "CUDA_VISIBLE_DEVICES. If false, the app starts at once and sees all GPUs",
    )
    cpus: int | None = option(
        None, help="Queue until the apps with this option ask for at most so many CPUs together"
    )
    max_running: int | None = option(
        None, help="Queue until fewer than so many of the apps with this option run"
    )
    grace_period: float = option(
        10.0, help="Seconds between SIGTERM and SIGKILL when a replica is stopped"
    )


class Machine:
    def __init__(self) -> None:
        page = os.sysconf("SC_PAGE_SIZE")
        self.cpus = os.cpu_count() or 1
        self.memory_mb = page * os.sysconf("SC_PHYS_PAGES") >> 20
        drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")
        self._has_driver = any(map(os.path.exists, drivers)) or sys.platform == "darwin"
        self._has_smi = functools.cache(lambda path: bool(shutil.which("nvidia-smi", path=path)))
        self._has_smi(os.environ.get("PATH"))  # now, so that a plan seldom reads the disk
        self.max_exec_bytes = os.sysconf("SC_ARG_MAX")  # all arguments and variables together
        self.max_string_bytes = 32 * page if sys.platform == "linux" else self.max_exec_bytes

    def has_gpu(self, submission: Submission[LocalOptions]) -> bool:
        environment = submission.environment or os.environ
        named = bool(environment.get("CUDA_VISIBLE_DEVICES"))
        return self._has_driver or named or self._has_smi(environment.get("PATH"))


def snapshots_of(submission: Submission[LocalOptions]) -> list[str]:
    """The folders to copy for the run. Roles that have the same workspace share one copy."""
    folders = (role.workspace.directory for role in submission.app.roles if role.workspace)
    return [folder for folder in dict.fromkeys(folders) if folder]


def may_queue(submission: Submission[LocalOptions]) -> bool:
    roles = submission.app.roles
    return bool(_limits(submission)) or any(_resources(role, submission.options) for role in roles)


def check_submission(submission: Submission[Any]) -> None:
    """Refuse, or warn of, what `local` cannot do on any machine. Its options are `LocalOptions`."""
    if not submission.options.grace_period >= 0:
        raise InvalidOptionError("grace_period", "grace_period cannot be negative")
    for index, role in enumerate(submission.app.roles):
        _check(submission, role, f"roles[{index}]")


def render(
    submission: Submission[LocalOptions], machine: Machine, directory: str
) -> dict[str, Any]:
    options = submission.options
    check_submission(submission)
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working directory no longer exists") from None
    for index, role in enumerate(submission.app.roles):
        _check_resource(submission, role, machine)
        _check_size(submission, role, f"roles[{index}]", machine)
    copies = {
        snapshot: f"{layout.workspace_folder(directory, submission.uid)}/{number}"
        for number, snapshot in enumerate(snapshots_of(submission))
    }
    return {
        "roles": [
            _role(role, submission.app_id, cwd, copies) | _resources(role, options)
            for role in submission.app.roles
        ],
        **_limits(submission),
        "after": list(submission.after),
        "time_limit": submission.app.time_limit,
        "checkpoint": submission.app.checkpoint and asdict(submission.app.checkpoint),
        "grace_period": options.grace_period,
        "log_dir": options.log_dir and os.path.join(cwd, os.path.expanduser(options.log_dir)),
        "prepend_cwd": options.prepend_cwd,
        # So that `python` is found when the launcher's virtual environment is not activated.
        "extra_path": [os.path.dirname(sys.executable)],
    }


def _role(role: Role, app_id: str, cwd: str, copies: dict[str, str]) -> dict[str, Any]:
    snapshot = role.workspace and role.workspace.directory
    folder = copies[snapshot] if snapshot else cwd
    return {
        "name": role.name,
        "command": [role.entrypoint, *role.args],
        "env": {**role.env, **_REPLICA_ENV},
        "cwd": folder,
        "macros": {"img_root": folder, "app_id": app_id, "rank0_env": RANK0_ENV},
        "replicas": role.num_replicas,
        "min_replicas": role.min_replicas or role.num_replicas,
        "max_retries": role.max_retries,
        "retry_policy": role.retry_policy.value,
        "sidecar": role.sidecar,
    }


def _resources(role: Role, options: LocalOptions) -> dict[str, int]:
    """What each replica queues for."""
    if not (resource := role.resource):
        return {}
    asked = {
        "gpus": resource.gpu if options.auto_set_cuda_visible_devices else 0,
        "cpus": resource.cpu if options.cpus else 0,
    }
    return {name: count for name, count in asked.items() if count > 0}


def _limits(submission: Submission[LocalOptions]) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    for name in ("cpus", "max_running"):
        if (limit := getattr(submission.options, name)) is not None:
            if limit < 1:
                raise InvalidOptionError(name, f"{name} must be at least 1")
            limits[name] = limit
    if submission.group and submission.group.limit:
        limits["group"] = dict(vars(submission.group))
    return limits


def _check_size(
    submission: Submission[LocalOptions], role: Role, at: str, machine: Machine
) -> None:
    """Refuse what `exec` would, which an app with `after` might otherwise learn hours later."""
    if sum(map(len, (*role.args, *role.env, *role.env.values()))) < _ALWAYS_FITS:
        return
    texts = {f"{at}.args[{number}]": word for number, word in enumerate(role.args)}
    env = {**(submission.environment or os.environ), **role.env}
    texts |= {f"{at}.env.{name}": f"{name}={value}" for name, value in env.items()}
    sizes = {where: len(os.fsencode(text)) + 1 for where, text in texts.items()}
    advice = "pass large values in a file"
    for where, size in sizes.items():
        if size > machine.max_string_bytes:
            raise UnsupportedError(
                f"{where}: it takes {size:,} bytes, and this machine starts no program with an "
                f"argument or variable over {machine.max_string_bytes:,}; {advice}"
            )
    total = sum(sizes.values()) + _POINTER * len(sizes) + _ADDED_AT_SPAWN
    if total > machine.max_exec_bytes:
        raise UnsupportedError(
            f"{at}: its arguments and environment take {total:,} bytes, and this machine starts "
            f"no program with over {machine.max_exec_bytes:,}; {advice}"
        )


def _check(submission: Submission[LocalOptions], role: Role, at: str) -> None:
    name = submission.handle.partition(":")[0]

    def warn(message: str) -> None:
        submission.warn(f"role {role.name}: {message}")

    if role.workspace is not None and role.workspace.digest and not role.workspace.directory:
        raise UnsupportedError(
            f"{at}.workspace: it goes into an image, and {name} runs none; use workspace_type=dir"
        )
    if role.image and not role.image.startswith(_TORCHX_IMAGE):
        warn(f"{name} runs it directly, not in the image {role.image}")
    for number, mount in enumerate(role.mounts):
        source = mount.src_path if isinstance(mount, BindMount) else ""
        if os.path.normpath(source) != os.path.normpath(mount.dst_path):
            raise UnsupportedError(
                f"{at}.mounts[{number}]: {name} cannot mount {source} at {mount.dst_path}; "
                "it takes only a bind whose src and dst are the same"
            )
        if isinstance(mount, BindMount) and mount.read_only:
            warn(f"{name} cannot make {mount.dst_path} read-only")


def _check_resource(submission: Submission[LocalOptions], role: Role, machine: Machine) -> None:
    def warn(message: str) -> None:
        submission.warn(f"role {role.name}: {message}")

    if resource := role.resource:
        if resource.cpu > machine.cpus:
            warn(f"a replica asks for {resource.cpu} CPUs, and this machine has {machine.cpus}")
        if resource.memMB > machine.memory_mb:
            warn(
                f"a replica asks for {resource.memMB} MB, and this machine has {machine.memory_mb}"
            )
        if resource.gpu > 0 and not machine.has_gpu(submission):
            warn("a replica asks for a GPU, and this machine has none")
