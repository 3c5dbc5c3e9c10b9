"""Offers the built-in commands through the same hook, and under the same rules, as any other."""

from asyncjobx.cli.commands import COMMANDS
from asyncjobx.plugins import Provider, hookimpl

distribution = "asyncjobx"


@hookimpl
def asyncjobx_commands() -> list[Provider]:
    return [
        Provider(name, f"asyncjobx.cli.commands.{name}", help=text)
        for name, text in COMMANDS.items()
    ]
