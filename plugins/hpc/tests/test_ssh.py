"""The transports, against a real sshd."""

import asyncio
import hashlib
import os
import re
import socket
from pathlib import Path

import pytest

from asyncjobx import AppState, BackendRefusedError, BackendUnavailableError, Runner, WorkspaceError

pytestmark = pytest.mark.service("slurm", "sshd")
both = pytest.mark.parametrize("transport", ["asyncssh", "ssh"])


@pytest.fixture
def config_with(ssh_cfg, tmp_path):
    """An SSH config with these lines before the lab's, so that they win."""

    def write(text):
        path = tmp_path / "ssh_config"
        path.write_text(f"{text}\n{Path(ssh_cfg['ssh_config']).read_text()}")
        return {**ssh_cfg, "ssh_config": str(path)}

    return write


@pytest.fixture
async def agent(monkeypatch, eventually):
    """An ssh-agent with no keys."""
    address = Path(os.environ["ASYNCJOBX_TEST_LAB"], f"agent-{os.urandom(4).hex()}")
    process = await asyncio.create_subprocess_exec("ssh-agent", "-D", "-a", address)

    def listens():  # the socket exists a moment sooner
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(address)) == 0

    try:
        await eventually(listens)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
        yield
    finally:
        process.terminate()
        await process.wait()


async def listing(cfg, **more):
    async with Runner({}, home=False) as runner:
        return await runner.list("slurm", {**cfg, **more})


async def test_a_workspace_is_sent_once_and_stays_clean(
    bench_for, ssh_cfg, job_dir, tmp_path, shims
):
    shims.count("tar")
    (project := tmp_path / "project").mkdir()
    (project / "go.sh").write_text(
        "#!/bin/sh\necho saw $(readlink link) $(cat 'é d'); echo x >>'é d'\n"
    )
    (project / "go.sh").chmod(0o755)
    (project / "é d").write_text("data")
    (project / "link").symlink_to("nowhere")
    bench = await bench_for("slurm", ssh_cfg)
    app = bench.app('cd / && cd "$1" && go.sh', "${img_root}")
    outcomes = await asyncio.gather(*(bench.run(app, workspace=project) for _ in range(2)))
    async with bench.stranger() as stranger:
        outcomes.append(await bench.run(app, runner=stranger, workspace=project))
    assert [outcome.said("saw") for outcome in outcomes] == [["nowhere data"]] * 3
    assert shims.calls() == ["tar"]
    assert len(os.listdir(job_dir / "uploads")) == 1


@pytest.mark.parametrize("transport", ["asyncssh", "ssh", "local"])
async def test_a_large_upload_arrives_whole_or_says_why(
    bench_for, ssh_cfg, job_dir, project, shims, transport
):
    """The `shims` fixture also has the start-up files print a greeting."""
    (project / "data").write_bytes(data := os.urandom(5_000_000))
    bench = await bench_for("slurm", ssh_cfg, transport=transport)
    shims.add(
        "cat", '[[ $(readlink /proc/$$/fd/1) == *.tar ]] && exec >/dev/full; exec "$real" "$@"'
    )
    with pytest.raises(WorkspaceError, match=r"cannot upload.*No space left"):
        await bench.submit(bench.app("true"), workspace=project)
    assert os.listdir(job_dir / "uploads") == []
    shims.add("cat", 'exec "$real" "$@"')
    outcome = await bench.run(bench.app("sha256sum <data"), workspace=project)
    assert outcome.texts == [f"{hashlib.sha256(data).hexdigest()}  -"]


async def test_a_job_from_the_login_node_is_reached_from_elsewhere(
    bench_for, local_cfg, ssh_cfg, tmp_path, monkeypatch, lab
):
    monkeypatch.setattr("socket.gethostname", lambda: "lab")
    bench = await bench_for("slurm", local_cfg)
    logins = lab.sshd_log().count("Accepted publickey")
    handle = (await bench.run(bench.app("echo hello"))).status.handle
    assert lab.sshd_log().count("Accepted publickey") == logins

    monkeypatch.setattr("socket.gethostname", lambda: "laptop")
    config = {"schedulers": {"slurm": {"ssh_config": ssh_cfg["ssh_config"]}}}
    async with Runner(config, home=False) as laptop:
        outcome = await bench.outcome(handle, laptop)
        assert await laptop.describe(handle) == bench.app("echo hello")
    assert (outcome.status.state, outcome.texts) == (AppState.SUCCEEDED, ["hello"])
    assert lab.sshd_log().count("Accepted publickey") == logins + 1


@both
async def test_a_jump_host_is_used(ssh_cfg, config_with, lab, transport):
    inner = (
        Path(ssh_cfg["ssh_config"]).read_text().replace("Host lab", "Host inner\n  ProxyJump lab")
    )
    logins = lab.sshd_log().count("Accepted publickey")
    assert await listing(config_with(inner), host="inner", transport=transport) == []
    assert lab.sshd_log().count("Accepted publickey") == logins + 2


@both
async def test_a_key_in_the_agent_is_used(ssh_cfg, tmp_path, lab, agent, transport):
    text = Path(ssh_cfg["ssh_config"]).read_text()
    key = re.search("IdentityFile (.*)", text)[1]
    await lab.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "wrong")
    (config := tmp_path / "config").write_text(
        text.replace(key, str(tmp_path / "wrong")).replace("IdentitiesOnly yes", "")
    )
    with pytest.raises(BackendRefusedError, match="Permission denied"):
        await listing(ssh_cfg, ssh_config=config, transport=transport)
    await lab.run("ssh-add", key)
    assert await listing(ssh_cfg, ssh_config=config, transport=transport) == []


# How each case changes the lab's config, as a pattern and its replacement.
FOR_ASYNCSSH = {
    "missing key": (r"\Z", "Host *\n IdentityFile /nonexistent/id\n"),
    "missing known hosts": ("UserKnownHostsFile", "UserKnownHostsFile /nonexistent"),
    "global known hosts": ("UserKnownHostsFile", "UserKnownHostsFile none\nGlobalKnownHostsFile"),
    "public key": (r"/id\s+IdentitiesOnly yes", "/id.pub"),
    "comment": ("Port 2222", "Port 2222 # the site's"),
    "tokens": ("IdentityFile .*", "IdentityFile TMP/%r@%h"),
    "proxy command": (
        "Host lab",
        "Host lab\nProxyCommand sh -c 'echo hi >&2; exec JUMP %h:%p lab'",
    ),
    "jump host": ("(?s)Host lab(.*)", r"Host lab\nProxyJump root@gate:2222\nHost lab gate\1"),
    "algorithms": ("Host lab", "Ciphers aes256-ctr\nKexAlgorithms -diffie-hellman-*\nHost lab"),
}
FOR_SSH = {
    "known hosts command": (
        "UserKnownHostsFile",
        "UserKnownHostsFile none\nKnownHostsCommand /bin/cat",
    ),
}


@pytest.mark.parametrize("case", [*FOR_ASYNCSSH, *FOR_SSH])
async def test_what_ssh_accepts_works_by_default(ssh_cfg, tmp_path, lab, agent, shims, case):
    original = Path(ssh_cfg["ssh_config"])
    text = re.sub(*(FOR_ASYNCSSH | FOR_SSH)[case], original.read_text())
    assert text != original.read_text()
    text = text.replace("JUMP", f"ssh -F {original} -W").replace("TMP", str(tmp_path))
    (tmp_path / "root@127.0.0.1").symlink_to(original.with_name("id"))
    (config := tmp_path / "config").write_text(text)
    if case == "public key":
        await lab.run("ssh-add", original.with_name("id"))
    await lab.run("ssh", "-F", config, "lab", "true")
    shims.add("ssh", '[[ $* != *bash* ]] || echo ssh >>"$here/calls"; exec "$real" "$@"')
    assert await listing(ssh_cfg, ssh_config=config) == []
    assert bool(shims.calls()) == (case in FOR_SSH)


async def test_the_systems_config_is_read(ssh_cfg, shims):
    """A mount namespace gives `ssh` the lab's config as the system's, and an empty home."""
    mounts = f"mount --bind {ssh_cfg['ssh_config']} /etc/ssh/ssh_config && mount -t tmpfs x ~root"
    shims.add("ssh", f"""exec unshare --mount sh -c '{mounts} && exec "$@"' sh "$real" "$@" """)
    assert await listing({key: ssh_cfg[key] for key in ("host", "job_dir")}) == []


async def test_no_ssh_program_is_needed(ssh_cfg, config_with, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert await listing(ssh_cfg) == []
    for known_hosts in ("none", "/dev/null", "/nonexistent"):
        with pytest.raises(BackendRefusedError):
            await listing(config_with(f"UserKnownHostsFile {known_hosts}"))


UNKNOWN_JUMP_HOST = """UserKnownHostsFile none
BatchMode yes
Host lab
  ProxyJump gate
Host gate
  HostName 127.0.0.1
  Port 2222"""


@both
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Port x", "Bad port"),
        ("Ciphers 3des-cbc", "no matching cipher"),
        ("ProxyCommand no-such-proxy %h", "no-such-proxy.*not found"),
        (UNKNOWN_JUMP_HOST, "Host key verification failed"),
        ("RevokedHostKeys LAB/host.pub", "revoked"),
    ],
    ids=["config", "cipher", "proxy", "jump host", "revoked"],
)
async def test_a_lasting_fault_is_no_outage(config_with, ssh_cfg, transport, lines, message):
    lines = lines.replace("LAB", os.path.dirname(ssh_cfg["ssh_config"]))
    with pytest.raises(BackendRefusedError, match=message):
        await listing(config_with(lines), transport=transport)


@both
async def test_an_account_without_a_shell_is_no_outage(ssh_cfg, shims, transport):
    Path(os.environ["ASYNCJOBX_TEST_SSH_HOME"], ".bashrc").write_text("exec /usr/sbin/nologin")
    with pytest.raises(BackendRefusedError, match="account is currently not available"):
        await listing(ssh_cfg, transport=transport)


async def test_a_lax_config_does_not_turn_the_host_key_check_off(config_with):
    cfg = config_with("UserKnownHostsFile /dev/null\nStrictHostKeyChecking no")
    with pytest.raises(BackendRefusedError, match=r"(?i)host key"):
        await listing(cfg)


@both
async def test_a_master_login_is_reused(config_with, lab, transport):
    address = Path(os.environ["ASYNCJOBX_TEST_LAB"], "master")
    cfg = config_with(f"Host lab\n ControlMaster auto\n ControlPersist 300\n ControlPath {address}")
    logins = lab.sshd_log().count("Accepted publickey")
    try:
        for each in ("ssh", transport):
            assert await listing(cfg, transport=each) == []
    finally:
        await lab.run("ssh", "-F", cfg["ssh_config"], "-O", "exit", "lab")
    assert lab.sshd_log().count("Accepted publickey") == logins + 1


@both
@pytest.mark.parametrize("known_hosts", ["/dev/null", "none"])
async def test_an_unknown_host_key_is_refused(config_with, transport, known_hosts):
    cfg = config_with(f"Host lab\n UserKnownHostsFile {known_hosts}")
    with pytest.raises(BackendRefusedError, match=r"(?i)host key"):
        await listing(cfg, transport=transport)


@both
async def test_a_closed_port_and_a_missing_config_are_told_apart(ssh_cfg, sh, transport):
    cfg = {**ssh_cfg, "transport": transport}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cfg["host"] = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(BackendRefusedError, match="nonexistent"):
            await listing(cfg, ssh_config="/nonexistent")
        async with Runner({}, home=False) as runner:
            with pytest.raises(BackendUnavailableError):  # not in doubt: nothing was sent
                await runner.submit(sh(), "slurm", cfg)


async def test_commands_are_found_through_the_login_profile(bench_for, ssh_cfg, lsf):
    profile = Path(os.environ["ASYNCJOBX_TEST_SSH_HOME"], ".bash_profile")
    settings = "set -euC; echo Welcome; submit() { exit 9; }; cd() { exit 9; }"
    profile.write_text(f"PATH={lsf.folder}/bin:$PATH; {settings}\n")
    try:
        bench = await bench_for("lsf", ssh_cfg)
        outcome = await bench.run(bench.app("echo hello"))
    finally:
        profile.unlink()
    assert (outcome.status.state, outcome.texts) == (AppState.SUCCEEDED, ["hello"])


async def test_a_cluster_without_the_commands_says_so(ssh_cfg, sh):
    async with Runner({}, home=False) as runner:
        with pytest.raises(BackendRefusedError, match="lsf commands are not installed"):
            await runner.submit(sh(), "lsf", ssh_cfg)
