"""The shell's gang rules and error files, beyond the conformance suite's table of failures."""

import json
import os
import re
import shlex
import subprocess

import pytest
from asyncjobx_hpc.scripts import BATCH, LOGIN, REPLICA

from asyncjobx import AppDef, AppState, Role, Secret
from asyncjobx.gang import ERROR_FILE_ENV, shorten_error


@pytest.mark.parametrize("policy", ["REPLICA", "ROLE"])
async def test_no_retry_begins_past_the_time_limit(
    bench_for, local_cfg, lsf, shims, tmp_path, job_dir, policy
):
    """The clock jumps, or stopping takes long, before the batch script next checks the limit."""
    late = tmp_path / "late"
    if policy == "REPLICA":
        shims.add("date", f'[ -e {late} ] && exec "$real" -d tomorrow "$@"; exec "$real" "$@"')
        script, limit = f"touch {late}; exit 3", 600.5
    else:
        linger = f"trap '' TERM; touch {late}; sleep 6"
        fail = f"until [ -e {late} ]; do sleep 0.05; done; exit 3"
        script, limit = f"[ $ASYNCJOBX_REPLICA_ID = 0 ] || {{ {linger}; }}; {fail}", 4.5
    bench = await bench_for("lsf", local_cfg, grace_period=6)
    app = bench.app(script, num_replicas=2, max_retries=1, retry_policy=policy)
    app.time_limit = limit
    status = await bench.wait(await bench.submit(app))
    assert (status.state, status.num_restarts) == (AppState.FAILED, 0)
    assert status.msg == f"the app ran past its time limit of {limit} s"
    if policy == "REPLICA":  # or the other replica might have failed for lack of a retry
        assert not [*job_dir.glob("lsf/*/tokens/retry.*")]


@pytest.mark.parametrize("policy", ["REPLICA", "APPLICATION"])
async def test_only_a_program_that_cannot_start_is_not_retried(bench_for, local_cfg, lsf, policy):
    bench, rules = await bench_for("lsf", local_cfg), {"max_retries": 1, "retry_policy": policy}
    missing = await bench.run(AppDef("a", [Role("main", entrypoint="no-such-program", **rules)]))
    started = await bench.run(bench.app("no-such-program", **rules))
    assert (missing.status.num_restarts, started.status.num_restarts) == (0, 1)
    assert "no-such-program" in missing.status.msg


async def test_a_roles_own_error_file_is_read(bench_for, local_cfg, lsf, project):
    bench = await bench_for("lsf", local_cfg)
    script = f'printf "first\\nsecond" >"${ERROR_FILE_ENV}"; ls *.error; exit 1'
    app = bench.app(script, env={ERROR_FILE_ENV: "it's ${replica_id}.error"})
    outcome = await bench.run(app, workspace=project)
    assert outcome.texts == ["it's 0.error"]
    assert outcome.status.structured_error_msg == "first\nsecond"


async def test_an_error_file_of_an_earlier_job_is_not_read(bench_for, local_cfg, lsf, tmp_path):
    bench, path = await bench_for("lsf", local_cfg), tmp_path / "error"
    env = {ERROR_FILE_ENV: str(path)}
    first = await bench.run(bench.app(f"echo old >{path}; exit 1", env=env))
    os.utime(path, (0, 0))
    second = await bench.run(bench.app("exit 1", env=env))
    assert first.status.structured_error_msg == "old"
    assert second.status.structured_error_msg == "<NONE>"


async def test_a_long_error_file_stays_json(bench_for, local_cfg, lsf, tmp_path):
    report = json.dumps({"message": f"begin {'x' * 200_000} end"}, indent=1)
    (tmp_path / "report").write_text(report)
    bench = await bench_for("lsf", local_cfg)
    outcome = await bench.run(bench.app(f'cp {tmp_path}/report "${ERROR_FILE_ENV}"; exit 1'))
    assert outcome.status.structured_error_msg == shorten_error(report.encode())
    assert json.loads(outcome.status.structured_error_msg)["message"].endswith("x end")


@pytest.mark.parametrize(
    ("system", "prefix", "code"),
    [("lsf", "", 0), pytest.param("slurm", "setsid", 3, marks=pytest.mark.service("slurm"))],
)
async def test_a_replica_ends_with_its_program(bench_for, local_cfg, lsf, system, prefix, code):
    """The process that is left holds both pipes until the job's folder is deleted."""
    bench = await bench_for(system, local_cfg)
    left = f"{prefix} sh -c 'while [ -e \"${{{ERROR_FILE_ENV}%/*}}\" ]; do sleep 0.2; done'"
    outcome = await bench.run(bench.app(f"{left} & seq 20000; exit {code}"))
    assert outcome.status.roles[0].replicas[0].exit_code == code
    assert outcome.texts == [str(n + 1) for n in range(20000)]


async def test_a_slow_disk_loses_no_line(bench_for, local_cfg, lsf, shims):
    shims.add("cat", '[[ $(readlink /proc/$$/fd/1) == *.out ]] && sleep 5; exec "$real" "$@"')
    bench = await bench_for("lsf", local_cfg)
    assert (await bench.run(bench.app("sleep 900 & echo hi"))).texts == ["hi"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(("program", "code"), [("exit 137", 137), ("kill -9 $$", -9)])
def test_a_signal_is_told_from_an_exit_code(tmp_path, shell, program, code):
    """`/bin/sh` is bash on many clusters."""
    for folder in ("state", "logs", "tokens"):
        (tmp_path / folder).mkdir()
    (tmp_path / "replica.sh").write_text(REPLICA)
    (tmp_path / "role-main.sh").write_text(program)
    arguments = ["main", "0", "0", "ROLE", "0", "host", "0", "0"]
    subprocess.run([shell, tmp_path / "replica.sh", *arguments], start_new_session=True)
    assert (tmp_path / "state/replica.main.0").read_text().endswith(f" exit {code}\n")


@pytest.mark.parametrize("source", ["submitter", "setup"])
async def test_the_users_variables_may_have_the_names_of_ours(
    bench_for, local_cfg, lsf, monkeypatch, source
):
    names = {*re.findall(r"\$\{?([a-z]\w*)", BATCH + LOGIN), "n", "size", "request", "setup"}
    value = 'it\'s "$1"'
    if source == "submitter":
        for name in names:
            monkeypatch.setenv(name, value)
        setup = ["export seen=$dir"]
    else:
        setup = [f"export {name}={shlex.quote(value)}" for name in (*names, "seen")]
    monkeypatch.setenv("dropped", "1")
    bench = await bench_for("lsf", local_cfg, setup=[*setup, "unset dropped"])
    outcome = await bench.run(bench.app("env", env={"id": "the role's"}))
    seen = dict(text.partition("=")[::2] for text in outcome.texts)
    assert seen.items() >= {**dict.fromkeys([*names, "seen"], value), "id": "the role's"}.items()
    assert not [name for name in seen if name == "dropped" or "KEPT" in name]


async def test_a_setup_that_exits_is_recorded_whatever_it_has_set(bench_for, local_cfg, lsf):
    bench = await bench_for("lsf", local_cfg, setup=["dir=/ uid=0 steps=9; echo no venv; exit"])
    assert "exited early: no venv" in (await bench.run(bench.app("true"))).status.msg


async def test_the_batch_system_never_sees_the_variable_of_a_secret(
    bench_for, local_cfg, lsf, monkeypatch
):
    sources = {"A": "MY-TOKEN", "B": "id", "C": "BASHO_KEY"}
    for name in sources.values():
        monkeypatch.setenv(name, "hush")
    bench = await bench_for("lsf", local_cfg, setup=["env >../../seen"])
    env = {key: Secret.from_env(name) for key, name in sources.items()}
    script = 'grep -c =hush "$ASYNCJOBX_OUTPUT_DIR/../../seen"; [ $A$B$C = hushhushhush ]'
    outcome = await bench.run(bench.app(script, env=env))
    assert (outcome.status.state, outcome.texts) == (AppState.SUCCEEDED, ["0"])


async def test_a_job_from_inside_a_job_has_its_own_programs_and_no_secret_of_the_other(
    bench_for, local_cfg, lsf, monkeypatch, tmp_path
):
    for name in ("outer", "inner"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tool").write_text(f"#!/bin/sh\necho {name} ${{TOKEN-none}}")
        (tmp_path / name / "tool").chmod(0o755)
    monkeypatch.setenv("SOURCE", "hush")
    bench = await bench_for("lsf", local_cfg)
    app = bench.app(f"tool; env -0 >{tmp_path}/env", env={"TOKEN": Secret.from_env("SOURCE")})
    assert (await bench.run(app, workspace=tmp_path / "outer")).texts == ["outer hush"]
    for entry in (tmp_path / "env").read_text().split("\0")[:-1]:
        monkeypatch.setenv(*entry.split("=", 1))
    inner = await bench.run(bench.app("tool"), workspace=tmp_path / "inner")
    assert inner.texts == ["inner none"]
