"""The pod template of a role."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from asyncjobx import (
    BindMount,
    DeviceMount,
    InvalidAppError,
    InvalidOptionError,
    Resource,
    Role,
    VolumeMount,
    apply_overlay,
    get_overlay,
    macros,
)
from asyncjobx.plugins import RANK0_ENV, check_utf8, replica_env, short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import ClusterOptions
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.outputs import create_output_dir
from asyncjobx_kubernetes.render.secrets import secret_names, secret_variables
from asyncjobx_kubernetes.schema import Json

_FIELD_PATH = "[FIELD_PATH]"
_REPLICA_ID = "$(ASYNCJOBX_REPLICA_ID)"
_EFA = "vpc.amazonaws.com/efa"
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_TAINT = re.compile(r"([^=:]*)(?:=([^:]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")


@dataclass(frozen=True)
class PodIdentity:
    """What tells a pod which replica it is: each a value, or a reference from `annotation`."""

    replica_id: str
    attempt: str
    rank0_host: str


def annotation(key: str) -> str:
    return f"{_FIELD_PATH}metadata.annotations['{key}']"


def pod_template(
    draft: Draft, role: Role, identity: PodIdentity, defaults: Json | None = None
) -> Json:
    """`defaults` is the kind's own overlay, which the user's can change."""
    options = draft.options
    replica_id = _REPLICA_ID if identity.replica_id.startswith(_FIELD_PATH) else identity.replica_id
    values = macros.Values("", draft.submission.app_id, replica_id, RANK0_ENV)
    volumes, mounts = _volumes(role)
    container = {
        "name": short_name(role.name),
        "image": role.image,
        "imagePullPolicy": options.image_pull_policy,
        "command": [_literal(text, values) for text in (role.entrypoint, *role.args)],
        "env": _env(draft, role, identity, values),
        "envFrom": [{"secretRef": {"name": name}} for name in options.env_from_secrets],
        "resources": _resources(role.resource or Resource(-1, -1, -1), options),
        "ports": _ports(role),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if any(isinstance(mount, DeviceMount) for mount in role.mounts):
        container["securityContext"] = {"privileged": True}  # or the device cannot be opened
        draft.submission.warn(
            f"role {role.name}: a device mount makes the container privileged, "
            "so it can use every device with all permissions"
        )
    instance_type = role.resource and role.resource.capabilities.get(_INSTANCE_TYPE)
    spec = {
        "restartPolicy": "Never",
        "subdomain": draft.subdomain,
        "containers": [_without_empty(container)],
        "volumes": volumes,
        "serviceAccountName": options.service_account,
        "priorityClassName": options.priority_class,
        "nodeSelector": ({_INSTANCE_TYPE: instance_type} if instance_type else {})
        | options.node_selector,
        "tolerations": [_toleration(item) for item in options.tolerations],
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
        "terminationGracePeriodSeconds": options.grace_period,
    }
    metadata = draft.metadata()
    # A proxy beside the command would never exit, and so keep the pod from ending.
    metadata["annotations"].setdefault("sidecar.istio.io/inject", "false")
    template = {"metadata": metadata, "spec": _without_empty(spec)}
    apply_overlay(template, defaults or {})
    app_overlay = get_overlay(draft.submission.app, "kubernetes", "V1Pod")
    for overlay in (app_overlay, get_overlay(role, "kubernetes", "V1Pod")):
        if overlay:
            apply_overlay(template, values.apply(replace(role, metadata=overlay)).metadata)
    template = _with_own_metadata(template, draft, role)
    for each in template["spec"]["containers"]:
        if secret_names(each):  # kubelet would copy any that it printed into the pod's status
            each.pop("terminationMessagePolicy", None)
    if draft.submission.output_dir:
        create_output_dir(template, draft, role, draft.submission.output_dir)
    return template


def _with_own_metadata(template: Json, draft: Draft, role: Role) -> Json:
    """Restore the labels and annotations that a status needs, whatever an overlay did."""
    at = f"role {role.name}: metadata.kubernetes"
    if foreign := template.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise InvalidAppError(at, f"a pod has metadata and spec, not {min(foreign)!r}")
    try:
        metadata, spec = template.setdefault("metadata", {}), template["spec"]
        names, own = [container["name"] for container in spec["containers"]], short_name(role.name)
        stored = {schema.ROLE: role.name, schema.CONTAINER: own if own in names else names[0]}
        metadata.setdefault("labels", {}).update(draft.run_labels)
        metadata.setdefault("annotations", {}).update(stored)
    except (LookupError, TypeError, AttributeError):
        message = (
            "a pod needs containers with names, and mappings as its spec, metadata, labels and "
            "annotations; a key with no value erases the field"
        )
        raise InvalidAppError(at, message) from None
    if spec.get("restartPolicy") != "Never":
        raise InvalidAppError(at, "may not change restartPolicy; set max_retries")
    return {"metadata": metadata, "spec": spec}


def _literal(text: str, values: macros.Values) -> str:
    """Kubernetes expands `$(NAME)` and halves `$$`, so every `$` but a macro's is doubled."""
    check_utf8(text)
    return re.sub(r"\$\{\w+\}|\$", lambda found: _filled(found[0], values), text)


def _filled(text: str, values: macros.Values) -> str:
    filled = values.substitute(text)
    return f"${text}" if filled == text else filled


def _env(draft: Draft, role: Role, identity: PodIdentity, values: macros.Values) -> list[Json]:
    options, secrets = draft.options, secret_variables(draft.submission, role.name)
    # Ours come first: a value can refer only to variables before it.
    own = replica_env(**vars(identity))
    env: list[Json] = []
    for name, text in {**own, "PYTHONUNBUFFERED": "1", **role.env, **own}.items():
        if name in options.secret_env or name in secrets:
            continue
        if text.startswith(_FIELD_PATH):
            source = {"fieldRef": {"fieldPath": text.removeprefix(_FIELD_PATH)}}
            env.append({"name": name, "valueFrom": source})
        else:
            env.append({"name": name, "value": _literal(text, values)})
    for name, reference in (options.secret_env | secrets).items():
        secret, _, key = reference.partition("/")
        if not (secret and key):
            message = f"option secret_env: expected {name}:SECRET/KEY, not {name}:{reference}"
            raise InvalidOptionError("secret_env", message)
        env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    return env


def _resources(resource: Resource, options: ClusterOptions) -> Json:
    devices = dict(resource.devices)
    if resource.gpu > 0:
        devices["nvidia.com/gpu"] = resource.gpu
    if options.efa_device_count is not None:
        devices[_EFA] = options.efa_device_count
    limits = {name: str(count) for name, count in devices.items() if count}
    requests = dict(limits)
    for name, amount, reserve, unit in (
        ("cpu", resource.cpu * 1000, options.reserved_millicpu, "m"),
        ("memory", resource.memMB, options.reserved_memmb, "M"),
    ):
        if amount > 0:
            limits[name] = f"{amount}{unit}"
            requests[name] = f"{amount - min(reserve, amount // 2)}{unit}"
    return _without_empty({"limits": limits, "requests": requests})


def _ports(role: Role) -> list[Json]:
    ports = []
    for name, port in role.port_map.items():
        if port:
            label = short_name(name if re.search("[a-z]", name[:8]) else f"port-{name}", 15)
            ports.append({"name": label, "containerPort": port})
    return ports


def _volumes(role: Role) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = []
    mounts: list[Json] = []
    if all(mount.dst_path.rstrip("/") != "/dev/shm" for mount in role.mounts):
        # The runtime's 64 MB are too few for data loaders and NCCL.
        volumes.append({"name": "dshm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "dshm", "mountPath": "/dev/shm"})
    claims: dict[str, str] = {}
    for index, mount in enumerate(role.mounts):
        name = f"mount-{index}"
        if not isinstance(mount, VolumeMount):
            if not mount.src_path.startswith("/"):
                problem = f"{mount.src_path!r} must be an absolute path on the node"
                raise InvalidAppError(f"role {role.name}: mounts[{index}]", problem)
            volumes.append({"name": name, "hostPath": {"path": mount.src_path}})
        elif claims.setdefault(mount.src, name) == name:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": mount.src}})
        else:
            name = claims[mount.src]  # a pod that names one claim twice never starts
        if isinstance(mount, BindMount | VolumeMount):
            read_only = mount.read_only
        else:
            read_only = not set(mount.permissions) & set("wm")
        mounts.append({"name": name, "mountPath": mount.dst_path, "readOnly": read_only})
    return volumes, mounts


def _toleration(item: str | dict[str, Any]) -> Json:
    if isinstance(item, dict):
        return dict(item)
    if not (taint := _TAINT.fullmatch(item)):
        message = (
            "option tolerations: expected KEY[=VALUE][:EFFECT], the effect being NoSchedule, "
            f"PreferNoSchedule or NoExecute, not {item!r}"
        )
        raise InvalidOptionError("tolerations", message)
    key, value, effect = taint.groups()
    operator = "Exists" if value is None else "Equal"
    return _without_empty({"key": key, "operator": operator, "value": value, "effect": effect})


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
