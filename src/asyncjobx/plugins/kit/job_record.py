"""What a scheduler stores with a job, so that a reader without the home can tell what it is."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import InvalidAppError, UnsupportedError
from asyncjobx.model.serial import app_from_dict
from asyncjobx.model.status import AppState, AppStatus, ReplicaStatus, RoleStatus
from asyncjobx.plugins.contracts.scheduler import Submission
from asyncjobx.plugins.kit.replies import dict_at, int_at, list_at, parse_json, text_at

_FORMAT = 1  # Later formats may only add keys: a job's readers can be older than its submitter.
_MAX_REPLICAS = 10_000


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """An app's identity, as it is stored with its job.

    Where the backend keeps one piece of text, such as a variable, use `encode` and `decode`. For
    a layout of your own, write the fields of `of(submission)`, and read them with `from_dict`.
    """

    fingerprint: str = ""
    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    """The app's metadata that is text."""
    roles: dict[str, int] = field(default_factory=dict)
    """The number of replicas of each role, in order."""
    uid: str | None = None
    output_dir: str | None = None
    definition: dict[str, Any] | None = field(default=None, repr=False)
    """The app as JSON, if there was room for it."""

    @classmethod
    def of(cls, submission: Submission[Any]) -> JobRecord:
        """The record to store with this submission's job."""
        app = submission.app
        return cls(
            fingerprint=submission.fingerprint,
            name=app.name,
            metadata=_texts(app.metadata),
            roles={role.name: role.num_replicas for role in app.roles},
            uid=submission.uid,
            output_dir=submission.output_dir,
            definition=submission.definition,
        )

    @classmethod
    def from_dict(cls, data: object, **elsewhere: object) -> JobRecord:
        """Read a record from any JSON value. What cannot be read is left empty.

        Args:
            data: The fields by name. `roles` is `{NAME: COUNT}`, `[[NAME, COUNT]]` or
                `[{"name": NAME, "replicas": COUNT}]`.
            **elsewhere: The fields that are stored apart, as in `from_dict(data, uid=label)`.
        """
        data = dict_at(data) | elsewhere
        return cls(
            fingerprint=text_at(data, "fingerprint"),
            name=text_at(data, "name"),
            metadata=_texts(dict_at(data, "metadata")),
            roles=_roles(data.get("roles")),
            uid=text_at(data, "uid") or None,
            output_dir=text_at(data, "output_dir") or None,
            definition=dict_at(data, "definition") or None,
        )

    @classmethod
    def encode(cls, submission: Submission[Any], max_length: int) -> str:
        """Return the submission's record as one line of ASCII.

        Args:
            max_length: The room that the backend has. The app's definition is left out if it does
                not fit.

        Raises:
            UnsupportedError: The record is too long even without the definition.
        """
        record = cls.of(submission)
        short = {
            "format": _FORMAT,
            "fingerprint": record.fingerprint,
            "name": record.name,
            "metadata": record.metadata,
            "roles": [{"name": name, "replicas": count} for name, count in record.roles.items()],
            "uid": record.uid,
            **({"output_dir": record.output_dir} if record.output_dir else {}),
        }
        for data in ({**short, "definition": record.definition}, short):
            if len(encoded := json.dumps(data, separators=(",", ":"))) <= max_length:
                return encoded
        raise UnsupportedError(
            f"the app's name and metadata take {len(encoded):,} characters, "
            f"and the job has room for {max(max_length, 0):,} beside its command and environment"
        )

    @classmethod
    def decode(cls, encoded: str) -> JobRecord:
        """Read what `encode` wrote. It never raises: what cannot be read is left empty."""
        return cls.from_dict(parse_json(encoded))

    def replicas(self) -> list[tuple[str, int]]:
        """Every replica's role and id, in order."""
        return [(role, id) for role, count in self.roles.items() for id in range(count)]

    def run_uid(self, identity: str) -> str:
        """The stored uid, or else a hash of `identity`: text that no other job has."""
        return self.uid or hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]

    def status(
        self, state: AppState, replicas: Iterable[ReplicaStatus] = (), **fields: Any
    ) -> AppStatus:
        """Make a status with the record's name, metadata, uid and output folder.

        Args:
            replicas: The replicas of all roles. They are grouped by role.
            **fields: More fields of `AppStatus`. They win over the record's.
        """
        roles: dict[str, RoleStatus] = {}
        for replica in replicas:
            roles.setdefault(replica.role, RoleStatus(replica.role, [])).replicas.append(replica)
        stored = {key: getattr(self, key) for key in ("name", "metadata", "uid", "output_dir")}
        return AppStatus(state, **{**stored, "roles": list(roles.values()), **fields})

    def app(self) -> AppDef | None:
        """Return the app for `Scheduler.describe`, or None without a readable definition."""
        try:
            return app_from_dict(self.definition)
        except InvalidAppError:
            return None


def _roles(stored: object) -> dict[str, int]:
    entries = list_at(stored) or [list(pair) for pair in dict_at(stored).items()]
    roles = {}
    for entry in entries:
        match entry:
            case [str(name), count] | {"name": str(name), "replicas": count}:
                if (int_at(count) or 0) > 0:
                    roles[name] = count
    return roles if sum(roles.values()) <= _MAX_REPLICAS else {}


def _texts(metadata: dict[str, Any]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if isinstance(value, str)}
