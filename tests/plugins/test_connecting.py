import asyncio

from asyncjobx.plugins import SharedConnection


async def test_callers_share_an_attempt_that_outlives_a_cancelled_one():
    started, ready, attempts = asyncio.Event(), asyncio.Event(), []

    async def connect():
        attempts.append(object())
        started.set()
        await ready.wait()
        return attempts[-1]

    shared = SharedConnection(connect)
    first, second = (asyncio.create_task(shared.get()) for _ in range(2))
    await started.wait()
    first.cancel()
    ready.set()
    assert [await second] == [await shared.get()] == [await shared.release()] == attempts
    assert await shared.release() is None


async def test_a_failure_is_shared_and_the_next_caller_tries_again():
    outcomes, closed = [OSError("down"), "first", "second"], set()

    async def connect():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    shared = SharedConnection(connect, lambda connection: connection not in closed)
    errors = await asyncio.gather(shared.get(), shared.get(), return_exceptions=True)
    assert [str(error) for error in errors] == ["down", "down"]
    assert await shared.get() == "first"
    closed.add("first")
    assert await shared.get() == "second"


async def test_release_cancels_a_pending_attempt():
    started = asyncio.Event()

    async def connect():
        started.set()
        await asyncio.Future()

    shared = SharedConnection(connect)
    caller = asyncio.create_task(shared.get())
    await started.wait()
    assert await shared.release() is None
    await asyncio.wait([caller])
    assert caller.cancelled()
