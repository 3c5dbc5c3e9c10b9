import json
import re
import tomllib
from pathlib import Path

import pytest

from asyncjobx.cli import main
from asyncjobx.config.display import toml_value

PLUGIN = """
    from dataclasses import dataclass
    from typing import Literal
    from asyncjobx.plugins import Provider, Scheduler, hookimpl, option

    @dataclass(frozen=True)
    class Options:
        queue: str = option(help="Where to run.")
        pin: str | None = option(None, help="Opens the door.", secret=True, connection=True)
        keep_logs: bool = option(False, help="Whether to.")
        tags: list[str] | None = option(None, help="Any.")
        env: dict[str, str] = option({"a.b": 'say "hi"'}, help="Variables.")
        size: Literal["s", "l"] | None = option(None, help="How big.")

    class Acme(Scheduler):
        Options = Options

    @hookimpl
    def asyncjobx_schedulers():
        return [Provider("acme", Acme, aliases=("acme_old",))]
"""


@pytest.fixture(autouse=True)
def acme(write, monkeypatch, tmp_path):
    write("site/acme_config_test.py", PLUGIN)
    write("site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    write("site/acme-1.dist-info/entry_points.txt", "[asyncjobx]\nacme = acme_config_test\n")
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.fixture
def cli(capsys):
    def run(*words):
        return main(list(words)), *capsys.readouterr()

    return run


def shown(cli, *words):
    code, out, _ = cli("config", "--json", *words)
    assert code == 0
    return [(row["key"], row["value"], row["origin"]) for row in json.loads(out)]


def test_config_shows_each_winner_and_its_origin(cli, write):
    old = write("project/.torchxconfig", "[acme_old]\nkeepLogs = 0\ntags = a,b")
    new = write("project/asyncjobx.toml", '#\n[profiles.p.schedulers.acme]\nkeep_logs = "yes"')
    assert shown(cli, "--profile", "p") == [
        ("scheduler", "local", "default"),
        ("schedulers.acme.keep_logs", True, f"{new}:3"),
        ("schedulers.acme.tags", ["a", "b"], f"{old}:3"),
    ]
    table = cli("--profile", "p", "config", "--all")[1]
    assert re.search(rf"keep_logs +false +{old}:2 \(overridden\)", table)


@pytest.mark.parametrize(
    ("typed", "value"), [("1", True), ("True", True), ("yes", True), ("off", False)]
)
def test_switches_in_every_spelling(cli, write, typed, value):
    write("project/.torchxconfig", f"[acme]\nkeep_logs={typed}\ntags=a;")
    assert [row[1] for row in shown(cli)[1:]] == [value, ["a"]]


def test_config_warns_of_what_a_run_would_refuse_or_ignore(cli, write):
    write("project/.torchxconfig", "[acme]\nkeep_logs = maybe\nqeue = q\n[cli:run]\nwait = 1")
    code, _, err = cli("config")
    assert code == 0
    assert re.search(":2: option keep_logs: .*'maybe'", err)
    assert re.search(":3: .*did you mean 'queue'", err)
    assert ":5: wait in [cli:run]" in err
    write("project/asyncjobx.toml", '[trackers.fsspec]\nrooot = "x"\nenabled = true')
    err = cli("config")[2]
    assert ("did you mean 'root'" in err, "enabled" in err) == (True, False)
    write("project/asyncjobx.toml", "[schedulers.lcoal]\ncpus = 1\n[schedulers.zzz]\nx = 1")
    err = cli("config")[2]
    assert ("did you mean 'local'" in err, "zzz" in err) == (True, False)


def test_config_shows_no_secret(cli, write):
    text = """
        [schedulers.acme]
        pin = "hunter2"
        env = "HF_TOKEN:hunter2,SEED:visible"
        [schedulers.absent]
        api_key = "hunter2"
        storage = {AWS_SECRET_ACCESS_KEY = "hunter2", region = "visible"}
        [components.train]
        env = "DB_PASSWORD='a,hunter2',A=visible"
        tokenizer = "visible"
        [trackers.absent]
        uri = "https://me:hunter2@example.invalid/visible?sig=hunter2"
    """
    write("project/asyncjobx.toml", text)
    for words in ([], ["--json"]):
        _, out, err = cli("config", *words)
        assert "hunter2" not in out + err
        assert out.count("visible") == 5


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"OPENAI_KEY": "x", "sort_key": "a"}, {"OPENAI_KEY": "***", "sort_key": "a"}),
        ({"key": "x", "SSECustomerKey": "x"}, {"key": "***", "SSECustomerKey": "***"}),
        ("DB_PASS=x,GITHUB_PAT=x,BYPASS=1", "DB_PASS=***,GITHUB_PAT=***,BYPASS=1"),
        (["--api-key", "x", "--lr", "1"], ["--api-key", "***", "--lr", "1"]),
        (["docker login --password x"], ["docker login --password ***"]),
        ("s3://me:x/y@bucket/runs", "s3://***@bucket/runs"),
        ("http://host:80/a@b", "http://host:80/a@b"),
    ],
)
def test_config_masks_secrets_as_people_write_them(cli, write, value, expected):
    write("project/asyncjobx.toml", f"[components.train]\nargs = {toml_value(value)}")
    assert shown(cli)[1][:2] == ("components.train.args", expected)


def test_a_broken_file_is_one_message(cli, write):
    path = write("project/asyncjobx.toml", "#\nschedular = 1")
    message = f"error: {path}:2: schedular: unknown key; did you mean 'scheduler'?\n"
    assert cli("config") == (2, "", message)


def test_the_template_changes_nothing_until_it_is_uncommented(cli):
    assert cli("configure", "-s", "acme, acme_old", "--all")[:2] == (0, "")
    assert shown(cli) == [("scheduler", "local", "default")]
    path = Path("asyncjobx.toml")
    text = re.sub(r"(?m)^# (?=\[|\S+ = )", "", path.read_text())
    assert tomllib.loads(text)["schedulers"]["acme"] == {
        "queue": "",
        "pin": "",
        "keep_logs": False,
        "tags": [],
        "env": {"a.b": 'say "hi"'},
        "size": "s",
    }
    path.write_text(text)
    assert cli("config", "--profile", "prod")[::2] == (0, "note: using the profile prod\n")


def test_configure_overwrites_nothing(cli, write):
    paths = [write(f"project/{name}", "# mine") for name in ("asyncjobx.toml", ".torchxconfig")]
    code, _, err = cli("configure", "-s", "acme")
    assert (code, "exists" in err) == (2, True)
    code, out, _ = cli("configure", "-s", "acme", "--print")
    assert (code, "# queue =" in out, "keep_logs" in out) == (0, True, False)
    assert [Path(path).read_text() for path in paths] == ["# mine"] * 2


def test_configure_refuses_an_unknown_scheduler(cli):
    code, _, err = cli("configure", "-s", "acmee")
    assert (code, "did you mean 'acme'" in err) == (2, True)
    assert not Path("asyncjobx.toml").exists()
