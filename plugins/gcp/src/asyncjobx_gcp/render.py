"""An app as a CreateJob request, in the JSON form of Google's REST reference."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from pathlib import PurePosixPath
from typing import Any

from asyncjobx import (
    BindMount,
    DeviceMount,
    InvalidAppError,
    InvalidOptionError,
    Resource,
    Role,
    UnsupportedError,
    apply_overlay,
    get_overlay,
    macros,
)
from asyncjobx.plugins import JobRecord, RoleCommand, ShellExpression, Submission
from asyncjobx_gcp import retries
from asyncjobx_gcp.options import BatchOptions, Place

# Labels take few characters, but only they can narrow a listing.
OURS_LABEL, ID_LABEL = "asyncjobx", "asyncjobx-id"
RECORD_VARIABLE = "ASYNCJOBX_RECORD"

_NAMESPACE = "gcp_batch"
_MAX_RECORD = 8192  # every poll brings it back
_MAX_JOB_BYTES = 1_000_000
_MAX_WORD_BYTES = 128 * 1024 - 1  # Linux's limit
_MAX_LABELS = 48  # of 64; Batch adds some
_LABEL_KEY = re.compile(r"(?!goog|asyncjobx)[a-z][a-z0-9_-]{0,62}")
_LABEL_VALUE = re.compile(r"[a-z0-9_-]{0,63}")
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_A100_MACHINES = {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)} | {16: "a2-megagpu-16g"}
_GPU_MACHINE = re.compile(r"[ag]\d")
_GPU_COUNT = re.compile(r"a\d.*-(\d{1,2})g(?:-.*)?")
# The VM's own firewall drops all that comes in. The VPC's still applies.
_OPEN_FIREWALL = "/sbin/iptables -A INPUT -j ACCEPT"
# Statuses and logs can only go by the task's index, so the log tells where that is another number.
_TELL_REPLICA = (
    '[ "$BATCH_TASK_INDEX" = "$BATCH_NODE_INDEX" ] || '
    'echo "asyncjobx: task $BATCH_TASK_INDEX runs as replica $BATCH_NODE_INDEX" >&2'
)


def render(submission: Submission[BatchOptions], place: Place) -> dict[str, Any]:
    app, role = submission.app, submission.app.roles[0]
    resource = role.resource or Resource(-1, -1, -1)
    several = role.num_replicas > 1
    limits = retries.limits(submission, role)
    restarted = "maxRetryCount" in limits or retries.has_own_retries(role)
    command = _command(submission, role, restarted)
    container = _container(role, resource, command)
    record = {RECORD_VARIABLE: JobRecord.encode(submission, _MAX_RECORD)}
    spec = {
        "runnables": [{"container": container}],
        "computeResource": {"cpuMilli": max(resource.cpu, 1) * 1000},
        "environment": {"variables": command.env | record},
        **limits,
    }
    if resource.memMB > 0:
        spec["computeResource"]["memoryMib"] = resource.memMB
    if several or role.port_map:
        spec["runnables"].insert(0, {"script": {"text": _OPEN_FIREWALL}})
    _add_mounts(role, container, spec)
    group = {"taskSpec": spec, "taskCount": role.num_replicas, "taskCountPerNode": 1}
    if several:
        group |= {"parallelism": role.num_replicas, "requireHostsFile": True}
        submission.warn(
            "on gcp_batch, a replica's failure stops the others only once the app's status is asked"
        )
    allocation = _allocation(submission, role, resource)
    job = {
        "taskGroups": [group],
        "allocationPolicy": allocation,
        "logsPolicy": {"destination": "CLOUD_LOGGING"},
        "labels": _labels(submission),
    }

    filled = RoleCommand.fill_macros(role, submission.app_id)
    of_container = get_overlay(filled, _NAMESPACE, "Container", flat_fallback=False)
    if "commands" in of_container or "entrypoint" in of_container:
        raise UnsupportedError(f"role {role.name}: set entrypoint and args, not an overlay's")
    apply_overlay(container, of_container)
    apply_overlay(spec, get_overlay(filled, _NAMESPACE, "TaskSpec", flat_fallback=not of_container))
    # An overlay cannot reach into a list's item, so the instance policy has its own kind.
    of_instance = get_overlay(app, _NAMESPACE, "InstancePolicy", flat_fallback=False)
    apply_overlay(allocation["instances"][0]["policy"], of_instance)
    apply_overlay(job, get_overlay(app, _NAMESPACE, "Job", flat_fallback=not of_instance))
    if container.get("enableImageStreaming") or container.get("enable_image_streaming"):
        _check_streaming(submission, role, resource)
    request = {"parent": place.parent, "jobId": submission.app_id, "job": job}
    check(submission, place, request)
    if submission.output_dir and not _is_on_volume(submission.output_dir, container, spec):
        submission.warn(
            f"role {role.name}: output_root is on none of its writable volumes, "
            "so its outputs are lost with the VM"
        )
    return request


def check(submission: Submission[BatchOptions], place: Place, request: Any) -> None:
    """Refuse a request, overlaid or edited, that is too large or whose job would not be found."""
    try:
        job = request["job"]
        record = job["taskGroups"][0]["taskSpec"]["environment"]["variables"][RECORD_VARIABLE]
        intact = (
            (request["parent"], request["jobId"]) == (place.parent, submission.app_id)
            and (job["labels"][OURS_LABEL], job["labels"][ID_LABEL]) == ("true", submission.app_id)
            and JobRecord.decode(record).fingerprint == submission.fingerprint
        )
    except (LookupError, TypeError):
        intact = False
    if not intact:
        raise UnsupportedError(
            f"the request's parent, jobId, asyncjobx labels and {RECORD_VARIABLE} must stay: "
            "the handle depends on them"
        )
    if (size := len(json.dumps(job, default=str))) > _MAX_JOB_BYTES:
        raise UnsupportedError(
            f"the job takes {size:,} bytes and Google Cloud Batch has room for {_MAX_JOB_BYTES:,}; "
            "move long arguments or variables into a file in the workspace"
        )


def _check_streaming(submission: Submission[BatchOptions], role: Role, resource: Resource) -> None:
    ignored = f"role {role.name}: with enableImageStreaming, Batch ignores the container's options"
    devices = any(isinstance(mount, DeviceMount) for mount in role.mounts)
    if role.num_replicas > 1 or role.port_map or devices:
        raise UnsupportedError(f"{ignored}, which several replicas, ports and devices need")
    if resource.memMB > 0:
        submission.warn(f"{ignored}, so /dev/shm keeps its default size")


def _command(submission: Submission[BatchOptions], role: Role, restarted: bool) -> RoleCommand:
    several = role.num_replicas > 1
    # The main node is node 0, and need not run task 0. But a restarted task may get the node of one
    # that has finished, and would then repeat that replica's work in place of its own.
    index = "${BATCH_TASK_INDEX}" if restarted else "${BATCH_NODE_INDEX}"
    if several and restarted:
        submission.warn(
            "on gcp_batch, if replicas may restart, ASYNCJOBX_RANK0_HOST is Batch's main node, "
            "which need not be replica 0's"
        )
    torchx_env = {
        "TORCHX_ROLE_IDX": "0",
        "TORCHX_ROLE_NAME": role.name,
        "TORCHX_REPLICA_IDX": macros.replica_id,
    }
    command = RoleCommand.render(
        dataclasses.replace(role, env=torchx_env | role.env),
        submission.app_id,
        replica_id=ShellExpression(index) if several else "0",
        attempt=ShellExpression("${BATCH_TASK_RETRY_ATTEMPT}") if restarted else "0",
        rank0_host=ShellExpression("${BATCH_MAIN_NODE_HOSTNAME}") if several else "localhost",
        # Batch does not say how variables reach the container, and not every way keeps line ends.
        backend_takes=lambda name, value: "\n" not in value,
        make_output_dir=submission.output_dir is not None,
    )
    if several and not restarted:
        return dataclasses.replace(command, script=f"{_TELL_REPLICA}; {command.script}")
    return command


def _container(role: Role, resource: Resource, command: RoleCommand) -> dict[str, Any]:
    plain = command.argv and all(command.argv)  # an empty word might get lost on the way
    entrypoint, *arguments = (plain and command.argv) or ["/bin/sh", "-c", command.script]
    words = [*arguments, *(f"{name}={value}" for name, value in command.env.items())]
    if (size := max(len(word.encode(errors="replace")) for word in words)) > _MAX_WORD_BYTES:
        raise UnsupportedError(
            f"role {role.name}: the command or a variable takes {size:,} bytes and Linux has room "
            f"for {_MAX_WORD_BYTES:,}; move it into a file in the workspace"
        )
    options = ["--network", "host"]
    if resource.memMB > 0:
        options += ["--shm-size", f"{resource.memMB}m"]
    for mount in role.mounts:
        if isinstance(mount, DeviceMount):
            options += ["--device", _joined(mount.src_path, mount.dst_path, mount.permissions)]
    return {
        "imageUri": role.image,
        "entrypoint": entrypoint,
        "commands": arguments,
        "options": shlex.join(options),
    }


def _add_mounts(role: Role, container: dict[str, Any], spec: dict[str, Any]) -> None:
    for index, mount in enumerate(role.mounts):
        if isinstance(mount, DeviceMount):
            continue
        if isinstance(mount, BindMount):
            on_host = mount.src_path
            if not on_host.startswith("/"):  # Docker would take it for a new, empty volume
                problem = f"{on_host!r} must be an absolute path on the VM"
                raise InvalidAppError(f"role {role.name}: mounts[{index}]", problem)
        else:
            on_host = f"/mnt/disks/mount-{index}"
            spec.setdefault("volumes", []).append({**_volume(mount.src), "mountPath": on_host})
        binding = _joined(on_host, mount.dst_path, "ro" if mount.read_only else "rw")
        container.setdefault("volumes", []).append(binding)


def _is_on_volume(folder: str, container: dict[str, Any], spec: dict[str, Any]) -> bool:
    """Whether a container can write `folder` to storage that outlasts its VM."""
    volumes = [v.get("mountPath", "") for v in spec.get("volumes") or () if isinstance(v, dict)]
    # A container that names no volume gets them all, at their paths on the VM.
    for binding in container.get("volumes") or [f"{path}:{path}" for path in volumes]:
        on_host, _, rest = str(binding).partition(":")
        inside, _, mode = rest.partition(":")
        if mode != "ro" and PurePosixPath(folder).is_relative_to(inside):
            path = on_host / PurePosixPath(folder).relative_to(inside)
            if any(map(path.is_relative_to, map(str, volumes))):
                return True
    return False


def _volume(source: str) -> dict[str, Any]:
    if source.startswith("gs://"):
        return {"gcs": {"remotePath": source.removeprefix("gs://")}}
    if share := re.fullmatch(r"([\w.-]+):(/(?!/).*)", source):
        return {"nfs": {"server": share[1], "remotePath": share[2]}}
    raise UnsupportedError(
        f"a volume on gcp_batch is gs://BUCKET[/FOLDER] or an NFS SERVER:/PATH, not {source!r}"
    )


def _joined(*parts: str) -> str:
    if odd := next((part for part in parts if ":" in part), None):
        raise UnsupportedError(f"gcp_batch cannot mount a path with a colon: {odd!r}")
    return ":".join(parts)


def _allocation(
    submission: Submission[BatchOptions], role: Role, resource: Resource
) -> dict[str, Any]:
    options, gpus = submission.options, max(resource.gpu, 0)
    for capability in sorted(resource.capabilities.keys() - {_INSTANCE_TYPE}):
        submission.warn(f"role {role.name}: gcp_batch has no capability {capability}")
    for device in sorted(name for name, count in resource.devices.items() if count):
        submission.warn(f"role {role.name}: gcp_batch has no device {device}")
    named = str(resource.capabilities.get(_INSTANCE_TYPE) or "")
    machine = options.machine_type or named
    if named and named != machine:
        submission.warn(
            f"role {role.name}: by the option machine_type it gets {machine}, not {named}"
        )
    if (built_in := _GPU_COUNT.fullmatch(machine)) and gpus > int(built_in[1]):
        submission.warn(
            f"role {role.name} asks for {gpus} GPUs, and each {machine} has {built_in[1]}"
        )
    policy: dict[str, Any] = {}
    if gpus and options.gpu_type:
        policy["accelerators"] = [{"type": options.gpu_type, "count": gpus}]
    elif gpus and not machine:
        if not (machine := _A100_MACHINES.get(gpus, "")):
            raise UnsupportedError(
                f"role {role.name}: no A100 machine has {gpus} GPUs; "
                "ask for 1, 2, 4, 8 or 16, or set the option machine_type"
            )
    elif gpus and not _GPU_MACHINE.match(machine):
        message = f"option gpu_type is required, as a {machine} has no GPUs built in"
        raise InvalidOptionError("gpu_type", message)
    if machine:
        policy["machineType"] = machine
    if options.spot:
        policy["provisioningModel"] = "SPOT"
    drivers = bool(gpus or _GPU_MACHINE.match(machine))
    allocation: dict[str, Any] = {"instances": [{"policy": policy, "installGpuDrivers": drivers}]}
    if options.service_account:
        allocation["serviceAccount"] = {"email": options.service_account}
    return allocation


def _labels(submission: Submission[BatchOptions]) -> dict[str, str]:
    """Our own labels, and as much of the app's metadata as Google takes for labels."""
    theirs = [
        (key, value)
        for key, value in JobRecord.of(submission).metadata.items()
        if _LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value)
    ]
    return {OURS_LABEL: "true", ID_LABEL: submission.app_id, **dict(theirs[:_MAX_LABELS])}
