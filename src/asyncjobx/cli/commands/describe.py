"""Print apps as they were submitted. What it prints of one is an app file for `run`.

That file holds neither the code nor the scheduler's options: `rerun` repeats those too.
"""

from __future__ import annotations

import argparse

from asyncjobx.cli.launching.app_source import DESCRIBED, rerun_advice
from asyncjobx.cli.output import add_json_flag, note, print_json, show, to_yaml
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.serial import app_to_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    add_json_flag(parser, "print one line an app, with every field, in place of YAML")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as (runner, _):
        selection = await Selection.of(runner, args.apps)
        is_one = len(selection.handles) == 1
        async for handle, app in selection.each(runner.describe):
            if args.json:
                print_json(app_to_dict(app, defaults=True))
            else:
                heading = f"{DESCRIBED}{handle}\n" if is_one else f"--- # {handle}\n"
                show(heading + to_yaml(app_to_dict(app)))
            if is_one:
                note(rerun_advice(handle))
        return selection.exit_code
