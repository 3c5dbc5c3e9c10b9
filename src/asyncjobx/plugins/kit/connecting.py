"""Connect on first use, once for all callers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedConnection(Generic[T]):
    """Holds what `connect` returns: a connection, a client or a login.

        self._session = SharedConnection(self._connect)
        session = await self._session.get()
        if session := await self._session.release():  # in Scheduler.close
            await session.close()

    Concurrent callers share one attempt, and its failure. The next caller then tries again.

    Args:
        connect: Makes a connection.
        is_usable: Checks the connection at each `get`. One that it rejects is replaced, and is not
            closed.
    """

    def __init__(
        self,
        connect: Callable[[], Coroutine[Any, Any, T]],
        is_usable: Callable[[T], bool] = lambda _: True,
    ) -> None:
        self._connect = connect
        self._is_usable = is_usable
        self._attempt: asyncio.Task[T] | None = None
        self.current: T | None = None
        """The latest connection, usable or not. Set it to None to have `get` connect again."""

    async def get(self) -> T:
        """Return the connection, connecting first if need be. It raises what `connect` raises.

        A caller that is cancelled leaves the attempt running for the others.
        """
        if self.current is not None and self._is_usable(self.current):
            return self.current
        if self._attempt is None or self._attempt.done():
            # A plain task, because it must outlive the caller that starts it.
            self._attempt = asyncio.create_task(self._store())
            # If every caller has left, asyncio would log the failure as never retrieved.
            self._attempt.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._attempt)

    async def release(self, *, cancel: bool = True) -> T | None:
        """End a pending attempt, and hand the connection, if any, to the caller to close.

        With `cancel=False` the attempt is waited for.
        """
        if self._attempt and not self._attempt.done():
            import anyio  # only here, as it would add 8 ms to every local `run`

            if cancel:
                self._attempt.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._attempt])
        connection, self.current = self.current, None
        return connection

    async def _store(self) -> T:
        self.current = connection = await self._connect()
        return connection
