"""A sweep is whole for every command: before its trials are submitted, and after reruns."""

import csv
import io
import sys

import pytest

from asyncjobx.testing import FakeScheduler

SWEEP = ["sweep", "-s", "fake", "--id", "w", "--over", "n=1,2,3", "--workspace", ""]
WHAT = ["--", "x", "{n}"]


def states(cli, *words):
    return [row["state"] for row in cli("list", "--json", *words).objects]


@pytest.fixture
def interrupted(cli, fake):
    """One trial has succeeded, and two were never submitted."""
    fake.on_submit = lambda job: (
        job.finish(),
        fake.refuse_submits(2),
        setattr(fake, "on_submit", None),
    )
    assert cli(*SWEEP, "--limit", "1", *WHAT).code == 3
    fake.on_submit = lambda job: job.finish()


@pytest.mark.parametrize("word", ["w", "w-*"])
def test_part_of_a_sweep_is_not_taken_for_the_whole(cli, fake, interrupted, word):
    assert states(cli, word) == ["SUCCEEDED", "UNSUBMITTED", "UNSUBMITTED"]
    after = ["run", "-s", "fake", "--after", word, "--", "y"]
    for command in (["wait", word], ["watch", word], ["log", "-f", word], after):
        result = cli(*command)
        assert result.code == 2, command
        assert "run the same sweep again with --id w" in result.err + result.out
    assert len(fake.jobs) == 1

    resumed = cli(*SWEEP, "--json", *WHAT)
    assert [row["reused"] for row in resumed.objects] == [True, False, False]
    assert (cli("wait", word).code, cli(*after).code) == (0, 0)
    assert len(list(fake.jobs.values())[-1].submission.after) == 3


@pytest.mark.parametrize("words", [["w"], ["-s", "fake", "w"], ["-s", "fake", "w-*"]])
def test_cancel_and_delete_reach_unsubmitted_trials(cli, interrupted, words):
    assert cli("watch", *words).code == 2
    assert cli("cancel", *words).code == 0
    assert sorted(states(cli, "w")) == ["CANCELLED", "CANCELLED", "SUCCEEDED"]
    assert cli("delete", "w").code == 0
    assert states(cli) == []
    assert "unknown app" in cli("wait", "w").err


def test_another_grid_drops_no_trial(cli, interrupted):
    assert cli(*SWEEP[:6], "n=9", *SWEEP[7:], *WHAT).code == 0
    assert [row["values"]["n"] for row in cli("results", "--json", "w").objects] == list("1239")
    assert cli("wait", "w").code == 2


def test_a_resume_keeps_to_its_command_and_to_cancellations(cli, fake, interrupted):
    assert "ran another command" in cli(*SWEEP, *WHAT, "--more").err
    cli("cancel", "w")
    assert (cli(*SWEEP, *WHAT).code, len(fake.jobs)) == (1, 1)
    assert (cli(*SWEEP, "--rerun-failed", *WHAT).code, len(fake.jobs)) == (0, 3)


@pytest.mark.parametrize(("axis", "words"), [("n=9", ["{n}", "--more"]), ("m=9", ["{m}"])])
def test_new_values_do_not_let_another_command_in(cli, fake, interrupted, axis, words):
    result = cli(*SWEEP[:6], axis, *SWEEP[7:], "--", "x", *words)
    assert ("ran another command" in result.err, len(fake.jobs)) == (True, 1)


def test_a_deleted_sweeps_id_leads_to_its_outputs(cli):
    script = """echo '{"tags": ["é{n}"]}' > $ASYNCJOBX_OUTPUT_DIR/metrics.json"""
    cli("sweep", "--id", "w", "--over", "n=1", "--", "sh", "-c", script)
    assert "é1" in cli("results", "--csv", "w").out
    cli("delete", "w")
    assert "'w-*'" in cli("pull", "w").err
    assert "'w-*'" in cli("delete", "--outputs", "w").err
    assert cli("pull", "w-*").code == 0
    cli("run", "--id", "w-big", "--", "true")
    assert "but that also matches w-big" in cli("delete", "--outputs", "w").err


def test_an_id_that_an_app_has_too_is_ambiguous(cli, interrupted):
    cli("run", "-s", "fake", "--id", "w", "--", "y")
    for command in (["wait"], ["delete", "-s", "fake"]):
        assert "of a sweep and of an app" in cli(*command, "w").err
    assert len(states(cli)) == 4


def test_an_unsubmitted_trial_has_no_metrics_of_a_deleted_run(cli):
    sweep = ["sweep", "--id", "w", "--over", "n=1"]
    what = ["--", "sh", "-c", """echo '{"loss": {n}}' > $ASYNCJOBX_OUTPUT_DIR/metrics.json"""]
    cli(*sweep, *what)
    assert cli("results", "--json", "w").objects[0]["metrics"] == {"loss": 1}
    cli("delete", "w")
    assert cli(*sweep, "--secret", "NOT_SET_HERE", *what).code == 2
    [row] = cli("results", "--json", "w").objects
    assert (row["state"], row["metrics"], cli("pull", "w").code) == ("UNSUBMITTED", {}, 2)


@pytest.mark.parametrize("word", ["w", "w-*"])
def test_a_rerun_replaces_its_failure(cli, fake, word):
    fake.on_submit = lambda job: job.finish(job.submission.app.roles[0].args == ["2"])
    assert (cli(*SWEEP, *WHAT).code, cli("wait", word).code) == (1, 1)
    fake.on_submit = lambda job: job.finish()
    assert (cli(*SWEEP, "--rerun-failed", *WHAT).code, cli("wait", word).code) == (0, 0)
    cli("run", "-s", "fake", "--id", "next", "--after", word, "--", "y")
    assert [fake[i].state.name for i in fake["next"].submission.after] == ["SUCCEEDED"] * 3
    [failure] = [app_id for app_id, job in fake.jobs.items() if job.state.name == "FAILED"]
    if word == "w":  # a resume must find the rerun even without the failure before it
        cli("delete", failure)
        assert [row["reused"] for row in cli(*SWEEP, "--json", *WHAT).objects] == [True] * 3
    cli("delete", word)
    assert list(fake.jobs) == ["next"]


@pytest.mark.parametrize("word", ["w", "w-*"])
def test_a_rerun_replaces_its_failure_in_a_schedulers_listing(cli, fake, word):
    fake.on_submit = lambda job: job.finish(1)
    cli(*SWEEP, *WHAT)
    fake.on_submit = lambda job: job.finish()
    cli(*SWEEP, "--rerun-failed", *WHAT)
    assert (cli("watch", "-s", "fake", word).code, len(fake.jobs)) == (0, 6)
    assert (cli("delete", "-s", "fake", word).code, len(fake.jobs)) == (0, 0)


def test_a_limit_is_the_backends_where_it_can_be(cli, fake, plugins):
    assert "leave out -d" in cli(*SWEEP, "--limit", "2", "-d", *WHAT).err
    plugins[:] = [limiting := FakeScheduler(limits=True)]
    assert cli(*SWEEP, "--limit", "2", "-d", *WHAT).code == 0
    groups = [job.submission.group for job in limiting.jobs.values()]
    assert [(group.name, group.limit) for group in groups] == [("w", 2)] * 3


JOB = """
import json, os, sys
from asyncjobx.tracker import app_run_from_env
name = sys.argv[1]
loss = {"a": 0.5, "=b": float("nan"), "c": 1e-3, "-1": 10}.get(name) or sys.exit("no data")
if name == "c":  # as on a cluster, where a job is given no tracker
    del os.environ["ASYNCJOBX_TRACKERS"]
app_run_from_env().add_metadata(loss=loss)
with open(os.environ["ASYNCJOBX_OUTPUT_DIR"] + "/metrics.json", "w", encoding="utf-8-sig") as file:
    file.write("[]" if name == "-1" else json.dumps({"name": "@" + name}))
"""


def test_results_rank_the_trials(cli, folder):
    (folder / "job.py").write_text(JOB)
    cli(
        "sweep", "--id", "r", "--over", "name=e,=b,a,c,-1", "--", sys.executable, "job.py", "{name}"
    )
    ranked = cli("results", "r", "--sort", "loss", "--json")
    assert [(row["values"]["name"], row["metrics"].get("loss")) for row in ranked.objects] == [
        ("c", 0.001),
        ("a", 0.5),
        ("e", None),
        ("=b", "NaN"),
        ("-1", None),
    ]
    assert (ranked.code, "it is not a JSON object" in ranked.err) == (2, True)
    table = [
        *csv.reader(io.StringIO(cli("results", "r", "--sort", "loss", "--descending", "--csv").out))
    ]
    assert table[0] == ["name", "loss", "metrics.name", "state", "handle"]
    assert [row[0] for row in table[1:]] == ["a", "c", "e", "'=b", "-1"]
    assert table[1][1:4] == ["0.5", "'@a", "SUCCEEDED"]
    assert "did you mean" in cli("results", "r", "--sort", "los").err
    assert cli("log", "r", "--state", "failed", "--raw").out == "no data\n"


def test_list_counts_failures_by_cause(cli):
    script = (
        'case {n} in 3) echo "MemoryError";; *) echo "OSError: no /data/{n}.csv";; esac >&2; exit 1'
    )
    cli("sweep", "--over", "n=1,2,3", "--", "sh", "-c", script)
    listed = cli("list", "--state", "failed", "--since", "1h")
    assert [line.split(None, 2) for line in listed.err.splitlines()[2:]] == [
        ["2", "ERROR", "OSError: no …"],
        ["1", "OUT_OF_MEMORY", "MemoryError"],
    ]
    assert states(cli, "--since", "2999-01-01") == []


def test_resources_for_a_plain_command(cli, fake):
    flags = ["--gpus", "{n}", "--mem", "1.5GB", "--replicas", "2", "--retries", "4"]
    assert cli(*SWEEP, "-d", *flags, "--", "x").code == 0
    roles = [job.submission.app.roles[0] for job in fake.jobs.values()]
    assert sorted(role.resource.gpu for role in roles) == [1, 2, 3]
    assert {(r.resource.cpu, r.resource.memMB, r.num_replicas, r.max_retries) for r in roles} == {
        (-1, 1536, 2, 4)
    }
    cli("run", "-s", "fake", "--id", "a", "--resource", "gpu.small", "--cpus", "3", "--", "x")
    resource = fake["a"].submission.app.roles[0].resource
    assert (resource.cpu, resource.gpu) == (3, 1)
    assert "such as 512M" in cli("run", "--mem", "1,5G", "--", "x").err
    assert "sets its own" in cli("run", "--replicas", "2", "utils.echo").err


def test_no_line_is_doubled_and_no_column_is_lost(cli):
    script = """echo hi; echo '{"metrics.n": 2, "n": 3}' > $ASYNCJOBX_OUTPUT_DIR/metrics.json"""
    cli("sweep", "--id", "w", "--over", "n=1", "--", "sh", "-c", script + " # {n}")
    assert cli("log", "w", "w-*", "--raw").out == "hi\n"
    assert cli("results", "w", "--csv").out.splitlines()[1].startswith("1,2,3,SUCCEEDED")


def test_a_metric_cannot_steer_the_terminal_through_csv(cli, terminal):
    script = r"""printf %s '{"best": "\u001b[2Jx"}' > $ASYNCJOBX_OUTPUT_DIR/metrics.json # {n}"""
    cli("sweep", "--id", "w", "--over", "n=1", "--", "sh", "-c", script)
    assert "1,\x1b[2Jx," in cli("results", "w", "--csv").out
    shown = terminal("results", "w", "--csv")
    assert shown.finish() == 0
    assert r"1,\x1b[2Jx," in shown.text
