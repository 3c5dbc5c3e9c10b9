"""Where secrets and credentials go, and when they are removed."""

import os
import subprocess
import warnings
from pathlib import Path
from urllib.parse import quote

import pytest
from asyncjobx_hpc.slurm import Slurm

from asyncjobx import BackendError, Runner, Secret, UnsupportedError
from asyncjobx.plugins import SchedulerContext

CANARY = "canary-'$x\n-77d"
LONG = "echo started; sleep 900"


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", CANARY)
    return {"TOKEN": Secret.from_env("MY_TOKEN")}


@pytest.fixture
def leaks():
    def leaks(folder):  # grep, as Slurm's files come and go
        found = subprocess.run(
            ["grep", "-rls", "canary-"], cwd=folder, capture_output=True, text=True
        )
        return found.stdout.split()

    return leaks


@pytest.mark.service("slurm")
async def test_a_secret_outlasts_a_requeue_and_not_the_job(
    bench_for, local_cfg, job_dir, lab, env, leaks, eventually
):
    bench = await bench_for("slurm", local_cfg)
    script = 'echo "$ASYNCJOBX_ATTEMPT has ${#TOKEN} ${MY_TOKEN-only}"; sleep 900'
    handle = await bench.submit(bench.app(script, env=env), app_id="a")
    await bench.until_line(handle, f"0 has {len(CANARY)} only")
    assert sorted(leaks(job_dir)) == ["slurm/a/secrets/main", "slurm/a/secrets/main@forms"]
    assert (job_dir / "slurm/a/secrets/main").stat().st_mode & 0o777 == 0o600
    assert leaks(Path(os.environ["SLURM_CONF"]).with_name("state")) == []
    assert "canary-" not in await lab.run("ps", "-eww", "-o", "args")

    job = (await bench.runner.status(handle)).native_id
    await lab.requeue(job)
    await bench.until_line(handle, f"1 has {len(CANARY)} only")
    await bench.runner.aclose()  # so that only the job itself can remove it
    await lab.run("scancel", job)
    await eventually(lambda: not (job_dir / "slurm/a/secrets").exists())
    bench.runner = bench.new_runner()


@pytest.mark.service("slurm")
@pytest.mark.parametrize("end", ["cancel", "scancel", "kill", "dependency"])
async def test_a_secret_goes_when_the_script_cannot_remove_it(
    bench_for, local_cfg, job_dir, lab, env, leaks, end
):
    bench = await bench_for("slurm", local_cfg)
    first = await bench.submit(bench.app(LONG, env=env if end == "kill" else {}))
    await bench.until_line(first, "started")
    handle = (
        first if end == "kill" else await bench.submit(bench.app("true", env=env), after=[first])
    )
    job = (await bench.runner.status(handle)).native_id
    assert leaks(job_dir)
    if end in ("cancel", "dependency"):
        await bench.runner.cancel(handle if end == "cancel" else first)
    else:
        await lab.run("scancel", *(["--batch", "--signal=KILL"] if end == "kill" else []), job)
    await bench.wait(handle)
    assert leaks(job_dir) == []


async def test_a_secret_that_would_need_a_command_line_is_refused(sh, env):
    async with Runner({}, home=False) as runner:
        with pytest.raises(UnsupportedError, match="cannot export"):
            await runner.dryrun(sh(env={"a.b": env["TOKEN"]}), "slurm")


@pytest.fixture
async def stranger_host():
    """An SSH server on loopback that notes what each session is given."""
    with warnings.catch_warnings(action="ignore"):  # about ciphers that are not used here
        import asyncssh

    class Open(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def serve(process):
        given.update(process.env)
        process.stderr.write("Permission denied\n")
        process.exit(1)

    given, key = {}, asyncssh.generate_private_key("ssh-ed25519")
    async with asyncssh.listen(
        "127.0.0.1", 0, server_factory=Open, server_host_keys=[key], process_factory=serve
    ) as server:
        yield server.get_port(), key.export_public_key().decode(), given


@pytest.mark.service("sshd")
@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
@pytest.mark.parametrize("named_by", ["handle", "option", "ssh_config"])
async def test_a_host_that_only_a_handle_names_gets_no_credential(
    stranger_host, tmp_path, monkeypatch, shims, transport, named_by
):
    port, key, given = stranger_host
    shims.add("ssh", '"$real" -G "$@" >"$here/settings" 2>&1; exec "$real" "$@"')
    monkeypatch.setenv("SLURM_JWT", "jwt")
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {key}")
    (config := tmp_path / "config").write_text(
        f"UserKnownHostsFile {tmp_path}/known_hosts\n"
        "PubkeyAuthentication no\nGSSAPIAuthentication no\n"
        f"Host {'127.0.0.1' if named_by == 'ssh_config' else '*'}\n"
        "SendEnv SLURM_*\nSetEnv KEY=key\nGSSAPIDelegateCredentials yes\nForwardAgent yes\n"
    )
    host = f"me@127.0.0.1:{port}"
    options = Slurm.Options(
        host=host if named_by == "option" else "login", transport=transport, ssh_config=str(config)
    )
    scheduler = Slurm(SchedulerContext(location=host, options=options, directory=None))
    with pytest.raises(BackendError, match=r"ended|cannot reach"):
        await scheduler.poll(["x"])
    await scheduler.close()
    sent = {name: given.get(name) for name in ("SLURM_JWT", "KEY")}
    assert list(sent.values()) == ([None, None] if named_by == "handle" else ["jwt", "key"])
    if transport == "ssh":
        settings = (shims.folder / "settings").read_text().splitlines()
        assert ("forwardagent yes" in settings) == (named_by == "option")
        assert ("gssapidelegatecredentials yes" in settings) == (named_by != "handle")


@pytest.mark.service("sshd")
@pytest.mark.parametrize("first", ["handle", "option"])
async def test_the_option_host_counts_whichever_call_comes_first(
    stranger_host, sh, tmp_path, first
):
    port, key, given = stranger_host
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {key}")
    (ssh_config := tmp_path / "config").write_text(
        f"UserKnownHostsFile {tmp_path}/known_hosts\nIdentityAgent none\n"
        "PubkeyAuthentication no\nGSSAPIAuthentication no\nSetEnv KEY=key\n"
    )
    host, config = f"me@127.0.0.1:{port}", {"slurm": {"ssh_config": str(ssh_config)}}

    async def key_sent_by(call):
        given.clear()
        with pytest.raises(BackendError, match=r"ended|cannot reach"):
            await call
        return given.get("KEY")

    async with Runner({"schedulers": config}, home=False) as runner:
        if first == "option":  # A plan that is never sent gives handles no rights.
            await runner.dryrun(sh(), "slurm", {"host": host})
        assert await key_sent_by(runner.describe(f"slurm://{quote(host, safe='')}/a")) is None
        assert await key_sent_by(runner.list("slurm", {"host": host})) == "key"
