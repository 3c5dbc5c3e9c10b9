"""The guard: a container beside an unsupervised program, which fails a pod that is stopped early.

Otherwise a program that exits 0 on SIGTERM would make its Job succeed. It also marks the start of
the program's log (`rotations.py`).
"""

from __future__ import annotations

from asyncjobx import Role
from asyncjobx.plugins import int_at, list_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.parts import (
    WORK_FOLDER,
    busybox_container,
    copied,
    main_container,
    on_disruption,
    on_exit,
)
from asyncjobx_kubernetes.schema import Json
from asyncjobx_kubernetes.shell import script

_DEADLINE_SLACK = 10  # seconds by which a guard may misjudge the age of its pod
_GUARD = script("guard")


def add_guard(spec: Json, draft: Draft, role: Role) -> None:
    """For a lone replica, whose Job then restarts it when it is interrupted."""
    app, pod, main = draft.submission.app, spec["template"]["spec"], main_container(spec)
    guard = add_guard_container(spec)
    on_interruption = "Count" if app.max_interruptions else "FailJob"
    rules = [
        on_disruption(on_interruption),
        on_exit(on_interruption, schema.GUARD, "In", schema.EXIT_INTERRUPTED),
    ]
    if deadline := int_at(pod, "activeDeadlineSeconds"):
        pod["volumes"] = [*list_at(pod, "volumes"), {"name": "asyncjobx", "emptyDir": {}}]
        guard["volumeMounts"] = [{"name": "asyncjobx", "mountPath": WORK_FOLDER, "readOnly": True}]
        guard["command"].append(str(max(0, deadline - _DEADLINE_SLACK)))
        rules.append(on_exit("FailJob", schema.GUARD, "In", schema.EXIT_END))
    rules.append(on_exit("Count" if role.max_retries else "FailJob", main["name"], "NotIn", 0))
    rules.append(on_exit("FailJob", schema.GUARD if role.max_retries else None, "NotIn", 0))
    budget = min(role.max_retries or app.max_interruptions, schema.INT32_MAX)
    spec.update(podFailurePolicy={"rules": rules}, backoffLimit=budget, backoffLimitPerIndex=budget)


def add_guard_container(spec: Json, helper_image: str = "") -> Json:
    """Without a helper, it runs the role's own image."""
    pod, main = spec["template"]["spec"], main_container(spec)
    if not pod.get("hostPID"):
        pod["shareProcessNamespace"] = True
    if helper_image:
        guard, shell = busybox_container(pod, main, helper_image), ["/bin/busybox", "sh"]
        text = 'sleep() { /bin/busybox sleep "$1"; }\n' + _GUARD
    else:
        guard = copied(main, "image", "imagePullPolicy", "securityContext")
        shell, text = ["/bin/sh"], _GUARD
    nothing = {"cpu": "0", "memory": "0"}  # a quota wants these stated
    guard |= {
        "name": schema.GUARD,
        "command": [*shell, "-c", text.replace("$", "$$"), "guard", main["name"]],
        "env": [{"name": "pod_uid", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "resources": {"requests": nothing, "limits": dict(nothing)},
    }
    pod["containers"].append(guard)  # kubelet starts containers in order
    spec["template"]["metadata"]["annotations"].setdefault(schema.DEFAULT_CONTAINER, main["name"])
    return guard
