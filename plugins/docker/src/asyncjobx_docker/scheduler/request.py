"""From an app to the bodies of the daemon's create calls. Does no I/O."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from asyncjobx import BindMount, DeviceMount, InvalidAppError, Role, Secret, VolumeMount, macros
from asyncjobx.gang import ERROR_FILE_ENV
from asyncjobx.plugins import OUTPUT_ENV, RANK0_ENV, Submission, check_utf8, replica_env, short_name
from asyncjobx_docker.api.images import REFERENCE
from asyncjobx_docker.apps import gpus
from asyncjobx_docker.apps.containers import (
    APP_LABEL,
    REPLICA_LABEL,
    ROLE_LABEL,
    UID_LABEL,
    network_name,
)
from asyncjobx_docker.options import DockerOptions
from asyncjobx_docker.outputs import volumes

Body = dict[str, Any]
_CPU_PERIOD = 100_000  # microseconds
_DEVICE_PATHS = {
    "vpc.amazonaws.com/efa": "/dev/infiniband/uverbs",
    "aws.amazon.com/neurondevice": "/dev/neuron",
}
_NETWORKS_WITHOUT_NAMES = ("default", "bridge", "host", "none")
# A container inherits the daemon's max-size unless it has its own, and no value turns it off.
_WHOLE_LOG = {"Type": "json-file", "Config": {"max-size": "1000t"}}


def render(submission: Submission[DockerOptions]) -> dict[str, Any]:
    """`network` is the app's own, if it needs one; `containers` has a body for each replica."""
    roles, network = submission.app.roles, submission.options.network
    own_network = None
    if sum(role.num_replicas for role in roles) > 1 and not network:
        network = network_name(submission.app_id)
        own_network = {
            "Name": network,
            "CheckDuplicate": True,
            "Labels": {APP_LABEL: submission.app_id, UID_LABEL: submission.uid},
        }
    for index, role in enumerate(roles):
        if not REFERENCE.fullmatch(role.image or ""):
            problem = f"{role.image!r} is not the name of an image"
            raise InvalidAppError(f"roles[{index}].image", problem)
        _add_copied_variables(submission, role)
    containers = [
        _container(submission, role, replica, network)
        for role in roles
        for replica in range(role.num_replicas)
    ]
    for body in containers:
        paths = (
            mount[key] for mount in body["HostConfig"]["Mounts"] for key in ("Source", "Target")
        )
        for text in (*body["Entrypoint"], *body.get("Cmd", ()), *body["Env"], *paths):
            check_utf8(text)
    if network in _NETWORKS_WITHOUT_NAMES and network != "host" and len(containers) > 1:
        submission.warn(f"replicas cannot reach each other by name on the network {network}")
    return {"network": own_network, "containers": containers}


def _hostname(app_id: str, role: Role, replica: int) -> str:
    return f"{short_name(f'{app_id}/{role.name}', 56)}-{replica}"


def _container(
    submission: Submission[DockerOptions], role: Role, replica: int, network: str | None
) -> Body:
    app_id, options, checkpoint = submission.app_id, submission.options, submission.app.checkpoint
    folder = volumes.workspace_folder(role.workspace)
    fill = macros.Values(folder or "", app_id, str(replica), RANK0_ENV).substitute
    hostname = _hostname(app_id, role, replica)
    rank0 = "localhost" if network == "host" else _hostname(app_id, submission.app.roles[0], 0)
    env = {
        "PYTHONUNBUFFERED": "1",
        ERROR_FILE_ENV: "/tmp/asyncjobx-error.json",
        **options.env,
        **{name: fill(value) for name, value in role.env.items()},
        **replica_env(replica_id=str(replica), attempt="0", rank0_host=rank0),
        OUTPUT_ENV: volumes.OUTPUT_DIR,
    }
    secrets = submission.secrets.get(role.name, {})
    mounts = [*role.mounts, *_devices(submission, role)]
    own = [volumes.output_volume(app_id, submission.uid)]
    own += [volumes.workspace_volume(app_id, submission.uid)] if folder else []
    host_config = {
        "Init": True,  # as process 1, the job would ignore SIGTERM and collect no zombies
        "Privileged": options.privileged,
        "NetworkMode": network,
        "Mounts": [
            *(_mount(m) for m in mounts if not isinstance(m, DeviceMount)),
            *(volume.mount for volume in own),
        ],
        "Devices": [_device(m) for m in mounts if isinstance(m, DeviceMount)],
        "PortBindings": {} if network == "host" else _published(role, replica, options),
        "DeviceRequests": _gpu_requests(role),
        "LogConfig": None if options.daemon_logging else copy.deepcopy(_WHOLE_LOG),
        **_limits(role, options),
    }
    named = network and network not in _NETWORKS_WITHOUT_NAMES
    body: Body = {
        "Image": role.image,
        "Hostname": hostname,
        "Entrypoint": [fill(role.entrypoint)],
        "Cmd": [fill(argument) for argument in role.args],
        "Env": [f"{name}={value}" for name, value in env.items() if name not in secrets],
        "User": options.user,
        "WorkingDir": folder,
        # What a stop from outside sends, and so the notice of an interruption.
        "StopSignal": f"SIG{checkpoint.signal if checkpoint else 'TERM'}",
        "Labels": {
            APP_LABEL: app_id,
            UID_LABEL: submission.uid,
            ROLE_LABEL: role.name,
            REPLICA_LABEL: str(replica),
        },
        "ExposedPorts": {f"{port}/tcp": {} for port in _ports(role)},
        "HostConfig": _without_empty(host_config),
        "NetworkingConfig": named and {"EndpointsConfig": {network: {"Aliases": [hostname]}}},
    }
    return _without_empty(body) | {"StopTimeout": options.grace_period}


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _add_copied_variables(submission: Submission[DockerOptions], role: Role) -> None:
    """What `copy_env` matches is secret. A variable that is set in any other way wins."""
    options = submission.options
    launcher = replica_env(replica_id="", attempt="", rank0_host="")
    for name in sorted(os.environ.keys() - {*options.env, *role.env, *launcher, OUTPUT_ENV}):
        if any(fnmatchcase(name, glob) for glob in options.copy_env):
            submission.secrets.setdefault(role.name, {}).setdefault(name, Secret.from_env(name))


def _limits(role: Role, options: DockerOptions) -> dict[str, Any]:
    asked = role.resource
    cpu, memory = (max(0, asked.cpu), max(0, asked.memMB)) if asked else (0, 0)
    return {
        # A quota, because the daemon refuses a NanoCpus above its machine's count.
        "CpuPeriod": cpu and _CPU_PERIOD,
        "CpuQuota": cpu * _CPU_PERIOD,
        "Memory": memory << 20,
        "ShmSize": (options.shm_mb or memory) << 20,
    }


def _gpu_requests(role: Role) -> list[dict[str, Any]]:
    if not role.resource or role.resource.gpu <= 0:
        return []
    # A role that names its GPUs gets all, so that its numbers are the machine's.
    return [gpus.request(gpus.ALL if gpus.VISIBLE_ENV in role.env else role.resource.gpu)]


def _devices(submission: Submission[DockerOptions], role: Role) -> Iterator[DeviceMount]:
    for name, count in (role.resource.devices if role.resource else {}).items():
        if stem := _DEVICE_PATHS.get(name):
            yield from (DeviceMount(f"{stem}{n}", f"{stem}{n}") for n in range(count))
        else:
            submission.warn(f"role {role.name}: docker knows no device {name}; use a DeviceMount")


def _mount(mount: BindMount | VolumeMount) -> dict[str, Any]:
    if isinstance(mount, BindMount):
        kind, source = "bind", os.path.abspath(os.path.expanduser(mount.src_path))
    else:
        kind, source = "volume", mount.src
    return {"Type": kind, "Source": source, "Target": mount.dst_path, "ReadOnly": mount.read_only}


def _device(mount: DeviceMount) -> dict[str, str]:
    return {
        "PathOnHost": mount.src_path,
        "PathInContainer": mount.dst_path,
        "CgroupPermissions": mount.permissions,
    }


def _published(role: Role, replica: int, options: DockerOptions) -> dict[str, Any]:
    same = options.ports == "same"
    if options.ports == "none" or (same and replica):
        return {}
    return {
        f"{port}/tcp": [{"HostIp": options.port_address, "HostPort": str(port) if same else ""}]
        for port in _ports(role)
    }


def _ports(role: Role) -> list[int]:
    """0 stands for a port that the job picks itself, and the daemon refuses it."""
    return [port for port in role.port_map.values() if port]
