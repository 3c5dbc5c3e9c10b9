"""Keeps the shell that starts a program from swallowing its signal or its variables."""

from __future__ import annotations

import json
import posixpath
import re

from asyncjobx.model.app import Role

_WORD = r"""(?:[^\s'"\\`;&|()<>#]|'[^']*'|"[^"\\`(]*")++"""
_ONE_COMMAND = re.compile(rf" *(?:\w+=(?:{_WORD})? +)*+(?P<program>{_WORD})(?: +{_WORD})*+\s*")
_NOT_PROGRAMS = {"!", ".", ":", "cd", "command", "eval", "exec", "exit", "export", "source", "time"}
_NOT_PROGRAMS |= {"read", "set", "trap", "type", "ulimit", "umask", "unset", "wait"}


def replace_shell(role: Role) -> None:
    """Put `exec` before the command of `sh -c`, if the shell has nothing else to do.

    dash stays as the program's parent, so it would die of a checkpoint's signal with nothing saved.
    """
    is_shell = posixpath.basename(role.entrypoint or "") in ("sh", "dash")
    if not (is_shell and len(role.args) > 1 and role.args[0] == "-c"):
        return
    script = role.args[1]
    if command := _ONE_COMMAND.fullmatch(script):
        program = role.args[3] if script == '"$@"' and role.args[3:] else command["program"]
        if program not in _NOT_PROGRAMS and "=" not in program:
            start = command.start("program")
            role.args[1] = f"{script[:start]}exec {script[start:]}"


def carry_odd_variables(role: Role) -> None:
    """A function's shell drops a variable such as `a.b`, so `job.main` sets it from a copy."""
    odd = {k: v for k, v in role.env.items() if not (k.isascii() and k.isidentifier())}
    if odd and role.args[2:] == ["function"]:
        role.env["ASYNCJOBX_ODD_VARIABLES"] = json.dumps(odd)
