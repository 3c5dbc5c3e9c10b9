"""Run one app for each combination of values, and end with a table of how each went.

  asyncjobx sweep --id lr --over lr=0.1,0.01 --over seed=1,2 -- python train.py {lr} {seed}

WHAT is as for `run`; {NAME} in it, or in its app file, stands for the value. Run again with
the same --id, a sweep starts only the trials that it has not started. Ctrl-C stops no job.
"""

from __future__ import annotations

import argparse
import asyncio
import re
from typing import Any

from asyncjobx.cli import values
from asyncjobx.cli.filtering import add_metadata_flag
from asyncjobx.cli.flags import add_launch_flags
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.launching import grid
from asyncjobx.cli.launching.app_source import apply_flags, is_app_file, make_app
from asyncjobx.cli.launching.arguments import Launch, prepare
from asyncjobx.cli.launching.plans import WorkspaceLines, plan_json, print_plan
from asyncjobx.cli.launching.sizes import SIZE_FLAGS
from asyncjobx.cli.launching.trial_logs import TrialLogs
from asyncjobx.cli.output import add_json_flag, exit_code, print_json, print_table, say, show
from asyncjobx.cli.progress import BuildProgress
from asyncjobx.cli.selection import app_id
from asyncjobx.cli.session import Session, open_session
from asyncjobx.cli.versions import note_mixed_code, version_of
from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import AsyncJobXError, UsageError
from asyncjobx.model.handles import generate_app_id
from asyncjobx.model.serial import app_from_dict, app_to_dict
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.runner import Runner
from asyncjobx.runner.streams.result_stream import is_same_app
from asyncjobx.runner.submitting.capabilities import check_app_id
from asyncjobx.runner.submitting.trials import Trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --over NAME=A,B [OPTION...] WHAT"
    add = parser.add_argument
    add("--over", action="append", required=True, metavar="NAME=A,B", help="an axis of the grid")
    add("--limit", type=values.count, metavar="N", help="at most N trials unfinished at a time")
    add("--rerun-failed", action="store_true", help="run failed and cancelled trials once more")
    add_launch_flags(parser, "what the trials' ids begin with")
    add_metadata_flag(parser, "each trial's metadata, by which `list` and others can filter")
    add_json_flag(parser, "print one line a trial")


async def run(args: argparse.Namespace) -> int:
    if args.rerun_failed and not args.id:
        raise UsageError("--rerun-failed needs the --id of the earlier sweep")
    if args.id == "":  # from an unset variable; a made-up id would start every trial again
        raise UsageError("--id is empty")
    if args.words and re.fullmatch(r"\w+=[^:/]*", args.words[0]):
        raise UsageError(f"{args.words[0]} follows no flag; {grid.ONE_AXIS}")
    trials, prefix = grid.trials(args.over), args.id or generate_app_id("sweep", 16)
    for name in ("id", "cfg", "scheduler", "workspace", "after", "secret", "parent_run_id"):
        if grid.fill(given := getattr(args, name), next(iter(trials.values())), set()) != given:
            raise UsageError(f"--{name} is the same for all trials, so it takes no {{NAME}}")
    progress, logs = BuildProgress(), TrialLogs()
    async with open_session(args, progress, [logs] if args.log else []) as session:
        runner = session.runner
        apps = await _make_apps(trials, args, session.engine)
        launch = await prepare(args, session, apps.values())
        if args.limit and args.detach and not launch.capabilities.limits:
            raise UsageError(
                f"{launch.scheduler} cannot enforce --limit itself, so the sweep must stay to "
                "submit the rest; leave out -d"
            )
        check_app_id(f"{prefix}-{max(trials, key=len)}", launch.scheduler, launch.capabilities)
        if args.rerun_failed or (args.id and not args.dryrun):
            await _check_same_sweep(session, launch, args, trials, apps)
        if args.dryrun:
            await _dry_run(runner, launch, args, prefix, trials, apps)
            return 0
        results = runner.map(
            apps,
            limit=args.limit,
            id_prefix=prefix,
            rerun_failed=args.rerun_failed,
            wait=not args.detach,
            **launch.arguments,
        )
        results.on_plan, results.values = WorkspaceLines(), trials
        results.how_to_resume = f"run the same sweep again with --id {prefix}"
        say(f"Sweep {prefix}: {values.plural(len(apps), 'trial')}. Ctrl-C leaves them running.")
        rows: dict[str, dict[str, Any]] = {}
        code = 0
        stopped = f"Started trials keep running. To go on, run this again with --id {prefix}"
        with on_interrupt(stopped), progress:
            async with logs.shown(runner), results:
                async for key, result in results:
                    reused = isinstance(result, AppStatus) and results.was_reused(key)
                    rows[key] = row = {**_row(trials[key], result), "reused": reused}
                    code = max(code, _exit_code(result))
                    if not args.detach:
                        spelt = " ".join(f"{name}={value}" for name, value in trials[key].items())
                        say(f"[{len(rows)}/{len(apps)}] {spelt} {_state(row)}")
    if count := sum(row["reused"] for row in rows.values()):
        say(f"Reused {values.plural(count, 'trial')} that an earlier call submitted.")
    _print_rows([rows[key] for key in trials], as_json=args.json)
    return code


async def _make_apps(
    trials: dict[str, grid.Values], args: argparse.Namespace, engine: Engine
) -> dict[str, AppDef]:
    """Makes all apps at once, so that a bad value is found before anything starts."""
    apps, used = {}, set[str]()
    loaded: dict[str, dict[str, Any]] = {}
    names = ("words", "name", "image", "env", "metadata", *SIZE_FLAGS)
    flags = {name: given for name in names if (given := getattr(args, name))}
    filled = argparse.Namespace(**vars(args))
    for key, trial in trials.items():
        vars(filled).update(grid.fill(flags, trial, used))
        if len(filled.words) == 1 and is_app_file(path := filled.words[0]):
            if path not in loaded:
                loaded[path] = app_to_dict(await make_app([path], engine))
            app = app_from_dict(grid.fill(loaded[path], trial, used))
        else:
            app = await make_app(filled.words, engine)
        grid.check_axes(trial, used)
        apps[key] = apply_flags(app, filled, engine.registry)
    return apps


async def _check_same_sweep(
    session: Session,
    launch: Launch,
    args: argparse.Namespace,
    trials: dict[str, grid.Values],
    apps: dict[str, AppDef],
) -> None:
    """Refuse to add another command's trials to a sweep, whose results would then mix the two.

    One earlier trial is compared with the app that this command makes of the same values.
    """
    runner, axes = session.runner, next(iter(trials.values())).keys()
    earlier = await runner.trials(args.id)
    keys = {handle: grid.trial_key(given) for handle, given in earlier.items()}
    handles = [handle for handle, key in keys.items() if key in apps]
    if apps.keys() - keys.values():  # new trials must also fit those that this grid leaves out
        handles += [handle for handle, key in keys.items() if key not in apps]
    statuses = await asyncio.gather(*map(runner.status, handles), return_exceptions=True)
    to_rerun = (AppState.FAILED, AppState.CANCELLED) if args.rerun_failed else ()
    for handle, status in zip(handles, statuses, strict=True):
        if not (isinstance(status, AppStatus) and status.uid and status.state not in to_rerun):
            continue
        if earlier[handle].keys() != axes:
            raise _another_command(args.id, handle)
        if (app := apps.get(keys[handle])) is None:
            try:
                [app] = (await _make_apps({"": earlier[handle]}, args, session.engine)).values()
            except UsageError:  # such as a value that names a file which is gone
                continue
        plan = await runner.dryrun(app, app_id=app_id(handle), **launch.arguments)
        if plan.handle == handle and not await is_same_app(plan):
            raise _another_command(args.id, handle)
        return


def _another_command(sweep_id: str, handle: str) -> UsageError:
    return UsageError(
        f"the sweep {sweep_id} ran another command or had other flags, as "
        f"`describe {app_id(handle)}` shows; give this one another --id"
    )


async def _dry_run(
    runner: Runner,
    launch: Launch,
    args: argparse.Namespace,
    prefix: str,
    trials: dict[str, grid.Values],
    apps: dict[str, AppDef],
) -> None:
    first = next(iter(apps))
    # A policy may choose the sweep's location, so only a plan tells where the earlier runs are.
    first_plan = await runner.dryrun(apps[first], app_id=f"{prefix}-{first}", **launch.arguments)
    runs = Trials(first_plan._launch.target, prefix, rerun_failed=args.rerun_failed)
    ids = await runs.preview(apps)
    reused = runs.reused if args.rerun_failed else set()  # else few trials were asked about

    async def plan(key: str) -> Plan:
        if ids[key] == app_id(first_plan.handle):
            return first_plan
        return await runner.dryrun(apps[key], app_id=ids[key], **launch.arguments)

    if args.json:
        for key in apps:
            mark = {"reused": key in reused} if args.rerun_failed else {}
            print_json({"values": trials[key], **mark, **plan_json(await plan(key))})
        return
    title = "none to submit"
    if new := [key for key in apps if key not in reused]:
        print_plan(await plan(new[0]))
        show("")
        title = f"above is the first of {len(new):,}{' to submit' if reused else ''}"
    show(f"=== TRIALS ({title}) ===")
    cells = {key: f"{ids[key]} (reused)" if key in reused else ids[key] for key in apps}
    print_table([*trials[first], "APP ID"], ([*trials[key].values(), cells[key]] for key in apps))


def _row(trial: grid.Values, result: AppStatus | AsyncJobXError) -> dict[str, Any]:
    if isinstance(result, AsyncJobXError):
        handle = getattr(result, "handle", None)
        fields = {"handle": handle, "state": "ERROR", "exit_code": None, "msg": str(result)}
        return {"values": trial, **fields, "source": None}
    replicas = [replica for role in result.roles for replica in role.replicas]
    # The replica that failed, before those that were stopped because of it.
    decisive = [replica for replica in replicas if replica.state is result.state] or replicas
    return {
        "values": trial,
        "handle": result.handle,
        "state": result.state.name,
        "exit_code": next((r.exit_code for r in decisive if r.exit_code is not None), None),
        "msg": result.msg,
        "source": result.source and result.source.to_json(),
    }


def _state(row: dict[str, Any]) -> str:
    return f"{row['state']}{' (reused)' if row['reused'] else ''}"


def _exit_code(result: AppStatus | AsyncJobXError) -> int:
    if isinstance(result, AsyncJobXError):
        return exit_code(result)
    return int(result.is_terminal() and result.state is not AppState.SUCCEEDED)


def _print_rows(rows: list[dict[str, Any]], *, as_json: bool) -> None:
    code = {"CODE": "code"} if note_mixed_code(rows) else {}
    if as_json:
        for row in rows:
            print_json(row)
        return
    columns = {"STATE": "state", "EXIT": "exit_code", **code, "HANDLE": "handle", "CAUSE": "msg"}
    rows = [{**row, "state": _state(row), "code": version_of(row)} for row in rows]
    cells = ([*row["values"].values(), *(row[key] for key in columns.values())] for row in rows)
    print_table([*rows[0]["values"], *columns], cells)
