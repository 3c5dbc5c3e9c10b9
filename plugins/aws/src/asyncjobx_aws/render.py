"""What the requests of Batch and SageMaker have in common."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from asyncjobx import AppDef, Role
from asyncjobx.plugins import JobRecord, Submission
from asyncjobx_aws.options import LOGIN

_MAX_TAGS = 50
_NOT_IN_TAGS = re.compile(r"[^\w .:/=+@-]")
FINGERPRINT_TAG = "asyncjobx/fingerprint"
NAME_TAG = "asyncjobx/app-name"
NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


def job_tags(submission: Submission[Any], given: dict[str, str] | None = None) -> dict[str, str]:
    """Our own tags, the `given` ones, and as much of the app's metadata as AWS takes for tags."""
    ours = {
        FINGERPRINT_TAG: submission.fingerprint,
        NAME_TAG: submission.app.name,
        "asyncjobx/user": submission.options.user or LOGIN,
    }
    tags = {**(given or {}), **{k: _NOT_IN_TAGS.sub("_", v)[:256] for k, v in ours.items()}}
    for key, value in JobRecord.of(submission).metadata.items():
        valid = len(key) <= 128 and len(value) <= 256 and not _NOT_IN_TAGS.search(key + value)
        reserved = key.lower().startswith(("aws:", "asyncjobx/"))
        # One tag stays free, to mark the job as deleted.
        if valid and not reserved and len(tags) < _MAX_TAGS - 1:
            tags.setdefault(key, value)
    return tags


def names_nccl_interface(app: AppDef, role: Role) -> bool:
    """Whether the user has chosen NCCL's interface, in `env` or in an overlay."""
    return NCCL_INTERFACE in role.env or NCCL_INTERFACE in f"{role.metadata}{app.metadata}"


def outputs_are_lost(submission: Submission[Any], lasting: Collection[str]) -> bool:
    """Whether the run has an output folder that is under none of the `lasting` folders."""
    folder = submission.output_dir
    return bool(folder and not any(map(PurePosixPath(folder).is_relative_to, lasting)))
