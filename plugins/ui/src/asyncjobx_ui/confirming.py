"""Asks before a cancel, a rerun or a pull, and reports how it went."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from textual.screen import Screen

from asyncjobx_ui.model.actions import Actions, Outcome
from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.rows import Group
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain, plural
from asyncjobx_ui.widgets.dialogs import Confirm

_FLAG_ADVICE = "give --current-code (current_code=True)"


class Confirmations:
    """The runs are fixed when the question is asked, whatever the list does before the answer."""

    def __init__(self, screen: Screen[None], fleet: Fleet) -> None:
        self._screen, self._fleet = screen, fleet
        self._actions = Actions(fleet.runner)
        self._folder = "."
        self._under_way: list[str] = []

    @property
    def busy(self) -> str:
        """What is being done, if anything."""
        return f"{self._under_way[-1]}…" if self._under_way else ""

    def ask(self, action: str, selected: Run | Group) -> None:
        {"cancel": self._cancel, "rerun": self._rerun, "pull": self._pull}[action](selected)

    def _cancel(self, selected: Run | Group) -> None:
        if not (runs := [run for run in _runs(selected) if not run.ended]):
            self._screen.notify("Nothing to cancel: it has ended.")
            return

        async def cancel(_: str) -> None:
            outcome = await self._actions.cancel(runs)
            done = outcome.done
            self._report(outcome, f"Cancelling {done[0] if len(done) == 1 else _count(done)}")

        note = "Records, logs and outputs stay."
        dialog = Confirm(f"Cancel {_name(runs)}?", runs, note, {"y": "yes, cancel"})
        self._confirm(dialog, f"cancelling {_name(runs)}", cancel)

    def _rerun(self, selected: Run | Group) -> None:
        runs = _runs(selected)
        if isinstance(selected, Group):
            runs = [run for run in runs if run.phase == "failed"]
        if not runs:
            self._screen.notify("No trial has failed. To rerun another, select it.")
            return

        async def rerun(answer: str) -> None:
            outcome = await self._actions.rerun(runs, current_code=answer == "t")
            done = outcome.done
            self._report(outcome, f"Submitted {done[0] if len(done) == 1 else _count(done)}")
            for handle in done:
                await self._fleet.learn(handle)

        note = "A new run gets a new id, and the same options and code."
        if any(run.handle in self._fleet.trials for run in runs):
            note += " It is not part of the sweep; for that, use `sweep --rerun-failed`."
        answers = {"y": "yes, rerun", "t": "with today's code"}
        dialog = Confirm(f"Rerun {_name(runs)}?", runs, note, answers)
        self._confirm(dialog, f"rerunning {_name(runs)}", rerun)

    def _pull(self, selected: Run | Group) -> None:
        if not (runs := [run for run in _runs(selected) if run.state != "unsubmitted"]):
            self._screen.notify("Nothing to pull: it is not submitted yet.")
            return

        async def pull(folder: str) -> None:
            self._folder = folder
            outcome = await self._actions.pull(runs, folder)
            done = outcome.done
            where = f"to {done[0]}" if len(done) == 1 else f"{_count(done)} to {folder}"
            self._report(outcome, f"Pulled {where}")

        note = "Each app's outputs go to a folder named after it, in:"
        dialog = Confirm(f"Pull {_name(runs)}?", runs, note, {"enter": "pull"}, self._folder)
        self._confirm(dialog, f"pulling {_name(runs)}", pull)

    def _confirm(self, dialog: Confirm, doing: str, act: Callable[[str], Awaitable[None]]) -> None:
        async def work(answer: str) -> None:
            try:
                await act(answer)
            finally:
                self._under_way.remove(doing)

        def answered(answer: str | None) -> None:
            if answer is not None:
                self._under_way.append(doing)
                self._screen.run_worker(work(answer))

        self._screen.app.push_screen(dialog, answered)

    def _report(self, outcome: Outcome, success: str) -> None:
        if outcome.done:
            self._screen.notify(plain(success), markup=False)
        if errors := outcome.errors:
            more = f" (and {plural(len(errors) - 1, 'more error')})" if errors[1:] else ""
            message = plain(errors[0][:1000]).replace(_FLAG_ADVICE, "press r and then t") + more
            self._screen.notify(message, severity="error", timeout=20, markup=False)


def _runs(selected: Run | Group) -> list[Run]:
    runs = selected.runs if isinstance(selected, Group) else [selected]
    return sorted(runs, key=lambda run: run.order)


def _name(runs: Sequence[Run]) -> str:
    return runs[0].id if len(runs) == 1 else _count(runs)


def _count(apps: Sequence[object]) -> str:
    return plural(len(apps), "app")
