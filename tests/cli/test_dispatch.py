import json
import os
import shutil
import subprocess
import types

import pytest

from asyncjobx import BackendRefusedError, __version__
from asyncjobx.cli.commands import COMMANDS
from asyncjobx.plugins import Provider, hookimpl


def offering(distribution, name, run, priority=0):
    command = types.SimpleNamespace(add_arguments=lambda p: p.add_argument("--n"), run=run)
    hook = hookimpl(lambda: [Provider(name, command, priority)])
    plugin = types.ModuleType(distribution)
    plugin.asyncjobx_commands = hook
    return plugin


def test_help_imports_no_event_loop_and_no_plugin(imported):
    heavy = {"asyncio", "anyio", "pluggy", "rich", "argparse", "asyncjobx.model"}
    assert not imported("--help") & heavy


def test_a_piped_run_imports_only_what_it_uses(imported):
    unused = {f"asyncjobx.runner.{name}" for name in ("deleting", "submitting.workspaces")}
    assert not imported("run", "utils.echo") & {"rich", "yaml", "fsspec.core", *unused}


def test_every_command_has_help(cli):
    overview = cli("--help").out
    for name in COMMANDS:
        result = cli(name, "--help")
        assert (result.code, name in overview) == (0, True), result.err
        assert result.out.startswith(f"usage: asyncjobx {name}")
    assert cli("--version").out == f"asyncjobx {__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "usage: asyncjobx"),
        ("rnu", "did you mean 'run'"),
        ("--json list", "must come after the command"),
        ("--profile", "needs a value"),
        ("--log_level LOUD list", "expected one of"),
        ("list --profile nope", "nope"),
        ("list --state happy", "happy"),
        ("status", "required: APP"),
        ("status nope", "unknown app: nope"),
        ("status local:///nope", "unknown app: local:///nope"),
        ("status x*", "no app matches"),
        ("status local://", "not a handle"),
        ("status local_cwd://torchx/echo-abc", "docs/migration.md"),
        ("log local_docker://torchx/echo-abc/echo/0", "docs/migration.md"),
        ("log local:///nope", "unknown app"),
        ("log a/b/c", "APP/ROLE/0,1"),
        ("log a --since noon", "expected an age"),
        ("log a --last -1", "whole number"),
        ("watch --regex (", "regex"),
        ("watch local:///nope", "unknown app"),
        ("watch nosuch:///a", "no scheduler 'nosuch'"),
        ("wait local:///nope", "unknown app"),
        ("cancel local:///nope", "unknown app"),
        ("delete", "name the apps"),
        ("runopts locl", "did you mean 'local'"),
        ("run", "nothing to run"),
        ("run sh -c true", "put -- before it: -- sh -c true"),
        ("run train.py", "-- python train.py"),
        ("run utils.ecko", "did you mean 'utils.echo'"),
        ("run missing.yaml", "missing.yaml"),
        ("run app.yaml -d", "put -d before app.yaml"),
        ("run -cfg log_dri=x -- true", "did you mean 'log_dir'"),
        ("run --time-limit soon -- true", "expected a duration"),
        ("run --time-limit 0 -- true", "time_limit"),
        ("run --env A -- true", "NAME=VALUE"),
        ("run --mem=-- -- true", "--mem: expected a value, not '--'"),
        ("list -s--", "--scheduler: expected a value, not '--'"),
        ("tracker list jobs --tracker=--", "--tracker: expected a value, not '--'"),
        ("run --id ../x -- true", "../x"),
        ("run --after nope -- true", "unknown app"),
        ("run -d --wait -- true", "cannot go with --wait"),
        ("sweep -- true", "--over"),
        ("sweep --over lr -- echo {lr}", "NAME=VALUE"),
        ("sweep --over lr=1 -- echo {rl}", "has no {lr}"),
        ("sweep --over a=1 --over a=2 -- echo {a}", "twice"),
        ("sweep --over a=1 --id x/y -- echo {a}", "x/y"),
        ("sweep --over a=1 --rerun-failed -- echo {a}", "needs the --id"),
    ],
)
def test_a_mistake_is_one_message(cli, line, message):
    result = cli(*line.split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert "Traceback" not in result.err


def test_a_broken_configuration_is_named_and_help_still_works(cli, folder):
    (folder / "asyncjobx.toml").write_text("scheduler = \n")
    result = cli("list")
    assert result.code == 2
    assert "asyncjobx.toml" in result.err
    assert cli("list", "--help").code == 0


def test_a_plugin_adds_a_command(cli, plugins):
    async def run(args):
        if args.n == "no":
            raise BackendRefusedError("quota")
        return int(args.n)

    plugins.append(offering("acme", "hello", run))
    assert cli("hello", "--n", "7").code == 7
    assert cli("hello", "--n", "no") == (3, "", "error: quota\n")


def test_what_a_plugin_prints_stays_out_of_the_data(cli, plugins):
    class Chatty:
        @hookimpl
        def asyncjobx_commands(self):
            print("found")
            return []

        @hookimpl
        def asyncjobx_event(self, event):
            print("heard")

    plugins += [Chatty(), offering("acme", "hello", lambda _: print("data"))]
    result = cli("run", "--id", "a", "--", "true")
    assert result.out == "local:///a\n"
    assert {"found", "heard"} <= set(result.err.split())
    assert [status["state"] for status in cli("list", "--json").objects] == ["SUCCEEDED"]
    assert cli("hello").out == "data\n"


def test_commands_follow_the_plugin_rules(cli, plugins, folder):
    plugins += [offering("a", "list", lambda _: 11), offering("b", "tie", lambda _: 12)]
    plugins += [offering("c", "tie", lambda _: 13), offering("d", "wait", lambda _: 14, 5)]
    assert [cli(name).code for name in ("list", "list@a", "tie@c", "wait")] == [0, 11, 13, 14]
    assert "b and c offer" in cli("tie").err
    rows = json.loads(cli("plugins", "--json", "--kind", "commands").out)
    states = {(row["name"], row["distribution"]): row["state"] for row in rows}
    assert (states["wait", "asyncjobx"], states["tie", "b"]) == ("shadowed", "conflict")

    config = '[plugins]\nallow = ["a", "c"]\nblock = ["commands:delete"]\n'
    (folder / "asyncjobx.toml").write_text(config + '[profiles.p.plugins.pin.commands]\nlist = "a"')
    assert (cli("tie").code, cli("list").code, cli("list", "--profile", "p").code) == (13, 0, 11)
    assert "blocked" in cli("delete", "--finished").err


def test_runopts(cli, fake):
    assert "cluster (str" in cli("runopts", "fake").out
    options = json.loads(cli("runopts", "local", "--json").out)["local"]
    assert {"log_dir", "prepend_cwd", "workspace_type"} <= {option["name"] for option in options}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("wa", ["wait", "watch"]),
        ("--profile p sw", ["sweep"]),
        ("watch --no", ["--no-logs"]),
        ("run -s local_c", ["local_cwd"]),
        ("run -d --id x utils.ec", ["utils.echo"]),
        ("run -- utils.ec", []),
        ("run utils.echo --d", []),
        ("log --streams std", ["stderr", "stdout"]),
        ("status --json ", ["alpha"]),
        ("nope", []),
    ],
)
def test_completion(cli, typed, expected, folder):
    cli("run", "--id", "alpha", "--", "true")
    line = f"asyncjobx {typed}"
    asked = {"COMP_LINE": line, "COMP_POINT": str(len(line)), "_ARGCOMPLETE": "1"}
    environment = {**os.environ, **asked, "_ARGCOMPLETE_STDOUT_FILENAME": "answer"}
    subprocess.run(["asyncjobx"], env=environment, check=True)
    assert sorted((folder / "answer").read_text().split()) == expected


LINE = "asyncjobx status --json al"
SHELLS = {
    "bash": f'eval "$(asyncjobx completion bash)"; COMP_LINE="{LINE}"; COMP_POINT={len(LINE)};'
    ' _python_argcomplete asyncjobx; echo "${COMPREPLY[@]}"',
    "zsh": "compdef() { :; }; _describe() { echo ${completions%%:*}; };"
    ' eval "$(asyncjobx completion zsh)"; words=(asyncjobx status --json al); CURRENT=4;'
    " PREFIX=al; _python_argcomplete",
    "fish": f"asyncjobx completion fish | source; complete -C '{LINE}'",
}


@pytest.mark.parametrize("shell", [shell for shell in SHELLS if shutil.which(shell)])
def test_completion_in_a_shell(cli, fake, shell, folder):
    cli("run", "-s", "fake", "--id", "alpha", "--", "true")
    environment = {**os.environ, "HOME": str(folder)}
    out = subprocess.check_output([shell, "-c", SHELLS[shell]], text=True, env=environment)
    assert out.split()[:1] == ["alpha"]


def test_output_that_cannot_be_written_is_one_message(spawn):
    with open(os.devnull) as read_only:
        process = spawn("--help", stdout=read_only)
    assert process.stderr.read() == "error: [Errno 9] Bad file descriptor\n"
    assert process.wait() == 2
