import pytest

from asyncjobx import VolumeMount
from asyncjobx.testing import SchedulerConformance


class TestBatch(SchedulerConformance):
    @pytest.fixture
    def subject(self, gcp, subject, request, tmp_path):
        async def interrupt(status):
            gcp.batch.jobs[status.handle.rpartition("/")[2]].tasks[0].preempted = True

        subject.interrupt = interrupt
        subject.cfg["spot"] = "interruption" in request.node.name
        # Only for the checks of outputs: with a root, no command would start without a shell.
        if "output" in request.node.name:
            root = str(tmp_path / "kept")
            subject.cfg |= {"output_root": root, "output_url": root}
            subject.mounts = [VolumeMount("gs://kept", root)]
        return subject

    # Every plan of several replicas warns that they are stopped only if someone watches, for which
    # the suite would skip these. It does watch.

    @pytest.fixture
    def watched(self, bench, monkeypatch):
        async def require(app):
            pass

        monkeypatch.setattr(bench, "require", require)
        return bench

    async def test_a_failed_replica_stops_the_rest(self, watched):
        await super().test_a_failed_replica_stops_the_rest(watched)

    async def test_success_needs_every_replica(self, watched):
        await super().test_success_needs_every_replica(watched)

    @pytest.fixture
    def slow_deletion(self, gcp, bench, monkeypatch):
        """A waiter in another home learns the outcome only while Batch is deleting the job."""
        gcp.batch.finish_deletions, wait = False, bench.runner.wait

        async def wait_then_finish(*arguments, **keywords):
            try:
                return await wait(*arguments, **keywords)
            finally:
                gcp.batch.finish_deletions = True

        monkeypatch.setattr(bench.runner, "wait", wait_then_finish)
        return bench

    async def test_a_waiter_stays_with_its_run(self, slow_deletion):
        await super().test_a_waiter_stays_with_its_run(slow_deletion)
