"""The interactive terminal UI of asyncjobx."""

from asyncjobx.plugins import Provider, hookimpl

__all__: list[str] = []


@hookimpl
def asyncjobx_commands() -> list[Provider]:
    return [Provider("ui", "asyncjobx_ui.command", help="Browse apps, logs and sweeps, live")]
