import asyncio

import pytest

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import Backoff, Batcher, RateLimiter, paged, retrying, together
from asyncjobx.plugins.kit import pacing


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 100.0
        monotonic = staticmethod(lambda: Clock.now)

    async def sleep(seconds):
        Clock.now += seconds

    monkeypatch.setattr(pacing, "time", Clock)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return Clock


def test_backoff_grows_to_its_bound_and_obeys_the_backend():
    backoff = Backoff(1, 4)
    for bound in (1, 2, 4, 4):
        assert bound / 2 <= backoff.delay() <= bound
    assert backoff.delay(BackendUnavailableError("slow down", retry_after=30)) == 30


@pytest.mark.parametrize(
    ("error", "calls"), [(BackendUnavailableError, 4), (BackendRefusedError, 1)]
)
async def test_only_unavailability_is_retried(clock, error, calls):
    made = []

    async def call():
        made.append(clock.now)
        raise error("no")

    with pytest.raises(error):
        await retrying(call)
    assert len(set(made)) == calls


async def test_a_rate_limit_allows_a_burst(clock):
    limiter, times = RateLimiter(2, burst=3), []
    for turn in range(6):
        if turn == 5:
            limiter.hold(10)
        await limiter.acquire()
        times.append(clock.now - 100)
    assert times == [0, 0, 0, 0.5, 1, 11]


async def test_a_batcher_answers_each_caller():
    batches = []

    async def run(items):
        batches.append(items)
        return [ValueError(item) if item == 1 else -item for item in items]

    batcher = Batcher(run, size=3)
    calls = [batcher(item) for item in range(5)]
    calls[2].cancel()
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert batches == [[0, 1], [3, 4]]
    assert (answers[0], type(answers[1]), answers[3:]) == (0, ValueError, [-3, -4])


async def test_paging_goes_past_empty_pages_and_notices_a_loop():
    pages = {"": ([1], "a"), "a": ([], "b"), "b": ([2], "")}

    async def fetch(token):
        return pages[token]

    assert [page async for page in paged(fetch)] == [[1], [], [2]]
    pages["b"] = [2], "b"
    with pytest.raises(BackendUnavailableError, match="repeats a page"):
        [page async for page in paged(fetch)]


async def test_a_failure_among_calls_made_together_cancels_the_rest():
    never, failing = asyncio.Future(), asyncio.Future()
    failing.set_exception(KeyError())
    with pytest.raises(KeyError):
        await together([never, failing])
    assert never.cancelled()


async def test_calls_made_together_keep_their_order_and_their_cancellations():
    assert await together([asyncio.sleep(0.01, "a"), asyncio.sleep(0, "b")]) == ["a", "b"]
    never, cancelled = asyncio.Future(), asyncio.Future()
    cancelled.cancel()
    with pytest.raises(asyncio.CancelledError):
        await together([never, cancelled])
    waiting = asyncio.Future()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await together([waiting])
    assert never.cancelled() and waiting.cancelled()


async def test_users_of_one_quota_share_a_limiter():
    limiter = RateLimiter.shared("account", 5)
    assert RateLimiter.shared("account", 5) is limiter
    assert RateLimiter.shared("another", 5) is not limiter
