"""`pull`, `delete` and `--secret`: nothing is lost, mistaken or shown."""

import os
from pathlib import Path

from asyncjobx import Runner
from asyncjobx.runner import deleting

WRITE = 'echo 1 > "$ASYNCJOBX_OUTPUT_DIR/last.pt"; echo 2 > "$ASYNCJOBX_OUTPUT_DIR/log"'


def test_outputs_outlast_delete_until_they_are_removed(cli, folder):
    assert cli("run", "--id", "a", "--", "sh", "-c", WRITE).code == 0
    assert cli("run", "--id", "none", "--", "true").code == 0
    assert cli("pull", "a", "--to", "some", "--include", "*.pt").out == "some/a\n"
    assert os.listdir(folder / "some/a") == ["last.pt"]
    assert "none has no outputs" in cli("pull", "none").err

    kept = {o["handle"]: o["outputs"] for o in cli("delete", "--finished", "--json").objects}
    assert kept["local:///none"] is None
    assert Path(kept["local:///a"], "last.pt").read_text() == "1\n"
    assert cli("pull", "*", "--json").objects == [{"handle": "local:///a", "directory": "a"}]
    assert sorted(os.listdir(folder / "a")) == ["last.pt", "log"]

    assert cli("delete", "--outputs", "--dryrun", "a").out == "local:///a\n"
    assert cli("delete", "--outputs", "a").code == 0
    assert not os.path.exists(kept["local:///a"])
    assert cli("pull", "a").code == 2


def test_each_run_of_a_reused_id_can_be_pulled_and_is_named_when_removed(cli, folder):
    def run(text):
        cli("run", "--id", "a", "--", "sh", "-c", f'echo {text} > "$ASYNCJOBX_OUTPUT_DIR/out"')

    run("first")
    [first] = cli("delete", "a", "--json").objects
    run("second")
    assert cli("pull", "a", "--uid", first["uid"]).code == 0
    assert (folder / "a/out").read_text() == "first\n"
    assert "unknown app" in cli("pull", "a", "--uid", "mistyped").err

    [second] = cli("delete", "a", "--json").objects
    kept = [second["outputs"], first["outputs"]]
    dryrun = ("delete", "--outputs", "--dryrun", "a")
    assert cli(*dryrun).err.splitlines() == [f"Would remove {path}" for path in kept]
    assert cli(*dryrun, "--json").objects[0]["earlier_outputs"] == kept
    assert all(map(os.path.exists, kept))
    assert cli("delete", "--outputs", "a").err.splitlines()[1:] == [f"Removed {p}" for p in kept]
    assert not any(map(os.path.exists, kept))


def test_delete_says_where_outputs_stay(cli):
    cli("run", "--id", "a", "--", "sh", "-c", WRITE)
    [status] = cli("status", "--json", "a").objects
    assert f"its outputs stay in {status['output_dir']}" in cli("delete", "a").err


def test_delete_finished_leaves_a_new_app_under_an_old_id(cli, monkeypatch):
    cli("run", "--id", "a", "--", "true")
    delete = deleting.delete

    async def overtaken(backend, app_id, uid, **more):
        monkeypatch.setattr(deleting, "delete", delete)
        async with Runner() as other:
            app = await other.describe("local:///a")
            app.roles[0].entrypoint, app.roles[0].args = "sleep", ["900"]
            await other.delete("local:///a")
            await other.submit(app, app_id="a")
        return await delete(backend, app_id, uid, **more)

    monkeypatch.setattr(deleting, "delete", overtaken)
    assert cli("delete", "--finished").code == 0
    assert [status["state"] for status in cli("list", "--json").objects] == ["RUNNING"]


def test_a_secret_is_given_by_name(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_canary")
    words = ("--secret", "HF_TOKEN", "--", "sh", "-c", "echo length ${#HF_TOKEN}")
    dry, ran = cli("run", "--dryrun", *words), cli("run", "--id", "a", *words)
    described, wrong = cli("describe", "a"), cli("run", "--secret", "T=hf_canary", "--", "true")
    assert "length 9" in ran.err
    assert "from_env: HF_TOKEN" in dry.out
    assert "from_env: HF_TOKEN" in described.out
    assert wrong.code == 2
    assert "hf_canary" not in repr([dry, ran, described, wrong])
