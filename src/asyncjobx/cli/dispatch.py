"""Finds a command, runs it, and turns what it raises into a message and an exit code."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn

from asyncjobx.cli import plugin
from asyncjobx.cli.commands import COMMANDS
from asyncjobx.cli.output import exit_code, report, stdout_reserved, warn
from asyncjobx.cli.session import command_registry
from asyncjobx.config.policy import PluginPolicy
from asyncjobx.model.errors import AsyncJobXError, ConfigError, PluginError, UsageError
from asyncjobx.plugins.loading.discovery import describe_failure, finding_once
from asyncjobx.plugins.loading.registry import Entry, Registry

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        # Some Pythons drop the `--` of `--flag=--`, and give the flag an empty list as its value.
        # No public hook sees a value before that.
        if action.option_strings and arg_strings == ["--"]:
            raise argparse.ArgumentError(action, "expected a value, not '--'")
        return super()._get_values(action, arg_strings)


def dispatch(
    name: str, words: list[str], profile: str | None = None, log_level: str | None = None
) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a job's text may not fit the locale
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), finding_once():
            warnings.showwarning = lambda message, *args, **kwargs: warn(str(message))
            _set_up_logging(log_level)
            return _run(name, words, profile)
    except AsyncJobXError as error:
        if (log_level or "").upper() == "DEBUG":
            sys.excepthook(type(error), error, error.__traceback__)
        report(error)
        return exit_code(error)
    except SystemExit as request:  # from a `--help`
        if isinstance(request.code, int | None):
            return request.code or 0
        raise


def parser_for(entry: Entry) -> tuple[Any, argparse.ArgumentParser]:
    """A command, and the parser of its arguments."""
    parser = _Parser(
        prog=f"asyncjobx {entry.provider.name}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    return add_command_arguments(entry, parser), parser


def add_command_arguments(entry: Entry, parser: argparse.ArgumentParser) -> Any:
    """Load a command, add its arguments to the parser, and return the command."""
    command = entry.load()
    if not (hasattr(command, "add_arguments") and hasattr(command, "run")):
        raise PluginError(f"{entry} is broken: it lacks add_arguments(parser) or run(args)")
    parser.description = command.__doc__ or entry.provider.help
    with _blamed(entry):
        command.add_arguments(parser)
    with contextlib.suppress(argparse.ArgumentError):  # the command has a --profile of its own
        parser.add_argument("--profile", metavar="NAME", help="use this configuration profile")
    return command


def _run(name: str, words: list[str], profile: str | None) -> int:
    entry = _find(name, profile)
    with stdout_reserved():
        command, parser = parser_for(entry)
    args = parser.parse_args(words, argparse.Namespace(profile=profile))
    if args.profile != profile and str(_find(name, args.profile)) != str(entry):
        return _run(name, words, args.profile)
    is_ours = (
        entry.distribution == plugin.distribution
    )  # a plugin's command may use `print` for data
    with _blamed(entry), stdout_reserved() if is_ours else contextlib.nullcontext():
        result = command.run(args)
        if isinstance(result, Coroutine):
            import asyncio

            result = asyncio.run(result)
        return int(result or 0)


@contextlib.contextmanager
def _blamed(entry: Entry) -> Iterator[None]:
    """Turn a fault in a plugin's command into one message. A fault in ours keeps its traceback."""
    try:
        yield
    except Exception as error:
        expected = isinstance(error, AsyncJobXError | BrokenPipeError)
        if expected or entry.distribution == plugin.distribution:
            raise
        raise PluginError(f"{entry} failed: {describe_failure(error)}") from error


def _find(name: str, profile: str | None) -> Entry:
    try:
        registry = command_registry(profile)
    except ConfigError:
        if name not in COMMANDS:
            raise
        registry = Registry(PluginPolicy(), [plugin])  # a command that reads the config reports it
    with stdout_reserved():
        return registry.find("commands", name)


def _set_up_logging(level: str | None) -> None:
    if level is None:
        level = os.environ.get("LOGLEVEL", "")
        if level.upper() not in _LEVELS:  # other programs read it too, in their own ways
            return
    if level.upper() not in _LEVELS:
        raise UsageError(f"--log_level: expected one of {', '.join(_LEVELS)}, not {level!r}")

    import logging

    logging.basicConfig(level=level.upper(), format="%(levelname)s %(name)s: %(message)s")
