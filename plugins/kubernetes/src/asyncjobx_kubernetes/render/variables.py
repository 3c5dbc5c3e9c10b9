"""Carry a container's variables past the supervisor's shell.

A shell drops a variable with a name such as `a.b`, and sets some others itself. So each of those
gets a copy under a plain name, and the program is started through `env`.
"""

from __future__ import annotations

import shlex

from asyncjobx import Role, UnsupportedError
from asyncjobx.plugins import dict_at, list_at, shell_keeps, text_at
from asyncjobx_kubernetes.schema import Json

_FIND_ENV = '"$(PATH=/.asyncjobx/bin:/usr/bin:/bin:$PATH; command -v env)"'


def carried_variables(main: Json, role: Role) -> list[Json]:
    """The copies, and the code with which `launch.sh` gives them their names back."""
    variables = {text_at(each, "name"): dict_at(each) for each in list_at(main, "env")}
    names = [name for name in variables if not shell_keeps(name)]
    if not names:
        return []
    if "=" in str(main["command"][0]):
        raise UnsupportedError(
            f"role {role.name}: a variable named {names[0]!r} cannot be passed to "
            "an entrypoint with '=' in it"
        )
    copies = {f"ASYNCJOBX_VALUE_{index}": name for index, name in enumerate(names)}
    words = " ".join(f'{shlex.quote(name)}="${copy}"' for copy, name in copies.items())
    code = f'set -- {_FIND_ENV} -- {words} "$@"; unset {" ".join(copies)}'
    return [
        *(variables[name] | {"name": copy} for copy, name in copies.items()),
        {"name": "ASYNCJOBX_RESTORE", "value": code.replace("$", "$$")},
    ]
