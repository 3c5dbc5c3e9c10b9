"""Picks up apps from their journals, after their supervisor was killed.

The standby inherits the jobs as its children, and so loses nothing. Any other supervisor can only
watch and stop them.
"""

from __future__ import annotations

import os
import time

from asyncjobx.builtin.local.records import journal, owners, roster
from asyncjobx.builtin.local.records.state import EXITED, RUNNING, STARTING, Record
from asyncjobx.builtin.local.supervisor import relay, spawning
from asyncjobx.builtin.local.supervisor.app import App, Run
from asyncjobx.builtin.local.supervisor.environments import Environments
from asyncjobx.gang import processes


def take_over(
    directory: str, owner_id: str, environments: Environments, *, inherited: bool
) -> list[App]:
    """For a standby: the apps of its dead supervisor, whose jobs it may have `inherited`."""
    apps = []
    for name in journal.names(directory):
        folder = f"{directory}/{name}"
        if name.startswith(f"{journal.DRAFT}{owner_id}-"):
            journal.discard_draft(folder)
        try:
            data = None if name.startswith(".") else journal.read(folder)
            state = journal.replay(data) if data and owner_id.encode() in data else None
        except (OSError, journal.DamagedError):
            continue
        if state and not state.end and state.owner["id"] == owner_id:
            apps.append(app := App(folder, state, None))
            if state.claim["owner"]["id"] == owner_id:
                _restore_environment(app, environments)
    children = _settled_children(owner_id) if inherited else set()
    unknown = children - {r.pid for app in apps for r in app.state.replicas if r.phase == RUNNING}
    apps.sort(key=_launch_time)
    for app in apps:
        if inherited and app.environment is not None:
            _resume_launch(app, unknown)
        else:
            _search_for_launched(app)
        _restore_runs(app, children, visible=True)
    return apps


def adopt(directory: str, owner: Record, app_id: str) -> App | None:
    """Become the owner of an unfinished app, if its supervisor and standby are both gone."""
    folder = f"{directory}/{app_id}"
    try:
        with open(f"{folder}/{journal.JOURNAL}", "r+b") as lock:
            owners.hold_lock(lock.fileno())  # so that only one supervisor adopts it
            state = journal.load(folder)
            if not state or state.end or not owners.is_gone(directory, state.owner, owner):
                return None
            former = state.owner
            app, visible = App(folder, state, None), owners.shares_pids(former, owner)
            if not visible:  # these were counted on another boot's clock
                app.gang.time_limit = app.gang.signalled = None
            _search_for_launched(app)
            _restore_runs(app, set(), visible=visible)
            if state.after or state.is_queued:
                app.stop("FAILED", "LOST", spawning.NEVER_STARTED)
            app.record({"event": "owner", "owner": owner})
            app.end_if_over()
            if not app.writer.flush():
                raise OSError(f"cannot write to {folder}/{journal.JOURNAL}")
    except (FileNotFoundError, journal.DamagedError):
        return None
    roster.before_unlocking(directory, former["id"])
    journal.remove(owners.lock_path(directory, former["id"]))
    return app


def _restore_environment(app: App, environments: Environments) -> None:
    """An app whose secrets are lost gets no environment, so that nothing starts without them."""
    claim = app.state.claim
    secrets = environments.load(claim["secrets"]) if "secrets" in claim else {}
    if secrets is not None:
        app.environment, app.secrets = environments.load(claim["environment"]), secrets


def _starting(app: App) -> list[int]:
    return [i for i, replica in enumerate(app.state.replicas) if replica.phase == STARTING]


def _launch_time(app: App) -> float:
    return min((app.state.replicas[index].launched for index in _starting(app)), default=0.0)


def _settled_children(owner_id: str) -> set[int]:
    """Our children, without relays. A child has our marker until its `exec`, so wait for that."""
    while True:
        children = {
            p for p in processes.children(os.getpid()) if processes.name_of(p) != relay.NAME
        }
        if not any(owners.marker_of(pid) == owners.SUPERVISOR + owner_id for pid in children):
            return children
        time.sleep(0.005)


def _resume_launch(app: App, unknown: set[int]) -> None:
    """Each spawn is journalled before the next, so at most one child has no record."""
    if not (indexes := _starting(app)):
        return
    marker = Run(app, indexes[0]).marker
    earliest = app.state.replicas[indexes[0]].launched - processes.RESOLUTION
    candidates = [
        (found == marker, -process.born, pid)
        for pid in unknown
        if (process := processes.look_up(pid))
        and process.session == pid
        and process.born >= earliest
        and (found := owners.marker_of(pid)) in (marker, None)  # a zombie has none
    ]
    unknown.clear()
    if candidates:
        _spawned(app, indexes.pop(0), max(candidates)[2])
    if indexes:
        spawning.find_programs(app, indexes)


def _search_for_launched(app: App) -> None:
    """A replica that may have run is never started again: if it cannot be found, it is lost."""
    if not (indexes := _starting(app)):
        return
    youngest_first = sorted(processes.table().items(), key=lambda item: -item[1].born)
    leaders = {owners.marker_of(pid): pid for pid, p in youngest_first if p.session == pid}
    for index in indexes:
        run = Run(app, index)
        if pid := leaders.get(run.marker):
            _spawned(app, index, pid)
        else:
            app.exited(run, None)


def _spawned(app: App, index: int, pid: int) -> None:
    app.record({"event": "spawn", "replica": index, "pid": pid, "clock": processes.clock()})


def _restore_runs(app: App, children: set[int], *, visible: bool) -> None:
    journal.remove(f"{app.writer.folder}/{journal.UNWRITTEN}")
    for index, replica in enumerate(app.state.replicas):
        if replica.phase not in (RUNNING, EXITED):
            continue
        run = Run(app, index)
        run.is_child = replica.phase == RUNNING and replica.pid in children
        run.strays_escape = not run.is_child
        alive = visible and replica.phase == RUNNING and processes.is_alive(run.pid, run.seen)
        if not (run.is_child or alive):
            if replica.phase == RUNNING:
                app.exited(run, None)
            run.exited, run.pid = True, 0  # by now the pid may be anyone's
        if visible:
            app.runs[index] = run
