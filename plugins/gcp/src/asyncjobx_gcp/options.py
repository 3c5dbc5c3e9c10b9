"""The options of `gcp_batch`, and the place that they name."""

from __future__ import annotations

import configparser
import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asyncjobx import InvalidHandleError, InvalidOptionError
from asyncjobx.plugins import option

_PROJECT = r"(?:[a-z0-9.-]+:)?[a-z0-9][a-z0-9-]*"  # older projects begin with a domain
_LOCATION = r"[a-z][a-z0-9-]*"
_ENDPOINT = r"https://[\w.-]+(:\d+)?|http://(localhost|127\.0\.0\.1|\[::1\]):\d+"
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")


@dataclass(frozen=True)
class BatchOptions:
    project: str | None = option(
        None,
        help="The project's id. By default $GOOGLE_CLOUD_PROJECT, the key file's or gcloud's.",
    )
    location: str = option("us-central1", help="The region.")
    machine_type: str | None = option(
        None, help="Such as g2-standard-8. By default Batch chooses, or an A100 machine for GPUs."
    )
    gpu_type: str | None = option(
        None, help="GPUs to attach to a machine that has none built in, such as nvidia-tesla-t4."
    )
    spot: bool = option(False, help="Use Spot VMs, which can be preempted.")
    service_account: str | None = option(
        None, help="The email of the account that the VMs act as, if not Compute Engine's default."
    )
    log_quota: int = option(
        60,
        connection=True,
        help="Calls a minute to Cloud Logging. Lower it to share the project's 60 with others.",
    )
    endpoint_url: str | None = option(
        None, connection=True, help="One gRPC endpoint for Batch and Logging, in place of Google's."
    )

    def __post_init__(self) -> None:
        for key, pattern, expected in (
            ("project", _PROJECT, "a project's id"),
            ("location", _LOCATION, "a region, such as us-central1"),
            # The access token would travel in the clear.
            ("endpoint_url", _ENDPOINT, "https://HOST[:PORT], or http:// on this machine"),
        ):
            if (value := getattr(self, key)) is not None and not re.fullmatch(pattern, value):
                raise InvalidOptionError(key, f"option {key}: expected {expected}, not {value!r}")
        if self.log_quota < 2:
            raise InvalidOptionError("log_quota", "option log_quota: expected at least 2")


class Place(NamedTuple):
    project: str
    """Empty if nothing names one, which is good enough for a dry run."""
    location: str

    @classmethod
    def of(cls, options: BatchOptions) -> Place:
        """May read files."""
        project = options.project or _ambient_project()
        if project and not re.fullmatch(_PROJECT, project):
            message = f"the default project {project!r} is not an id: give the option project"
            raise InvalidOptionError("project", message)
        return cls(project, options.location)

    @classmethod
    def parse(cls, text: str) -> Place:
        if not (parts := re.fullmatch(f"({_PROJECT})?:({_LOCATION})", text)):
            raise InvalidHandleError("a handle looks like gcp_batch://PROJECT:LOCATION/APP_ID")
        return cls(parts[1] or "", parts[2])

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.location}"

    def __str__(self) -> str:
        return f"{self.project}:{self.location}"


def _ambient_project() -> str:
    """In the order of Google's library, which would also run gcloud and ask a server."""
    environ = os.environ
    if project := next(filter(None, map(environ.get, _PROJECT_VARIABLES)), None):
        return project
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        key = json.loads(Path(environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_bytes())
        return str(key["project_id"])
    gcloud = Path(environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))
    name = environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
    with contextlib.suppress(OSError, ValueError):
        name = name or (gcloud / "active_config").read_text().strip()
    settings = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):
        settings.read(gcloud / "configurations" / f"config_{name or 'default'}")
        return settings.get("core", "project")
    return ""
