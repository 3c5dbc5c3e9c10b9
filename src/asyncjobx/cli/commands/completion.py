"""Print the completion script for a shell. To have it in every session, add to its start-up file:

bash   eval "$(asyncjobx completion bash)"
zsh    eval "$(asyncjobx completion zsh)"      (after compinit)
fish   asyncjobx completion fish | source
"""

from __future__ import annotations

import argparse
import contextlib
import os

import argcomplete

from asyncjobx.cli.dispatch import add_command_arguments
from asyncjobx.cli.output import show
from asyncjobx.cli.session import command_registry
from asyncjobx.home.layout import Home, default_home
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.plugins.loading.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def run(args: argparse.Namespace) -> None:
    show(argcomplete.shellcode(["asyncjobx"], shell=args.shell))


def complete() -> None:
    """Answer the shell, which runs the command with argcomplete's variables set."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile")
    parser.add_argument("--log_level")
    parser.add_argument("--version", action="store_true")
    commands, typed = parser.add_subparsers(), os.environ.get("COMP_LINE", "").split()

    with contextlib.suppress(AsyncJobXError):
        registry = command_registry(None)
        for name in registry.names("commands"):
            subparser = commands.add_parser(name, allow_abbrev=False)
            if name in typed:  # importing every command would be slow
                add_command_arguments(registry.find("commands", name), subparser)
        argcomplete.autocomplete(
            parser, always_complete_options=False, default_completer=_Values(registry)
        )


class _Values(argcomplete.completers.BaseCompleter):
    """The words that an argument may take. With none, the shell goes on to file names."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def __call__(
        self, *, action: argparse.Action, parsed_args: argparse.Namespace, **_: object
    ) -> list[str]:
        if action.dest in ("scheduler", "schedulers"):
            return list(self._registry.offers("schedulers"))
        if action.dest == "words" and not parsed_args.words:  # after it, words belong to the job
            return list(self._registry.names("components"))
        if action.metavar == "APP":
            home = Home(default_home())
            return [app_id for place in home.places() for app_id in home.app_ids(place)]
        return []
