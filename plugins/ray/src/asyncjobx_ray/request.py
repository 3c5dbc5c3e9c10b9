"""From an app to a request: `job` goes to the Jobs API, and `gang` to the driver."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import zlib
from typing import Any

from asyncjobx import (
    InvalidOptionError,
    Role,
    UnsupportedError,
    apply_overlay,
    get_overlay,
)
from asyncjobx.plugins import RANK0_ENV, JobRecord, Submission, replica_env
from asyncjobx_ray.driver.formats import FORMAT
from asyncjobx_ray.options import RayOptions

DRIVER_PACKAGE = "_asyncjobx_driver"
APP_KEY = "asyncjobx/app"
FINGERPRINT_KEY = "asyncjobx/fingerprint"
DEFINITION_KEY = "asyncjobx/definition"
UID_KEY = "asyncjobx/uid"
OUTPUT_DIR_KEY = "asyncjobx/output_dir"

# Ray hands the metadata to the driver in one variable, and repeats it in every listing.
_MAX_APP = 32 * 1024
_MAX_DEFINITION = 16 * 1024
_SHUTDOWN_TIME = 20  # seconds, beyond the grace period, for the last lines and the last report
_COPY_TIME = 3600  # further seconds for stopped replicas' files to reach the output folder


def render(submission: Submission[RayOptions]) -> dict[str, Any]:
    app, options = submission.app, submission.options
    for key in ("placement_timeout", "grace_period"):
        if getattr(options, key) < 0:
            raise InvalidOptionError(key, f"option {key} cannot be negative")
    if options.working_dir:
        submission.warn(
            "option working_dir has no effect, as in TorchX 0.7: the workspace is what is sent, "
            "so give the folder as --workspace"
        )
    gang = {
        "roles": [_role(role, submission) for role in app.roles],
        "macros": {"app_id": submission.app_id, "rank0_env": RANK0_ENV},
        "replica_env": replica_env(
            replica_id="{replica_id}", attempt="{attempt}", rank0_host="{rank0_host}"
        ),
        "strategy": options.placement_strategy,
        "placement_timeout": options.placement_timeout,
        "grace_period": options.grace_period,
        "time_limit": app.time_limit or None,
        "max_interruptions": app.max_interruptions,
        "checkpoint": app.checkpoint and dataclasses.asdict(app.checkpoint),
        "output_dir": submission.output_dir,
    }
    stop_wait = math.ceil(options.grace_period) + _SHUTDOWN_TIME
    stop_wait += _COPY_TIME if submission.output_dir else 0
    job = {
        "submission_id": submission.app_id,
        "entrypoint": f"exec python -m {DRIVER_PACKAGE}",
        "runtime_env": {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(stop_wait)}},
        "metadata": _metadata(submission),
    }
    apply_overlay(job, get_overlay(app, "ray", "job"))
    check(job, submission)
    return {"job": job, "gang": gang}


def check(job: dict[str, Any], submission: Submission[RayOptions]) -> None:
    """Refuse an overlay or an edit that the app could not be run or found with."""
    metadata, runtime_env = job.get("metadata"), job.get("runtime_env")
    kept = {
        "submission_id": job.get("submission_id") == submission.app_id and "job_id" not in job,
        "entrypoint": f"-m {DRIVER_PACKAGE}" in str(job.get("entrypoint")),
        "metadata": isinstance(metadata, dict)
        and metadata.get(FINGERPRINT_KEY) == submission.fingerprint
        and metadata.get(UID_KEY) == submission.uid
        and metadata.get(OUTPUT_DIR_KEY) == submission.output_dir,
        "runtime_env.working_dir": isinstance(runtime_env, dict)
        and "working_dir" not in runtime_env,
    }
    for field, intact in kept.items():
        if not intact:
            raise UnsupportedError(f"the Ray job's {field} is asyncjobx's, and cannot be replaced")


def archive_name(digest: str) -> str:
    return f"asyncjobx-{digest}.tar"


def _role(role: Role, submission: Submission[RayOptions]) -> dict[str, Any]:
    workspace, image = role.workspace, role.image or ""
    if workspace and workspace.digest and not workspace.directory:
        raise UnsupportedError(f"role {role.name}: ray needs a workspace that is built as `dir`")
    archive = archive_name(workspace.digest) if workspace and workspace.digest else None
    directory = image if image.startswith("/") and not archive else None
    if image and not directory:
        submission.warn(
            f"role {role.name}: ray runs it in the cluster's own environment, not in {image}"
        )
    if role.resource and role.resource.capabilities:
        submission.warn(f"role {role.name}: ray does not read resource.capabilities")
    bundle = _bundle(role)
    return {
        "name": role.name,
        "command": [role.entrypoint, *role.args],
        "env": {"OMP_NUM_THREADS": str(bundle["CPU"]), "PYTHONUNBUFFERED": "1", **role.env},
        "bundle": bundle,
        "num_replicas": role.num_replicas,
        "min_replicas": role.min_replicas or role.num_replicas,
        "max_retries": role.max_retries,
        "retry_policy": str(role.retry_policy),
        "sidecar": role.sidecar,
        "archive": archive,
        "directory": directory,
    }


def _bundle(role: Role) -> dict[str, int]:
    if not (resource := role.resource):
        return {"CPU": 1}
    wanted = {"CPU": max(1, resource.cpu), "GPU": resource.gpu, "memory": resource.memMB * 2**20}
    return {name: amount for name, amount in (wanted | resource.devices).items() if amount > 0}


def _metadata(submission: Submission[RayOptions]) -> dict[str, str]:
    record = JobRecord.of(submission)
    metadata = {
        "job_name": record.name,
        FINGERPRINT_KEY: record.fingerprint,
        UID_KEY: submission.uid,
        **({OUTPUT_DIR_KEY: record.output_dir} if record.output_dir else {}),
        APP_KEY: json.dumps({"format": FORMAT, "name": record.name, "metadata": record.metadata}),
    }
    if len(metadata[APP_KEY]) > _MAX_APP:
        raise UnsupportedError(f"ray keeps at most {_MAX_APP // 1024} KiB of an app's metadata")
    definition = base64.b64encode(zlib.compress(json.dumps(record.definition).encode()))
    if len(definition) <= _MAX_DEFINITION:
        metadata[DEFINITION_KEY] = definition.decode()
    return metadata
