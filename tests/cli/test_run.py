import asyncio
import io
import json
import signal
import sys

import pytest

from asyncjobx import Checkpoint
from asyncjobx.cli import interrupts, progress
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.submitting.planner import Planner
from asyncjobx.testing import FakeScheduler

WORKSPACE = "Workspace: 1 file, 0 B. Left out: nothing\n"
AWKWARD = ["two words", "it's", "$HOME", "$$5", "$(date)", "", "a\nb", "--", "-d", "--json"]


def test_run_follows_and_names_the_failure(cli):
    result = cli("run", "--id", "a", "--", "sh", "-c", "echo '[red]x[/red]'; exit 3")
    assert (result.code, result.out) == (1, "local:///a\n")
    assert "main/0 [red]x[/red]\n" in result.err
    assert result.err.endswith("a FAILED: main[0] exited with code 3\n")


def test_arguments_arrive_as_typed(cli):
    code = "import json, os, sys; print(json.dumps([os.environ['B'], *sys.argv[1:]]))"
    result = cli("run", "--id", "a", "--env", "B=x,y=", "--", sys.executable, "-c", code, *AWKWARD)
    assert result.code == 0
    assert result.err.count("docs/migration.md") == 1  # for the $$
    assert json.loads(cli("log", "--raw", "a").out) == ["x,y=", *AWKWARD]


def test_the_handle_comes_while_the_job_runs_and_ctrl_c_cancels(cli, spawn, gated):
    process = spawn("run", "--json", "--", "sh", "-c", gated.script("echo up"))
    started = json.loads(process.stdout.readline())
    assert list(started) == ["handle", "app_id", "scheduler", "state"]
    assert "main/0 up\n" in process.stderr
    process.send_signal(signal.SIGINT)
    assert "CANCELLED" in process.stderr.read()
    assert process.wait() == 130
    assert cli("status", "--json", started["app_id"]).objects[0]["state"] == "CANCELLED"


def test_a_signal_passed_on_by_a_wrapper_is_one_ctrl_c(cli, fake, monkeypatch):
    monkeypatch.setattr(interrupts, "_REPEAT_SECONDS", 600)
    fake.on_submit = lambda job: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = cli("run", "-s", "fake", "--id", "a", "--wait", "--", "true")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (result.code, "keeps running" in result.err) == (130, True)


def test_a_remote_run_returns_at_once_and_ctrl_c_leaves_it(cli, fake):
    assert cli("run", "-s", "fake", "--id", "a", "--", "true") == (0, "fake:///a\n", WORKSPACE)
    fake.on_submit = lambda job: signal.raise_signal(signal.SIGINT)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = cli("run", "-s", "fake", "--id", "b", "--wait", "--", "true")
    signal.signal(signal.SIGINT, before)
    assert result.code == 130
    assert "keeps running. To stop it: asyncjobx cancel fake:///b" in result.err
    assert fake.calls["cancel"] == 0


def test_wait_and_log_on_a_remote_scheduler(cli, fake):
    fake.on_submit = lambda job: (job.write("hello\n"), job.finish(2))
    waited, logged = (cli("run", "-s", "fake", flag, "--", "x") for flag in ("--wait", "--log"))
    assert (waited.code, "hello" in waited.err) == (1, False)
    assert (logged.code, "main/0 hello" in logged.err) == (1, True)


def test_refusals_and_warnings(cli, plugins):
    plugins.append(fake := FakeScheduler(time_limit=False))
    fake.refuse_submits()
    assert cli("run", "-s", "fake", "--", "x") == (3, "", f"{WORKSPACE}error: quota exceeded\n")
    result = cli("run", "-s", "fake", "--id", "a", "--time-limit", "1h30m", "--", "x")
    assert fake["a"].submission.app.time_limit == 5400
    assert result.err.startswith(f"{WORKSPACE}warning: ")
    assert result.err.count("\n") == 2
    assert cli("run", "-s", "fake", "--id", "a", "--", "y").code == 2


def test_a_scheduler_without_the_life_cycle_refuses_or_warns(cli, plugins, folder):
    plugins.append(FakeScheduler(sidecars=False, checkpoints=False, interruptions=False))
    roles = "roles:\n- {name: a, entrypoint: x}\n- {name: b, entrypoint: x, sidecar: %s}\n"
    head = "name: a\nmax_interruptions: 0\ncheckpoint: {before: 30}\n"
    (folder / "a.yaml").write_text(head + roles % "yes")
    assert "role b: fake cannot stop a sidecar" in cli("run", "-s", "fake", "a.yaml").err
    (folder / "a.yaml").write_text(head + roles % "no")
    warnings = cli("run", "-s", "fake", "a.yaml").err
    assert "fake sends no checkpoint signal" in warnings
    assert "fake does not enforce max_interruptions" in warnings
    assert "needs a checkpoint" in cli("run", "--continuations", "1", "--", "x").err


@pytest.mark.parametrize(("name", "flags"), [("a.json", ["--json"]), ("a.yaml", [])])
def test_a_description_is_the_same_app(cli, fake, folder, name, flags):
    run = ["run", "-s", "fake", "--id", "a", "--workspace", ""]
    limits = ["--time-limit", "90", "--checkpoint", "sigusr2@1m", "--continuations", "3"]
    cli(*run, "--name", "a[b]", *limits, "--env", "N=010", "--", "echo", *AWKWARD)
    assert fake["a"].submission.app.checkpoint == Checkpoint("USR2", 60, 3)
    (folder / name).write_text(cli("describe", *flags, "a").out)
    assert cli(*run, name)[:2] == (0, "fake:///a\n")
    assert fake.calls["start"] == 1
    assert "a[b]" in cli("list").out


def test_the_workspace_defaults_to_the_current_folder_unless_in_place(cli, fake, folder):
    (folder / "lib").mkdir()
    (folder / "lib/x.py").touch()

    def files(*words):
        return json.loads(cli("run", "--dryrun", "--json", *words).out)["files"].get("main")

    assert "lib/x.py" in files("-s", "fake", "--", "x")
    assert files("-s", "fake", "--workspace", "", "--", "x") is None
    assert files("--", "true") is None
    assert files("--workspace", "lib", "--", "true") == ["x.py"]
    (folder / "a.yaml").write_text("name: a\nroles: [{name: main, entrypoint: x, workspace: lib}]")
    assert files("-s", "fake", "a.yaml") == ["x.py"]
    assert files("-s", "fake", "--workspace", "", "a.yaml") is None
    text = cli("run", "-s", "fake", "-cfg", "queue=a", "-cfg", "queue=b", "--dryrun", "a.yaml").out
    assert "=== APPLICATION ===" in text
    assert "queue: b\n\n=== WORKSPACE OF main (1 file) ===\nx.py" in text
    assert not fake.jobs


@pytest.mark.parametrize("command", [["run"], ["sweep", "--over", "n=1,2,3"]])
def test_one_line_tells_of_the_workspace(cli, fake, folder, command):
    (folder / "train.py").write_text("#" * 1500)
    (folder / ".gitignore").write_text("*.pt\n")
    for name in (".env", "a.pt", "__pycache__/a.pyc", ".venv/pyvenv.cfg"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    said = cli(*command, "-s", "fake", "-d", "--", "x", "{n}").err.splitlines()
    assert [line for line in said if "Workspace" in line] == [
        "Workspace: 2 files, 1.5 kB. Left out: .env, .venv/, a.pt, __pycache__/"
    ]
    shown = cli(*command, "-s", "fake", "--dryrun", "--", "x", "{n}").out
    assert "a.pt  (the rule '*.pt' at .gitignore:1)" in shown


def test_run_stays_with_its_run_when_the_id_changes_hands(cli, fake, monkeypatch):
    async def replace_the_app(runner, plan, as_json):
        await runner.delete(plan.handle)
        fake.on_submit = lambda job: job.finish(0)
        await runner.submit(plan.app, "fake", app_id="a")

    monkeypatch.setattr("asyncjobx.cli.launching.submitting._print_handle", replace_the_app)
    result = cli("run", "-s", "fake", "--id", "a", "--workspace", "", "--wait", "--", "x")
    assert (result.code, "CANCELLED" in result.err) == (1, True)


@pytest.mark.parametrize(("owner", "name"), [(Planner, "_create_home"), (Backend, "submit")])
def test_ctrl_c_during_a_submit_spares_another_app_with_the_id(
    cli, plugins, monkeypatch, owner, name
):
    plugins.append(fake := FakeScheduler(remote=False))
    cli("run", "-s", "fake", "--id", "a", "-d", "--", "theirs")

    real = getattr(owner, name)

    async def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0)
        return await real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = cli("run", "-s", "fake", "--id", "a", "--", "mine")
    signal.signal(signal.SIGINT, before)
    assert (result.code, fake.calls["cancel"]) == (130, 0)
    assert "Nothing was submitted" in result.err


def test_components(cli, fake, folder):
    assert "--msg" in cli("run", "utils.echo", "--help").out
    (folder / "asyncjobx.toml").write_text('scheduler = "fake"\n[run]\ncomponent = "utils.echo"')
    cli("run", "--id", "a", "utils.echo", "--msg", "one")
    cli("run", "--id", "b", "--", "--msg", "two")
    cli("run", "--id", "c", "--after", "[ab]", "--", "utils.echo", "--msg", "three")
    assert [fake[i].submission.app.roles[0].args[-1] for i in "abc"] == ["one", "two", "three"]
    assert fake["c"].submission.after == ["a", "b"]
    cli("run", "--id", "d", "--", "asyncjobx.components.utils:echo", "--msg", "four")
    assert fake["d"].submission.app.roles[0].args == ["four"]


def test_stdin(cli, fake, monkeypatch):
    def run(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli("run", "--id", "a", "--stdin")

    request = {"component_name": "utils.echo", "component_args": {"msg": "hi"}, "scheduler": "fake"}
    assert run(json.dumps({**request, "scheduler_args": {"queue": "q"}})).out == "fake:///a\n"
    assert (fake["a"].request["queue"], fake["a"].submission.app.roles[0].args[-1]) == ("q", "hi")
    assert "did you mean 'wait'" in run(json.dumps({**request, "wiat": True})).err
    assert "must be an object" in run(json.dumps({**request, "scheduler_args": "a=b"})).err
    assert [run(text).code for text in ("", "[]", "{}", "[" * 10**5)] == [2] * 4


def test_a_torchxconfig_for_docker_alone_gets_a_note(cli, folder, monkeypatch):
    (folder / ".torchxconfig").write_text("[local_docker]\nprivileged=True\n")
    monkeypatch.setenv("TORCHXCONFIG", str(folder / ".torchxconfig"))
    assert "default is local_docker" in cli("run", "--dryrun", "--", "true").err
    assert cli("run", "-s", "local", "--dryrun", "--", "true").err == ""


def test_only_a_long_build_shows_progress(capsys, monkeypatch):
    clock = iter([1, 1.1, 2, 2.1, 3])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    bar = progress.BuildProgress()
    with bar:
        for done in range(5):
            bar("Copying", done, 4)
    assert capsys.readouterr().err == "Copying 50%\n"


def test_stdout_is_the_handle_whatever_a_component_prints(cli, fake, folder):
    (folder / "noisy.py").write_text(
        "from asyncjobx.components import utils\nprint('in')\n"
        "def job():\n    print('called')\n    return utils.echo()"
    )
    run = ["run", "-s", "fake", "--id", "a", "--workspace", "", "noisy.py:job"]
    assert cli(*run) == (0, "fake:///a\n", "in\ncalled\n")
    assert "not run a second time" in cli(*run).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --id x --id y -- true", "--id is given twice"),
        ("run utils.python -c pass --dryrun", "put it before utils.python"),
        ("sweep --over x=1,2 -cfg log_dir=l{x} -- echo {x}", "-cfg is the same for all trials"),
    ],
)
def test_no_flag_is_dropped(cli, line, message):
    result = cli(*line.split())
    assert (result.code, message in result.err) == (2, True)


def test_a_parent_may_be_named_by_its_id_and_nan_stays_json(cli):
    record = "from asyncjobx.tracker import *; app_run_from_env().add_metadata(loss=float('nan'))"
    cli("run", "--id", "p", "--", "python", "-c", record)
    cli("run", "--id", "c", "--parent_run_id", "p", "--", "true")
    children = cli("tracker", "list", "jobs", "--json", "--parent-run-id", "p")
    assert children.objects == [[{"run_id": "local:///c"}]]
    assert cli("tracker", "list", "metadata", "--json", "p").out == '{"loss": "NaN"}\n'


def test_a_parent_that_recorded_nothing_is_found_by_its_id(cli, monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    cli("run", "--id", "p", "--", "true")
    cli("run", "--id", "c", "--parent_run_id", "p", "--", "true")
    (rows,) = cli("tracker", "list", "lineage", "--json", "p").objects
    assert [(row["relation"], row["run_id"]) for row in rows] == [("descendant", "local:///c")]
    children = cli("tracker", "list", "jobs", "--json", "--parent-run-id", "p")
    assert children.objects == [[{"run_id": "local:///c"}]]


def test_tracker_takes_several_runs_and_globs(cli, monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    for app_id in ("lr-1", "lr-2", "other"):
        code = "from asyncjobx.tracker import *; run = app_run_from_env(); run.add_source('data')"
        code += f"; run.add_metadata(name={app_id!r}); run.add_artifact('model', '/m')"
        cli("run", "--id", app_id, "--", "python", "-c", code)
    assert cli("tracker", "list", "metadata", "--json", "lr-*").objects == [
        [{"run_id": f"local:///{name}", "key": "name", "value": name} for name in ("lr-1", "lr-2")]
    ]
    for topic, key in (("artifacts", "run_id"), ("lineage", "of")):
        (rows,) = cli("tracker", "list", topic, "--json", "other", "*-1", "lr-1").objects
        assert [row[key] for row in rows] == ["local:///other", "local:///lr-1"]
    assert cli("tracker", "list", "metadata", "nope-*").code == 2


@pytest.mark.parametrize("form", [(), ("--json",)], ids=["text", "json"])
@pytest.mark.parametrize("scheduler", ["slurm", "lsf", "ssh"])
def test_a_dry_run_hides_what_setup_assigns(cli, folder, scheduler, form):
    settings = 'host = "nowhere.invalid"\nsetup = ["export KEY=\'hunter2\'", "module load a"]'
    (folder / "asyncjobx.toml").write_text(f"[schedulers.{scheduler}]\n{settings}\n")
    result = cli("run", "-s", scheduler, "--dryrun", *form, "--", "true")
    assert (result.code, "module load a" in result.out) == (0, True), result.err
    assert "hunter2" not in result.out


def test_the_file_that_run_prints_to_stays_out_of_the_workspace(folder, spawn):
    with open(folder / "nohup.out", "w") as out:
        process = spawn("run", "--workspace", ".", "--", "ls", stdout=out, stderr=out)
    assert process.wait(60) == 0
    assert "Left out: nohup.out" in (folder / "nohup.out").read_text()
