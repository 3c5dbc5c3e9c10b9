import asyncio
import dataclasses
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

from asyncjobx_aws.batch.scheduler import BatchScheduler
from asyncjobx_aws.options import QUOTAS
from asyncjobx_aws.sagemaker.scheduler import SageMakerScheduler
from aws_standin.batch import QUEUE
from aws_standin.sagemaker import ROLE
from aws_standin.server import StandIn

from asyncjobx import AppDef, Role, Runner
from asyncjobx.runner.runner import engine_of
from asyncjobx.testing import Subject
from asyncjobx.testing.subject import Bench

CFG = {
    "aws_batch": {"queue": QUEUE},
    "aws_sagemaker": {"role": ROLE, "instance_type": "ml.m5.large", "output_path": "s3://out/runs"},
}


@pytest.fixture(autouse=True)
def _dummy_account(monkeypatch):
    for name, value in {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _quick_pacing(monkeypatch):
    """The stand-in has none of the real services' delays."""
    pacing = {
        "poll_interval": 0.1,
        "max_poll_interval": 0.3,
        "min_poll_gap": 0.0,
        "log_lag": 0.0,
        "log_poll_interval": 0.05,
        "listing_lag": 0.3,
    }
    for scheduler, more in (BatchScheduler, {}), (SageMakerScheduler, {"log_source_interval": 0.1}):
        quick = dataclasses.replace(scheduler.capabilities, **pacing, **more)
        monkeypatch.setattr(scheduler, "capabilities", quick)


@pytest.fixture
def aws(tmp_path):
    with StandIn(tmp_path) as standin:
        yield standin
    assert standin.violations == []


@pytest.fixture
def subject_of(aws):
    def subject_of(scheduler, **settings):
        """An account with raised quotas, unless `quotas` says otherwise."""
        quotas = settings.setdefault("quotas", dict.fromkeys(QUOTAS, 1000))
        aws.quotas = dict(quotas)
        return Subject(
            scheduler,
            dict(CFG[scheduler]),
            config={"schedulers": {scheduler: {"endpoint_url": aws.url, **settings}}},
            image="busybox",
            outage=aws.outage,
            cut_streams=aws.cut_streams,
        )

    return subject_of


@pytest.fixture
async def bench(subject, tmp_path):
    """Unlike the conformance suite's, it deletes nothing: the jobs end with the stand-in."""
    bench = Bench(subject, tmp_path / "home")
    async with bench.runner:
        yield bench


@pytest.fixture
async def scheduler(bench):
    """The bench's scheduler, for calls that arrive later than a Runner would make them."""
    router = (await engine_of(bench.runner)).router
    return (await router.target(bench.subject.scheduler, bench.subject.cfg)).backend.scheduler


@pytest.fixture
def dryrun():
    async def dryrun(scheduler, app=None, cfg=(), *, after=(), **fields):
        role = Role("main", **{"image": "busybox", "entrypoint": "echo", **fields})
        config = {"schedulers": {scheduler: {"endpoint_url": "http://127.0.0.1:1"}}}
        async with Runner(config, home=False) as runner:
            cfg = CFG[scheduler] | dict(cfg)
            app = app or AppDef("train", [role])
            return await runner.dryrun(app, scheduler, cfg, app_id="run-1", after=after)

    return dryrun


@pytest.fixture
def until():
    async def until(condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)

    return until
