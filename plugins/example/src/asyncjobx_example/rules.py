"""A site's rules: which images and how much an app may use, and the labels that it always gets."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from types import GenericAlias
from typing import Any, get_origin, get_type_hints

from asyncjobx import AppDef, Resource
from asyncjobx.plugins import AdmissionRequest


@dataclass(frozen=True)
class Rules:
    images: list[str] = field(default_factory=list)
    """Globs. If there are any, a role's image must match one."""
    max_gpus: int | None = None
    max_time_limit: int | float | None = None
    """In seconds. An app that has no time limit gets this one."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Set on every app."""
    schedulers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options by scheduler, which beat the caller's. A table is merged with the caller's."""
    allow_edited_plans: bool = False
    """Lets through overlays, edited plans and a batch system's own flags."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Rules).items():
            plain = get_origin(kind) if isinstance(kind, GenericAlias) else kind
            if not isinstance(value := getattr(self, name), plain):
                raise TypeError(f"{name} cannot be {value!r}")

    @classmethod
    def read(cls, path: str) -> Rules:
        try:
            return cls(**tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def asyncjobx_admit(self, request: AdmissionRequest) -> None:
        forced = self.schedulers.get(request.scheduler, {})
        for key in sorted(self._unchecked_options() - forced.keys()):
            if request.cfg.get(key):
                raise PermissionError(f"the option {key} could undo this site's limits")
        self._check(request.app)
        request.app.time_limit = request.app.time_limit or self.max_time_limit
        request.app.metadata.update(self.metadata)
        for key, value in forced.items():
            is_table = isinstance(value, dict)
            request.cfg[key] = {**request.cfg.get(key, {}), **value} if is_table else value

    def _unchecked_options(self) -> set[str]:
        """Options of Slurm and LSF that replace what the app asks for."""
        if self.allow_edited_plans or (self.max_gpus is None and not self.max_time_limit):
            return set()
        return {"sbatch_flags", "bsub_flags", *(["time"] if self.max_time_limit else [])}

    def _check(self, app: AppDef) -> None:
        for image in (role.image for role in app.roles if role.image and self.images):
            if not any(fnmatchcase(image, pattern) for pattern in self.images):
                raise PermissionError(f"the image {image} is not one of {', '.join(self.images)}")
        gpus = sum(r.num_replicas * _gpus(r.resource) for r in app.roles if r.resource)
        if self.max_gpus is not None and gpus > self.max_gpus:
            raise PermissionError(f"the app asks for {gpus} GPUs, and may have {self.max_gpus}")
        if self.max_time_limit and (app.time_limit or 0) > self.max_time_limit:
            raise PermissionError(f"the time limit may be at most {self.max_time_limit:g} seconds")


def _gpus(resource: Resource) -> int:
    """A role may also ask for them as devices, such as `nvidia.com/gpu`."""
    devices = sum(count for name, count in resource.devices.items() if "gpu" in name.lower())
    return max(resource.gpu, 0) + devices
