import contextlib
import math
import os
import signal

import pytest
from asyncjobx_ray import release

from asyncjobx.gang import processes
from asyncjobx.testing import SchedulerConformance, Subject
from asyncjobx.testing.subject import Bench

pytestmark = pytest.mark.service("ray")


async def shut_down(status):
    """What a machine's shutdown does to this run. test_jobs.py kills and drains real nodes."""
    table = processes.table()
    ours = [pid for pid in table if processes.variable(pid, "ASYNCJOBX_UID") == status.uid]
    [program] = [pid for pid in ours if table[pid].parent not in ours]
    for pid in (table[program].parent, program):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


@pytest.mark.slow_subject
class TestRay(SchedulerConformance):
    @pytest.fixture
    def subject(self, proxy, config, tmp_path):
        cfg = {"dashboard_address": proxy.address}
        cfg |= dict.fromkeys(["output_root", "output_url"], str(tmp_path / "outputs"))
        # A handle that was only planned gets the token if the configuration names its address.
        return Subject(
            "ray",
            cfg,
            config=config,
            outage=proxy.outage,
            cut_streams=proxy.cut,
            interrupt=shut_down,
            timeout=240,
        )

    @pytest.fixture
    async def bench(self, subject, tmp_path, monkeypatch):
        async with Bench(subject, tmp_path / "home") as bench:
            yield bench
            # Nothing uses these ids again, so cleaning up need not wait until they are free.
            monkeypatch.setattr(release, "_RECENT", -math.inf)
