"""One poller per scheduler and location, which serves every `status`, `wait` and `watch`."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar, cast

from asyncjobx.home.index import Record
from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendUnavailableError,
    HomeError,
    PluginError,
    RunnerClosedError,
    UnknownAppError,
)
from asyncjobx.model.status import AppStatus, other_run
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.plugins.kit.pacing import Backoff
from asyncjobx.runner.records import Records, Run
from asyncjobx.runner.statuses.provenance import with_provenance
from asyncjobx.runner.statuses.publisher import Publisher
from asyncjobx.runner.statuses.sightings import Evidence, Sighting, as_deleted, of_trial
from asyncjobx.runner.statuses.watched import Subscriber
from asyncjobx.runner.tasks import Tasks, log, plugin_errors, sliced, translated

_POLL_TIMEOUT = 120
_REPLIES_AT_ONCE = 250  # these are unpacked together, and share their reads of the home

T = TypeVar("T")


class Observer:
    def __init__(
        self,
        scheduler: Scheduler[Any],
        prefix: str,
        records: Records,
        on_change: Callable[[AppStatus], None],
    ) -> None:
        self._scheduler = scheduler
        self._prefix = prefix
        self._records = records
        lag = scheduler.capabilities.listing_lag
        self._publisher = Publisher(prefix, lag, records, on_change)
        self._watched, self._recent = self._publisher.watched, self._publisher.recent
        self._due: dict[str, object] = {}
        """The apps to poll, each with what was pushed of it, if that alone made it due."""
        self._asked: set[str] = set()  # those of `_due` that are polled even if nobody watches
        self._queries: list[asyncio.Future[dict[str, Sighting]]] = []
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._polling = self._listening = self._closed = False
        self._refreshing = False  # all watched apps are about to be polled
        self._next_round = 0.0
        self._interval = scheduler.capabilities.poll_interval

    async def query(self, app_ids: Collection[str]) -> dict[str, Sighting]:
        """Answers from a poll that begins after this call. They may include other apps."""
        if self._closed:
            raise RunnerClosedError
        if not app_ids:
            return {}
        future = asyncio.get_running_loop().create_future()
        self._queries.append(future)
        self._asked.update(app_ids)
        self._poll_soon(app_ids)
        answers: dict[str, Sighting] | None = await future
        if answers is None:
            raise RunnerClosedError
        return answers

    def subscribe(self, app_id: str, subscriber: Subscriber, uid: str | None = None) -> None:
        """Call `subscriber` with one run's present sighting and each new one, up to the last.

        That is the run `uid`, or else the one that has the id now.
        """
        if self._closed:
            subscriber(Sighting(None, RunnerClosedError()))
            return
        if not self._listening:
            self._listening = True
            if type(self._scheduler).changes is not Scheduler.changes:
                self._refreshing = True
                self._tasks.spawn(self._listen())
        if not self._watched:
            self._interval = self._scheduler.capabilities.poll_interval
            self._next_round = time.monotonic() + self._interval
        if not self._publisher.subscribe(app_id, subscriber, uid) and not self._refreshing:
            self._poll_soon([app_id])

    def unsubscribe(self, app_id: str, subscriber: Subscriber) -> None:
        self._publisher.unsubscribe(app_id, subscriber)

    def submitted(self, app_id: str, status: AppStatus) -> None:
        """Remember an app that the backend has accepted, as it may not list it yet."""
        known = self._recent.get(app_id)
        if known is None or other_run(known.uid, status.uid):
            self._publisher.remember(app_id, status)

    def last_status(self, app_id: str) -> AppStatus | None:
        return self._publisher.last_status(app_id)

    def refresh(self, app_ids: Collection[str]) -> None:
        """Poll those of the apps that are watched, as they may have changed."""
        if not self._closed and (due := [app_id for app_id in app_ids if app_id in self._watched]):
            self._poll_soon(due)

    def forget(self, app_id: str, uid: str | None) -> None:
        if (known := self._recent.get(app_id)) and not other_run(known.uid, uid):
            del self._recent[app_id]
        self.refresh([app_id])

    async def close(self) -> None:
        self._closed = True
        await self._tasks.cancel()
        _answer(self._queries, None)
        self._publisher.close()

    def _poll_soon(self, app_ids: Collection[str]) -> None:
        self._due.update(dict.fromkeys(app_ids))
        self._wake.set()
        if not self._polling:
            self._polling = True
            self._tasks.spawn(self._poll_forever())

    def _refresh_all(self) -> None:
        self._refreshing = False
        self.refresh(self._watched)

    async def _listen(self) -> None:
        backoff = Backoff(0.2, 30)
        while True:
            failure = None
            # Runs once `changes` has begun to listen: what happened before that was not pushed.
            asyncio.get_running_loop().call_soon(self._refresh_all)
            try:
                async with contextlib.aclosing(self._scheduler.changes()) as changes:
                    async for app_ids in changes:
                        backoff.reset()
                        self._take_push(app_ids)
            except Exception as error:
                log.debug("%s stopped pushing changes", self._prefix, exc_info=True)
                failure = error
            await backoff.sleep(failure)

    def _take_push(self, changed: Collection[str]) -> None:
        """A pushed status waits for the next round, so that no older reply can come after it."""
        statuses = changed.items() if isinstance(changed, Mapping) else ()
        pushed = {i: s for i, s in statuses if i in self._watched and i not in self._due}
        self.refresh(changed)
        self._due.update(pushed)

    async def _poll_forever(self) -> None:
        pacing = self._scheduler.capabilities
        while True:
            while not self._due and not (self._watched and time.monotonic() >= self._next_round):
                self._wake.clear()
                wait = self._next_round - time.monotonic() if self._watched else None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._wake.wait()
            full_round = time.monotonic() >= self._next_round
            due, asked, self._due, self._asked = self._due, self._asked, {}, set()
            watched = self._watched if full_round else due.keys() & self._watched.keys()
            app_ids = [*watched, *(i for i in asked if i not in self._watched)]
            if not app_ids:  # they have ended since
                continue
            queries, self._queries = self._queries, []
            sightings = None
            try:
                sightings, changed, pause = await self._round(app_ids, asked, due)
            finally:
                _answer(queries, sightings)
            if changed:
                self._interval = pacing.poll_interval
            elif full_round:
                longest = max(pacing.poll_interval, pacing.max_poll_interval)
                self._interval = min(self._interval * 1.5, longest)
            upcoming = time.monotonic() + self._interval
            self._next_round = upcoming if full_round else min(self._next_round, upcoming)
            # Even with no pause, this lets callers that were just answered ask again together.
            await asyncio.sleep(max(pause, pacing.min_poll_gap))

    async def _round(
        self, app_ids: list[str], asked: set[str], pushed: Mapping[str, object]
    ) -> tuple[dict[str, Sighting], bool, float]:
        """Poll and publish. Returns the sightings of `asked`, whether anything changed, and how
        long to pause."""
        self._publisher.polls += 1
        sightings: dict[str, Sighting] = {}
        changed, failure = False, None
        for batch in _batches(app_ids, self._scheduler.capabilities.max_poll_batch):
            began, replies = time.time(), dict[str, object]()
            try:
                replies = replies if failure else await self._ask(self._poll, batch, pushed)
            except AsyncJobXError as error:
                failure = error  # it counts for the later batches too
            async for part in sliced(_batches(batch, _REPLIES_AT_ONCE)):
                # Taken out of `replies`, so that they are not all freed in one go.
                taken = {i: reply for i in part if (reply := replies.pop(i, failure)) is not None}
                async for app_id, reply in sliced(await self._interpret(part, taken, began)):
                    sighting, is_news = self._publisher.publish(app_id, reply)
                    changed |= is_news
                    if app_id in asked:
                        sightings[app_id] = sighting
        return sightings, changed, getattr(failure, "retry_after", None) or 0.0

    async def _poll(self, app_ids: list[str], pushed: Mapping[str, object]) -> dict[str, object]:
        ends = {i: pushed[i] for i in app_ids if self._ends_followed_run(i, pushed.get(i))}
        rest = [app_id for app_id in app_ids if app_id not in ends]
        return {**await self._scheduler.poll(rest), **ends} if rest else ends

    def _ends_followed_run(self, app_id: str, pushed: object) -> bool:
        """Whether a push saves a poll. However old it is, a run's end stays true. But it cannot
        tell which run has the id now, so it serves only subscribers that follow its run."""
        return (
            isinstance(pushed, AppStatus)
            and pushed.is_terminal()
            and pushed.uid is not None
            and self._publisher.followed_runs(app_id) == [pushed.uid]
            and self._is_plain(app_id, pushed)
        )

    async def _interpret(
        self, app_ids: list[str], replies: dict[str, object], began: float
    ) -> list[tuple[str, AppStatus | Evidence]]:
        """For each app, the next status of its run, or else all that is known of the id."""
        async for app_id in sliced(app_ids):
            self._publisher.unpack(app_id)
        if not self._scheduler.capabilities.keeps_records:
            try:
                replies = await self._ask(with_provenance, replies, self._records, self.last_status)
            except AsyncJobXError as error:
                replies = dict.fromkeys(app_ids, error)
        unusual = [i for i in app_ids if not self._is_plain(i, replies.get(i))]
        evidence = await self._gather_evidence(unusual, replies, began) if unusual else {}
        return [(i, evidence.get(i) or cast(AppStatus, replies[i])) for i in app_ids]

    async def _ask(self, call: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Call the scheduler, with a timeout. Only our own errors come out."""
        with plugin_errors(self._prefix), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_TIMEOUT):
                return await call(*arguments)
        raise BackendUnavailableError(f"{self._prefix} did not answer in time")

    def _is_plain(self, app_id: str, reply: object) -> bool:
        """Whether the reply is a status of the one run that is known or wanted under the id."""
        if not isinstance(reply, AppStatus):
            return False
        recent = self._recent.get(app_id)
        return not (recent and other_run(recent.uid, reply.uid)) and not any(
            other_run(uid, reply.uid) for uid in self._publisher.followed_runs(app_id)
        )

    async def _gather_evidence(
        self, app_ids: list[str], replies: Mapping[str, object], began: float
    ) -> dict[str, Evidence]:
        records: dict[str, Record] = {}
        trials = {}
        try:
            records = await self._records.read(app_ids)
            trials = await self._records.trials(
                [i for i in app_ids if not self._checked(replies.get(i))]
            )
        except HomeError as error:
            replies = {**dict.fromkeys(app_ids, error), **replies}
        capabilities = self._scheduler.capabilities
        evidence, gone = {}, set[Run]()
        for app_id in app_ids:
            reply, watched = self._checked(replies.get(app_id)), self._watched.get(app_id)
            recent, record = self._recent.get(app_id), records.get(app_id)
            recorded = record.status if record else None
            has_home = self._records.has_index or capabilities.keeps_records
            if reply is None and has_home and not recorded:
                recent = None  # neither the backend nor the home has it, so it was deleted
            seen = watched.status if watched and not watched.unsubmitted else None
            recent = seen if recent and recent == seen else recent  # packing has made it a copy
            just_submitted = recent and seen and other_run(recent.uid, seen.uid)
            order = (recent, seen, recorded) if just_submitted else (seen, recent, recorded)
            known = [status for status in order if status]
            evidence[app_id] = Evidence(
                self._prefix + app_id, reply, known, began - capabilities.listing_lag
            )
            if app_id in trials and not known:
                evidence[app_id].trial = of_trial(self._prefix + app_id, *trials[app_id], began)
            if not isinstance(reply, AsyncJobXError):
                uids = {*self._publisher.followed_runs(app_id), *(s.uid for s in known)}
                uids -= {s.uid for s in known if s.is_terminal()} | {reply and reply.uid}
                gone.update((app_id, uid) for uid in uids if uid)
        for (app_id, uid), outcome in (await self._outcomes(gone) if gone else {}).items():
            if isinstance(outcome, AppStatus):
                evidence[app_id].outcomes[uid] = outcome
            else:  # giving up now would turn a success into a cancellation
                evidence[app_id].reply = outcome
        return evidence

    def _checked(self, reply: object) -> AppStatus | AsyncJobXError | None:
        if reply is None or isinstance(reply, UnknownAppError):
            return None
        if isinstance(reply, AppStatus | AsyncJobXError):
            return reply
        return PluginError(f"{self._prefix} gave {reply!r:.200} as a status")

    async def _outcomes(self, runs: set[Run]) -> dict[Run, AppStatus | AsyncJobXError]:
        """How deleted runs ended, according to this home or else the backend."""
        found: dict[Run, AppStatus | AsyncJobXError] = {**await self._records.outcomes(runs)}

        async def ask(run: Run) -> None:
            try:
                if status := await self._ask(self._scheduler.final_status, *run):
                    found[run] = as_deleted(status)
            except Exception as error:
                found[run] = translated(error, self._prefix)

        await asyncio.gather(*map(ask, runs - found.keys()))
        return found


def _batches(app_ids: list[str], size: int | None) -> Iterator[list[str]]:
    size = size or len(app_ids)
    return (app_ids[start : start + size] for start in range(0, len(app_ids), size))


def _answer(queries: list[asyncio.Future[Any]], sightings: dict[str, Sighting] | None) -> None:
    for future in queries:
        if not future.done():
            future.set_result(sightings)
