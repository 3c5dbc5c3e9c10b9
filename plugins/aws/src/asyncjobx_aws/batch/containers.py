"""A role as Batch's container properties."""

from __future__ import annotations

import dataclasses
from typing import Any

from asyncjobx import BindMount, DeviceMount, InvalidAppError, Resource, Role, UnsupportedError
from asyncjobx.plugins import RoleCommand, ShellExpression, Submission
from asyncjobx_aws.batch.launchers import launcher
from asyncjobx_aws.batch.options import BatchOptions
from asyncjobx_aws.render import NCCL_INTERFACE, names_nccl_interface
from asyncjobx_aws.resources import EFA, INSTANCE_TYPE, NEURON

_DEFAULT_MEMORY_MB = 1024
_DEVICE_PATHS = {EFA: "/dev/infiniband/uverbs", NEURON: "/dev/neuron"}
_PERMISSIONS = {"r": "READ", "w": "WRITE", "m": "MKNOD"}
_PLACEHOLDER = "Ref::"
# Batch does not set this on the main node itself.
_MAIN_NODE = ShellExpression("${AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS:-localhost}")
_ATTEMPT = ShellExpression("$((AWS_BATCH_JOB_ATTEMPT - 1))")
# An ENTRYPOINT that parses the command again gives `sh -c` only the script's first word, and a bare
# `export` would print every variable and succeed. With this, `eval "$@"` goes on to run the script,
# and an ENTRYPOINT that drops the rest fails.
_WHOLE_OR_FAIL = "false|| :; "


def container_properties(submission: Submission[BatchOptions], role: Role) -> dict[str, Any]:
    """What goes into the job definition: all that the apps of a sweep have in common."""
    options, resource = submission.options, role.resource or Resource(-1, -1, -1)
    memory = resource.memMB if resource.memMB > 0 else _DEFAULT_MEMORY_MB
    needs = {"VCPU": max(resource.cpu, 1), "MEMORY": memory, "GPU": resource.gpu}
    volumes, mount_points = [], []
    for index, mount in enumerate(role.mounts):
        if isinstance(mount, DeviceMount):
            continue
        name = f"mount-{index}"
        if isinstance(mount, BindMount):
            if not mount.src_path.startswith("/"):  # Docker would take it for a new, empty volume
                problem = f"{mount.src_path!r} must be an absolute path on the instance"
                raise InvalidAppError(f"role {role.name}: mounts[{index}]", problem)
            volumes.append({"name": name, "host": {"sourcePath": mount.src_path}})
        else:
            volumes.append({"name": name, "efsVolumeConfiguration": {"fileSystemId": mount.src}})
        mount_points.append(
            {"sourceVolume": name, "containerPath": mount.dst_path, "readOnly": mount.read_only}
        )
    for capability in sorted(resource.capabilities.keys() - {INSTANCE_TYPE}):
        submission.warn(f"role {role.name}: aws_batch has no capability {capability}")
    devices = _devices(submission, role, resource)
    properties = {
        "image": role.image,
        "resourceRequirements": [{"type": k, "value": str(n)} for k, n in needs.items() if n > 0],
        "linuxParameters": {
            "sharedMemorySize": memory,
            **({"devices": devices} if devices else {}),
        },
        "volumes": volumes,
        "mountPoints": mount_points,
        "ulimits": options.native_ulimits(),
        "privileged": options.privileged,
        "jobRoleArn": options.job_role_arn,
        "executionRoleArn": options.execution_role_arn,
    }
    return {key: value for key, value in properties.items() if value}


def container_command(
    submission: Submission[BatchOptions],
    index: int,
    first_node: int | None,
    retried: bool,
    *,
    launched: bool,
) -> dict[str, Any]:
    """The command and environment. `first_node` is the role's first in a multi-node job."""
    role = submission.app.roles[index]
    for name in role.env:
        if name.startswith("AWS_BATCH"):
            raise UnsupportedError(f"role {role.name}: AWS Batch keeps the name {name} for itself")
    node_id = ShellExpression(f"$((AWS_BATCH_JOB_NODE_INDEX - {first_node}))")
    defaults = {"TORCHX_ROLE_IDX": str(index), "TORCHX_ROLE_NAME": role.name}
    if first_node is not None and not names_nccl_interface(submission.app, role):
        defaults[NCCL_INTERFACE] = "eth0"  # NCCL would pick ecs-eth0, which leads only to the agent
    before, launcher_env = launcher(role.entrypoint, role.args) if launched else ([], {})
    words = [*before, role.entrypoint, *role.args]
    started = dataclasses.replace(
        role, entrypoint=words[0], args=words[1:], env=defaults | role.env
    )

    def render(attempt: str) -> RoleCommand:
        return RoleCommand.render(
            started,
            submission.app_id,
            replica_id="0" if role.num_replicas == 1 else node_id,
            attempt=attempt,
            rank0_host="localhost" if first_node is None else _MAIN_NODE,
            make_output_dir=submission.output_dir is not None,
        )

    start = render("0")
    command = start.argv
    # Batch refuses an empty word, and takes Ref::NAME for a parameter.
    needs_shell = not command or any(not word.strip() or _PLACEHOLDER in word for word in command)
    if needs_shell or (retried and not before):
        start = render(_ATTEMPT)
        command = ["/bin/sh", "-c", _WHOLE_OR_FAIL + start.script.replace(_PLACEHOLDER, "Ref:'':")]
    return {
        "command": command,
        "environment": [{"name": k, "value": v} for k, v in (start.env | launcher_env).items()],
    }


def _devices(
    submission: Submission[BatchOptions], role: Role, resource: Resource
) -> list[dict[str, Any]]:
    mounts: dict[str, DeviceMount] = {}
    for name, count in resource.devices.items():
        if prefix := _DEVICE_PATHS.get(name):
            mounts |= {
                f"{prefix}{n}": DeviceMount(f"{prefix}{n}", f"{prefix}{n}") for n in range(count)
            }
        elif count:
            submission.warn(f"role {role.name}: aws_batch has no device {name}")
    mounts |= {mount.dst_path: mount for mount in role.mounts if isinstance(mount, DeviceMount)}
    return [
        {
            "hostPath": mount.src_path,
            "containerPath": mount.dst_path,
            "permissions": [
                word for letter, word in _PERMISSIONS.items() if letter in mount.permissions
            ],
        }
        for mount in mounts.values()
    ]
