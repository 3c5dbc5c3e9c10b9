"""Holds back apps until those that they come after have succeeded."""

from __future__ import annotations

from collections.abc import Callable

from asyncjobx.builtin.local.records import journal, layout, owners
from asyncjobx.builtin.local.records.state import Record
from asyncjobx.builtin.local.supervisor.app import App
from asyncjobx.gang.processes import clock

_PAUSE = 0.1


class Dependencies:
    """The engine reports the ends of its own `apps`. The journals of other apps are polled."""

    def __init__(
        self, directory: str, owner: Record, apps: dict[str, App], touch: Callable[[App], None]
    ) -> None:
        self.next_poll = float("inf")
        self._directory = directory
        self._owner = owner
        self._apps = apps
        self._touch = touch
        self._waiting: dict[str, tuple[str, dict[App, None]]] = {}  # by the awaited app's token

    def add(self, app: App) -> None:
        for app_id, token in app.state.after.items():
            self._waiting.setdefault(token, (app_id, {}))[1][app] = None
            if token not in self._apps:
                self.next_poll = min(self.next_poll, clock() + _PAUSE)

    def ended(self, app: App, state: str) -> None:
        for token in app.state.after.values():
            if token in self._waiting:
                self._waiting[token][1].pop(app, None)
                if not self._waiting[token][1]:
                    del self._waiting[token]
        self._release(app.state.token, state)

    def poll(self, adopt: Callable[[str], None]) -> None:
        began = clock()
        foreign = [(t, app_id) for t, (app_id, _) in self._waiting.items() if t not in self._apps]
        for token, app_id in foreign:
            try:
                state = journal.load(f"{self._directory}/{app_id}")
                if state is None or state.token != token:
                    self._release(token, layout.deleted_outcome(self._directory, token)[0])
                elif state.end:
                    self._release(token, state.end["state"])
                elif owners.is_gone(self._directory, state.owner, self._owner):
                    adopt(app_id)
            except OSError:
                continue
            except (journal.DamagedError, *journal.MALFORMED):
                self._release(token, "FAILED")
        pause = max(_PAUSE, 100 * (clock() - began))
        self.next_poll = clock() + min(pause, 2.0) if foreign else float("inf")

    def _release(self, token: str, state: str) -> None:
        app_id, apps = self._waiting.pop(token, ("", {}))
        for app in apps:
            if state == "SUCCEEDED":
                app.record({"event": "cleared", "app": app_id})
            else:
                fate = f"ended {state}" if state else "was deleted"
                app.stop("CANCELLED", "DEPENDENCY", f"{app_id}, which it was to run after, {fate}")
            self._touch(app)
