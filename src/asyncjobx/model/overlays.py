"""Overlays: partial native requests that are merged into what a scheduler renders."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any

from asyncjobx.model.app import AppDef, Role
from asyncjobx.model.errors import InvalidAppError

MARKER = "__torchx_overlays__"  # TorchX's spelling, so that its apps carry over
_PUT, _JOIN, _DEL = "__put__", "__join__", "__del__"
# While it is set, `get_overlay` notes each (is of a role, namespace, kind) that it is asked for.
kinds_asked: ContextVar[set[tuple[bool, str, str]] | None] = ContextVar("kinds_asked", default=None)


def PUT(key: str) -> str:
    """As a key: replace the field instead of merging into it."""
    return f"{_PUT}:{key}"


def JOIN(key: str, *, on: str) -> str:
    """As a key: update the list's items whose field `on` matches, and append the others."""
    return f"{_JOIN}:{key}:{on}"


def DEL(key: str) -> str:
    """As a key: remove the field."""
    return f"{_DEL}:{key}"


def apply_overlay(base: dict[str, Any], overlay: Mapping[str, Any]) -> None:
    """Merge in place: mappings merge, lists append, and scalars and tuples replace."""
    _apply(base, overlay, "overlay")


def set_overlay(target: AppDef | Role, namespace: str, kind: str, overlay: Any) -> None:
    """Store an edit of the scheduler's request in `target.metadata`, on top of earlier calls.

    Args:
        target: The app or the role that the edit is for.
        namespace: The scheduler's key, such as `kubernetes`.
        kind: The part of the request to edit. Each scheduler's page lists its kinds.
        overlay: A mapping or a dataclass, which is merged as in `apply_overlay`.

    Raises:
        InvalidAppError: The namespace names an overlay file already.
    """
    stored = target.metadata.get(namespace)
    if isinstance(stored, str):
        raise InvalidAppError(f"metadata.{namespace}", "names a file, which cannot be added to")
    merged = get_overlay(target, namespace, kind)
    _compose(merged, _plain(overlay))
    others = stored if isinstance(stored, dict) and MARKER in stored else {}
    target.metadata[namespace] = {**others, MARKER: True, kind: merged}


def get_overlay(
    target: AppDef | Role, namespace: str, kind: str, *, flat_fallback: bool = True
) -> dict[str, Any]:
    """A copy of `metadata[namespace][kind]`, or `{}`.

    With `flat_fallback`, a `metadata[namespace]` that names no kind is the overlay itself. A
    Runner reads overlays that are given as a file name before a scheduler sees them.

    Raises:
        InvalidAppError: What is stored there is not a mapping.
    """
    if (asked := kinds_asked.get()) is not None:
        asked.add((isinstance(target, Role), namespace, kind))
    stored = target.metadata.get(namespace, {})
    if isinstance(stored, dict) and (MARKER in stored or kind in stored or not flat_fallback):
        stored = stored.get(kind, {})
    if not isinstance(stored, dict):
        raise InvalidAppError(f"metadata.{namespace}", f"expected a mapping, not {stored!r}")
    return copy.deepcopy(stored) if stored else {}


def validate_overlay(
    overlay: Mapping[str, Any],
    *,
    blocklist: Collection[str] | None = None,
    forbidden_keys: Collection[str] | None = None,
    overlay_name: str = "overlay",
    suggestion: str = "",
) -> None:
    """Refuse an overlay that touches certain top-level fields.

    Args:
        blocklist: The fields. `forbidden_keys` means the same, and both count.
        overlay_name: Names the overlay in the message.
        suggestion: Ends the message, to say what to do instead.

    Raises:
        InvalidAppError: The overlay sets, joins or deletes one of them.
    """
    refused = {*(blocklist or ()), *(forbidden_keys or ())}
    if found := sorted(refused & {_operation(key)[1] for key in overlay}):
        raise InvalidAppError(overlay_name, f"may not set {', '.join(found)}. {suggestion}".strip())


@dataclasses.dataclass(frozen=True)
class OverlaySpec:
    """One kind of overlay, with the fields that it may not set."""

    namespace: str
    kind: str
    blocklist: Collection[str] = ()

    def set(self, target: AppDef | Role, overlay: Any) -> None:
        """Validate an overlay, and store it as `set_overlay` does."""
        validate_overlay(_plain(overlay), blocklist=self.blocklist, overlay_name=self.kind)
        set_overlay(target, self.namespace, self.kind, overlay)

    def get(self, target: AppDef | Role) -> dict[str, Any]:
        """The stored overlay, validated, or `{}`."""
        overlay = get_overlay(target, self.namespace, self.kind)
        validate_overlay(overlay, blocklist=self.blocklist, overlay_name=self.kind)
        return overlay


def _operation(key: str) -> tuple[str, str, str]:
    """A key's operator, its field, and the field that a JOIN matches on."""
    operator, _, field = str(key).partition(":")
    if operator == _JOIN:
        field, _, on = field.rpartition(":")
        return operator, field, on
    return (operator, field, "") if operator in (_PUT, _DEL) else ("", key, "")


def _apply(base: dict[str, Any], overlay: Mapping[str, Any], parent: str) -> None:
    for key, value in overlay.items():
        operator, field, on = _operation(key)
        path, current = f"{parent}.{field}", base.get(field)
        if operator == _DEL:
            base.pop(field, None)
        elif operator == _JOIN:
            base[field] = _join([] if current is None else current, value, on, path)
        elif operator == _PUT or isinstance(value, tuple) or current is None or value is None:
            base[field] = _resolved(value, path)
        elif isinstance(current, dict) and isinstance(value, Mapping):
            _apply(current, value, path)
        elif isinstance(current, list) and isinstance(value, list):
            current.extend(_resolved(value, path))
        elif isinstance(current, dict | list) or isinstance(value, Mapping | list):
            kinds = f"a {type(value).__name__} into a {type(current).__name__}"
            raise InvalidAppError(path, f"cannot merge {kinds}; PUT({field!r}) replaces it")
        else:
            base[field] = value


def _join(current: Any, items: Any, on: str, path: str) -> list[Any]:
    if not isinstance(current, list) or not isinstance(items, list | tuple):
        raise InvalidAppError(path, "JOIN needs a list on both sides")
    for item in items:
        if not isinstance(item, Mapping) or on not in item:
            raise InvalidAppError(path, f"JOIN needs {on!r} in every item")
        match = next((c for c in current if isinstance(c, dict) and c.get(on) == item[on]), None)
        if match is None:
            current.append(match := {})
        _apply(match, {k if _operation(k)[0] else PUT(k): v for k, v in item.items()}, path)
    return current


def _resolved(value: Any, path: str) -> Any:
    """A copy with no operator left in it, for a place where there is nothing to merge with."""
    if isinstance(value, Mapping):
        fresh: dict[str, Any] = {}
        _apply(fresh, value, path)
        return fresh
    return [_resolved(item, path) for item in value] if isinstance(value, list | tuple) else value


def _compose(earlier: dict[str, Any], later: Mapping[str, Any]) -> None:
    """Make `earlier` do what applying it and then `later` would do."""
    for key, value in later.items():
        operator, field, _ = _operation(key)
        before = [k for k in earlier if _operation(k)[1] == field]
        replaces = operator in (_PUT, _DEL) or (
            not operator and not isinstance(value, Mapping | list)
        )
        if replaces or not before:
            for superseded in before:
                del earlier[superseded]
            earlier[key] = value
        elif before == [key] and isinstance(value, Mapping) and isinstance(earlier[key], dict):
            _compose(earlier[key], value)
        elif before[-1] == key and isinstance(value, list) and isinstance(earlier[key], list):
            earlier[key] += value
        elif all(isinstance(earlier[k], list) and k != PUT(field) for k in before):
            earlier[key] = [*earlier.pop(key, ()), *value]
        else:  # the earlier value does not depend on the base, so the result is known now
            known: dict[str, Any] = {}
            _apply(known, {k: earlier.pop(k) for k in before}, "overlay")
            _apply(known, {key: value}, "overlay")
            earlier[PUT(field)] = known[field]


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
        return {name: _plain(item) for name, item in fields if item is not None}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.value if isinstance(value, enum.Enum) else value
