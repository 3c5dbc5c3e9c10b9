"""Holds back apps until those that they come after have succeeded."""

from __future__ import annotations

from asyncjobx.builtin.local.records import journal, layout, owners
from asyncjobx.builtin.local.supervisor import recovery
from asyncjobx.gang.processes import clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.builtin.local.supervisor.app import App
    from asyncjobx.builtin.local.supervisor.engine import Engine

_PAUSE = 0.1


class Dependencies:
    """The ends of this supervisor's apps are told; the journals of the others are polled."""

    def __init__(self, engine: Engine) -> None:
        self.next_poll = float("inf")
        self._engine = engine
        self._waiting: dict[str, tuple[str, dict[App, None]]] = {}  # by the awaited app's token

    def add(self, app: App) -> None:
        for app_id, token in app.state.after.items():
            self._waiting.setdefault(token, (app_id, {}))[1][app] = None
            if token not in self._engine.apps:
                self.next_poll = min(self.next_poll, clock() + _PAUSE)

    def ended(self, app: App, state: str) -> None:
        for token in app.state.after.values():
            if token in self._waiting:
                self._waiting[token][1].pop(app, None)
                if not self._waiting[token][1]:
                    del self._waiting[token]
        self._release(app.state.token, state)

    def poll(self) -> None:
        began, engine = clock(), self._engine
        foreign = [(t, app_id) for t, (app_id, _) in self._waiting.items() if t not in engine.apps]
        for token, app_id in foreign:
            try:
                state = journal.load(f"{engine.directory}/{app_id}")
                if state is None or state.token != token:
                    self._release(token, layout.deleted_outcome(engine.directory, token))
                elif state.end:
                    self._release(token, state.end["state"])
                elif owners.is_gone(engine.directory, state.owner, engine.owner):
                    recovery.adopt(engine, app_id)
            except OSError:
                continue
            except (journal.DamagedError, *journal.MALFORMED):
                self._release(token, "FAILED")
        pause = max(_PAUSE, 100 * (clock() - began))
        self.next_poll = clock() + min(pause, 2.0) if foreign else float("inf")

    def _release(self, token: str, state: str | None) -> None:
        app_id, apps = self._waiting.pop(token, ("", {}))
        for app in apps:
            if state == "SUCCEEDED":
                app.record({"event": "cleared", "app": app_id})
            else:
                what = f"ended {state}" if state else "was deleted"
                app.stop("CANCELLED", f"{app_id}, which it was to run after, {what}")
            self._engine.touch(app)
