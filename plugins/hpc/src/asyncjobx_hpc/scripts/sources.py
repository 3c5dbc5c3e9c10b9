"""Has a job that runs in the submitter's own folder record its code when it starts. No I/O."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Collection

from asyncjobx import AppDef
from asyncjobx.gang import source


def with_source(
    files: dict[str, str], app: AppDef, contained: Collection[str], directory: str
) -> dict[str, str]:
    """A job's files, with the first record and the line that adds one for each attempt.

    The nodes see the submitter's folder, so they usually see its Python too. If they do not, the
    job runs all the same, and its code stays unknown.
    """
    roles = [role for role in app.roles if role.workspace is None and role.name not in contained]
    if not roles:
        return files
    scripts = {path for role in roles for path in source.scripts_of([role.entrypoint, *role.args])}
    read = shlex.join([sys.executable, "-IS", source.__file__, directory, *sorted(scripts)])
    name = f"role-{roles[0].name}.sh"
    comment, _, rest = files[name].partition("\n")
    line = f'[ "$2" != 0 ] || {{ {read} >>"$1"/state/source; }} </dev/null 2>/dev/null'
    return {
        **files,
        name: "\n".join([comment, line, rest]),
        "state/source": json.dumps({"directory": directory}) + "\n",
    }
