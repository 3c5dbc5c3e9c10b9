"""The command line, as a team that comes from TorchX meets it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.service("torchx")

GUIDE = "docs/migration.md"
PAGE = (Path(__file__).parents[3] / GUIDE).read_text()
INSTALL = "pip install . ./plugins/torchx"


def listing(environment):
    """The state of each row, and the modules that were imported."""
    done = environment.run("-X", "importtime", "-m", "asyncjobx", "plugins", "--json")
    rows = {(r["kind"], r["name"], r["distribution"]): r for r in json.loads(done.stdout)}
    return rows, set(re.findall(r"\| +(\w+)", done.stderr))


def write_the_manuals_component():
    Path("jobs.py").write_text(re.search(r"```python\n(# jobs.py\n.*?)```", PAGE, re.DOTALL)[1])


def test_plugins_are_listed_without_importing_torchx(team):
    rows, imported = listing(team)
    assert "asyncjobx_torchx" in imported
    assert not imported & {"torchx", "acme_torchx"}
    theirs = {key[:2]: row for key, row in rows.items() if key[2] == "acme-torchx"}
    assert all(row["priority"] < 0 for row in theirs.values())
    expected = {
        ("schedulers", "acme"): "active",
        ("schedulers", "local_cwd"): "shadowed",
        ("schedulers", "absent"): "broken",
        ("schedulers", "needy"): "broken",
        ("named_resources", "acme_big"): "active",
        ("named_resources", "gpu.small"): "shadowed",
        ("components", "acme.hello"): "active",
        ("trackers", "acme_notes"): "active",
    }
    assert {key: theirs[key]["state"] for key in expected} == expected
    assert rows["components", "utils.echo", "asyncjobx"]["state"] == "active"


def test_a_component_file_may_be_called_torchx(team):
    write_the_manuals_component()
    Path("proj").mkdir()
    Path("jobs.py").rename("proj/torchx.py")
    assert "name: count" in team.cli("run", "--dryrun", "--", "proj/torchx.py:count").stdout


def test_a_component_file_runs_unchanged(team):
    write_the_manuals_component()
    said = team.cli("run", "jobs.py:count", "--replicas", "2").stderr
    assert re.findall(r"replica \d: 1 2 3", said) in (
        ["replica 0: 1 2 3", "replica 1: 1 2 3"],
        ["replica 1: 1 2 3", "replica 0: 1 2 3"],
    )
    [note] = re.findall("(?:note|warning): .*", said)
    assert re.match(f"note: running on local, where TorchX's default is acme; .*{GUIDE}", note)


def test_a_bridged_scheduler_from_submit_to_logs(team):
    submit = ["run", "-s", "acme", "-cfg", "queue=q", "--id", "a", "--workspace="]
    submit += ["--", "echo", "hi"]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda _: team.cli(*submit), range(2)):
            assert (done.stdout, "never sees your id" in done.stderr) == ("acme:///a\n", True)
    [job] = Path(".acme").iterdir()
    assert team.cli("log", "-f", "--raw", f"acme://torchx/{job.name}/main/0").stdout == "hi\n"
    assert json.loads(team.cli("status", "--json", "a").stdout)["state"] == "SUCCEEDED"


def test_the_command_tells_of_differences(environment):
    team = environment("nightly")
    said = team.cli("run", "-s", "local_cwd", "utils.echo", "--msg", "$$ $app_id").stderr
    for words in ("where TorchX made it $", "braces: ${app_id}", "-s local_cwd@acme-torchx"):
        assert words in said
    Path("asyncjobx.toml").write_text('scheduler = "local"')
    quiet = team.cli("run", "--dryrun", "acme.hello", "--who", "$$$$")
    assert ("hello $$\n" in quiet.stdout, quiet.stderr) == (True, "")
    assert GUIDE in team.cli("status", "slurm://torchx/12", code=2).stderr
    assert "torchx.components.utils:hydra" in team.cli("run", "utils.hydra", code=2).stderr
    dotted = team.cli("run", "acme_torchx.components.hello", code=2)
    assert "write acme_torchx.components:hello" in dotted.stderr
    (team.site / "torchx_plugins").mkdir()
    assert "needs an entry point" in team.cli("runopts", "decorated", code=2).stderr


def test_components_that_cannot_be_read_break_only_themselves(environment):
    team = environment("stable", acme=False)
    (team.site / "half").mkdir()
    (team.site / "half/good.py").write_text("def job() -> 'specs.AppDef': ...")
    (team.site / "half/bad.py").write_text("def job( -> AppDef")
    team.declare("half", {"torchx.components": {"half": "half", "gone": "gone.jobs"}})
    states = {key[1]: row["state"] for key, row in listing(team)[0].items() if key[2] == "half"}
    assert states == {"half.good.job": "active", "half.bad": "broken", "gone": "broken"}


def test_without_the_bridge_it_says_what_to_install(environment):
    team = environment("stable", bridge=False)
    write_the_manuals_component()
    for words in (["jobs.py:count"], ["acme.hello"], ["-s", "acme", "utils.echo"]):
        assert INSTALL in team.cli("run", *words, code=2).stderr


def test_with_nemo_run_its_schedulers_are_listed_and_ours_still_work(environment):
    nemo = environment("nemo", acme=False)
    rows, imported = listing(nemo)
    theirs = {key[1]: row["state"] for key, row in rows.items() if key[2] == "nemo-run"}
    assert theirs.keys() >= {"local_persistent", "slurm_tunnel", "skypilot", "dgx_cloud"}
    assert set(theirs.values()) == {"active"}
    assert not imported & {"torchx", "nemo_run"}
    write_the_manuals_component()
    for choice in (["-s", "local_cwd"], []):
        done = nemo.cli("run", *choice, "jobs.py:count")
        assert done.stdout.startswith("local:///count-")
        assert "replica 0: 1 2 3" in done.stderr
    # They take an Executor for their options, so `torchx run` cannot submit to them either.
    refusal = nemo.cli("run", "-s", "local_persistent", "utils.echo", code=3)
    assert "not supported for local scheduler" in refusal.stderr
