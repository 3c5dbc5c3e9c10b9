"""Ends an attempt's processes, all of them: SIGTERM, then SIGKILL after the grace period.

A process belongs to an attempt by its session, its marker or its ancestors. An orphan with none of
the three is stopped once every attempt that could have started it is being stopped.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable

from asyncjobx.builtin.local.records.owners import SUPERVISOR, marker_of
from asyncjobx.builtin.local.supervisor.app import Run
from asyncjobx.gang import processes
from asyncjobx.gang.processes import Process, clock, signal_group

_LINGER = 0.1  # lets what an attempt leaves behind, such as a `tee`, finish by itself
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.25


class _Stop:
    def __init__(self, run: Run, delay: float) -> None:
        self.term_at = clock() + delay
        self.kill_at = self.term_at + run.app.state.request["grace_period"]
        self.members: dict[int, float] = {}  # with when they were seen
        self.warned: set[int] = set()
        self.immune: set[int] = set()  # we may not signal them, as under sudo


class Stopper:
    def __init__(self, running: dict[int, Run], reaper: int | None) -> None:
        """`reaper` is the process to which orphans go, if the system has such a thing."""
        self.next_sweep = float("inf")
        self._running = running
        self._reaper = reaper
        self._stops: dict[Run, _Stop] = {}
        self._rested_at = 0.0
        self._pause = _SHORTEST_PAUSE

    def stop(self, run: Run, delay: float = 0.0) -> None:
        if run not in self._stops:
            self._stops[run] = _Stop(run, delay)
        self._pause = _SHORTEST_PAUSE
        self.next_sweep = min(self.next_sweep, self._rested_at)

    def exited(self, run: Run) -> bool:
        """Returns whether the attempt left nothing behind. If it may have, `sweep` takes over."""
        if run.is_child and not self._may_have_leftovers(run):
            self._stops.pop(run, None)
            return True
        self.stop(run, _LINGER)
        return False

    def sweep(self) -> list[Run]:
        """Signal what is due, and return the attempts of which nothing is left."""
        self.next_sweep = float("inf")
        if not self._stops:
            return []
        began = clock()
        table = processes.table()
        self._replace_dead_reaper()
        now, finished = clock(), []
        for run, pids in self._members(table).items():
            stop = self._stops[run]
            stop.members = dict.fromkeys(pids - stop.immune, now)
            if stop.members:
                self._signal(run, stop, table)
            elif run.exited:
                finished.append(run)
                del self._stops[run]
        self._rested_at = clock() + (clock() - began)  # leaves half the time for other work
        if self._stops:
            self.next_sweep = self._rested_at + self._pause
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
        return finished

    def _may_have_leftovers(self, run: Run) -> bool:
        """Runs after each exit, so it reads only one file unless there are orphans."""
        self._replace_dead_reaper(run)
        if self._reaper is None:
            return run in self._stops or signal_group(run.pid, 0)
        return run.strays_escape or any(
            marker_of(pid) in (None, run.marker)
            for pid in self._orphans(processes.children(self._reaper))
            if pid != run.pid
        )

    def _replace_dead_reaper(self, *just_exited: Run) -> None:
        if self._reaper not in (None, os.getppid(), os.getpid()):
            self._reaper = os.getpid() if processes.become_subreaper() else None
            for run in (*just_exited, *self._running.values(), *self._stops):
                run.strays_escape = True

    def _orphans(self, children: Iterable[int]) -> list[int]:
        me = os.getpid()
        return [pid for pid in children if pid != me and pid not in self._running]

    def _members(self, table: dict[int, Process]) -> dict[Run, set[int]]:
        def is_spared(pid: int) -> bool:
            return table[pid].zombie or (marker_of(pid) or "").startswith(SUPERVISOR)

        children = processes.children_by_parent(table)
        roots = self._roots(table, children)
        return {run: processes.subtrees(children, pids, is_spared) for run, pids in roots.items()}

    def _roots(
        self, table: dict[int, Process], children: dict[int, list[int]]
    ) -> dict[Run, list[int]]:
        roots = {
            run: [pid for pid, seen in stop.members.items() if _is_same(table.get(pid), seen)]
            for run, stop in self._stops.items()
        }
        # A pid is not reused while its session has members, so only its leader needs checking.
        sessions = {
            run.pid: run
            for run in roots
            if run.pid and (run.pid not in table or _is_same(table[run.pid], run.seen))
        }
        for pid, process in table.items():
            if process.session in sessions:
                roots[sessions[process.session]].append(pid)

        orphans = set(self._orphans(children.get(self._reaper, ()))) if self._reaper else set()
        everywhere = self._reaper is None or any(run.strays_escape for run in roots)
        markers = {run.marker: run for run in roots}
        others = [run.replica.launched for run in self._running.values() if run not in roots]
        unclaimed_before = min(others, default=float("inf")) - processes.RESOLUTION
        for pid in table if everywhere else orphans:
            marker, process = marker_of(pid), table[pid]
            unclaimed = marker is None and pid in orphans and process.session not in sessions
            if marker in markers:
                roots[markers[marker]].append(pid)
            elif unclaimed and process.born < unclaimed_before:
                roots[max(roots, key=lambda run: self._stops[run].kill_at)].append(pid)
        return roots

    def _signal(self, run: Run, stop: _Stop, table: dict[int, Process]) -> None:
        now = clock()
        if now < stop.term_at:
            return
        if stop.warned and now >= stop.kill_at:
            number, pids = signal.SIGKILL, set(stop.members)
        elif not stop.warned or run.exited:  # spare a live replica's new clean-up processes
            number, pids = signal.SIGTERM, stop.members.keys() - stop.warned
        else:
            return
        stop.warned |= pids
        if run.is_child and not run.exited and signal_group(run.pid, number):
            # That also reached whatever was forked since the table was read.
            pids = {pid for pid in pids if _group(pid) != run.pid}
        for pid in sorted(pids, key=lambda pid: table[pid].born):
            if not processes.send(pid, stop.members[pid], number):
                stop.immune.add(pid)


def _is_same(process: Process | None, seen: float) -> bool:
    return process is not None and process.born <= seen


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
