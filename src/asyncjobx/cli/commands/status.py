"""Show the state of apps and their replicas, with a failed worker's traceback."""

from __future__ import annotations

import argparse
import json
import textwrap

from asyncjobx.cli import output, values
from asyncjobx.cli.output import STYLES, has_colour, paint, printable, stdout
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UsageError
from asyncjobx.model.status import AppStatus, ReplicaStatus, error_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    parser.add_argument(
        "--roles", "--role", type=values.names, metavar="A,B", help="only these roles"
    )
    output.add_json_flag(parser, "print one line an app")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as (runner, _):
        selection, gap = await Selection.of(runner, args.apps), ""
        roles: set[str] = set()
        async for _handle, status in selection.each(runner.status):
            roles.update(role.role for role in status.roles)
            if args.json:
                output.print_json(status.to_json(args.roles))
            else:
                output.show(gap + _render(status, args.roles))
                gap = "\n"
        if roles and (unknown := set(args.roles or ()) - roles):
            raise UsageError(f"no role {min(unknown)!r}; there are: {', '.join(sorted(roles))}")
        return selection.exit_code


def _render(status: AppStatus, roles: list[str] | None) -> str:
    chosen = [role for role in status.roles if not roles or role.role in roles]
    replicas = [replica for role in chosen for replica in role.replicas]
    stale = " (stale: the backend did not answer)" if status.stale else ""
    fields = {
        "Name": status.name,
        "State": f"{status.state}{stale}",
        "Reason": status.reason,
        "Message": status.msg,
        "Restarts": str(status.num_restarts or ""),
        "Submitted": values.format_time(status.submit_time),
        "Started": values.format_time(status.start_time),
        "Ended": values.format_time(status.end_time),
        "Run time": values.run_time(status),
        "Native id": status.native_id,
        "Code": status.source and status.source.version and str(status.source),
        "Folder": status.source and status.source.directory,
        "Options": "\n".join(_option(*item) for item in (status.options or {}).items()),
        "Outputs": status.output_dir,
        "URL": status.ui_url,
        "Metadata": "\n".join(f"{key}={value}" for key, value in status.metadata.items()),
        "Replicas": "\n".join(map(_replica, replicas)),
    }
    lines = [status.handle]
    for title, value in fields.items():
        if value:
            text = printable(value).replace("\n", "\n" + " " * 13)
            colour = STYLES.get(text) if title == "State" and has_colour(stdout()) else None
            lines.append(f"  {title + ':':<11}{paint(text, colour)}")
    errors: dict[str, str] = {}  # replicas often fail alike, and the app repeats the first
    for replica in replicas:
        errors.setdefault(error_text(replica.structured_error_msg), f" in {_name(replica)}")
    errors.setdefault(error_text(status.structured_error_msg), "")
    for error, where in errors.items():
        if error:
            lines += [f"  Error{where}:", textwrap.indent(printable(error), "    ")]
    return "\n".join(lines)


def _option(key: str, value: object) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _replica(replica: ReplicaStatus) -> str:
    parts = [_name(replica), replica.state.name]
    if replica.exit_code is not None:
        code = replica.exit_code
        parts.append(f"exit code {code}" if code >= 0 else f"signal {-code}")
    if replica.attempt:
        parts.append(f"attempt {replica.attempt}")
    if replica.hostname:
        parts.append(f"on {replica.hostname}")
    return "  ".join(parts)


def _name(replica: ReplicaStatus) -> str:
    return f"{replica.role}[{replica.id}]"
