"""Which code a run ran, and `rerun`."""

import shutil
import subprocess
from pathlib import Path

import pytest


def git(*words):
    who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    return subprocess.check_output(["git", *who, *words], text=True).strip()


@pytest.fixture(autouse=True)
def project(folder, monkeypatch):
    project = folder / "project"
    project.mkdir()
    (project / "train.sh").write_text(". ./lib.sh; echo $1 >> results.csv; echo x > out-$1.json\n")
    (project / "lib.sh").write_text("echo one\n")
    monkeypatch.chdir(project)
    return project


@pytest.fixture
def commit(project):
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    return git("rev-parse", "HEAD")


def status(cli, app):
    return cli("status", "--json", app).objects[0]


def test_a_job_in_place_is_rerun_only_with_its_code(cli, project, commit, monkeypatch):
    assert cli("run", "--id", "a", "-cfg", "grace_period=3", "--", "sh", "train.sh", "1").code == 0
    source = status(cli, "a")["source"]
    assert (source["commit"], source["dirty"], source["directory"]) == (commit, False, str(project))
    shown = cli("status", "a").out
    assert f"Code:      {source['version']} (commit {commit[:10]})" in shown
    assert "Options:   grace_period=3.0" in shown

    monkeypatch.chdir(project.parent)
    assert cli("rerun", "a", "--id", "b")[:2] == (0, "local:///b\n")
    assert (project / "results.csv").read_text() == "1\n1\n"
    assert status(cli, "b")["source"] == source
    assert status(cli, "b")["options"] == {"grace_period": 3}

    (project / "lib.sh").write_text("echo two\n")
    refused = cli("rerun", "a", "--id", "c")
    assert refused.code and "has changed since" in refused.err and "--current-code" in refused.err
    assert "two" in cli("rerun", "a", "--id", "c", "--current-code").err
    assert status(cli, "c")["source"]["dirty"] is True
    git("commit", "-qam", "the same code, committed")
    assert cli("rerun", "c").code == 0


def test_a_named_input_is_compared_and_a_new_file_is_not(cli, project):
    (project / "copy.sh").write_text("cat $1 >> $2")
    (project / "cfg.yaml").write_text("1")
    assert cli("run", "--id", "a", "--", "sh", "copy.sh", "cfg.yaml", "made.txt").code == 0
    assert cli("rerun", "a", "--id", "b").code == 0
    assert status(cli, "b")["source"] == status(cli, "a")["source"]
    (project / "cfg.yaml").write_text("2")
    assert "has changed since" in cli("rerun", "b").err


def test_unknown_code_is_not_taken_for_unchanged(cli, project):
    (project / "job").write_text("echo 1")
    (project / "cfg.yaml").touch()
    for app_id, more in (("bare", []), ("configured", ["cfg.yaml"])):
        assert cli("run", "--id", app_id, "--", "sh", "-c", "sh job", *more).code == 0
        assert "code was not recorded" in cli("rerun", app_id).err
    assert cli("rerun", "bare", "--current-code").code == 0
    assert cli("run", "--id", "echo", "utils.echo").code == cli("rerun", "echo").code == 0


def test_a_queued_rerun_fails_if_its_code_changes(cli, project, gated):
    one_at_a_time = ["-cfg", "max_running=1"]
    assert cli("run", "--id", "a", *one_at_a_time, "--", "sh", "train.sh", "1").code == 0
    cli("run", "-d", *one_at_a_time, "--", "sh", "-c", gated.script())
    assert cli("rerun", "a", "-d", "--id", "b").code == 0
    assert cli("rerun", "a", "-d", "--id", "c", "--current-code").code == 0
    (project / "lib.sh").write_text("echo two\n")
    gated.open()
    assert (cli("wait", "c").code, cli("wait", "b").code) == (0, 1)
    failed = status(cli, "b")
    assert failed["reason"] == "START_FAILED" and "code has changed" in failed["msg"]
    assert (project / "results.csv").read_text() == "1\n1\n"
    assert "has changed since" in cli("rerun", "b").err


def test_trials_record_their_code_when_they_start(cli, project, gated):
    sweep = ["sweep", "--id", "s", "--over"]
    command = ["--", "sh", "train.sh", "{n}"]
    same = cli(*sweep, "n=1,2", *command)
    assert "CODE" not in same.out + cli("results", "s").out and "versions" not in same.err
    gated("gate")
    assert cli(*sweep, "n=3", "-d", "--after", "gate", *command).code == 0
    (project / "lib.sh").write_text("echo two\n")
    gated.open()
    assert cli("wait", "s").code == 0
    resumed = cli(*sweep, "n=1,4", *command)
    assert "CODE" in resumed.out and "2 versions of the code" in resumed.err

    ran = {r["values"]["n"]: r["source"]["version"] for r in cli("results", "--json", "s").objects}
    assert ran["1"] == ran["2"] != ran["3"] == ran["4"]
    mixed = cli("results", "s", "--sort", "n")
    assert [line.split()[1] for line in mixed.out.splitlines()] == ["CODE", *map(ran.get, "1234")]
    assert f"2 trials ran {ran['1']}" in mixed.err and f"2 trials ran {ran['3']}" in mixed.err
    assert cli("results", "--csv", "s").out.startswith("n,code,state,handle")
    assert "takes one app" in cli("rerun", "s").err


def test_a_rerun_takes_the_stored_workspace(cli, project, commit, monkeypatch):
    assert cli("run", "--id", "a", "--workspace", ".", "--", "sh", "train.sh").code == 0
    source = status(cli, "a")["source"]
    assert (source["commit"], source["dirty"]) == (commit, False)
    (project / "lib.sh").write_text("echo two\n")
    monkeypatch.chdir(project.parent)
    cli("rerun", "a", "--id", "b")
    cli("delete", "a")
    cli("rerun", "b", "--id", "c")
    assert cli("log", "--raw", "c").out == "one\n"
    assert status(cli, "c")["source"] == source

    [role] = cli("describe", "--json", "c").objects[0]["roles"]
    shutil.rmtree(*role["workspace"]["projects"])
    assert "is gone" in cli("rerun", "c").err
    cli("rerun", "c", "--id", "d", "--current-code")
    assert cli("log", "--raw", "d").out == "two\n"

    git("-C", project, "commit", "-qam", "second")
    (project / "untracked.sh").touch()
    cli("rerun", "d", "--id", "e", "--current-code")
    assert status(cli, "e")["source"]["dirty"] is True


def test_running_a_description_says_that_it_is_no_rerun(cli, fake):
    cli("run", "-s", "fake", "--id", "a", "--", "true")
    described = cli("describe", "a")
    Path("a.yaml").write_text(described.out)
    for said in (described, cli("describe", "--json", "a"), cli("run", "-s", "fake", "a.yaml")):
        assert said.code == 0 and "asyncjobx rerun fake:///a" in said.err


def test_config_hides_what_setup_assigns(cli, project):
    (project / "asyncjobx.toml").write_text("[schedulers.ssh]\nsetup = [\"export W='a canary'\"]\n")
    shown = cli("config").out
    assert "export W=***" in shown and "canary" not in shown
