import json
import os
import subprocess
import sys

import pytest

from asyncjobx import Role, UnsupportedError
from asyncjobx.plugins import OUTPUT_ENV, RoleCommand, ShellExpression

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
PLACE = {"attempt": "0", "rank0_host": "host"}


def test_a_command_that_is_the_same_everywhere_needs_no_shell():
    role = Role("r", entrypoint="x", args=["${app_id}", "$HOME"], env={"N": "${replica_id}"})
    command = RoleCommand.render(role, "id", replica_id="0", **PLACE)
    assert (command.argv, command.env["N"]) == (["x", "id", "$HOME"], "0")


@pytest.mark.parametrize("fields", [{"args": ["caf\udce9"]}, {"env": {"A": "caf\udce9"}}])
def test_bytes_that_are_not_utf8_are_refused(fields):
    with pytest.raises(UnsupportedError, match=r"caf.* is not UTF-8"):
        RoleCommand.render(Role("r", entrypoint="x", **fields), "id", replica_id="0", **PLACE)


def test_the_shell_sets_what_varies_and_what_the_backend_refuses():
    texts = ["", "it's", "$(id)", "a\nb\n"]
    env = {"N": "n${replica_id}", "a.b": "odd ${replica_id}", "LONG": "a\nb", "PLAIN": "$HOME"}
    role = Role("r", entrypoint=sys.executable, args=["-c", SHOW, "${replica_id}", *texts], env=env)
    command = RoleCommand.render(
        role,
        "id",
        replica_id=ShellExpression("$((NODE - 1))"),
        backend_takes=lambda name, value: "\n" not in value,
        **PLACE,
    )
    assert command.argv is None
    assert env.keys() & command.env.keys() == {"PLAIN"}
    shown = subprocess.check_output(["sh", "-c", command.script], env=command.env | {"NODE": "4"})
    arguments, seen = json.loads(shown)
    assert arguments == ["3", *texts]
    assert {name: seen[name] for name in env} == env | {"N": "n3", "a.b": "odd 3"}
    assert seen["ASYNCJOBX_REPLICA_ID"] == "3"


def test_an_entrypoint_that_env_would_take_for_a_variable_is_refused():
    with pytest.raises(UnsupportedError, match="'=' in it"):
        RoleCommand.render(
            Role("r", entrypoint="a=b", env={"a.b": ""}), "id", replica_id="0", **PLACE
        )


@pytest.mark.parametrize("backend_sets_it", [True, False])
def test_the_program_starts_only_once_its_output_folder_exists(tmp_path, backend_sets_it):
    def run(folder):
        role = Role("r", entrypoint="echo", args=["ran"], env={OUTPUT_ENV: str(folder)})
        command = RoleCommand.render(
            role,
            "id",
            replica_id="0",
            backend_takes=lambda name, value: backend_sets_it,
            make_output_dir=True,
            **PLACE,
        )
        assert command.argv is None
        env = command.env | {"PATH": os.defpath}
        return subprocess.run(["sh", "-c", command.script], env=env, capture_output=True, text=True)

    assert run(tmp_path / "it's $new/run").stdout == "ran\n"
    assert (tmp_path / "it's $new/run").is_dir()
    (tmp_path / "file").touch()
    refused = run(tmp_path / "file/run")
    assert (refused.returncode, refused.stdout, "file" in refused.stderr) == (1, "", True)
