"""A journal stores what was decided, so that no later change of the rules can rewrite its story."""

import json
import shutil
from pathlib import Path

import pytest

from asyncjobx import AppState, Runner
from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import RUNNING, State
from asyncjobx.builtin.local.status import status_of
from asyncjobx.builtin.local.supervisor.app import App, Run
from asyncjobx.gang import Gang
from asyncjobx.testing.scenarios import SCENARIOS

NO_RETRIES = """
from asyncjobx import gang
gang.Gang.failed = lambda self, replica, elapsed: gang.End("FAILED", replica)
"""


def head_of(scenario):
    roles = [
        {**vars(rules), "name": name, "replicas": rules.num_replicas, "env": {}}
        for name, rules in zip("abcdef", scenario.roles, strict=False)
    ]
    claim = {"format": 1, "token": "t", "time": 0, "owner": {"host": "h"}}
    request = {"roles": roles, "time_limit": None}
    return [claim, {"id": "a", "name": "a", "metadata": {}, "request": request}]


def play(scenario, folder):
    """The scenario's records. A new `App` takes over from the journal before every exit."""
    data = b"".join(map(journal.encode, head_of(scenario)))
    for name, attempt, code in scenario.steps():
        app = App(folder, journal.replay(data), None)
        state, index = app.state, scenario.replicas().index(name)
        if due := sorted(state.due):
            app.record({"event": "launch", "replicas": due, "time": 0, "clock": 0})
        for each in due:
            app.record({"event": "spawn", "replica": each, "pid": 1, "clock": 0})
        assert state.replicas[index].attempt == attempt
        app.exited(Run(app, index), code)
        for each, replica in enumerate(state.replicas):
            if replica.stopped and replica.phase == RUNNING:
                app.exited(Run(app, each), -15)
        app.end_if_over()
        data += app.writer.backlog
    return [json.loads(line) for line in data.split(b"\n") if line]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_first_release_reads_a_new_journal_as_we_do(scenario, tmp_path):
    """It ignores decisions. If this fails after a change of the rules, raise `journal.FORMAT`."""
    claim, head, *records = play(scenario, str(tmp_path))
    ours, released = State(claim, head), State(claim, head)
    knows_the_roles = not any(role.sidecar for role in scenario.roles)
    for record in records:
        ours.apply(record)
        released.apply({key: value for key, value in record.items() if key != "decision"})
        assert status_of(ours).state == status_of(released).state
        assert status_of(ours) == status_of(released) or not knows_the_roles
    status = status_of(ours)
    assert (status.state.name, status.num_restarts) == (scenario.state, scenario.restarts)


def test_a_journal_that_lacks_only_its_end_gets_it_from_the_next_supervisor(tmp_path):
    claim, head, *records, end = play(SCENARIOS[0], str(tmp_path))
    for record in records:
        record.pop("decision", None)
    state = journal.replay(b"".join(map(journal.encode, [claim, head, *records])))
    App(str(tmp_path), state, None).end_if_over()
    assert state.end["state"] == end["state"] == "SUCCEEDED"


async def test_readers_replay_what_other_rules_decided(lab, patch_supervisor):
    patch_supervisor(NO_RETRIES)
    status = await lab.wait(await lab.start("exit 3", max_retries=2))
    assert (status.state, status.num_restarts) == (AppState.FAILED, 0)


async def test_a_journal_of_the_first_release_is_read_without_the_rules(lab, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1"), lab.folder("/old"))
    monkeypatch.delattr(Gang, "failed")
    async with Runner() as reader:
        assert (await reader.status("local:///old")).num_restarts == 1


@pytest.mark.parametrize("written", [0, 60, None], ids=["before", "amid", "after"])
async def test_a_supervisor_killed_at_an_exit_record_retries_once(lab, patch_supervisor, written):
    patch_supervisor(f"""
import os
standby, real = os.getpid(), os.write
def write(descriptor, data):
    if b'"restart"' in data and os.getpid() != standby:
        real(descriptor, data[:{written}])
        os.mkdir({str(Path.cwd() / "killed")!r})
        os.kill(os.getpid(), 9)
    return real(descriptor, data)
os.write = write
""")
    handle = await lab.start("echo $ASYNCJOBX_ATTEMPT; exit 3", max_retries=1)
    status = await lab.wait(handle)
    assert Path("killed").exists()
    assert (status.msg, status.num_restarts) == ("w[0] exited with code 3", 1)
    assert await lab.lines(handle) == ["0", "1"]
