"""One scheduler at one location, with the retries and records around each of its calls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from asyncjobx.home.index import Record
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import (
    AppExistsError,
    AsyncJobXError,
    BackendError,
    BackendUnavailableError,
    PluginError,
    SubmitUnknownError,
    UnknownAppError,
    UnsupportedError,
)
from asyncjobx.model.serial import app_from_dict
from asyncjobx.model.status import AppState, AppStatus, other_run, provenance_fields
from asyncjobx.plugins.contracts.scheduler import Scheduler, Submission
from asyncjobx.plugins.kit.pacing import Backoff, retrying
from asyncjobx.runner.records import Records
from asyncjobx.runner.statuses.filters import text_metadata
from asyncjobx.runner.statuses.observer import Observer
from asyncjobx.runner.statuses.provenance import with_provenance
from asyncjobx.runner.statuses.sightings import Sighting
from asyncjobx.runner.tasks import plugin_errors, translated

T = TypeVar("T")
Submit = Callable[[Submission[Any], object], Awaitable[str | None]]
_SUBMIT_ATTEMPTS = 5


class Backend:
    def __init__(
        self,
        scheduler: Scheduler[Any],
        prefix: str,
        records: Records,
        on_change: Callable[[AppStatus], None],
    ) -> None:
        self.scheduler = scheduler
        self.capabilities = scheduler.capabilities
        self.prefix = prefix
        """The start of its apps' handles: all but the id."""
        self.records = records
        self.observer = Observer(scheduler, prefix, records, on_change)
        self.submit_slots = asyncio.Semaphore(self.capabilities.max_concurrent_submits)
        self.output_urls: dict[str | None, str] = {}
        """The values of `output_url` that the user has given, by their `output_root`."""
        self.unused_options: set[str] = set()
        """The options of which a listing has warned that they do not narrow it."""

    async def call(self, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """A call that is safe to repeat. Only our own errors come out."""
        with plugin_errors(self.prefix):
            return await retrying(lambda: method(*arguments))

    async def submit(
        self,
        submission: Submission[Any],
        request: object,
        connection: dict[str, Any],
        through: Submit | None = None,
    ) -> str | None:
        """Returns the uid of the run that has the id. `through` replaces `Scheduler.submit`."""
        app_id = submission.app_id
        record = Record(
            submission.handle, submission.fingerprint, submission.definition, connection
        )
        record.provenance = submission.provenance
        begun = await self.records.begin(app_id, record)
        try:
            earlier = begun.earlier if begun else None
            if earlier and await self._has_ended_before(app_id, record, earlier):
                # Do not send it: the backend may have forgotten the job, and would run it again.
                await self.records.withdraw(begun)
                return earlier.run
            uid = await self._send(submission, request, through or self.scheduler.submit)
        except (SubmitUnknownError, PluginError):
            raise  # the record stays open, so the app is found if it did start
        except AsyncJobXError:
            await self.records.withdraw(begun)
            raise
        uid = uid if self.capabilities.uids else None
        await self.records.accept(begun, uid)
        name, now = submission.app.name, datetime.now(UTC)
        accepted = AppStatus(AppState.SUBMITTED, name=name, submit_time=now, uid=uid)
        accepted.metadata = text_metadata(submission.app.metadata)
        is_repeat = other_run(uid, submission.uid) or (uid is None and earlier)
        if not is_repeat:
            vars(accepted).update(provenance_fields(submission.provenance))
        self.observer.submitted(app_id, accepted)
        return uid

    async def _has_ended_before(self, app_id: str, record: Record, earlier: Record) -> bool:
        """Whether the home knows the end of this same submit, and that run still has the id."""
        ended = earlier.status and earlier.status.is_terminal()
        if not ended or earlier.fingerprint != record.fingerprint:
            return False
        if not earlier.run:
            return True
        status, sighting = await self.sight(app_id)
        if other_run(status.uid, earlier.run):
            return False
        if sighting.unlisted or sighting.error:
            # Another home may have deleted the run. That frees the id, and leaves a trace.
            return await self.call(self.scheduler.final_status, app_id, earlier.run) is None
        return True

    async def _send(
        self, submission: Submission[Any], request: object, submit: Submit
    ) -> str | None:
        backoff = Backoff(0.2)
        in_doubt: SubmitUnknownError | None = None
        attempt = 0
        while True:
            attempt += 1
            try:
                return await submit(submission, request)
            except (SubmitUnknownError, BackendUnavailableError) as error:
                if isinstance(error, SubmitUnknownError):
                    in_doubt = error
                if attempt == _SUBMIT_ATTEMPTS:
                    raise (in_doubt or error) from error.__cause__
                await backoff.sleep(error)
            except AsyncJobXError as error:
                if in_doubt and not isinstance(error, AppExistsError):
                    # This refusal says nothing of the earlier try.
                    raise SubmitUnknownError(submission.handle, str(error)) from error
                raise
            except Exception as error:
                raise translated(error, self.prefix) from error
            finally:
                submission.id_is_new = False

    async def status(self, app_id: str, uid: str | None = None) -> AppStatus:
        """Of the run `uid`, or else of whichever has the id."""
        return (await self.sight(app_id, uid))[0]

    async def sight(
        self, app_id: str, uid: str | None = None, *, unsubmitted: bool = False
    ) -> tuple[AppStatus, Sighting]:
        """The status, and the sighting that it came from.

        A sweep's trial that is not submitted counts as unknown, unless `unsubmitted`.
        """

        async def ask() -> tuple[AppStatus, Sighting]:
            sighting = (await self.observer.query([app_id]))[app_id]
            if uid and (sighting.status is None or other_run(sighting.status.uid, uid)):
                sighting = await self._follow(app_id, uid, until=lambda _: True)
            if sighting.status is None or sighting.is_failure():
                raise sighting.error or UnknownAppError(self.prefix + app_id)
            if sighting.unsubmitted and not unsubmitted:
                handle = self.prefix + app_id
                raise UnknownAppError(handle, f"{handle} is not submitted: {sighting.status.msg}")
            return sighting.status, sighting

        return await retrying(ask)

    async def wait(
        self, app_id: str, uid: str | None = None, seen: Callable[[AppStatus], None] | None = None
    ) -> AppStatus:
        """The final status. Once the app is known to exist, an outage does not end the wait."""

        def is_over(sighting: Sighting) -> bool:
            if seen and sighting.status:
                seen(sighting.status)
            return sighting.is_failure() or sighting.is_last()

        while True:
            status, error, *_ = await self._follow(app_id, uid, until=is_over)
            if status and status.is_terminal():
                return status
            if not isinstance(error, BackendUnavailableError):
                raise error or UnknownAppError(self.prefix + app_id)
            # This raises unless a retry finds the app.
            uid = (await self.sight(app_id, uid, unsubmitted=True))[0].uid

    async def _follow(
        self, app_id: str, uid: str | None, until: Callable[[Sighting], bool]
    ) -> Sighting:
        result: asyncio.Future[Sighting] = asyncio.get_running_loop().create_future()

        def subscriber(sighting: Sighting) -> None:
            if not result.done() and until(sighting):
                result.set_result(sighting)

        self.observer.subscribe(app_id, subscriber, uid)
        try:
            return await result
        finally:
            self.observer.unsubscribe(app_id, subscriber)

    async def cancel(self, app_id: str, status: AppStatus) -> None:
        """Cancel the run that `status` is of, unless it has ended."""
        if status.state is AppState.UNSUBMITTED and await self.records.mark_trial(
            app_id, "cancelled"
        ):
            # Its launcher may have sent it in the meantime.
            status, _ = await self.sight(app_id, unsubmitted=True)
        if not status.is_terminal():
            await self.call_for_run(self.scheduler.cancel, app_id, status.uid)
            self.observer.refresh([app_id])

    async def call_for_run(
        self, method: Callable[..., Awaitable[T]], app_id: str, uid: str | None
    ) -> T:
        """Only a scheduler that tells runs apart takes a uid."""
        return await self.call(method, *((app_id, uid) if self.capabilities.uids else (app_id,)))

    async def record(self, app_id: str, uid: str | None) -> Record | None:
        """The home's record of this run, and not of another that had its id."""
        record = (await self.records.read([app_id])).get(app_id)
        return record if record and record.status and not other_run(record.run, uid) else None

    async def listing(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        """At least the apps that have this metadata."""
        if metadata:
            found = await self.call(self.scheduler.list_matching, dict(metadata))
        else:
            found = await self.call(self.scheduler.list)
        return await with_provenance(found, self.records, self.observer.last_status)

    async def provenance(self, app_id: str, uid: str | None) -> dict[str, Any] | None:
        if self.capabilities.keeps_records:
            return await self.call(self.scheduler.provenance, app_id, uid)
        record = await self.record(app_id, uid)
        return record.provenance if record else None

    async def describe(self, app_id: str) -> AppDef:
        uid = None
        if self.capabilities.uids:  # another home may have used the id since
            with contextlib.suppress(BackendError):  # then this home's record is the best guess
                uid = (await self.status(app_id)).uid
        record = await self.record(app_id, uid)
        if record and (uid is None or record.uid == uid):
            return app_from_dict(record.definition)
        with contextlib.suppress(*[BackendError] if record else []):
            if app := await self.call(self.scheduler.describe, app_id):
                return app
        if record:
            return app_from_dict(record.definition)
        await self.status(app_id)
        raise UnsupportedError(
            f"{self.prefix}{app_id} was submitted from another home, and the backend does not "
            "keep its definition"
        )

    async def close(self) -> None:
        await self.observer.close()
        await self.records.flush()
        await self.scheduler.close()
