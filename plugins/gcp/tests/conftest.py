import asyncio
import dataclasses
import json
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

sys.path.insert(0, str(Path(__file__).parent))

from asyncjobx_gcp import cloud_logging, errors
from asyncjobx_gcp.scheduler import BatchScheduler
from gcp_standin.server import StandIn

from asyncjobx import AppDef, Role, Runner
from asyncjobx.runner.runner import engine_of
from asyncjobx.testing import Subject
from asyncjobx.testing.subject import Bench


@pytest.fixture(scope="session")
def identity():
    """A key for the service account and for the server, and the server's certificate."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=stand-in"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, form, serialization.NoEncryption()), certificate.public_bytes(pem)


@pytest.fixture(autouse=True)
def key_file(monkeypatch, tmp_path):
    """While this variable is set, Google's library looks nowhere else, file or no file."""
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    return tmp_path / "key.json"


@pytest.fixture(autouse=True)
def _quick_pacing(monkeypatch):
    """The stand-in has none of the real services' delays."""
    quick = dataclasses.replace(
        BatchScheduler.capabilities,
        poll_interval=0.1,
        max_poll_interval=0.3,
        min_poll_gap=0.0,
        log_lag=0.0,
        log_poll_interval=0.05,
        listing_lag=0.3,
    )
    monkeypatch.setattr(BatchScheduler, "capabilities", quick)
    monkeypatch.setattr(cloud_logging, "_SETTLE_NS", 0)
    monkeypatch.setattr(errors, "_THROTTLE_PAUSE", 0.05)


@pytest.fixture
def gcp(key_file, identity):
    with StandIn(*identity) as standin:
        key = {
            "type": "service_account",
            "project_id": "lab",
            "client_email": "tests@example.invalid",
            "private_key": identity[0].decode(),
            "token_uri": standin.token_url,
        }
        key_file.write_text(json.dumps(key))
        yield standin
    assert standin.violations == []


@pytest.fixture
def subject(gcp):
    return Subject(
        "gcp_batch",
        {"project": "lab"},
        config={"schedulers": {"gcp_batch": {"endpoint_url": gcp.url, "log_quota": 60_000}}},
        image="busybox",
        outage=gcp.outage,
        cut_streams=gcp.cut_streams,
    )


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
    async def dryrun(cfg=(), *, app=None, time_limit=None, **fields):
        role = Role("main", **{"image": "busybox", "entrypoint": "echo", **fields})
        config = {"schedulers": {"gcp_batch": {"endpoint_url": "http://127.0.0.1:1"}}}
        async with Runner(config, home=False) as runner:
            app = app or AppDef("train", [role], time_limit=time_limit)
            return await runner.dryrun(app, "gcp_batch", dict(cfg), app_id="run-1")

    return dryrun


@pytest.fixture
def until():
    async def until(condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)

    return until


@pytest.fixture
def sweep(gcp, bench):
    async def sweep(count, **fields):
        """The handles of apps `s-0` and on, which are running as far as the service tells."""
        gcp.batch.run_jobs = False
        handle = await bench.submit(bench.app("true", **fields), app_id="s-0")
        first = gcp.batch.jobs["s-0"].message
        for job_id in (f"s-{n}" for n in range(1, count)):
            gcp.batch.add(job_id, first).message.labels["asyncjobx-id"] = job_id
        for job in gcp.batch.jobs.values():
            for part in (job, *job.tasks):
                part.move("RUNNING")
        gcp.calls.clear()
        return [f"{handle[:-1]}{n}" for n in range(count)]

    return sweep
