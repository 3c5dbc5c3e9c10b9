"""What users can set."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from asyncjobx import InvalidOptionError
from asyncjobx.plugins import option


@dataclass(frozen=True)
class ClusterOptions:
    """What both schedulers take."""

    namespace: str | None = option(
        None, help="The namespace. By default the context's, or else `default`."
    )
    context: str | None = option(
        None, help="The kubeconfig context. By default the current one.", connection=True
    )
    kubeconfig: str | None = option(
        None,
        help="The kubeconfig file. By default $KUBECONFIG or ~/.kube/config, "
        "or else the service account of the pod that asyncjobx runs in.",
        connection=True,
    )
    cluster_url: str | None = option(
        None,
        help="The API server's URL as handles name it, if this machine reaches it under another, "
        "as a pod does. Nothing is sent to it.",
        connection=True,
    )
    service_account: str | None = option(None, help="The pods' service account.")
    priority_class: str | None = option(
        None, help="The pods' PriorityClass.", aliases=("priority_class_name",)
    )
    kueue_queue: str | None = option(None, help="The Kueue LocalQueue that admits the app.")
    node_selector: dict[str, str] = option({}, help="Labels that a node must have.")
    tolerations: list[str | dict[str, Any]] = option(
        [], help="Taints to tolerate, each KEY[=VALUE][:EFFECT] or a toleration as a mapping."
    )
    labels: dict[str, str] = option({}, help="Labels for every object and pod.")
    annotations: dict[str, str] = option({}, help="Annotations for every object and pod.")
    image_pull_secrets: list[str] = option(
        [], help="Secrets to pull images with.", aliases=("image_secret",)
    )
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = option(
        None, help="When nodes pull the image."
    )
    env_from_secrets: list[str] = option([], help="Secrets whose keys all become variables.")
    secret_env: dict[str, str] = option({}, help="Variables from Secrets, as NAME:SECRET/KEY.")
    grace_period: int | None = option(
        None, help="Seconds from SIGTERM to SIGKILL. The cluster's default is 30."
    )
    reserved_millicpu: int = option(
        100, help="Taken off the CPU request to leave room for the node's daemons; at most half."
    )
    reserved_memmb: int = option(1024, help="Likewise for the memory request, in MB.")
    efa_device_count: int | None = option(
        None, help="EFA devices per pod, in place of the resource's; 0 removes them."
    )
    validate_spec: bool = option(
        True,
        help="Have the server refuse unknown fields, and try out the Jobs that an AppWrapper "
        "holds. This happens at submit: a dry run asks no server.",
    )
    output_mkdir: bool = option(
        False,
        help="Create the output folder with the image's own `mkdir`, as the container's user. "
        "By default kubelet creates it, as root.",
    )

    def __post_init__(self) -> None:
        for key in ("grace_period", "reserved_millicpu", "reserved_memmb", "efa_device_count"):
            if (value := getattr(self, key)) is not None and value < 0:
                raise InvalidOptionError(key, f"option {key}: must be 0 or more, not {value}")


@dataclass(frozen=True)
class KubernetesOptions(ClusterOptions):
    queue: str | None = option(None, help="A Volcano queue. With it, the app is a Volcano job.")
    jobset: bool = option(
        False, help="Run the app as a JobSet, whose roles fail and restart together."
    )
    helper_image: str = option(
        "docker.io/library/busybox:1.37.0-musl",
        help="An image with a static /bin/busybox, which plain Jobs of several replicas copy in "
        "to stop and restart together, as does one replica to keep its log in an output folder. "
        "It also guards the pods of a JobSet.",
    )
    always_use_helper: bool = option(
        False, help="Use `helper_image` for one replica too, as for an image without /bin/sh."
    )
    gang_timeout: int = option(
        3600,
        help="Seconds for which the replicas of plain Jobs wait for one that is missing, "
        "before the app fails.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gang_timeout < 1:
            message = f"option gang_timeout: must be 1 or more, not {self.gang_timeout}"
            raise InvalidOptionError("gang_timeout", message)
        for key in ("jobset", "kueue_queue"):
            if self.queue and getattr(self, key):
                message = f"option {key} does not go with queue, which makes a Volcano job"
                raise InvalidOptionError(key, message)


@dataclass(frozen=True)
class McadOptions(ClusterOptions):
    api_version: Literal["v1beta1", "v1beta2"] = option(
        "v1beta1", help="The AppWrapper to write: MCAD's v1beta1, or v1beta2, which Kueue admits."
    )
    priority: int | None = option(None, help="The place in MCAD's queue; higher first (v1beta1).")
    coscheduler_name: str | None = option(
        None, help="A co-scheduler, which starts each role's pods together as a PodGroup."
    )
    network: str | None = option(None, help="Further pod networks, for Multus.")
