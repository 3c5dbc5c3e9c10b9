"""examples/service.py under a real uvicorn, on loopback."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from asyncjobx import AppDef, Role, Runner

# A job that prints its second half only once the test lets it.
GATED = """
echo ${app_id} ${replica_id} >> starts
seq 1 500; until [ -e go ]; do sleep 0.05; done; seq 501 1000; touch ended-${replica_id}
"""


class Service:
    def __init__(self, folder, listener, target):
        self.folder, self.listener, self.target = folder, listener, target
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        headers = {"Connection": "close"}  # so that none to a killed server is used again
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def start(self):
        """The socket is the test's own, so requests wait in it until the server is up."""
        fd, examples = self.listener.fileno(), Path(__file__).parents[1]
        arguments = ["--app-dir", examples, "--fd", str(fd)]
        command = [sys.executable, "-m", "uvicorn", self.target, *arguments]
        self.process = subprocess.Popen(command, cwd=self.folder, pass_fds=[fd])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def states(self):
        return {job_id: row["state"] for job_id, row in self.http.get("/jobs").json().items()}

    def events(self, job_id, last_event_id=None):
        headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
        with self.http.stream("GET", f"/jobs/{job_id}/logs", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            event = {}
            for line in response.iter_lines():
                if not line and event:
                    yield {**event, "data": json.loads(event["data"])}
                    event = {}
                elif line and not line.startswith(":"):
                    event.update([line.split(": ", 1)])


@pytest.fixture
async def serve(tmp_path, monkeypatch):
    for name in ("HOME", "SCHEDULER", "IMAGE"):
        monkeypatch.delenv(f"SERVICE_{name}", raising=False)
    (tmp_path / "gated.py").write_text(f"import service\nservice.TRAIN = {GATED!r}\n")
    with contextlib.ExitStack() as stack:

        def serve(target, folder=tmp_path):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            service = Service(folder, listener, target)
            stack.enter_context(service.http)
            service.start()
            stack.callback(service.kill)
            return service

        yield serve
    async with Runner({}, tmp_path / "service-home") as runner:
        for handle in await runner.handles():
            await runner.delete(handle)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_it_runs_jobs_and_refuses_mistakes(serve):
    service = serve("service:app")
    http = service.http
    assert http.put("/jobs/short", json={"epochs": 2}).json() == {"handle": "local:///short"}
    assert http.put("/jobs/long", json={"epochs": 900}).status_code == 200
    *lines, end = service.events("short")
    assert [line["data"]["text"] for line in lines] == [f"epoch {n} on replica 0" for n in (1, 2)]
    assert end["event"] == "end"

    refusals = [
        (409, http.put("/jobs/short", json={"epochs": 3})),
        (400, http.put("/jobs/two words", json={})),
        (422, http.put("/jobs/other", json={"epochs": "1; id"})),
        (422, http.put("/jobs/other", json={"epoch": 3})),
        (404, http.get("/jobs/other/logs")),
        (400, http.get("/jobs/short/logs", headers={"Last-Event-ID": "nonsense"})),
        (400, http.get("/jobs/long/logs", headers={"Last-Event-ID": lines[0]["id"]})),
        (400, http.get("/jobs", headers={"Host": "elsewhere.example"})),
    ]
    assert [reply.status_code for _, reply in refusals] == [code for code, _ in refusals]

    with contextlib.closing(service.events("long")) as abandoned:
        next(abandoned)
    until(lambda: service.states() == {"short": "SUCCEEDED", "long": "RUNNING"})
    assert http.put("/jobs/long/cancel").status_code == 202
    until(lambda: service.states() == {"short": "SUCCEEDED", "long": "CANCELLED"})


def test_a_kill_loses_no_job_and_no_line(serve, tmp_path):
    service = serve("gated:service.app")
    service.http.put("/jobs/a", json={"replicas": 2}).raise_for_status()
    with contextlib.closing(service.events("a")) as events:
        seen = list(itertools.islice(events, 333))
        service.kill()

    service.start()  # while the job runs
    until(lambda: service.states() == {"a": "RUNNING"})
    assert service.http.put("/jobs/a", json={"replicas": 2}).json() == {"handle": "local:///a"}
    with contextlib.closing(service.events("a", seen[-1]["id"])) as events:
        seen += itertools.islice(events, 444)
        service.kill()

    (tmp_path / "go").touch()
    until(lambda: len(list(tmp_path.glob("ended-*"))) == 2)
    service.start()  # after the job has ended unwatched
    *rest, end = service.events("a", seen[-1]["id"])
    lines = [event["data"] for event in seen + rest]
    for replica in (0, 1):
        texts = [line["text"] for line in lines if line["replica"] == replica]
        assert texts == [str(n) for n in range(1, 1001)]
    assert end["event"] == "end"
    until(lambda: service.states() == {"a": "SUCCEEDED"})
    assert sorted((tmp_path / "starts").read_text().splitlines()) == ["a 0", "a 1"]


def test_submits_that_a_kill_cut_short_can_be_repeated(serve, tmp_path):
    service, job_ids = serve("gated:service.app"), [f"job{n}" for n in range(8)]

    def submit(job_id):
        service.http.put(f"/jobs/{job_id}", json={}).raise_for_status()

    (tmp_path / "go").touch()
    with ThreadPoolExecutor(len(job_ids)) as pool:
        for job_id in job_ids:
            pool.submit(submit, job_id)  # some get no answer
        # Unlike a glob, os.walk does not mind folders that are renamed under it.
        until(lambda: any({*job_ids} & {*folders} for _, folders, _ in os.walk(tmp_path)))
        service.kill()
        service.start()
    for job_id in job_ids:
        submit(job_id)
    until(lambda: service.states() == dict.fromkeys(job_ids, "SUCCEEDED"))
    assert sorted((tmp_path / "starts").read_text().splitlines()) == [f"{i} 0" for i in job_ids]


@pytest.mark.service("sshd")
async def test_two_copies_share_only_the_scheduler(serve, tmp_path, monkeypatch):
    """Each copy has its own folder and home, and reaches the jobs' machine through SSH."""
    config = f"""
        [schedulers.ssh]
        host = 'lab'
        ssh_config = '{os.environ["ASYNCJOBX_TEST_SSH_CONFIG"]}'
        job_dir = '{tmp_path}/host'
    """
    marks = tmp_path / "evaluated"
    train = f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    monkeypatch.setenv("SERVICE_SCHEDULER", "ssh")
    copies = []
    for folder in (tmp_path / "one", tmp_path / "two"):
        folder.mkdir()
        (folder / "asyncjobx.toml").write_text(config)
        scripts = f"service.TRAIN, service.EVALUATE = {train!r}, 'echo $1 >> {marks}'"
        quick = "from asyncjobx.runner.statuses.listing import Listing; Listing.interval = 0.2"
        (folder / "copy_.py").write_text(f"import service\n{scripts}\n{quick}\n")
        copies.append(serve("copy_:service.app", folder))
    one, two = copies

    async with Runner(tmp_path / "one/asyncjobx.toml", tmp_path / "admin") as admin:
        try:
            await admin.submit(AppDef("x", [Role("x", entrypoint="true")]), "ssh", app_id="theirs")
            handle = one.http.put("/jobs/a", json={}).json()["handle"]
            with contextlib.closing(two.events("a")) as events:
                assert next(events)["data"]["text"] == "up"
            assert two.http.put("/jobs/a", json={}).json() == {"handle": handle}
            assert two.http.put("/jobs/theirs/cancel").status_code == 404
            (tmp_path / "go").touch()
            first = (await admin.wait(handle)).uid
            until(lambda: one.states() == two.states() == {"a": "SUCCEEDED"})

            await admin.delete(handle)
            two.http.put("/jobs/a", json={}).raise_for_status()
            second = (await admin.wait(handle)).uid
            for copy in copies:
                row = {"uid": second, "state": "SUCCEEDED"}.items()
                until(lambda: row <= copy.http.get("/jobs").json()["a"].items())  # noqa: B023
            # A copy takes its events in order, so by `b` it has submitted both evaluations.
            (tmp_path / "go").unlink()
            one.http.put("/jobs/b", json={}).raise_for_status()
            two.http.put("/jobs/b/cancel").raise_for_status()
            until(lambda: one.states() == two.states() == {"a": "SUCCEEDED", "b": "CANCELLED"})
            for job in await admin.list("ssh", metadata={"service": "evaluation"}):
                await admin.wait(job.handle)
            assert sorted(marks.read_text().split()) == sorted([first, second])
        finally:
            for job in await admin.list("ssh"):
                await admin.cancel(job.handle)
