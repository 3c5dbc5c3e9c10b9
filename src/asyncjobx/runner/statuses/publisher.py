"""Keeps the last status of each app, and tells subscribers what a poll has changed."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable

from asyncjobx.model.errors import RunnerClosedError
from asyncjobx.model.status import AppState, AppStatus, other_run
from asyncjobx.runner.records import Records
from asyncjobx.runner.statuses import packing
from asyncjobx.runner.statuses.sightings import Evidence, Sighting, addressed
from asyncjobx.runner.statuses.watched import Subscriber, Watched

_REMEMBERED = 1000  # statuses kept of apps that nobody watches, to answer with in an outage


class Publisher:
    def __init__(
        self,
        prefix: str,
        listing_lag: float,
        records: Records,
        on_change: Callable[[AppStatus], None],
    ) -> None:
        self.watched: dict[str, Watched] = {}
        self.recent: OrderedDict[str, AppStatus] = OrderedDict()
        self.polls = 0
        """How many polls have begun."""
        self._prefix = prefix
        self._listing_lag = listing_lag
        self._records = records
        self._on_change = on_change

    def subscribe(self, app_id: str, subscriber: Subscriber, uid: str | None) -> bool:
        """Returns whether the subscriber has had its first sighting, and so needs no poll."""
        watched = self.watched.setdefault(app_id, Watched())
        if (last := watched.last) and last.status and last.status.uid == uid:
            watched[subscriber] = None
            subscriber(last)
            return True
        watched[subscriber] = uid, self.polls
        return False

    def unsubscribe(self, app_id: str, subscriber: Subscriber) -> None:
        if watched := self.watched.get(app_id):
            watched.pop(subscriber, None)
            if not watched:
                del self.watched[app_id]

    def close(self) -> None:
        while self.watched:
            for subscriber in self.watched.popitem()[1]:
                subscriber(Sighting(None, RunnerClosedError()))

    def last_status(self, app_id: str) -> AppStatus | None:
        watched = self.watched.get(app_id)
        return self.recent.get(app_id) or (watched.status if watched else None)

    def followed_runs(self, app_id: str) -> list[str | None]:
        if (watched := self.watched.get(app_id)) is None:
            return []
        wanted = [joining[0] for joining in watched.values() if joining]
        return [status.uid, *wanted] if (status := watched.status) else wanted

    def remember(self, app_id: str, status: AppStatus) -> None:
        self.recent[app_id] = status
        self.recent.move_to_end(app_id)
        while len(self.recent) > _REMEMBERED:
            oldest = next(iter(self.recent.values()))
            submitted = oldest.submit_time if oldest.state is AppState.SUBMITTED else None
            if submitted and time.time() - submitted.timestamp() < self._listing_lag:
                break  # forgetting it now would make it unknown
            self.recent.popitem(last=False)

    def unpack(self, app_id: str) -> None:
        """Call this before an app's reply is looked at. `publish` packs the app again."""
        if watched := self.watched.get(app_id):
            watched.unpack()

    def publish(self, app_id: str, reply: AppStatus | Evidence) -> tuple[Sighting, bool]:
        """The sighting of whichever run has the id, and whether subscribers heard of a change."""
        if isinstance(reply, Evidence):
            changed = self._publish_deleted(app_id, reply)
            changed |= self._publish(app_id, sighting := reply.present(), reply)
        else:
            changed = self._publish(app_id, sighting := Sighting(reply), None)
        if len(self.watched) > packing.KEPT_WHOLE and (watched := self.watched.get(app_id)):
            watched.pack()
        return sighting, changed

    def _publish_deleted(self, app_id: str, evidence: Evidence) -> bool:
        """If the run that was being followed has been deleted, tell its subscribers its end."""
        watched = self.watched.get(app_id)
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
        watched = self.watched.get(app_id)
        last = watched.last if watched else None
        sighting = watched.softened(sighting) if watched else sighting
        status, seen = sighting.status, last.status if last else None
        if watched and seen and status and other_run(seen.uid, status.uid):
            # A newer run is known, but the backend has yet to tell how the followed one ended.
            self._admit(app_id, watched, sighting, evidence)
            return False
        same = last and seen == status and type(last.error) is type(sighting.error)
        news = not same or sighting.is_last()
        if news and status and not (status.stale or sighting.unsubmitted):
            before = seen or self.recent.get(app_id)
            self.remember(app_id, status)
            if before is None or before.state is not status.state or before.uid != status.uid:
                self._changed(app_id, status)
        elif status is None and sighting.is_last():
            self.recent.pop(app_id, None)
        if watched is None:
            return False
        if news:
            self._tell(app_id, watched, sighting)
        self._admit(app_id, watched, sighting, evidence)
        return news

    def _tell(self, app_id: str, watched: Watched, sighting: Sighting) -> None:
        subscribers = [subscriber for subscriber, joining in watched.items() if not joining]
        watched.last = None if (is_last := sighting.is_last()) else sighting
        for subscriber in subscribers if is_last else ():
            self.unsubscribe(app_id, subscriber)
        for subscriber in subscribers:
            subscriber(sighting)

    def _admit(
        self, app_id: str, watched: Watched, present: Sighting, evidence: Evidence | None
    ) -> None:
        """Give their first sighting to the subscribers that came before this poll began."""
        for subscriber, (uid, came_in) in watched.joining():
            if came_in == self.polls or subscriber not in watched:
                continue
            follows_present = uid is None or (present.status and present.status.uid in (uid, None))
            sighting = present if follows_present or not evidence else evidence.of(uid)
            if sighting.is_last():
                if sighting.status and sighting is not present:
                    self._records.note(app_id, sighting.status)
                self.unsubscribe(app_id, subscriber)
            elif watched.last and watched.status == sighting.status and follows_present:
                watched[subscriber] = None
            subscriber(sighting)

    def _changed(self, app_id: str, status: AppStatus) -> None:
        self._records.note(app_id, status)
        self._on_change(addressed(status, self._prefix + app_id))
