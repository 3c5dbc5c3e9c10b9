"""Pure helpers for writing requests."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Mapping

from asyncjobx.model.errors import UnsupportedError
from asyncjobx.model.macros import MACRO

RANK0_ENV = "ASYNCJOBX_RANK0_HOST"
"""What `${rank0_env}` stands for."""
_SET_BY_SHELLS = {"IFS", "LINENO", "OLDPWD", "OPTIND", "PPID", "PS1", "PWD", "RANDOM", "SECONDS"}
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def replica_env(*, replica_id: str, attempt: str, rank0_host: str) -> dict[str, str]:
    """Return the variables that only the scheduler can set. The Runner sets the others.

    Args:
        replica_id: The replica's number in its role.
        attempt: How often the replica has been started before.
        rank0_host: The host name or address of replica 0 of the first role.
    """
    return {
        "ASYNCJOBX_REPLICA_ID": replica_id,
        "ASYNCJOBX_ATTEMPT": attempt,
        RANK0_ENV: rank0_host,
        "TORCHX_RANK0_HOST": rank0_host,
    }


class ShellExpression(str):
    """A macro's value that the job's shell works out, such as `$SLURM_PROCID`."""


def shell_word(text: str, values: Mapping[str, str] | None = None) -> str:
    """Quote `text` as one POSIX shell word, which the program gets byte for byte.

    Args:
        values: The macros to fill in, as from `macros.Values.to_dict`. A `ShellExpression` among
            them is left for the shell to expand. Other macros stay as text.
    """
    word = ""
    for index, part in enumerate(MACRO.split(text)):
        if index % 2:
            part = (values or {}).get(part, f"${{{part}}}")
        if part:
            word += f'"{part}"' if isinstance(part, ShellExpression) else shlex.quote(part)
    return word or "''"


def short_name(text: str, max_length: int = 63) -> str:
    """Return `text` as a DNS label. A name that has to change gets a hash, to keep names distinct.

    Args:
        max_length: The longest result. The hash takes 6 characters, so give at least that.
    """
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if name == text and 0 < len(name) <= max_length:
        return name
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]
    return f"{name[: max(0, max_length - 7)].rstrip('-')}-{digest}".lstrip("-")


def shell_keeps(name: str) -> bool:
    """Return whether a program that a shell starts gets this variable as the shell got it.

    A shell may drop a name such as `a.b`, and sets others, such as `IFS`, itself.
    """
    return name.isascii() and name.isidentifier() and name not in _SET_BY_SHELLS


def check_utf8(text: str, what: str = "") -> None:
    """Refuse an argument or a value that a JSON API would alter.

    Args:
        text: As Python gives it, with an escape for each byte that is not UTF-8.
        what: Names the text in the message. Give it for a secret, which must not be quoted.

    Raises:
        UnsupportedError: The text has such a byte.
    """
    if _NOT_UTF8.search(text):
        what = what or f"{text!r:.80}"
        raise UnsupportedError(f"{what} is not UTF-8, which this scheduler cannot pass on")
