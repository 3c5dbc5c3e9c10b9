"""The queue's rules and its file, without any process."""

import os

from asyncjobx.builtin.local.supervisor.allocation import Ledger, grant_records
from asyncjobx.builtin.local.supervisor.queue_file import QueueFile

OWNER = {"id": "o", "host": "h", "boot": "b", "pid_namespace": "", "pids": [], "clock": 0}


def join(token, **needs):
    return {"event": "join", "token": token, "id": token, "owner": OWNER, "needs": needs}


def leave(token):
    return {"event": "leave", "token": token}


def started(ledger, *records):
    for record in records:
        ledger.apply(record)
    granted = ledger.allocate()
    for record in grant_records(granted):
        ledger.apply(record)
    return [ticket.token for ticket in granted]


def test_a_higher_limit_does_not_starve_a_lower_one():
    ledger, loose = Ledger(), {"apps": [1, 8]}
    alone = join("alone", counts={"apps": [1, 1]})
    assert started(ledger, join("a", counts=loose), alone, join("b", counts=loose)) == ["a", "b"]
    assert started(ledger, leave("a"), join("c", counts=loose)) == []
    assert started(ledger, leave("b")) == ["alone", "c"]


def test_a_sweep_at_its_limit_leaves_the_other_gpus_free():
    ledger, one = Ledger(), {"gpus": 1, "pool": {"0": "0", "1": "1"}}
    trials = [join(f"t{n}", **one, counts={"sweep t": [1, 1]}) for n in range(3)]
    assert started(ledger, *trials, join("other", **one), join("last", **one)) == ["t0", "other"]
    assert started(ledger, leave("t0")) == ["t1"]


def test_an_exit_looks_at_few_of_many_waiting_apps(monkeypatch):
    ledger, fit, looks = Ledger(), Ledger._fit, []
    started(ledger, *(join(f"t{n}", counts={"sweep t": [1, 2]}) for n in range(2000)))
    monkeypatch.setattr(Ledger, "_fit", lambda *given: looks.append(1) or fit(*given))
    assert started(ledger, leave("t0")) == ["t2"]
    assert len(looks) <= 3


def test_the_file_survives_a_torn_record_and_stays_short(tmp_path):
    path = f"{tmp_path}/queues/boot"
    writer, reader = QueueFile(path), QueueFile(path)
    with reader:
        reader.append([join("held"), {"event": "grant", "token": "held", "devices": ["0"]}])
    with open(path, "a") as file:
        file.write('{"event":"leave","token":"held"')
    with writer:
        writer.append([join("waiting"), *[join("x"), leave("x")] * 600])
        writer.compact()
    assert os.path.getsize(path) < 500
    with reader:
        assert ([*reader.ledger.tickets], reader.ledger.held()) == (["held", "waiting"], {"0"})
        reader.append([leave("held"), leave("waiting")])
        reader.compact()
    assert not os.path.exists(path)
