"""The counter: a Job of one small pod, for an app with no other place to count continuations.

See `shell/continuations.sh`. It is no part of the app's status, and the app's first Job owns it.
"""

from __future__ import annotations

import math

from asyncjobx.plugins import dict_at, short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import KubernetesOptions
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.parts import (
    WORK_FOLDER,
    annotation_field,
    busybox_container,
    copied,
    main_container,
    on_disruption,
    on_exit,
)
from asyncjobx_kubernetes.render.supervision import continues_by_failing, port
from asyncjobx_kubernetes.schema import Json
from asyncjobx_kubernetes.shell import script

_NAME = "asyncjobx-counter"
_COUNTER = script("counter")
_PATIENCE = 7 * 24 * 3600  # seconds for which an app may be queued, before its counter gives up
_RESOURCES = {"cpu": "50m", "memory": "32M"}
# What it takes for a pod to be admitted, scheduled and pulled wherever the app's own pods are.
_INHERITED = (
    "serviceAccountName",
    "priorityClassName",
    "nodeSelector",
    "tolerations",
    "imagePullSecrets",
    "securityContext",
)


def counter_host(draft: Draft, options: KubernetesOptions) -> str:
    """Empty if the app gets no counter."""
    checkpoint = draft.submission.app.checkpoint
    if not (checkpoint and checkpoint.max_continuations) or continues_by_failing(draft):
        return ""
    # Only the leader can tell whether the output folder is writable. A gang pulls the helper
    # anyway, so it gets a counter in any case, and dismisses one that it does not need.
    if draft.submission.output_dir and draft.replicas == 1:
        return ""
    if not options.helper_image:
        draft.submission.warn(
            "with neither output_root nor helper_image, an interruption uses up a continuation"
        )
        return ""
    return f"{_job_name(draft)}-0.{draft.subdomain}"


def counter_job(draft: Draft, options: KubernetesOptions, first_job: Json) -> Json:
    model = first_job["spec"]["template"]["spec"]
    settings = {
        "uid": draft.submission.uid,
        "port": port(draft),
        "patience": math.ceil(draft.submission.app.time_limit or 0) + _PATIENCE,
        "exit_retry": schema.EXIT_RETRY,
        "exit_restart": schema.EXIT_RESTART,
    }
    container = busybox_container(model, main_container(first_job["spec"]), options.helper_image)
    dict_at(container, "securityContext").pop("privileged", None)
    container |= {
        "name": _NAME,
        "command": ["/bin/busybox", "sh", "-c", _COUNTER.replace("$", "$$")],
        "env": [
            *({"name": name, "value": str(value)} for name, value in settings.items()),
            {"name": "failures", "valueFrom": annotation_field(schema.JOB_ATTEMPT)},
        ],
        "resources": {"requests": dict(_RESOURCES), "limits": dict(_RESOURCES)},
        "volumeMounts": [{"name": "asyncjobx", "mountPath": WORK_FOLDER}],
    }
    pod = copied(model, *_INHERITED) | {
        "subdomain": draft.subdomain,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "asyncjobx", "emptyDir": {}}],
    }
    rules = [
        on_exit("Count", _NAME, "In", schema.EXIT_RETRY),
        on_disruption("Ignore"),
        on_exit("Ignore", _NAME, "NotIn", 0),
    ]
    template = _metadata(draft, {schema.ROLE: _NAME, "sidecar.istio.io/inject": "false"})
    spec = {
        "completionMode": "Indexed",
        "completions": 1,
        "backoffLimit": schema.INT32_MAX,
        "backoffLimitPerIndex": schema.INT32_MAX,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": template, "spec": pod},
    }
    metadata = _metadata(draft, {schema.FINGERPRINT: draft.submission.fingerprint})
    named = {"name": _job_name(draft), "namespace": draft.namespace, **metadata}
    return schema.JOB.new(named, spec=spec)


def _metadata(draft: Draft, annotations: dict[str, str]) -> Json:
    metadata = draft.metadata(annotations)
    metadata["labels"][schema.COUNTER] = "true"
    return metadata


def _job_name(draft: Draft) -> str:
    # No role's name has a slash, so the hash that `short_name` adds differs from any role's.
    return short_name(f"{draft.submission.app_id}/counter", 63 - len("-0"))
