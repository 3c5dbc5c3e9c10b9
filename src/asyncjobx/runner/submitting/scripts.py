"""Finds the scripts that a role runs, and refuses a workspace that leaves one of them out."""

from __future__ import annotations

import asyncio
import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence

from asyncjobx.model.app import Role
from asyncjobx.model.errors import WorkspaceError
from asyncjobx.model.macros import macros
from asyncjobx.plugins.contracts.workspace import WorkspacePlan
from asyncjobx.plugins.kit.ignore import VIRTUAL_ENVIRONMENT

_PYTHON = re.compile(r"(python|pypy)[0-9.]*")
_SCRIPT = re.compile(r"[^-=][^=]*\.(py|sh)")
_SHELLS = {"sh", "bash", "dash", "zsh", "source", "."}
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    *("mpirun", "mpiexec", "srun", "uv", "poetry", "conda", "env", "time", "timeout", "nohup"),
}
_SEPARATORS = "();&|\n"


async def check_scripts(role: Role, plan: WorkspacePlan) -> None:
    if not plan.left_out:
        return
    for script in _scripts([role.entrypoint or "", *role.args]):
        path = posixpath.normpath(script.removeprefix(f"{macros.img_root}/"))
        for place, source, rule in plan.left_out:
            if path != place and not (place.endswith("/") and path.startswith(place)):
                continue
            if rule == VIRTUAL_ENVIRONMENT and plan.image:
                continue  # the image may have its own in the same place
            here = source if path == place else os.path.join(source, path.removeprefix(place))
            if path not in plan.files and await asyncio.to_thread(os.path.isfile, here):
                own_rule = re.search(r"\.dockerignore|\.asyncjobxignore|\.torchxignore", rule)
                name = posixpath.basename(place.rstrip("/"))
                cure = "change that rule" if own_rule else f"add !{name} to .asyncjobxignore"
                raise WorkspaceError(
                    f"role {role.name} runs {path}, which is left out of the workspace by "
                    f"{rule}; to send it along, {cure}"
                )


def imports_from_root(role: Role) -> bool:
    """Whether the role's Python has its working folder on `sys.path`, with no `PYTHONPATH`."""
    if _PYTHON.fullmatch(posixpath.basename(role.entrypoint)) and role.args[:1] in (["-m"], ["-c"]):
        return True
    scripts = _scripts([role.entrypoint, *role.args])
    own = [path for path in scripts if path.endswith(".py") and not path.endswith("/__main__.py")]
    return role.args[2:] == ["function"] or {posixpath.dirname(path) or "." for path in own} == {
        "."
    }


def _scripts(words: Sequence[str]) -> Iterator[str]:
    """The files that a command may run, as far as a plain reading tells. Never its data."""
    words = list(itertools.dropwhile(re.compile(r"exec$|\w+=").match, words))
    if not words:
        return
    program, *arguments = words
    if "/" in program or _SCRIPT.fullmatch(program):
        yield program
    name = posixpath.basename(program)
    if _PYTHON.fullmatch(name):
        yield from _of_python(arguments)
    elif name in _SHELLS:
        yield from _of_shell(arguments)
    elif name in _LAUNCHERS:
        yield from _of_launcher(arguments)


def _of_python(arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            yield from (word, f"{word}/__main__.py")
            return
        if flag := re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", word, re.DOTALL):
            value = flag[2] or next(words, "")
            if flag[1] == "m":
                yield from _of_module(value)
                yield from _of_launcher(list(words)) if value in _LAUNCHERS else ()
            if flag[1] in "cm":
                return


def _of_module(name: str) -> Iterator[str]:
    path = name.replace(".", "/")
    yield from (f"{path}.py", f"{path}/__main__.py")


def _of_launcher(arguments: Sequence[str]) -> Iterator[str]:
    """A launcher's own options are many, so its program is the first word that looks like one."""
    is_module = False
    for index, word in enumerate(arguments):
        name = posixpath.basename(word)
        if word in ("-m", "--module"):
            is_module = True
        elif is_module and not word.startswith("-"):
            yield from _of_module(word)
            return
        elif _SCRIPT.fullmatch(word) or _PYTHON.fullmatch(name) or name in _SHELLS - {"."}:
            yield from _scripts(arguments[index:])
            return


def _of_shell(arguments: Sequence[str]) -> Iterator[str]:
    has_text = False
    words = iter(arguments)
    for word in words:
        if word.startswith("-"):
            has_text |= bool(re.fullmatch(r"-[a-z]*c[a-z]*", word))
            if re.fullmatch(r"-[a-z]*o", word):
                next(words, None)
        elif not has_text:
            yield word
            return
        else:
            name, rest = next(words, ""), list(words)
            if name == "torchrun":  # dist.ddp, whose shell script only finds the right Python
                yield from _of_launcher(rest)
            else:
                yield from _scripts(rest) if word == '"$@"' else _of_shell_text(word)


def _of_shell_text(text: str) -> Iterator[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split = " \t", True
    lexer.commenters = ""  # shlex would drop the line end with the comment
    try:
        groups = itertools.groupby(list(lexer), lambda word: not word.strip(_SEPARATORS))
    except ValueError:
        return
    commands = [list(words) for is_separator, words in groups if not is_separator]
    for index, command in enumerate(commands):
        if command[0] in ("cd", "pushd", "if", "test", "["):
            return  # from here on it is not known which files are meant, or needed
        # An earlier command, such as `make`, may build the program that a later one runs.
        yield from (path for path in _scripts(command) if not index or _SCRIPT.fullmatch(path))
