"""One poller per scheduler and location, which serves every `status`, `wait` and `watch`."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from asyncjobx.home.index import Record
from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    HomeError,
    PluginError,
    RunnerClosedError,
    UnknownAppError,
)
from asyncjobx.model.status import AppState, AppStatus, other_run
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.plugins.kit.pacing import Backoff
from asyncjobx.runner.records import Records, Run
from asyncjobx.runner.statuses.provenance import with_provenance
from asyncjobx.runner.statuses.sightings import Evidence, Sighting, addressed, as_deleted, of_trial
from asyncjobx.runner.tasks import Tasks, log, plugin_errors, translated

_REMEMBERED = 1000  # statuses kept of apps that nobody watches, to answer with in an outage
_POLL_TIMEOUT = 120
_REFUSAL_GRACE = 60  # a restarting server refuses some calls, and that must not end a wait
_APPS_PER_ITERATION = 100  # of the event loop

T = TypeVar("T")
Subscriber = Callable[[Sighting], None]


@dataclass(slots=True)
class _Watched:
    subscribers: dict[Subscriber, None] = field(default_factory=dict)
    """The subscribers of the run that `last` describes."""
    last: Sighting | None = None
    answered_at: float = -math.inf
    joining: dict[Subscriber, tuple[str | None, int]] | None = None
    """New subscribers, until a poll tells which run has the id. Each has the uid that it wants, if
    any, and the number of the last poll that had begun when it subscribed."""

    @property
    def status(self) -> AppStatus | None:
        return self.last.status if self.last else None

    @property
    def unsubmitted(self) -> bool:
        return bool(self.last and self.last.unsubmitted)

    def softened(self, sighting: Sighting) -> Sighting:
        """Treat a refusal that comes soon after a good answer as an outage."""
        if sighting.error is None:
            self.answered_at = time.monotonic()
        elif isinstance(sighting.error, BackendRefusedError) and (
            time.monotonic() < self.answered_at + _REFUSAL_GRACE
        ):
            return Sighting(sighting.status, BackendUnavailableError(str(sighting.error)))
        return sighting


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
        self._on_change = on_change
        self._watched: dict[str, _Watched] = {}
        self._recent: OrderedDict[str, AppStatus] = OrderedDict()
        self._due: set[str] = set()
        self._asked: set[str] = set()  # those of `_due` that are polled even if nobody watches
        self._queries: list[asyncio.Future[dict[str, Sighting]]] = []
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._polling = self._listening = self._closed = False
        self._refreshing = False  # all watched apps are about to be polled
        self._polls = 0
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
        watched = self._watched.setdefault(app_id, _Watched())
        same_run = watched.status and watched.status.uid == uid
        if watched.last and same_run:
            watched.subscribers[subscriber] = None
            subscriber(watched.last)
            return
        watched.joining = watched.joining or {}
        watched.joining[subscriber] = uid, self._polls
        if not self._refreshing:
            self._poll_soon([app_id])

    def unsubscribe(self, app_id: str, subscriber: Subscriber) -> None:
        if watched := self._watched.get(app_id):
            watched.subscribers.pop(subscriber, None)
            if watched.joining:
                watched.joining.pop(subscriber, None)
            if not (watched.subscribers or watched.joining):
                del self._watched[app_id]

    def submitted(self, app_id: str, status: AppStatus) -> None:
        """Remember an app that the backend has accepted, as it may not list it yet."""
        known = self._recent.get(app_id)
        if known is None or other_run(known.uid, status.uid):
            self._remember(app_id, status)

    def last_status(self, app_id: str) -> AppStatus | None:
        watched = self._watched.get(app_id)
        return self._recent.get(app_id) or (watched.status if watched else None)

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
        while self._watched:
            _, watched = self._watched.popitem()
            for subscriber in [*watched.subscribers, *(watched.joining or ())]:
                subscriber(Sighting(None, RunnerClosedError()))

    def _poll_soon(self, app_ids: Collection[str]) -> None:
        self._due.update(app_ids)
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
                        self.refresh(app_ids)
            except Exception as error:
                log.debug("%s stopped pushing changes", self._prefix, exc_info=True)
                failure = error
            await backoff.sleep(failure)

    async def _poll_forever(self) -> None:
        pacing = self._scheduler.capabilities
        while True:
            while not self._due and not (self._watched and time.monotonic() >= self._next_round):
                self._wake.clear()
                wait = self._next_round - time.monotonic() if self._watched else None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._wake.wait()
            if full_round := time.monotonic() >= self._next_round:
                self._due.update(self._watched)
            app_ids = [i for i in self._due if i in self._watched or i in self._asked]
            self._due, self._asked = set(), set()
            if not app_ids:  # they have ended since
                continue
            queries, self._queries = self._queries, []
            sightings = None
            try:
                sightings, changed, pause = await self._round(app_ids)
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

    async def _round(self, app_ids: Sequence[str]) -> tuple[dict[str, Sighting], bool, float]:
        """Poll and publish. Also tells whether anything changed, and how long to pause."""
        began, pause = time.time(), 0.0
        self._polls += 1
        replies: Mapping[str, object]
        try:
            replies = await self._ask(self._poll, app_ids)
        except AsyncJobXError as error:
            replies = dict.fromkeys(app_ids, error)
            pause = getattr(error, "retry_after", None) or 0.0
        unusual = [i for i in app_ids if not self._is_plain(i, replies.get(i))]
        evidence = await self._gather_evidence(unusual, replies, began) if unusual else {}
        sightings, changed = {}, False
        for count, app_id in enumerate(app_ids, 1):
            if app_id in evidence:
                changed |= self._publish_deleted(app_id, evidence[app_id])
                sighting = evidence[app_id].present()
            else:
                sighting = Sighting(cast(AppStatus, replies[app_id]))
            sightings[app_id] = sighting
            changed |= self._publish(app_id, sighting, evidence.get(app_id))
            if count % _APPS_PER_ITERATION == 0:
                await asyncio.sleep(0)
        return sightings, changed, pause

    async def _poll(self, app_ids: Sequence[str]) -> Mapping[str, object]:
        replies = dict(await self._scheduler.poll(app_ids))
        if self._scheduler.capabilities.keeps_records:
            return replies
        return await with_provenance(replies, self._records, self.last_status)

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
            other_run(uid, reply.uid) for uid in self._followed_runs(app_id)
        )

    def _followed_runs(self, app_id: str) -> list[str | None]:
        if (watched := self._watched.get(app_id)) is None:
            return []
        wanted = [uid for uid, _ in watched.joining.values()] if watched.joining else []
        return [watched.status.uid, *wanted] if watched.status else wanted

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
            just_submitted = recent and seen and other_run(recent.uid, seen.uid)
            order = (recent, seen, recorded) if just_submitted else (seen, recent, recorded)
            known = [status for status in order if status]
            evidence[app_id] = Evidence(
                self._prefix + app_id, reply, known, began - capabilities.listing_lag
            )
            if app_id in trials and not known:
                evidence[app_id].trial = of_trial(self._prefix + app_id, *trials[app_id], began)
            if not isinstance(reply, AsyncJobXError):
                uids = {*self._followed_runs(app_id), *(s.uid for s in known)}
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

    def _publish_deleted(self, app_id: str, evidence: Evidence) -> bool:
        """If the run that was being followed has been deleted, tell its subscribers its end."""
        watched = self._watched.get(app_id)
        if not (watched and (seen := watched.status) and seen.uid):
            return False
        sighting = evidence.of(seen.uid)
        if not (sighting.status and sighting.is_last() and sighting.status is not evidence.reply):
            return False
        if not sighting.deleted and not other_run(evidence.known[0].uid, seen.uid):
            return False  # it is lost, and as no other run is known that is the present status
        evidence.known = [status for status in evidence.known if status is not seen]
        self._changed(app_id, sighting.status)
        self._tell(app_id, watched, sighting)
        return True

    def _publish(self, app_id: str, sighting: Sighting, evidence: Evidence | None) -> bool:
        watched = self._watched.get(app_id)
        last = watched.last if watched else None
        sighting = watched.softened(sighting) if watched else sighting
        status = sighting.status
        if watched and watched.status and status and other_run(watched.status.uid, status.uid):
            # A newer run is known, but the backend has yet to tell how the followed one ended.
            self._admit(app_id, watched, sighting, evidence)
            return False
        same = last and last.status == status and type(last.error) is type(sighting.error)
        news = not same or sighting.is_last()
        if news and status and not (status.stale or sighting.unsubmitted):
            before = (last and last.status) or self._recent.get(app_id)
            self._remember(app_id, status)
            if before is None or before.state is not status.state or before.uid != status.uid:
                self._changed(app_id, status)
        elif status is None and sighting.is_last():
            self._recent.pop(app_id, None)
        if watched is None:
            return False
        if news:
            self._tell(app_id, watched, sighting)
        if watched.joining:
            self._admit(app_id, watched, sighting, evidence)
        return news

    def _tell(self, app_id: str, watched: _Watched, sighting: Sighting) -> None:
        subscribers, watched.last = list(watched.subscribers), sighting
        if sighting.is_last():
            watched.subscribers, watched.last = {}, None
            if not watched.joining:
                del self._watched[app_id]
        for subscriber in subscribers:
            subscriber(sighting)

    def _admit(
        self, app_id: str, watched: _Watched, present: Sighting, evidence: Evidence | None
    ) -> None:
        """Give their first sighting to the subscribers that came before this poll began."""
        joining = watched.joining or {}
        for subscriber, (uid, came_in) in list(joining.items()):
            if came_in == self._polls or subscriber not in joining:
                continue
            follows_present = uid is None or (present.status and present.status.uid in (uid, None))
            sighting = present if follows_present or not evidence else evidence.of(uid)
            if sighting.is_last():
                if sighting.status and sighting is not present:
                    self._records.note(app_id, sighting.status)
                self.unsubscribe(app_id, subscriber)
            elif watched.last and watched.status == sighting.status and follows_present:
                del joining[subscriber]
                watched.subscribers[subscriber] = None
            subscriber(sighting)
        watched.joining = watched.joining or None

    def _changed(self, app_id: str, status: AppStatus) -> None:
        self._records.note(app_id, status)
        self._on_change(addressed(status, self._prefix + app_id))

    def _remember(self, app_id: str, status: AppStatus) -> None:
        self._recent[app_id] = status
        self._recent.move_to_end(app_id)
        while len(self._recent) > _REMEMBERED:
            oldest = next(iter(self._recent.values()))
            if oldest.state is AppState.SUBMITTED and oldest.submit_time:
                age = time.time() - oldest.submit_time.timestamp()
                if age < self._scheduler.capabilities.listing_lag:
                    break  # forgetting it now would make it unknown
            self._recent.popitem(last=False)


def _answer(queries: list[asyncio.Future[Any]], sightings: dict[str, Sighting] | None) -> None:
    for future in queries:
        if not future.done():
            future.set_result(sightings)
