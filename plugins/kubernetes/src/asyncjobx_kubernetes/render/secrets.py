"""The Secret of a run. Pods refer to it, and it is not part of a plan's request."""

from __future__ import annotations

import base64
import re
from typing import Any

from asyncjobx import InvalidAppError
from asyncjobx.plugins import Submission, dict_at, list_at, short_name, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.schema import Json

_KEY = re.compile(r"[A-Za-z0-9_-]{1,128}")


def secret_variables(submission: Submission[Any], role: str) -> dict[str, str]:
    """`SECRET/KEY` for each of the role's secrets, as in the option `secret_env`."""
    secret = schema.run_name(submission.app_id, submission.uid)
    return {name: f"{secret}/{_key(role, name)}" for name in submission.secrets.get(role, ())}


def secret_names(container: Json) -> list[str]:
    """Its variables that come from Secrets. `*` stands for all the keys of one."""
    names = [
        text_at(variable, "name")
        for variable in list_at(container, "env")
        if dict_at(variable, "valueFrom", "secretKeyRef")
    ]
    return names + ["*" for each in list_at(container, "envFrom") if dict_at(each, "secretRef")]


def secret_data(submission: Submission[Any]) -> dict[str, str]:
    data = {}
    for role, values in submission.secret_values.items():
        for name, value in values.items():
            if value.encode(errors="replace").decode() != value:
                problem = "the secret is not UTF-8, which Kubernetes cannot pass on"
                raise InvalidAppError(f"{role}.env.{name}", problem)
            data[_key(role, name)] = base64.b64encode(value.encode()).decode()
    return data


def _key(role: str, name: str) -> str:
    return f"{short_name(role)}.{name if _KEY.fullmatch(name) else short_name(name)}"
