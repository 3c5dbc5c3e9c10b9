"""One scheduler at one location, with the retries and records around each of its calls."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from asyncjobx.home.index import Record
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import (
    AppExistsError,
    AsyncJobXError,
    BackendUnavailableError,
    PluginError,
    SubmitUnknownError,
    UnknownAppError,
    UnsupportedError,
)
from asyncjobx.model.serial import app_from_dict
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.pacing import Backoff, retrying
from asyncjobx.plugins.scheduler import Scheduler, Submission
from asyncjobx.runner.observer import Observer, Sighting
from asyncjobx.runner.records import Records
from asyncjobx.runner.tasks import translated

T = TypeVar("T")
_SUBMIT_ATTEMPTS = 5
_STOP_TIMEOUT = 180  # for a cancelled app to end before it is deleted anyway


class Backend:
    def __init__(
        self,
        scheduler: Scheduler[Any],
        prefix: str,
        records: Records | None,
        on_change: Callable[[AppStatus], None],
    ) -> None:
        self.scheduler = scheduler
        self.capabilities = scheduler.capabilities
        self.prefix = prefix
        """Its apps' handles, up to the id."""
        self.records = records
        self.observer = Observer(scheduler, prefix, records, on_change)
        self.submit_slots = asyncio.Semaphore(self.capabilities.max_concurrent_submits)

    async def call(self, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """A call that is safe to repeat. Only our own errors come out."""
        try:
            return await retrying(lambda: method(*arguments))
        except AsyncJobXError:
            raise
        except Exception as error:
            raise translated(error, self.prefix) from error

    async def submit(
        self, submission: Submission[Any], request: object, connection: dict[str, Any]
    ) -> str | None:
        app_id, fingerprint = submission.app_id, submission.fingerprint
        if self.records:
            record = Record(submission.handle, fingerprint, submission.definition, connection)
            earlier = await self.records.begin(app_id, record)
            ended = earlier and earlier.status and earlier.status.is_terminal()
            if earlier and ended and earlier.fingerprint == fingerprint:
                return (
                    earlier.status.uid
                )  # the backend may have forgotten it, and would run it again
        try:
            uid = await self._send(submission, request)
        except (SubmitUnknownError, PluginError):
            raise  # the record stays open, so the app is found if it did start
        except AsyncJobXError:
            if self.records:
                await self.records.settle(app_id, fingerprint, accepted=False)
            raise
        if self.records:
            await self.records.settle(app_id, fingerprint, accepted=True)
        name, now = submission.app.name, datetime.now(UTC)
        self.observer.submitted(app_id, AppStatus(AppState.SUBMITTED, name=name, submit_time=now))
        return uid

    async def _send(self, submission: Submission[Any], request: object) -> str | None:
        backoff = Backoff(0.2)
        in_doubt: SubmitUnknownError | None = None
        for attempt in range(1, _SUBMIT_ATTEMPTS + 1):
            try:
                return await self.scheduler.submit(submission, request)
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

    async def status(self, app_id: str) -> AppStatus:
        async def ask() -> AppStatus:
            sighting = (await self.observer.query([app_id]))[app_id]
            if sighting.status is None or sighting.is_failure():
                raise sighting.error or UnknownAppError(self.prefix + app_id)
            return sighting.status

        return await retrying(ask)

    async def wait(self, app_id: str, seen: Callable[[AppStatus], None] | None = None) -> AppStatus:
        """The final status. An outage is waited out once the app is known to exist."""
        while True:
            status, error = await self._last_sighting(app_id, seen)
            if status and status.is_terminal():
                return status
            if not isinstance(error, BackendUnavailableError):
                raise error or UnknownAppError(self.prefix + app_id)
            await self.status(app_id)  # raises unless a retry finds the app

    async def _last_sighting(
        self, app_id: str, seen: Callable[[AppStatus], None] | None
    ) -> Sighting:
        result: asyncio.Future[Sighting] = asyncio.get_running_loop().create_future()

        def subscriber(sighting: Sighting) -> None:
            if seen and sighting.status:
                seen(sighting.status)
            if (sighting.is_failure() or sighting.is_last()) and not result.done():
                result.set_result(sighting)

        self.observer.subscribe(app_id, subscriber)
        try:
            return await result
        finally:
            self.observer.unsubscribe(app_id, subscriber)

    async def cancel(self, app_id: str) -> bool:
        """Returns whether the app was still going."""
        if (await self.status(app_id)).is_terminal():
            return False
        await self.call(self.scheduler.cancel, app_id)
        self.observer.refresh([app_id])
        return True

    async def delete(self, app_id: str) -> None:
        try:
            if await self.cancel(app_id):
                # Waiting lets watchers see CANCELLED, not an app that vanished.
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await self.wait(app_id)
        except TimeoutError:
            pass
        except UnknownAppError:
            # A submit that was cut short may have left a claim and a record behind.
            await self.call(self.scheduler.delete, app_id)
            if not (self.records and await self.records.read([app_id])):
                raise
        await self.call(self.scheduler.delete, app_id)
        if self.records:
            await self.records.remove(app_id)
        self.observer.forget(app_id)

    async def describe(self, app_id: str) -> AppDef:
        record = (await self.records.read([app_id])).get(app_id) if self.records else None
        if record and record.status:
            return app_from_dict(record.definition)
        if app := await self.call(self.scheduler.describe, app_id):
            return app
        await self.status(app_id)
        raise UnsupportedError(
            f"{self.prefix}{app_id} was submitted from another home, and the backend does not "
            "keep its definition"
        )

    async def close(self) -> None:
        await self.observer.close()
        if self.records:
            await self.records.flush()
        await self.scheduler.close()
