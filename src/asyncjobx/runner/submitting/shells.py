"""Keeps the shell that starts a program from swallowing its signal or its variables."""

from __future__ import annotations

import json
import posixpath
import re
import shlex

from asyncjobx.model.app import Role
from asyncjobx.plugins.kit.rendering import shell_keeps

_WORD = r"""(?:[^\s'"\\`;&|()<>#]|'[^']*'|"[^"\\`(]*")++"""
_GAP = r"(?:[ \t](?:[ \t]|\\\n)*+)"
_ONE_COMMAND = re.compile(
    rf"\s*(?:\w+=(?:{_WORD})?{_GAP})*+(?P<program>{_WORD})"
    rf"(?:{_GAP}{_WORD}|{_GAP}?(?:<|>[>&]?){_GAP}?{_WORD})*+\s*"
)
_NOT_PROGRAMS = {"!", ".", ":", "cd", "command", "eval", "exec", "exit", "export", "source", "time"}
_NOT_PROGRAMS |= {"echo", "kill", "read", "set", "trap", "type", "ulimit", "umask", "unset", "wait"}


def replace_shell(role: Role) -> None:
    """Put `exec` before the command of `sh -c`, if the shell has nothing else to do.

    dash stays as the program's parent, so it would die of a checkpoint's signal with nothing saved.
    """
    role.args = _with_exec([role.entrypoint or "", *role.args])[1:]


def _with_exec(words: list[str]) -> list[str]:
    is_shell = len(words) > 2 and posixpath.basename(words[0]) in ("sh", "dash")
    if not (is_shell and re.fullmatch("-[ceux]*c[eux]*", words[1])):
        return words
    script, rest = words[2], words[3:]
    if not (command := _ONE_COMMAND.fullmatch(script)):
        return words
    program, start = command["program"], command.start("program")
    # `utils.sh` has these two forms, and its command may be another shell.
    if script == '"$@"' and rest[1:]:
        program, rest = rest[1], [rest[0], *_with_exec(rest[1:])]
    elif shlex.join(inner := shlex.split(script)) == script:
        script = shlex.join(_with_exec(inner))
    if program in _NOT_PROGRAMS or "=" in program:
        return words
    return [*words[:2], f"{script[:start]}exec {script[start:]}", *rest]


def carry_odd_variables(role: Role) -> None:
    """A function's shell drops a variable such as `a.b`, so `job.main` sets it from a copy."""
    odd = {k: v for k, v in role.env.items() if shell_drops(role, k)}
    if odd:
        role.env["ASYNCJOBX_ODD_VARIABLES"] = json.dumps(odd)


def shell_drops(role: Role, name: str) -> bool:
    """Whether the role of an app with inputs is a function's, and would lose the variable."""
    return role.args[2:] == ["function"] and not shell_keeps(name)
