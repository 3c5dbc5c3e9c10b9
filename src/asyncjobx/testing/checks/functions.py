"""The part of `SchedulerConformance` on Python functions as jobs."""

from __future__ import annotations

import asyncio
import os

import pytest

from asyncjobx import AppDef, AppStatusError, function_app
from asyncjobx.testing.subject import Bench, Subject


class FunctionChecks:
    @pytest.fixture
    def python_image(self, subject: Subject) -> str | None:
        """Override it if `subject.image` lacks the tests' own minor version of Python."""
        return subject.image

    async def test_a_function_gives_its_value_or_its_exception(
        self, bench: Bench, python_image: str | None
    ) -> None:
        def divide(a: int, b: int) -> tuple[float, str]:
            return a / b, os.environ["ASYNCJOBX_HANDLE"]

        def app(*args: int) -> AppDef:
            made, subject = function_app(divide, *args), bench.subject
            role = made["main"]
            role.image, role.resource, role.mounts = (
                python_image,
                subject.resource,
                [*subject.mounts],
            )
            return made

        await bench.require(app(1, 2))
        good, bad = await asyncio.gather(bench.submit(app(1, 2)), bench.submit(app(1, 0)))
        async with bench.deadline(), bench.stranger() as runner:
            try:
                assert await runner.result(good) == (0.5, good)
            except AppStatusError as error:
                codes = [r.exit_code for role in error.status.roles for r in role.replicas]
                if codes == [127] or "was pickled by" in error.status.msg:
                    pytest.skip(f"the job lacks this version of Python: {error}")
                raise
            with pytest.raises(ZeroDivisionError) as caught:
                await runner.result(bad)
        assert "in divide" in str(caught.value.__cause__)

        async with bench.deadline():
            assert await bench.runner.delete(good), "a result is an output, so delete must keep it"
            assert await bench.runner.result(good) == (0.5, good)
