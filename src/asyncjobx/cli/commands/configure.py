"""Write an asyncjobx.toml to start from, with every setting commented out.

A file that is there already is never changed.
"""

from __future__ import annotations

import argparse
import os
import textwrap
import typing
from collections.abc import Iterator

from asyncjobx.cli import values
from asyncjobx.cli.output import say, show, warn
from asyncjobx.config.display import toml_key, toml_value
from asyncjobx.config.settings import Config
from asyncjobx.config.sources import PROJECT_FILE
from asyncjobx.home.layout import default_home
from asyncjobx.model.errors import AsyncJobXError, ConfigError
from asyncjobx.model.options import Option
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.plugins.loading.registry import Entry, Registry
from asyncjobx.runner.options import option_sets

_HEAD = """\
# Settings for asyncjobx, in this folder and below it. `asyncjobx config` shows those in effect,
# and `asyncjobx runopts` every option of a scheduler.

# scheduler = {scheduler}
"""
_TAIL = """\
# Defaults for a component's arguments.
# [components."dist.ddp"]
# j = "2x8"
# h = "gpu.xlarge"

# Where runs are recorded.
# [trackers.fsspec]
# root = "s3://bucket/runs"

# Any of the above, for `--profile prod` or ASYNCJOBX_PROFILE=prod.
# [profiles.prod]
# scheduler = {scheduler}
"""
_BLANKS: dict[object, object] = {bool: False, int: 0, float: 0.0, list: [], dict: {}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-s", "--schedulers", metavar="A,B", help="only these (default: all that are installed)"
    )
    parser.add_argument(
        "-a", "--all", action="store_true", help="also the options that have a default"
    )
    parser.add_argument("--print", action="store_true", help="print it, and write no file")


def run(args: argparse.Namespace) -> None:
    config = Config.load(home=default_home(), profile=args.profile)
    registry = Registry(config.plugins)
    chosen = values.names(args.schedulers or "")
    sections = {}
    for name in chosen or registry.names("schedulers"):
        try:
            entry = registry.find("schedulers", name)
            sections[entry.provider.name] = "\n".join(_section(registry, entry, args.all)) + "\n"
        except AsyncJobXError as error:
            if chosen:
                raise
            warn(f"{name} is left out: {error}")
    scheduler = toml_value(chosen[0] if chosen else config.scheduler)
    head, tail = (part.format(scheduler=scheduler) for part in (_HEAD, _TAIL))
    text = "\n".join([head, *sections.values(), tail])
    if args.print:
        show(text, end="")
        return
    _create(text)
    say(f"wrote {os.path.abspath(PROJECT_FILE)}")
    for path in config.files:
        if os.path.basename(path) == PROJECT_FILE:
            warn(f"only the nearest {PROJECT_FILE} is read, so {path} no longer applies here")


def _create(text: str) -> None:
    try:
        with open(PROJECT_FILE, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ConfigError(
            f"{PROJECT_FILE} exists, and is left as it is; `--print` shows the template"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot write {PROJECT_FILE}: {error.strerror}") from None


def _section(registry: Registry, entry: Entry, everything: bool) -> Iterator[str]:
    yield f"[{toml_key('schedulers', entry.provider.name)}]"
    for options in option_sets(registry, entry.load_class(Scheduler)):
        for spec in options.options:
            if everything or spec.default is None:
                yield from (f"## {line}" for line in textwrap.wrap(_about(spec), 97))
                yield f"# {toml_key(spec.key)} = {toml_value(_example(spec))}"


def _about(spec: Option) -> str:
    facts = [spec.type_name]
    if spec.default is None:
        facts.append("required" if spec.required else "unset by default")
    if spec.secret:
        facts.append("a secret, better kept in the home's config.toml")
    return f"{spec.help} ({'; '.join(facts)})".strip()


def _example(spec: Option) -> object:
    if spec.default is not None and not spec.secret:
        return spec.default
    kind = spec.type
    while (origin := typing.get_origin(kind) or kind) not in _BLANKS and typing.get_args(kind):
        kind = typing.get_args(kind)[0]  # of a union or a Literal
    return kind if isinstance(kind, str | int) else _BLANKS.get(origin, "")
