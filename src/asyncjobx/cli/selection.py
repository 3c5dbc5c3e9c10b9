"""From handles, ids, sweeps and globs to apps, and one call for each of them."""

from __future__ import annotations

import argparse
import asyncio
import fnmatch
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from asyncjobx._torchx.notes import looks_like_old_handle, old_handle_error
from asyncjobx.cli.output import exit_code, report
from asyncjobx.model.errors import AsyncJobXError, UsageError, suggestion
from asyncjobx.model.handles import parse_handle

if TYPE_CHECKING:
    from asyncjobx.home.sweeps import Sweep
    from asyncjobx.runner.runner import Runner

T = TypeVar("T")
_AT_ONCE = 1000


def add_apps(parser: argparse.ArgumentParser, nargs: str = "+", default: str = "") -> None:
    about = "a handle, an app id, a sweep's id or a glob of ids" + (
        default and f" (default: {default})"
    )
    parser.add_argument("apps", nargs=nargs, metavar="APP", help=about)


def app_id(handle: str) -> str:
    return handle.rpartition("/")[2]


def is_glob(word: str) -> bool:
    return any(sign in word for sign in "*?[")


def matcher(words: Sequence[str]) -> Callable[[str], object]:
    """Tells whether any of the words means a handle. No words mean all."""
    patterns = [("" if "://" in word else ".*/(?!.*/)") + fnmatch.translate(word) for word in words]
    return re.compile("|".join(patterns)).match


class Selection:
    """A command's apps. One app's trouble is reported and sets `exit_code`; the others go on."""

    def __init__(
        self, runner: Runner, deleted: Sequence[str] = (), *, every_run: bool = False
    ) -> None:
        """`deleted` are more handles that ids and globs may mean.

        A sweep or a glob means only the latest run of each trial, unless `every_run`.
        """
        self.handles: list[str] = []
        self.exit_code = 0
        self.values: dict[str, dict[str, str]] = {}
        """Of each run of a trial in the home, by handle. It is filled by the first id or glob."""
        self._runner = runner
        self._deleted = deleted
        self._every_run = every_run
        self._home: dict[str, list[str]] | None = None
        self._sweeps: dict[str, list[list[str]]] = {}
        self._replaced_by: dict[str, str] = {}
        self._reported: set[str] = set()

    @classmethod
    async def of(
        cls,
        runner: Runner,
        words: Iterable[str],
        deleted: Sequence[str] = (),
        *,
        every_run: bool = False,
    ) -> Selection:
        selection = cls(runner, deleted, every_run=every_run)
        handles = [handle for word in words for handle in await selection.try_resolve(word)]
        selection.handles = list(dict.fromkeys(handles))
        return selection

    async def resolve(self, word: str) -> list[str]:
        if "://" in word and not is_glob(word) and not looks_like_old_handle(word):
            parse_handle(word)
            return [word]
        home = await self.read_home()
        if "://" in word and looks_like_old_handle(word):
            prefix = word.rpartition("/")[0] + "/"
            if not any(handle.startswith(prefix) for handle in chain(*home.values())):
                raise old_handle_error(word)
            if not is_glob(word):
                return [word]
        if is_glob(word):
            if found := list(filter(matcher([word]), chain(*home.values()))):
                return self._latest(found)
            raise UsageError(f"no app matches {word!r}")
        if self.is_sweep(word):
            places = self._sweeps[word]
            if others := [handle for handle in home.get(word, ()) if handle not in self._deleted]:
                raise _sweep_or_app(word, others[0])
            if len(places) > 1:
                globs = (f"{runs[0].rpartition('/')[0]}/{word}-*" for runs in places)
                raise UsageError(f"{word} is the id of several sweeps: {', '.join(globs)}")
            return self._latest([run for run in places[0] if run in home.get(app_id(run), ())])
        if word not in home:
            # Only a hint: the glob may also match the trials of a sweep with a longer id.
            if any(app_id(handle).startswith(f"{word}-") for handle in self._deleted):
                present = filter(matcher([f"{word}-*"]), await self._runner.handles())
                other = app_id(next(present, ""))
                raise UsageError(
                    f"unknown app: {word}; if it is a sweep that was deleted, name its trials "
                    f"with the glob '{word}-*'"
                    + (other and f", but that also matches {other}, which is not deleted")
                )
            hint = (
                suggestion(word, [*home, *self._sweeps])
                or "; one submitted from elsewhere needs its full handle"
            )
            raise UsageError(f"unknown app: {word}{hint}")
        if len(home[word]) > 1:
            raise UsageError(f"{word} is the id of several apps: {', '.join(home[word])}")
        return home[word]

    async def among(self, word: str, listed: Sequence[str]) -> list[str]:
        """Like `resolve`, but it chooses from the handles of a scheduler's listing."""
        await self.read_home()
        runs = set(chain(*self._sweeps.get(word, ())))
        trials = [handle for handle in listed if handle in runs]
        apps = list(filter(matcher([word]), listed))
        if trials and apps:
            raise _sweep_or_app(word, apps[0])
        if not (trials or apps):
            raise UsageError(f"no listed app matches {word!r}")
        return self._latest(trials or apps)

    def is_sweep(self, word: str) -> bool:
        """Whether the word is a sweep's id. Call `read_home` first."""
        return word in self._sweeps

    async def try_resolve(self, word: str) -> list[str]:
        try:
            return await self.resolve(word)
        except UsageError as error:
            self.fail(error)
            return []

    async def each(self, call: Callable[[str], Awaitable[T]]) -> AsyncIterator[tuple[str, T]]:
        """The results in order. The calls are made together, so that they share queries."""
        for start in range(0, len(self.handles), _AT_ONCE):
            handles = self.handles[start : start + _AT_ONCE]
            results = await asyncio.gather(*map(call, handles), return_exceptions=True)
            for handle, result in zip(handles, results, strict=True):
                if isinstance(result, AsyncJobXError):
                    self.fail(result)
                elif isinstance(result, BaseException):
                    raise result
                else:
                    yield handle, result

    async def do(self, call: Callable[[str], Awaitable[None]]) -> None:
        async for _ in self.each(call):
            pass

    def fail(self, error: AsyncJobXError) -> None:
        self.exit_code = max(self.exit_code, exit_code(error))
        if str(error) not in self._reported:  # an outage says the same of every app
            self._reported.add(str(error))
            report(error)

    async def read_home(self) -> dict[str, list[str]]:
        """The handles by id."""
        from asyncjobx.runner.runner import engine_of
        from asyncjobx.runner.statuses.home_listing import home_sweeps

        if self._home is None:
            self._home, engine = {}, await engine_of(self._runner)
            for handle in dict.fromkeys([*await self._runner.handles(), *self._deleted]):
                self._home.setdefault(app_id(handle), []).append(handle)
            home = engine.home
            sweeps = await asyncio.to_thread(home_sweeps, home, engine.router) if home else []
            for prefix, sweep in sweeps:
                self._add_sweep(prefix, sweep)
        return self._home

    def _add_sweep(self, prefix: str, sweep: Sweep) -> None:
        runs = []
        for trial in sweep.trials.values():
            latest = prefix + trial.app_id
            earlier = [prefix + run for run in sweep.earlier_runs(trial)]
            self._replaced_by |= dict.fromkeys(earlier, latest)
            self.values |= dict.fromkeys([*earlier, latest], trial.values)
            runs += [*earlier, latest]
        self._sweeps.setdefault(sweep.id, []).append(runs)

    def _latest(self, handles: list[str]) -> list[str]:
        chosen = set() if self._every_run else set(handles)
        return [handle for handle in handles if self._replaced_by.get(handle) not in chosen]


def _sweep_or_app(word: str, handle: str) -> UsageError:
    return UsageError(f"{word} is the id of a sweep and of an app: '{word}-*', {handle}")
