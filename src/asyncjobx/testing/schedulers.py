"""The suite that a scheduler's author inherits. Its tests are in `checks`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from pathlib import Path

import pytest
import pytest_asyncio

from asyncjobx.testing.checks.access import AccessChecks
from asyncjobx.testing.checks.functions import FunctionChecks
from asyncjobx.testing.checks.guest import GuestChecks
from asyncjobx.testing.checks.ids import IdChecks
from asyncjobx.testing.checks.launcher import LauncherChecks
from asyncjobx.testing.checks.life_cycle import LifeCycleChecks
from asyncjobx.testing.checks.logs import LogChecks
from asyncjobx.testing.checks.retries import RetryChecks
from asyncjobx.testing.checks.safety import SafetyChecks
from asyncjobx.testing.checks.statuses import StatusChecks
from asyncjobx.testing.checks.text import TextChecks
from asyncjobx.testing.subject import Bench, Subject


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning")
class SchedulerConformance(
    GuestChecks,
    TextChecks,
    RetryChecks,
    LogChecks,
    StatusChecks,
    IdChecks,
    LauncherChecks,
    SafetyChecks,
    LifeCycleChecks,
    AccessChecks,
    FunctionChecks,
):
    """Inherit it in a class named `Test...`, with a fixture `subject` that gives a `Subject`.

    A test is skipped where the scheduler refuses its app or warns about it, as the promises allow.
    """

    @pytest_asyncio.fixture
    async def bench(self, subject: Subject, tmp_path: Path) -> AsyncIterator[Bench]:
        async with Bench(subject, tmp_path / "home") as bench:
            yield bench
