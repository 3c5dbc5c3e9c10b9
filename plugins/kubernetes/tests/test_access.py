"""Ways to the cluster: contexts, login programs, a pod's own account, and few permissions."""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

import pytest

import asyncjobx
from asyncjobx import (
    AppDef,
    AppState,
    BackendError,
    BackendRefusedError,
    BindMount,
    Role,
    Runner,
    UnknownAppError,
)

pytestmark = pytest.mark.service("kubernetes")
HELD = {"kueue_queue": "team"}
READ = ["get", "list", "watch"]
# What the docs ask for.
NEEDED = {
    "jobs": [*READ, "create", "patch", "delete"],
    "services": ["get", "list", "create", "patch", "delete"],
    "pods": [*READ, "patch"],
    "pods/log": ["get"],
    "pods/exec": ["get", "create"],
    "events": ["list", "create"],
}
LOGIN = """#!/bin/sh
cd "$(dirname "$0")"; echo >>logins
cat credential.json || exit 1
"""


class Login:
    """A program in the kubeconfig's folder that hands out what the test has given it."""

    def __init__(self, cluster):
        self.folder = cluster.folder
        (self.folder / "login").write_text(LOGIN)
        (self.folder / "login").chmod(0o755)
        self.api = {"apiVersion": "client.authentication.k8s.io/v1"}
        self.kubeconfig = cluster.write_kubeconfig(
            user={"exec": {**self.api, "command": "./login"}}
        )

    def hand_out(self, **status):
        credential = {**self.api, "kind": "ExecCredential", "status": status}
        (self.folder / "credential.json").write_text(json.dumps(credential))

    @property
    def count(self):
        return len((self.folder / "logins").read_text())


async def test_a_handle_picks_its_context_among_several_files(cluster, monkeypatch):
    def inline(fields):
        return {
            f"{key}-data": base64.b64encode(Path(value).read_bytes()).decode()
            for key, value in fields.items()
            if key != "server"
        }

    dead = {
        "clusters": [{"name": "dead", "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": "dead", "context": {"cluster": "dead"}}],
        "current-context": "dead",
    }
    lab = json.loads(Path(cluster.write_kubeconfig()).read_text())
    lab["users"][0]["user"] = inline(lab["users"][0]["user"])
    lab["clusters"][0]["cluster"] = {"server": cluster.url, **inline(lab["clusters"][0]["cluster"])}
    paths = [cluster.folder / name for name in ("empty", "dead", "lab", "absent")]
    for path, text in zip(paths, ["", json.dumps(dead), json.dumps(lab)], strict=False):
        path.write_text(text)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))

    async with Runner({}, home=False) as runner:
        handle = await runner.submit(cluster.app("true"), "kubernetes", {**HELD, "context": "lab"})
    assert len(await cluster.jobs()) == 1  # in the context's namespace
    async with Runner({}, home=False) as stranger:
        assert (await stranger.status(handle)).state is AppState.PENDING
        with pytest.raises(BackendRefusedError, match="no context in"):
            await stranger.status(handle.replace("6443", "2"))


async def test_a_token_is_renewed_when_it_expires_or_is_rejected(cluster):
    login = Login(cluster)
    first, second = [await cluster.account(name, NEEDED) for name in ("first", "second")]
    login.hand_out(token=first, expirationTimestamp="2020-01-01T00:00:00Z")
    async with cluster.runner(kubeconfig=login.kubeconfig) as runner:
        await runner.submit(cluster.app("true"), cfg=HELD)
        login.hand_out(token="revoked", expirationTimestamp="2020-01-01T00:00:00Z")

        async def is_rejected():
            try:
                return not await runner.list("kubernetes")
            except BackendError as error:
                return "401" in str(error)

        await cluster.until(is_rejected)  # the first is still good, so only its expiry can do this
        login.hand_out(token=second, expirationTimestamp="2999-01-01T00:00:00Z")
        assert not await is_rejected()
        logins = login.count
        await asyncio.gather(*(runner.submit(cluster.app("true"), cfg=HELD) for _ in range(10)))
        assert login.count == logins


async def test_a_failed_renewal_leaves_a_good_token_in_use(cluster):
    login, token = Login(cluster), await cluster.account("user", NEEDED)
    login.hand_out(token=token, expirationTimestamp="2020-01-01T00:00:00Z")
    async with cluster.runner(kubeconfig=login.kubeconfig) as runner:
        await runner.submit(cluster.app("true"), cfg=HELD)
        (cluster.folder / "credential.json").unlink()
        logins = login.count

        async def has_tried_again():
            assert len(await runner.list("kubernetes")) == 1
            return login.count > logins

        await cluster.until(has_tried_again)


async def test_a_login_gives_a_certificate_or_says_why_not(cluster):
    login, user = Login(cluster), cluster.kubeconfig["users"][0]["user"]
    async with cluster.runner(kubeconfig=login.kubeconfig) as runner:
        with pytest.raises(BackendRefusedError, match=r"context lab.*credential\.json"):
            await runner.list("kubernetes")
        login.hand_out(token="s3cret")
        with pytest.raises(BackendRefusedError, match="401") as refusal:
            await runner.list("kubernetes")
        assert "s3cret" not in str(refusal.value)
        login.hand_out(
            clientCertificateData=Path(user["client-certificate"]).read_text(),
            clientKeyData=Path(user["client-key"]).read_text(),
        )
        logins = login.count
        await asyncio.gather(*(runner.submit(cluster.app("true"), cfg=HELD) for _ in range(10)))
        assert login.count == logins + 1


async def test_a_server_that_cannot_be_trusted_is_refused(cluster):
    path = Path(cluster.write_kubeconfig())
    config = json.loads(path.read_text())
    config["clusters"][0]["cluster"]["tls-server-name"] = "another.invalid"
    path.write_text(json.dumps(config))
    async with cluster.runner(kubeconfig=str(path)) as runner:
        with pytest.raises(BackendRefusedError, match="cannot trust"):
            await runner.submit(cluster.app("true"))


async def test_the_documented_permissions_do_and_a_reader_needs_fewer(cluster):
    async def runner_with(name, rules):
        token = await cluster.account(name, rules)
        return cluster.runner(kubeconfig=cluster.write_kubeconfig(user={"token": token}))

    async with (
        await runner_with("user", NEEDED) as user,
        await runner_with("reader", {"jobs": ["list"], "pods": ["list"]}) as reader,
        await runner_with("blind", {"services": ["list"]}) as blind,
    ):
        handle = await user.submit(cluster.app("echo started; sleep 900"))
        await cluster.printed(user, handle, "started")
        found, missing = await asyncio.gather(
            reader.status(handle), reader.status(f"{handle}x"), return_exceptions=True
        )
        assert found.state is AppState.RUNNING
        assert isinstance(missing, BackendRefusedError)
        with pytest.raises(BackendRefusedError, match="forbidden"):
            await reader.cancel(handle)
        with pytest.raises(BackendRefusedError, match="forbidden"):  # rather than unknown
            await blind.status(handle)
        assert await cluster.exec(user, handle, "cat") == (0, "input", "")
        with pytest.raises(BackendRefusedError, match=r"403.*pods/exec"):
            await cluster.exec(reader, handle, "cat")
        await user.cancel(handle)
        assert (await cluster.ended(user, handle)).state is AppState.CANCELLED
        assert await cluster.log(user, handle) == (["started"], [])
        await user.delete(handle)
        with pytest.raises(UnknownAppError):
            await user.status(handle)
    await cluster.until_none("pods")


async def test_a_pod_uses_its_own_service_account(cluster, runner):
    """The pod borrows this machine's Python, and so this asyncjobx."""
    await cluster.account("launcher", NEEDED)
    outer = await runner.submit(cluster.app("true"), cfg=HELD)
    checkout = Path(asyncjobx.__file__).parents[2]
    folders = {"/usr", "/lib", sys.prefix, sys.base_prefix, str(checkout)}
    folders |= {"/lib64"} if os.path.exists("/lib64") else set()
    role = Role(
        "main",
        cluster.image,
        entrypoint=sys.executable,
        args=["-m", "asyncjobx", "cancel", outer],
        mounts=[BindMount(folder, folder, read_only=True) for folder in sorted(folders)],
        # Without kube-proxy, the usual address leads nowhere.
        env={"KUBERNETES_SERVICE_HOST": "10.244.0.1", "KUBERNETES_SERVICE_PORT": "6443"},
    )
    (cluster.folder / "config.toml").write_text(
        f'[schedulers.kubernetes]\ncluster_url = "{cluster.url}"\n'
    )
    role.mounts.append(BindMount(str(cluster.folder), "/etc/asyncjobx"))
    inner = await runner.submit(AppDef("inner", [role]), cfg={"service_account": "launcher"})
    status = await cluster.ended(runner, inner)
    assert status.state is AppState.SUCCEEDED, await cluster.log(runner, inner)
    assert (await cluster.ended(runner, outer)).state is AppState.CANCELLED
