import asyncio

from asyncjobx.runner.tasks import SharedCalls


async def test_a_caller_that_comes_just_after_the_end_starts_the_work_again():
    calls, runs = SharedCalls(), []

    async def work():
        runs.append(None)
        return len(runs)

    async def latecomer():
        await asyncio.sleep(0)
        return await calls.call("key", work)

    assert await asyncio.gather(calls.call("key", work), latecomer()) == [1, 2]
