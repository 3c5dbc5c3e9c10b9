"""Has a job that runs in the submitter's own folder record its code when it starts. No I/O."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Collection
from typing import Any

from asyncjobx.gang import source
from asyncjobx.plugins import Submission


def with_source(
    files: dict[str, str], submission: Submission[Any], contained: Collection[str], directory: str
) -> dict[str, str]:
    """A job's files, with the first record and the line that adds one for each attempt.

    The nodes see the submitter's folder, so they usually see its Python too. If they do not, the
    job runs all the same, and its code stays unknown. A rerun's replicas each check the code first.
    """
    roles = [r for r in submission.app.roles if r.workspace is None and r.name not in contained]
    if not roles:
        return files
    named = {path for role in roles for path in source.files_of([role.entrypoint, *role.args])}
    digest = submission.provenance.get("same_code", "")
    read = shlex.join([sys.executable, "-IS", source.__file__, directory, digest, *sorted(named)])
    # With $6 the script runs a command of `exec`, which must record and check nothing.
    record = f'[ "$2$6" != 0 ] || {{ {read} >>"$1"/state/source; }} </dev/null 2>/dev/null'
    # `replica.sh` takes a complaint of the script's own for a failed start, and does not retry.
    fail = f'echo "$0:" {shlex.quote(source.CHANGED)} >&2; exit 126'
    check = f'[ "$3$6" != 0 ] || {read} </dev/null >/dev/null 2>&1 || {{ {fail}; }}'
    files = {**files, "state/source": json.dumps({"directory": directory}) + "\n"}
    for role in roles:
        lines = [check] if digest else []
        lines += [record] if role is roles[0] else []
        comment, _, rest = files[f"role-{role.name}.sh"].partition("\n")
        files[f"role-{role.name}.sh"] = "\n".join([comment, *lines, rest])
    return files
