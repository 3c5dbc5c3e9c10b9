"""The schema of `hydra.launcher`. Every Hydra app imports it, so it has to stay cheap."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class LauncherOptions:
    """docs/hydra.md describes each option."""

    _target_: str = "hydra_plugins.asyncjobx_launcher.AsyncJobXLauncher"

    # For the whole sweep.
    scheduler: str | None = None
    cfg: dict[str, Any] = field(default_factory=dict)
    workspace: str | None = None
    limit: int | None = None
    resume: bool | None = None

    # For each trial.
    resource: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    memMB: int | None = None
    time_limit: float | None = None
    retries: int = 0
    image: str | None = None
    mounts: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)


SWEEP_OPTIONS = ("scheduler", "cfg", "workspace", "limit", "resume")
