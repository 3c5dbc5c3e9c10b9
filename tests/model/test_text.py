"""Options, handles and macros."""

import contextlib
import re
import shlex
import subprocess
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx import Handle, InvalidHandleError, InvalidOptionError, Role, macros, parse_handle
from asyncjobx.model.handles import generate_app_id
from asyncjobx.model.options import find_option, option, option_set, read_cfg
from asyncjobx.plugins import RoleCommand, ShellExpression, describe_exit, shell_word, short_name

DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


@dataclass(frozen=True)
class Options:
    partition: str = option(help="Where.")
    prepend_cwd: bool = False
    count: int | None = None
    names: list[str] = option([], help="")
    env: dict[str, str] = option({}, help="")
    tags: list[dict[str, str]] = option([], help="")
    taints: list[str | dict[str, str]] = option([], help="")
    mode: Literal["a", "b"] = "a"
    mail_user: str | None = option(None, help="", name="mail-user")
    token: int | None = option(None, help="", secret=True)


def convert(text):
    specs = {key: find_option(key, [option_set(Options)], "it") for key in read_cfg(text)}
    return {specs[key].key: specs[key].convert(value) for key, value in read_cfg(text).items()}


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("a=1,b=x,y;c=2", {"a": "1", "b": "x,y", "c": "2"}),
        (" a = 1 , b='x=y', ", {"a": "1", "b": "x=y"}),
        ('a=""', {"a": ""}),
        ("NICS='=ib0:1,ib1:1',BLOB=YQ==", {"NICS": "=ib0:1,ib1:1", "BLOB": "YQ=="}),
        ("a=it's,b=that's", {"a": "it's", "b": "that's"}),
        ("a='x,b=y',c=1", {"a": "x,b=y", "c": "1"}),
        ("", {}),
    ],
)
def test_the_grammar(text, pairs):
    assert read_cfg(text) == pairs


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("prepend_cwd=1", {"prepend_cwd": True}),
        ("prependCwd=No", {"prepend_cwd": False}),
        ("names=a,b", {"names": ["a", "b"]}),
        ("names=[],env={}", {"names": [], "env": {}}),
        ("env='a=1,b=x:y'", {"env": {"a": "1", "b": "x:y"}}),
        ("env='A:x=y'", {"env": {"A": "x=y"}}),
        ("taints=gpu=true:NoSchedule", {"taints": ["gpu=true:NoSchedule"]}),
        ("names=a;", {"names": ["a"]}),
        ("env=A:1;B:x:y", {"env": {"A": "1", "B": "x:y"}}),
        ("env=A:'1,C:2',B:0,1", {"env": {"A": "1,C:2", "B": "0,1"}}),
        ('tags=[{"k": "v"}]', {"tags": [{"k": "v"}]}),
        ("mail_user=me,count=007", {"mail-user": "me", "count": 7}),
    ],
)
def test_values_take_their_declared_type(text, values):
    assert convert(text) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton=gpu", "'partiton'; did you mean 'partition'"),
        ("prepend_cwd=maybe", "prepend_cwd.*'maybe'"),
        ("count=1.5", "count.*'1.5'"),
        ("mode=c", "a or b"),
        ("token=hunter2", "token: expected int$"),
        ("partition=", "no value"),
        ("partition=,count=1", "no value"),
        ("gpu", "key=value"),
    ],
)
def test_bad_options(text, message):
    with pytest.raises(InvalidOptionError, match=message):
        convert(text)


def test_a_required_option_is_named():
    with pytest.raises(InvalidOptionError, match="partition is required"):
        option_set(Options).build({})


@given(st.dictionaries(st.text("abc_-", min_size=1), st.text(' ,;=:"ab\n')))
def test_quoted_values_arrive_whole(pairs):
    assert read_cfg(",".join(f"{key}='{value}'" for key, value in pairs.items())) == pairs


@given(
    st.sampled_from(["", "names=", "env=", "tags=", "count="]),
    st.text(" ,;=:'\"a1[]{}") | st.text(),
)
def test_any_cfg_is_read_or_refused(key, text):
    with contextlib.suppress(InvalidOptionError):
        assert isinstance(convert(key + text), dict)


@given(st.text(), st.sampled_from([None, "acme-jobs"]), st.from_regex(r"\A[a-z][a-z0-9._-]{0,9}\Z"))
def test_a_handle_keeps_its_location(location, distribution, app_id):
    handle = Handle("slurm", location, app_id, distribution)
    assert parse_handle(str(handle)) == handle
    assert str(handle).count("/") == 3


@given(st.sampled_from(["", "local:///", "a://"]), st.text("./%:@a\n $") | st.text())
def test_no_handle_leads_out_of_a_folder(prefix, text):
    with contextlib.suppress(InvalidHandleError):
        assert re.fullmatch(r"\w[\w.,:+=-]*", parse_handle(prefix + text).app_id, re.ASCII)


@given(st.text("aZ9._- é", max_size=60), st.integers(20, 63))
def test_generated_names_are_dns_labels(name, limit):
    for label in (generate_app_id(name, limit), short_name(name, limit)):
        assert re.fullmatch(DNS_LABEL, label)
        assert len(label) <= limit
    assert generate_app_id(name, limit)[0].isalpha()
    assert short_name(f"{name}_", limit) != short_name(f"{name}.", limit)


PLAIN = st.text("$ {}()a_'\"\\\n`*").filter(lambda text: not text.endswith("${"))


@given(PLAIN, PLAIN)
def test_only_macros_are_replaced(before, after):
    role = Role("r", args=[f"{before}${{app_id}}{after}"], metadata={"k": [macros.replica_id]})
    filled = macros.Values("", "${replica_id}", "3", "").apply(role)
    assert filled.args == [f"{before}${{replica_id}}{after}"]
    assert (filled.metadata, role.metadata) == ({"k": ["3"]}, {"k": ["${replica_id}"]})


@given(st.lists(PLAIN, min_size=2, max_size=2))
def test_a_shell_word_is_only_text(parts):
    values = {"replica_id": ShellExpression("$N"), "app_id": "$(id)"}
    word = shell_word("${replica_id}${app_id}${img_root}".join(parts), values)
    printed = subprocess.check_output(["sh", "-c", f"N='1  2'; printf %s {word}"], text=True)
    assert printed == "1  2$(id)${img_root}".join(parts)


def test_a_signal_is_told_from_an_exit_code():
    assert describe_exit("w", 1, 137) == "w[1] exited with code 137"
    assert describe_exit("w", 1, -9, "out of memory") == "w[1] was killed by SIGKILL: out of memory"


def test_macros_are_filled_in_the_entrypoint_too():
    role = Role("w", entrypoint="/${app_id}/run-${replica_id}")
    assert macros.Values("", "a", "1", "").apply(role).entrypoint == "/a/run-1"
    command = RoleCommand.render(role, "a", replica_id="1", attempt="0", rank0_host="h")
    assert (command.argv, shlex.split(command.script)) == (["/a/run-1"], ["exec", "/a/run-1"])
