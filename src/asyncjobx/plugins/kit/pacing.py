"""Limits the load on a backend: back-off, retries, paging, rate limits and shared calls."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from asyncjobx.model.errors import BackendUnavailableError

T = TypeVar("T")
R = TypeVar("R")

_shared_limiters: WeakValueDictionary[Hashable, RateLimiter] = WeakValueDictionary()


class Backoff:
    """Pauses that double from `first` up to `longest` seconds, with jitter."""

    def __init__(self, first: float = 0.1, longest: float = 10.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        """Start again from the shortest pause, as after a success."""
        self._next = self._first

    def delay(self, error: BaseException | None = None) -> float:
        """Return the next pause in seconds. It is at least the `retry_after` of `error`."""
        delay = self._next * random.uniform(0.5, 1.0)
        self._next = min(self._next * 2, self._longest)
        return max(delay, getattr(error, "retry_after", None) or 0.0)

    async def sleep(self, error: BaseException | None = None) -> None:
        """Pause for the next `delay`."""
        await asyncio.sleep(self.delay(error))


async def retrying(call: Callable[[], Awaitable[T]], *, attempts: int = 4) -> T:
    """Repeat a call, with growing pauses, while the backend is unavailable.

    Args:
        call: It must be safe to repeat.
        attempts: The most calls to make, the first included.

    Returns:
        The result of the call that succeeded.

    Raises:
        BackendUnavailableError: The last attempt failed too. Other errors are raised at once.
    """
    backoff = Backoff()
    for _ in range(attempts - 1):
        try:
            return await call()
        except BackendUnavailableError as error:
            await backoff.sleep(error)
    return await call()


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run the calls concurrently, and return their results in the same order.

    Unlike with `asyncio.gather`, the first failure cancels the other calls. It is raised as it is,
    not in an exception group.
    """
    import anyio  # not at the top: every `run` imports this module

    awaitables = list(calls)
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    async def run(index: int) -> None:
        try:
            results[index] = await awaitables[index]
        except (Exception, asyncio.CancelledError) as error:
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for index in range(len(awaitables)):
            group.start_soon(run, index)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(awaitables))]


async def paged(fetch: Callable[[str], Awaitable[tuple[T, str]]]) -> AsyncGenerator[T, None]:
    """Yield the pages of a listing. An empty page does not end it; only an empty token does.

    Args:
        fetch: Takes a token, at first `""`, and returns a page and the next token.

    Raises:
        BackendUnavailableError: `fetch` returned the token that it was given.
    """
    token = ""
    while True:
        page, following = await fetch(token)
        yield page
        if not following:
            return
        if following == token:
            raise BackendUnavailableError("the backend repeats a page of its listing")
        token = following


class RateLimiter:
    """Lets `rate` calls a second pass, in order of arrival, after a first `burst`."""

    def __init__(self, rate: float, burst: int = 1) -> None:
        self._gap = 1 / rate
        self._credit = (burst - 1) * self._gap
        self._next = 0.0
        self._lock = asyncio.Lock()

    @classmethod
    def shared(cls, quota: Hashable, rate: float, burst: int = 1) -> RateLimiter:
        """Return the running loop's one limiter for a quota. It lives while somebody keeps it.

        A cloud's quota belongs to an account, which several schedulers and Runners may use.

        Args:
            quota: Names the quota, such as a tuple of the account, the region and the operation.
        """
        key = (id(asyncio.get_running_loop()), quota, rate, burst)
        return _shared_limiters.setdefault(key, cls(rate, burst))

    async def acquire(self) -> None:
        """Wait until one more call is allowed."""
        async with self._lock:
            while (wait := self._next - self._credit - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(wait)
            self._next = max(self._next, time.monotonic()) + self._gap

    def hold(self, seconds: float) -> None:
        """Let nothing pass for a while, as when the backend has throttled a call."""
        self._next = max(self._next, time.monotonic() + seconds + self._credit)


class Batcher(Generic[T, R]):
    """Turns concurrent `await batcher(item)` calls into one `run(items)` at a time.

    The item of a caller that is cancelled is dropped if its batch has not begun.

    Args:
        run: Returns a result or an exception for each item, in order. If it raises, every caller
            in the batch gets that error.
        size: The most items in one batch.
    """

    def __init__(
        self, run: Callable[[list[T]], Awaitable[Sequence[R | Exception]]], *, size: int = 1000
    ) -> None:
        self._run = run
        self._size = size
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[R] = loop.create_future()
        self._waiting.append((item, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._serve())
        return future

    async def close(self) -> None:
        """Cancel the running batch and all callers."""
        for _, future in self._waiting:
            future.cancel()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _serve(self) -> None:
        while self._waiting:
            batch = [entry for entry in self._waiting[: self._size] if not entry[1].done()]
            del self._waiting[: self._size]
            try:
                if batch:
                    await self._answer(batch)
            finally:
                for _, future in batch:
                    future.cancel()

    async def _answer(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            answers = list(zip(batch, await self._run([item for item, _ in batch]), strict=True))
        except Exception as error:
            answers = [(entry, error) for entry in batch]
        for (_, future), answer in answers:
            if future.done():
                continue
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)


def calls_in_a_thread(*, size: int) -> Batcher[Callable[[], Any], Any]:
    """Makes blocking calls in order, up to `size` of them on one trip to a thread.

    A trip for each call, as with an anyio limiter, would make a burst of submits too slow.
    """

    def call_each(calls: list[Callable[[], Any]]) -> list[Any]:
        results = []
        for call in calls:
            try:
                results.append(call())
            except Exception as error:
                results.append(error)
        return results

    return Batcher(lambda calls: asyncio.to_thread(call_each, calls), size=size)
