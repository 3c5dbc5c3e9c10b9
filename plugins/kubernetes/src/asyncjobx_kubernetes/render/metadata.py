"""Labels, annotations and the headless Service, which all kinds of app have."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from asyncjobx import InvalidOptionError, Role
from asyncjobx.plugins import JobRecord, Submission, short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import ClusterOptions
from asyncjobx_kubernetes.schema import Json

_MAX_DEFINITION = 128 * 1024  # half of what an object's annotations may hold


@dataclass(frozen=True)
class Draft:
    """A submission, with the names and labels that its rendered objects share."""

    submission: Submission[Any]
    scheduler: str
    namespace: str

    @property
    def roles(self) -> list[Role]:
        return self.submission.app.roles

    @property
    def replicas(self) -> int:
        return sum(role.num_replicas for role in self.roles)

    @property
    def retried(self) -> list[Role]:
        return [role for role in self.roles if role.max_retries]

    @property
    def options(self) -> ClusterOptions:
        options: ClusterOptions = self.submission.options
        return options

    @property
    def subdomain(self) -> str:
        return schema.service_name(self.submission.app_id)

    @property
    def selector(self) -> dict[str, str]:
        return {schema.SCHEDULER: self.scheduler, schema.APP_ID: self.submission.app_id}

    @property
    def run_labels(self) -> dict[str, str]:
        """Every object needs them, as each kind is listed with the same selector."""
        labels = {**self.selector, schema.UID: self.submission.uid}
        metadata = JobRecord.of(self.submission).metadata
        if len(metadata) <= schema.MAX_METADATA_LABELS:
            labels |= {schema.METADATA_LABELLED: "true", **schema.metadata_labels(metadata)}
        return labels

    def rank0_host(self, hostname: str) -> str:
        """A lone pod has its bare name in /etc/hosts, and so need not wait for DNS."""
        return hostname if self.replicas == 1 else f"{hostname}.{self.subdomain}"

    def restart_budget(self, controller: str) -> int:
        """The restarts of the whole app, for a controller that does not count them by role."""
        budget = min((role.max_retries for role in self.retried), default=0)
        if len(self.retried) > 1:
            self.submission.warn(
                f"{controller} counts restarts for the whole app, so the roles "
                f"{', '.join(role.name for role in self.retried)} share {budget}"
            )
        if budget and self.submission.app.time_limit:
            self.submission.warn(f"{controller} starts time_limit anew with each restart")
        return budget

    def metadata(self, annotations: dict[str, str] | None = None) -> Json:
        """The metadata of any object that belongs to the app."""
        for key in ("labels", "annotations"):
            if any(name.startswith("asyncjobx/") for name in getattr(self.options, key)):
                raise InvalidOptionError(key, f"option {key}: the prefix asyncjobx/ is reserved")
        labels = {
            "app.kubernetes.io/name": short_name(self.submission.app.name),
            "app.kubernetes.io/instance": self.submission.app_id,
            "app.kubernetes.io/managed-by": "asyncjobx",
            **self.options.labels,
            **self.run_labels,
        }
        return {"labels": labels, "annotations": self.options.annotations | (annotations or {})}

    def root_metadata(self, name: str, annotations: dict[str, str] | None = None) -> Json:
        """The metadata of a workload that we create ourselves, and that a status is read from."""
        record = JobRecord.of(self.submission)
        summary = {
            "format": schema.FORMAT,
            "name": record.name,
            "metadata": record.metadata,
            "roles": list(record.roles.items()),
        }
        stored = {schema.SUMMARY: _json(summary), schema.FINGERPRINT: self.submission.fingerprint}
        if self.submission.output_dir:
            stored[schema.OUTPUT_DIR] = self.submission.output_dir
        metadata = self.metadata(stored | (annotations or {}))
        if self.options.kueue_queue:
            metadata["labels"][schema.KUEUE_QUEUE] = self.options.kueue_queue
        return {"name": name, "namespace": self.namespace, **metadata}

    def service(self, api_version: str) -> Json:
        stored = {schema.FINGERPRINT: self.submission.fingerprint, schema.KIND: api_version}
        if len(definition := _json(self.submission.definition)) <= _MAX_DEFINITION:
            stored[schema.DEFINITION] = definition
        metadata = {"name": self.subdomain, "namespace": self.namespace, **self.metadata(stored)}
        spec = {"clusterIP": "None", "selector": self.selector, "publishNotReadyAddresses": True}
        return schema.SERVICE.new(metadata, spec=spec)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
