"""The flags that several commands share."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from asyncjobx.cli import values
from asyncjobx.model.options import read_cfg


class _Once(argparse.Action):
    """Refuses a second value, where argparse would drop the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            parser.error(f"{option_string} is given twice")
        setattr(namespace, self.dest, values)


def add_scheduler_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-s", "--scheduler", action=_Once, help="see `asyncjobx plugins`")
    add_cfg_flag(parser)


def add_cfg_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-cfg",
        "--cfg",
        "--scheduler_args",
        action="append",
        default=[],
        metavar="K=V,...",
        help="the scheduler's options; see `asyncjobx runopts`",
    )


def merged_cfg(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for cfg in args.cfg for key, value in read_cfg(cfg).items()}


def add_submit_flags(parser: argparse.ArgumentParser, id_help: str) -> None:
    """The flags of every command that submits."""
    add = functools.partial(parser.add_argument, action=_Once)
    add("--id", help=id_help)
    add("-d", "--detach", action="store_true", help="submit, and return")
    add("--wait", action="store_true", help="wait for the end")
    add("--log", "--tee_logs", action="store_true", help="wait, and copy the logs to stderr")
    add("--dryrun", "--dry-run", action="store_true", help="print what would be submitted")


def add_launch_flags(parser: argparse.ArgumentParser, id_help: str) -> None:
    """The flags of `run` and `sweep`."""
    add = functools.partial(parser.add_argument, action=_Once)
    add_scheduler_flags(parser)
    add_submit_flags(parser, id_help)
    add("--after", action="append", default=[], metavar="APP", help="start once it has succeeded")
    add("--time-limit", "--time_limit", type=values.duration, metavar="DURATION", help="such as 2h")
    add(
        "--checkpoint",
        type=values.checkpoint,
        metavar="SIGNAL@BEFORE",
        help="such as USR1@120: send that signal so long before the time limit, and then continue",
    )
    add("--continuations", type=values.count, metavar="N", help="how often to continue at most")
    add("--workspace", "--buck-target", metavar="PATH", help="the code to send along; '' for none")
    add("--parent_run_id", "--parent-run-id", metavar="ID", help="group it under this in trackers")
    add("--name", help="the app's name")
    add("--image", help="every role's image")
    add("--gpus", metavar="N", help="GPUs for each replica")
    add("--cpus", metavar="N", help="CPUs for each replica")
    add("--mem", metavar="SIZE", help="memory for each replica, such as 16G; a bare number is MB")
    add("--resource", metavar="NAME", help="a named resource; see `asyncjobx resources`")
    add("--replicas", metavar="N", help="how many copies of a COMMAND run together")
    add("--retries", metavar="N", help="how often to start again after a failure")
    add("--env", action="append", default=[], metavar="K=V", help="a variable for every role")
    add(
        "--secret",
        action="append",
        default=[],
        metavar="NAME",
        help="a variable of yours for every role, whose value is never stored or shown",
    )
    add(
        "words",
        action="store",
        nargs=argparse.REMAINDER,
        metavar="WHAT",
        help="see above; it comes last",
    )
