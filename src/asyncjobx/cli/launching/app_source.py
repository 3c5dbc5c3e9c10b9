"""Makes an app of WHAT: a component with its flags, an app file, or `-- COMMAND ARG...`."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from asyncjobx.cli.launching.sizes import apply_sizes
from asyncjobx.cli.output import one_line, show, warn
from asyncjobx.model.app import AppDef, Role
from asyncjobx.model.errors import UnknownPluginError, UsageError
from asyncjobx.model.secrets import Secret
from asyncjobx.model.validation import checked_copy

if TYPE_CHECKING:
    from asyncjobx.plugins.loading.registry import Registry
    from asyncjobx.runner.engine import Engine

_FORMS = "a component, an app file, or `-- COMMAND ARG...`"
_APP_FILES = (".yaml", ".yml", ".json")
DESCRIBED = "# Described from "


async def make_app(words: list[str], engine: Engine) -> AppDef:
    dashed = words[:1] == ["--"]
    words = words[dashed:]
    if not words or words[0].startswith("-"):
        if not (default := engine.config.run_defaults.get("component")):
            raise UsageError(f"nothing to run: give {_FORMS}")
        return await make_component(default, words, engine)
    first, rest = words[0], words[1:]
    if dashed and not _is_component(first, engine):  # TorchX lets `--` stand before one, too
        return _command_app(first, rest)
    if is_app_file(first):
        if rest:
            raise UsageError(f"an app file takes no arguments; put {rest[0]} before {first}")
        from asyncjobx.config.app_files import load_app

        return load_app(first)
    if ":" not in first:
        try:
            engine.registry.find("components", first)
        except UnknownPluginError as error:
            raise _with_command_hint(error, words) from None
    return await make_component(first, rest, engine)


async def make_component(name: str, given: list[str] | dict[str, Any], engine: Engine) -> AppDef:
    from asyncjobx.components.flags import HelpWanted
    from asyncjobx.components.loading import materialize

    try:
        return await materialize(name, given, engine.config, engine.registry)
    except HelpWanted as wanted:
        show(wanted)
        raise SystemExit(0) from None


def is_app_file(word: str) -> bool:
    return word.lower().endswith(_APP_FILES) or word.startswith(("/dev/stdin", "/dev/fd/"))


def rerun_advice(handle: str) -> str:
    return (
        "`run` takes today's code and options, which an app file does not hold. To repeat the "
        f"run: asyncjobx rerun {shlex.quote(handle)}"
    )


def note_if_described(words: list[str]) -> None:
    """Warn that a file from `describe` does not repeat the run that it describes."""
    if len(words) == 1 and is_app_file(words[0]) and os.path.isfile(words[0]):
        with open(words[0], encoding="utf-8-sig", errors="replace") as file:
            first = file.readline(4096).strip()
        if first.startswith(DESCRIBED):
            warn(one_line(rerun_advice(first.removeprefix(DESCRIBED))))


def apply_flags(app: AppDef, args: argparse.Namespace, registry: Registry) -> AppDef:
    """Return a checked copy of the app, with the flags such as `--name` and `--image` applied."""
    for role in app.roles:
        role.image = args.image or role.image
    app = checked_copy(app)
    app.name = args.name or app.name
    app.metadata |= args.metadata
    apply_sizes(app, args, registry)
    if args.time_limit is not None:
        app.time_limit = args.time_limit
    if args.checkpoint:
        most = (app.checkpoint or args.checkpoint).max_continuations
        app.checkpoint = replace(args.checkpoint, max_continuations=most)
    if args.continuations is not None:
        if app.checkpoint is None:
            raise UsageError("--continuations needs a checkpoint, such as --checkpoint USR1@120")
        app.checkpoint.max_continuations = args.continuations
    for assignment in args.env:
        name, equals, value = assignment.partition("=")
        if not (name and equals):
            raise UsageError(f"--env: expected NAME=VALUE, not {assignment!r}")
        for role in app.roles:
            role.env[name] = value
    for name in args.secret:
        if not name or "=" in name:  # what follows may be the secret, so it is not repeated
            raise UsageError("--secret takes a variable's name alone; export its value first")
        for role in app.roles:
            role.env[name] = Secret.from_env(name)
    return app


def _is_component(word: str, engine: Engine) -> bool:
    """Whether a word is plainly a component's name, and not a program's."""
    if re.fullmatch(r"(.+\.py|\w+(\.\w+)+):[\w.]+", word):
        return not shutil.which(word)
    return "." in word and word in engine.registry.offers("components")


def _command_app(program: str, arguments: list[str]) -> AppDef:
    """Named after the script if there is one: `train` says more than `python`."""
    name = os.path.basename(program)
    script = arguments[1:2] if arguments[:1] == ["-m"] else arguments[:1]
    if re.fullmatch(r"python[\d.]*|(ba)?sh", name) and script and not script[0].startswith("-"):
        name = os.path.basename(script[0])
    name = re.sub(r"\.(py|sh)$", "", name) or "app"
    return AppDef(name, [Role("main", entrypoint=program, args=arguments)])


def _with_command_hint(error: UnknownPluginError, words: list[str]) -> UsageError:
    if shutil.which(words[0]):
        hint = f"to run the program, put -- before it: -- {shlex.join(words)}"
    elif words[0].endswith(".py"):
        hint = f"write {words[0]}:FUNCTION for a component, or -- python {shlex.join(words)}"
    elif "blocked" in str(error) or ";" in str(error):
        return error
    else:
        return UsageError(f"{error}; `asyncjobx builtins` lists them, and a command goes after --")
    return UsageError(f"no component {words[0]!r}; {hint}")
