"""Gives a plan that is scheduled again a new uid, keeping the caller's edits to its request."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from asyncjobx.model.app import Input
from asyncjobx.plugins.contracts.scheduler import Submission, new_uid


def renewed(submission: Submission[Any], request: Any) -> tuple[Submission[Any], Any]:
    """Copies of both. A uid is random, so wherever its text occurs it is the uid."""
    old, new = submission.uid, new_uid()

    def renew(value: Any) -> Any:
        if isinstance(value, Input):  # the caller's data
            return value
        if isinstance(value, str):
            return type(value)(value.replace(old, new)) if old in value else value
        if isinstance(value, bytes):
            return value.replace(old.encode(), new.encode())
        if type(value) is dict:
            return {renew(key): renew(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(renew, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(renew, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, renew(getattr(value, field.name)))
        return value

    return dataclasses.replace(renew(submission), id_is_new=False), renew(request)
