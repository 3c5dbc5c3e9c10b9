"""What a scheduler stores with a job, so that a reader without the home can tell what it is."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import InvalidAppError, UnsupportedError
from asyncjobx.model.serial import app_from_dict
from asyncjobx.plugins.contracts.scheduler import Submission

T = TypeVar("T")

_FORMAT = 1  # Later formats may only add keys: a job's readers can be older than its submitter.
_MAX_REPLICAS = 10_000


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """For a backend that keeps one piece of text with a job, such as a variable."""

    fingerprint: str = ""
    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    """The app's metadata that is text."""
    roles: dict[str, int] = field(default_factory=dict)
    """The number of replicas of each role, in order."""
    uid: str | None = None
    output_dir: str | None = None
    _definition: object = field(default=None, repr=False)

    @staticmethod
    def encode(submission: Submission[Any], max_length: int) -> str:
        """One line of ASCII. The app's definition is left out if it does not fit."""
        app = submission.app
        record = {
            "format": _FORMAT,
            "fingerprint": submission.fingerprint,
            "name": app.name,
            "metadata": _texts(app.metadata),
            "roles": [{"name": role.name, "replicas": role.num_replicas} for role in app.roles],
            "uid": submission.uid,
            **({"output_dir": submission.output_dir} if submission.output_dir else {}),
        }
        for data in ({**record, "definition": submission.definition}, record):
            if len(encoded := json.dumps(data, separators=(",", ":"))) <= max_length:
                return encoded
        raise UnsupportedError(
            f"the app's name and metadata take {len(encoded):,} characters, "
            f"and the job has room for {max(max_length, 0):,} beside its command and environment"
        )

    @classmethod
    def decode(cls, encoded: str) -> JobRecord:
        """Takes any text. What cannot be read is left empty."""
        try:
            data = json.loads(encoded)
        except (ValueError, RecursionError):
            return cls()
        listed: list[object] = _get(data, "roles", [])
        counts = {_get(role, "name", ""): _get(role, "replicas", 0) for role in listed}
        roles = {name: count for name, count in counts.items() if count > 0}
        return cls(
            fingerprint=_get(data, "fingerprint", ""),
            name=_get(data, "name", ""),
            metadata=_texts(_get(data, "metadata", {})),
            roles=roles if sum(roles.values()) <= _MAX_REPLICAS else {},
            uid=_get(data, "uid", "") or None,
            output_dir=_get(data, "output_dir", "") or None,
            _definition=_get(data, "definition", {}) or None,
        )

    def replicas(self) -> list[tuple[str, int]]:
        """Every replica's role and id, in order."""
        return [(role, id) for role, count in self.roles.items() for id in range(count)]

    def app(self) -> AppDef | None:
        """What `Scheduler.describe` returns."""
        try:
            return app_from_dict(self._definition)
        except InvalidAppError:
            return None


def _get(data: object, key: str, default: T) -> T:
    value = data.get(key) if isinstance(data, dict) else None
    return value if isinstance(value, type(default)) and not isinstance(value, bool) else default


def _texts(metadata: dict[str, Any]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if isinstance(value, str)}
