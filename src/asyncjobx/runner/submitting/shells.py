"""Lets a checkpoint's signal reach a program that is started as `sh -c COMMAND`.

dash stays as the program's parent, so it would get the signal and die with nothing saved.
"""

from __future__ import annotations

import posixpath
import re

from asyncjobx.model.app import Role

_WORD = r"""(?:[^\s'"\\`;&|()<>#]|'[^']*'|"[^"\\`(]*")++"""
_ONE_COMMAND = re.compile(rf" *(?:\w+=(?:{_WORD})? +)*+(?P<program>{_WORD})(?: +{_WORD})*+\s*")
_NOT_PROGRAMS = {"!", ".", ":", "cd", "command", "eval", "exec", "exit", "export", "source", "time"}
_NOT_PROGRAMS |= {"read", "set", "trap", "type", "ulimit", "umask", "unset", "wait"}


def replace_shell(role: Role) -> None:
    """Put `exec` before the command, if the shell has nothing else to do."""
    is_shell = posixpath.basename(role.entrypoint or "") in ("sh", "dash")
    if not (is_shell and len(role.args) > 1 and role.args[0] == "-c"):
        return
    script = role.args[1]
    if command := _ONE_COMMAND.fullmatch(script):
        program = role.args[3] if script == '"$@"' and role.args[3:] else command["program"]
        if program not in _NOT_PROGRAMS and "=" not in program:
            start = command.start("program")
            role.args[1] = f"{script[:start]}exec {script[start:]}"
