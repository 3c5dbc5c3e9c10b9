"""Pieces of a Job's spec that the guard, the supervisor and the counter share."""

from __future__ import annotations

import copy

from asyncjobx.plugins import dict_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.schema import Json

WORK_FOLDER = "/.asyncjobx"  # the scripts name it too
_NOBODY = 65534


def busybox_container(pod: Json, main: Json, image: str) -> Json:
    """A container of the helper image, with the main container's resources and user."""
    helper = copied(main, "resources", "securityContext") | {"image": image}
    user = dict_at(pod, "securityContext") | dict_at(main, "securityContext")
    if user.get("runAsNonRoot") and "runAsUser" not in user:  # busybox's own user is root
        helper["securityContext"] = dict_at(helper, "securityContext") | {"runAsUser": _NOBODY}
    return helper


def main_container(spec: Json) -> Json:
    """The one that runs the role's command."""
    name = spec["template"]["metadata"]["annotations"][schema.CONTAINER]
    containers: list[Json] = spec["template"]["spec"]["containers"]
    return next(each for each in containers if each["name"] == name)


def copied(container: Json, *keys: str) -> Json:
    return {key: copy.deepcopy(container[key]) for key in keys if key in container}


def annotation_field(key: str) -> Json:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def on_disruption(action: str) -> Json:
    """A rule of a `podFailurePolicy`, as is `on_exit`. The first rule that matches counts."""
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def on_exit(action: str, container: str | None, operator: str, code: int) -> Json:
    named = {"containerName": container} if container else {}
    return {"action": action, "onExitCodes": {**named, "operator": operator, "values": [code]}}
