"""What both schedulers do about a run's uid and its output folder."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from asyncjobx.plugins import JobRecord, Submission


def run_uid(record: JobRecord, identity: str) -> str:
    """A job with no stored uid gets one from `identity`, which no other job has."""
    return record.uid or hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]


def outputs_are_lost(submission: Submission[Any], lasting: Collection[str]) -> bool:
    """Whether the run has an output folder that is under none of the `lasting` folders."""
    folder = submission.output_dir
    return bool(folder and not any(map(PurePosixPath(folder).is_relative_to, lasting)))
