"""Which apps a listing keeps, and the options that must not be mistaken for a filter."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from asyncjobx.model.errors import InvalidOptionError, UsageError
from asyncjobx.model.options import Option
from asyncjobx.model.status import AppState, AppStatus, is_terminal, parse_states

# Options that read as a selector. They are known by name, so that the rule covers every plugin.
_LABEL_OPTIONS = frozenset({"labels", "annotations", "tags", "metadata"})
USE_METADATA = "To select apps, use metadata= (--metadata K=V on the command line)"


class Filter:
    """The conditions of `Runner.list`. An app must meet all of them."""

    def __init__(
        self,
        *,
        state: AppState | str | Iterable[AppState | str] | None = None,
        name: str | None = None,
        since: datetime | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.metadata = _checked(metadata)
        self._states = None if state is None else parse_states(state)
        self._name = name
        self._since = checked_since(since)

    @property
    def keeps_ended(self) -> bool:
        return self._states is None or any(map(is_terminal, self._states))

    @property
    def keeps_all(self) -> bool:
        return not (self.metadata or self._since) and self._states is None and self._name is None

    def keeps(self, status: AppStatus) -> bool:
        has_metadata = self.metadata.items() <= status.metadata.items()
        return has_metadata and self._keeps_but_for_metadata(status)

    def cannot_tell(self, status: AppStatus) -> bool:
        """Whether the app might match, if its metadata could be read."""
        return bool(self.metadata) and is_unread(status) and self._keeps_but_for_metadata(status)

    def _keeps_but_for_metadata(self, status: AppStatus) -> bool:
        name, since = self._name, self._since
        return (
            (self._states is None or status.state in self._states)
            and (name in (None, status.name) or fnmatchcase(status.name, str(name)))
            and not (since and status.submit_time and status.submit_time < since)
        )


def is_unread(status: AppStatus) -> bool:
    """Every app has a name, stored with its metadata, so a status with neither has read none."""
    return not (status.name or status.metadata)


def text_metadata(metadata: object) -> dict[str, str]:
    """The part of an app's metadata that statuses carry. The rest is overlays."""
    items = metadata.items() if isinstance(metadata, Mapping) else ()
    return {key: value for key, value in items if isinstance(value, str)}


def submit_only_options(
    given: Iterable[Option], options: object, locate: Callable[[Any], str]
) -> list[str]:
    """The keys of those options that do not change which apps a scheduler lists. May block."""

    def is_in_location(spec: Option) -> bool:
        value, changed = getattr(options, spec.field), copy.copy(options)
        object.__setattr__(changed, spec.field, f"{value}x" if isinstance(value, str) else None)
        try:
            return locate(changed) != locate(options)
        except Exception:  # `locate` has read the option, and refused our value
            return True

    return [spec.key for spec in given if not spec.connection and not is_in_location(spec)]


def refuse_label_options(scheduler: str, submit_only: Iterable[str]) -> None:
    for key in submit_only:
        if key.lower() in _LABEL_OPTIONS:
            problem = f"option {key} only applies to a submit: {scheduler} does not list by it"
            raise InvalidOptionError(key, f"{problem}. {USE_METADATA}")


def checked_since(since: object) -> datetime | None:
    if since is not None and not isinstance(since, datetime):
        raise UsageError(f"since: expected a datetime, not {since!r}")
    return since and since.astimezone()


def _checked(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise UsageError(f"metadata: expected a mapping of text to text, not {metadata!r}")
    for key, value in metadata.items():
        # A tenant that is None by mistake must not match the apps that have no tenant.
        if not (isinstance(key, str) and isinstance(value, str)):
            raise UsageError(f"metadata: only text can be matched, not {key!r}: {value!r}")
    return dict(metadata)
