"""Jobs get a tracker's options with absolute paths, and without credentials."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from asyncjobx import AppDef, Role, Runner, Secret
from asyncjobx.builtin.fsspec_tracker import FsspecOptions, FsspecTracker
from asyncjobx.plugins import Provider, Tracker, hookimpl, option
from asyncjobx.plugins.tracking.urls import for_job

CANARY = "canary-5f1e"


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("https://me:PW@host/x", "https://host/x"),
        ("https://PW@host/x", "https://host/x"),
        ("sftp://me:PW@host:22/x@y", "sftp://me@host:22/x@y"),
        ("redis://:PW@host", "redis://host"),
        ("mysql+pymysql://me:P/W@PW@host/db", "mysql+pymysql://me@host/db"),
        ("postgresql://host/db?password=PW&sslmode=on", "postgresql://host/db?sslmode=on"),
        ("https://host/x?sig=PW", "https://host/x"),
        ("simplecache::ftp://me:PW@host/x", "simplecache::ftp://me@host/x"),
        ("abfs://container@account/x", None),
        ("http://host:5000/@team", None),
        ("http://[::1]:5000/@team", None),
        ("sqlite:///:memory:", None),
        ("file:///runs", None),
        ("sqlite:///a/b.db?timeout=9", "sqlite:///CWD/a/b.db?timeout=9"),
        ("file:runs", "file://CWD/runs"),
    ],
)
def test_urls(tmp_path, monkeypatch, given, sent):
    monkeypatch.chdir(tmp_path)
    assert for_job(given) == (sent or given).replace("CWD", str(tmp_path))


@pytest.mark.parametrize("root", ["runs", "file:runs", "file://runs", "local://./runs"])
def test_a_relative_fsspec_root_is_resolved(tmp_path, monkeypatch, root):
    monkeypatch.chdir(tmp_path)
    Path("conf").write_text(f"protocol=file\nroot_path={root.removeprefix('file:').strip('/')}\n")
    for values in ({"root": root}, {"config": "conf"}):
        assert FsspecTracker.options_for_jobs(values, None)["root"] == f"{tmp_path}/runs"
    chained = FsspecTracker.options_for_jobs({"root": f"simplecache::{root}"}, None)
    assert chained == {"root": f"simplecache::file://{tmp_path}/runs"}


@dataclass(frozen=True)
class Options(FsspecOptions):
    url: str = ""
    login: str = option("", help="", secret=True)


class Remote(FsspecTracker):
    """Leaves credentials to the launcher, as the contract's default does."""

    Options = Options
    options_for_jobs = Tracker.options_for_jobs


class Down(Remote):
    def __init__(self, context):
        raise ConnectionError(f"cannot reach {context.options.url}")


class Plugin:
    @hookimpl
    def asyncjobx_trackers(self):
        return [Provider("remote", Remote), Provider("down", Down)]


async def test_no_secret_or_credential_is_stored(tmp_path, monkeypatch, caplog, read_all):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    (tmp_path / "token").write_text(CANARY)
    url = f"postgresql://me:{CANARY}@db/runs"
    nested = {"client_kwargs": {"headers": [{"Authorization": CANARY}], "proxy": url}}
    options = {"url": url, "login": CANARY, "storage_options": nested, "config": url}
    trackers = {"fsspec": {"storage_options": {"key": CANARY, **nested}}}
    trackers |= {name: {**options, "root": str(tmp_path / name)} for name in ("remote", "down")}
    code = "from asyncjobx.tracker import *; app_run_from_env().add_metadata(loss=0.5)"
    env = {"TOKEN": Secret.from_file(tmp_path / "token")}
    app = AppDef("a", [Role("main", entrypoint=sys.executable, args=["-c", code], env=env)])
    async with Runner({"trackers": trackers}, plugins=[Plugin()]) as runner:
        plan = await runner.dryrun(app)
        (await runner.wait(await runner.schedule(plan))).raise_for_status()
    sent = json.loads(plan.app.roles[0].env["ASYNCJOBX_TRACKERS"])
    assert sent["remote"]["url"] == "postgresql://me@db/runs"
    folders = Path(os.environ["ASYNCJOBX_HOME"]), tmp_path / "remote"
    stored = b"".join(read_all(*folders).values()).decode(errors="replace")
    assert '"loss": 0.5' in stored
    assert "cannot reach postgresql://me@db/runs" in caplog.text
    assert CANARY not in f"{stored} {plan!r} {plan.request!r} {caplog.text}"
