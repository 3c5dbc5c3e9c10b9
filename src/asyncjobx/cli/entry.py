"""Reads the arguments before the command. All else is imported later, to keep `--help` quick."""

import gc
import os
import sys

from asyncjobx import __version__
from asyncjobx.cli.commands import GROUPS

_USAGE = "usage: asyncjobx [--profile NAME] [--log_level LEVEL] COMMAND ..."
_FOOTER = """\
options:
  --profile NAME     Use this profile of the configuration
  --log_level LEVEL  How much of the library's own logging to show (default: WARNING)
  --version          Print the version

`asyncjobx COMMAND --help` says more; `asyncjobx plugins` also lists commands from plugins,
such as `ui`."""


def main(argv: list[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        try:
            return _as_process() if argv is None else _start(list(argv))
        finally:
            sys.stdout.flush()
    except OSError as error:
        reader_left = isinstance(error, BrokenPipeError)
        if not reader_left:  # such as a full disk under stdout
            print(f"error: {error}", file=sys.stderr, flush=True)
        # Python flushes again as it exits, and would complain.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141 if reader_left else 2
    except KeyboardInterrupt:
        return 130


def _as_process() -> int:
    """Tune the garbage collector, as most of a short command's time goes into imports."""
    if "_ARGCOMPLETE" in os.environ:
        from asyncjobx.cli.commands.completion import complete

        complete()
        return 0
    gc.set_threshold(20_000)
    try:
        return _start(sys.argv[1:])
    finally:
        gc.freeze()  # else the exit walks every object several times, for nothing


def _start(words: list[str]) -> int:
    settings: dict[str, str] = {}
    while words and words[0].startswith("-"):
        flag, equals, value = words.pop(0).partition("=")
        if flag in ("-h", "--help", "--version"):
            print(f"asyncjobx {__version__}" if flag == "--version" else _overview())
            return 0
        known = flag in ("--profile", "--log_level", "--log-level")
        if not known or not (equals or words):
            problem = "needs a value" if known else "must come after the command"
            print(f"{_USAGE}\nerror: {flag} {problem}", file=sys.stderr)
            return 2
        settings[flag[2:].replace("-", "_")] = value if equals else words.pop(0)
    if not words:
        print(_overview(), file=sys.stderr)
        return 2
    if words[0] == "help":
        return _start([*words[1:2], "--help"])

    from asyncjobx.cli.dispatch import dispatch

    return dispatch(words[0], words[1:], **settings)


def _overview() -> str:
    sections = [
        "\n".join([f"{title}:", *(f"  {name:<12}{summary}" for name, summary in group.items())])
        for title, group in GROUPS.items()
    ]
    about = "Describe a distributed app once, and run it on any scheduler."
    return "\n\n".join([_USAGE, about, *sections, _FOOTER])
