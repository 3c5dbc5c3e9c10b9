"""Reads an app's overlay files, and warns of overlays that its scheduler ignores."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from asyncjobx.model.app import AppDef, Role
from asyncjobx.model.errors import InvalidAppError
from asyncjobx.model.overlays import MARKER, kinds_asked
from asyncjobx.plugins.contracts.scheduler import Submission


async def read_overlay_files(app: AppDef, namespace: str) -> None:
    for at, owner in _owners(app).items():
        if isinstance(source := owner.metadata.get(namespace), str):
            from asyncjobx.config.documents import load_document

            owner.metadata[namespace] = await asyncio.to_thread(load_document, source)
            if not isinstance(owner.metadata[namespace], dict):
                raise InvalidAppError(f"{at}metadata.{namespace}", f"{source} holds no mapping")


@contextlib.contextmanager
def warning_of_unread(submission: Submission[Any], namespace: str | None) -> Iterator[None]:
    """Around a scheduler's `plan`: finds overlays that are misspelt or on the wrong owner."""
    if not namespace:
        yield
        return
    asked: set[tuple[bool, str, str]] = set()
    token = kinds_asked.set(asked)
    try:
        yield
    finally:
        kinds_asked.reset(token)
    for at, owner in _owners(submission.app).items():
        if not isinstance(stored := owner.metadata.get(namespace), dict):
            continue
        read = {kind for *place, kind in asked if place == [isinstance(owner, Role), namespace]}
        names_kinds = MARKER in stored or not read or read & stored.keys()  # else it is flat
        for kind in sorted(stored.keys() - read - {MARKER}) if names_kinds else ():
            taken = ", ".join(sorted(read)) or "none"
            submission.warn(f"{at}metadata.{namespace}.{kind} is ignored; overlays there: {taken}")


def _owners(app: AppDef) -> dict[str, AppDef | Role]:
    return {"": app, **{f"roles[{index}].": role for index, role in enumerate(app.roles)}}
