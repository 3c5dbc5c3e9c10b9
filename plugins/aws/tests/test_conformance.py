import pytest

from asyncjobx import BindMount
from asyncjobx.testing import SchedulerConformance


@pytest.fixture
def outputs(request, tmp_path):
    """Only for the checks of outputs: with a root, no command would start without a shell."""
    root = str(tmp_path / "kept")
    # Without a shell, Batch's replicas are not told their attempt after an interruption either.
    wanted = "output" in request.node.name or "interruption" in request.node.name
    return {"output_root": root, "output_url": root} if wanted else {}


class TestBatch(SchedulerConformance):
    @pytest.fixture
    def subject(self, aws, subject_of, outputs):
        async def interrupt(status):
            aws.batch.reclaim(status.native_id)

        subject = subject_of("aws_batch")
        subject.interrupt = interrupt
        if root := outputs.get("output_root"):
            subject.cfg |= outputs
            subject.mounts = [BindMount(root, root)]
        return subject


class TestSageMaker(SchedulerConformance):
    @pytest.fixture
    def subject(self, subject_of, outputs):
        subject = subject_of("aws_sagemaker")
        if root := outputs.get("output_root"):
            subject.cfg |= outputs | {"checkpoint_s3_uri": "s3://c", "checkpoint_local_path": root}
        return subject

    @pytest.fixture
    def slow_deletion(self, aws, bench, monkeypatch):
        """A waiter in another home learns the outcome only while SageMaker is deleting the job."""
        aws.sagemaker.finish_deletions, wait = False, bench.runner.wait

        async def wait_then_finish(*arguments, **keywords):
            try:
                return await wait(*arguments, **keywords)
            finally:
                aws.sagemaker.finish_deletions = True

        monkeypatch.setattr(bench.runner, "wait", wait_then_finish)
        return bench

    async def test_a_waiter_stays_with_its_run(self, slow_deletion):
        await super().test_a_waiter_stays_with_its_run(slow_deletion)
