"""The home's records, from the event loop: concurrent calls share one trip to a thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Literal, TypeVar, cast

from asyncjobx.home.deleted import DeletedRuns, KeptOutputs
from asyncjobx.home.index import Begun, Index, Record
from asyncjobx.home.layout import Home, Place
from asyncjobx.home.summaries import Summaries
from asyncjobx.home.sweeps import Launch, Sweep, Sweeps, Trial
from asyncjobx.model.errors import HomeError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.kit.pacing import calls_in_a_thread
from asyncjobx.runner.tasks import log

T = TypeVar("T")
Run = tuple[str, str]
"""An app's id and a uid."""


class Records:
    """Calls take effect in the order in which they were made.

    There is no index where the scheduler keeps its own records, and nothing at all without a
    home. Then writes do nothing, and reads find nothing.
    """

    def __init__(self, home: Home | None, place: Place, *, has_index: bool) -> None:
        self._index = Index(home.folder(place)) if home and has_index else None
        self._deleted = DeletedRuns(home, place) if home else None
        self._summaries = Summaries(home, place) if home else None
        self.sweeps = Sweeps(home, place) if home else None
        self._calls = calls_in_a_thread(size=200)

    @property
    def has_index(self) -> bool:
        return self._index is not None

    async def begin(self, app_id: str, record: Record) -> Begun | None:
        return await self._call(partial(self._index.begin, app_id, record)) if self._index else None

    async def accept(self, begun: Begun | None, uid: str | None) -> None:
        if self._index and begun:
            await self._if_possible(partial(self._index.accept, begun, uid))

    async def withdraw(self, begun: Begun | None) -> None:
        if self._index and begun:
            await self._if_possible(partial(self._index.withdraw, begun))

    def note(self, app_id: str, status: AppStatus) -> None:
        """Keep a status, in the background."""
        if self._index and not self._index.is_noted(app_id, status):
            self._calls(partial(_try_writing, partial(self._index.note, app_id, status)))

    async def read(self, app_ids: Collection[str]) -> dict[str, Record]:
        if not (app_ids and (index := self._index)):
            return {}
        return await self._call(lambda: {i: record for i in app_ids if (record := index.read(i))})

    async def origins(self, uids: Mapping[str, str | None]) -> dict[str, Record]:
        return await self._call(partial(self._index.origins, uids)) if uids and self._index else {}

    async def journals(self, app_id: str) -> list[str]:
        return await self._call(partial(self._index.journals, app_id)) if self._index else []

    async def remove(
        self, app_id: str, uid: str | None, earlier: Collection[str], *, is_latest: bool
    ) -> None:
        if self._index:
            await self._call(partial(self._index.remove, app_id, uid, earlier, is_latest=is_latest))
        if self._summaries:
            await self._call(partial(self._summaries.forget, app_id))

    async def add_outcome(self, app_id: str, status: AppStatus) -> None:
        if self._deleted:
            await self._if_possible(partial(self._deleted.add_outcome, app_id, status))

    async def outcomes(self, runs: Iterable[Run]) -> dict[Run, AppStatus]:
        if not (deleted := self._deleted):
            return {}
        return await self._call(lambda: {r: end for r in runs if (end := deleted.outcome(*r))})

    async def add_outputs(self, app_id: str, kept: KeptOutputs) -> None:
        if self._deleted:
            await self._if_possible(partial(self._deleted.add_outputs, app_id, kept))

    async def outputs(self, app_id: str, uid: str | None = None) -> list[KeptOutputs]:
        if not self._deleted:
            return []
        return await self._call(partial(self._deleted.outputs, app_id, uid))

    async def supersede_outputs(self, app_id: str, uid: str | None) -> None:
        if self._deleted:
            await self._if_possible(partial(self._deleted.supersede, app_id, uid))

    async def forget_outputs(self, app_id: str, uid: str | None) -> None:
        if self._deleted:
            await self._call(partial(self._deleted.forget_outputs, app_id, uid))

    async def trials(self, app_ids: Collection[str]) -> dict[str, tuple[Sweep, Trial]]:
        if not (app_ids and self.sweeps):
            return {}
        return await self._call(partial(self.sweeps.find, app_ids))

    async def mark_trial(self, app_id: str, event: Literal["cancelled", "deleted"]) -> bool:
        """Returns whether the app is a trial."""
        if not (sweeps := self.sweeps) or not await self.trials([app_id]):
            return False
        mark = partial(sweeps.mark, app_id, event)
        await (self._call(mark) if event == "cancelled" else self._if_possible(mark))
        return True

    def end_sweep(self, launch: Launch) -> asyncio.Future[None]:
        """It takes place in the background, unless the result is cancelled."""
        return self._calls(partial(cast(Sweeps, self.sweeps).end, launch))

    async def flush(self) -> None:
        if self._index:
            await self._call(lambda: None)

    def _call(self, call: Callable[[], T]) -> Awaitable[T]:
        return self._calls(call)

    async def _if_possible(self, write: Callable[[], None]) -> None:
        await self._call(partial(_try_writing, write))


def _try_writing(write: Callable[[], None]) -> None:
    """The backend has the truth, so a full disk must not turn its answer into an error."""
    try:
        write()
    except HomeError as error:
        log.warning("%s", error)
