import json
import tracemalloc

import fsspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx import AppDef, BindMount, ConfigError, Resource, Role, Runner, Workspace
from asyncjobx.config.app_files import load_app
from asyncjobx.config.documents import load_document
from asyncjobx.model.serial import app_to_dict
from asyncjobx.testing import FakeScheduler

YAML = """\
name: 2024
time_limit: "90"
metadata: {version: 1.10}
roles:
  - &worker
    name: 1
    image:
    entrypoint: true
    args: [010, 1.10, yes, ~, 1:30, 2024-01-02, 1e3, é]
    env:
      ON: off
      EMPTY:
    num_replicas: 010
    retry_policy: role
    resource: {cpu: "2", memMB: 1024.0}
    mounts:
      - {type: bind, src_path: /a, dst_path: /b, read_only: 1}
      - type=bind,src=/a,dst=/b,readonly=false
    workspace: {2024: , lib: 1.0}
  - <<: *worker
    name: other
"""


def test_text_stays_as_typed_however_the_file_is_saved(write, saved):
    app = load_app(write("app.yaml", saved(YAML)))
    assert (app.name, app.time_limit, app.metadata) == ("2024", 90, {"version": "1.10"})
    assert app.roles == [
        Role(
            name,
            entrypoint="true",
            args=["010", "1.10", "yes", "~", "1:30", "2024-01-02", "1e3", "é"],
            env={"ON": "off", "EMPTY": ""},
            num_replicas=10,
            retry_policy="ROLE",
            resource=Resource(2, 0, 1024),
            mounts=[BindMount("/a", "/b", True), BindMount("/a", "/b", False)],
            workspace=Workspace({"2024": "", "lib": "1.0"}),
        )
        for name in ("1", "other")
    ]


def test_json_may_have_comments_trailing_commas_and_numbers_for_text(write, saved):
    text = '{"name": "a", // x\n"roles": [{/* y */"name": "r", "entrypoint": "//,]",'
    text += '\n\t"args": [1.10,],}]}'
    [role] = load_app(write("app.json", saved(text))).roles
    assert (role.entrypoint, role.args) == ("//,]", ["1.10"])


_texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | _texts,
    lambda inner: st.lists(inner) | st.dictionaries(_texts.filter(bool), inner),
    max_leaves=8,
)


@given(text=_texts, data=_data)
def test_an_app_survives_json_and_yaml(write, text, data):
    role = Role("r", entrypoint="e", args=[text], env={"A": text}, metadata={"k": data})
    app = AppDef("a", [role], {"m": text})
    plain = app_to_dict(app, defaults=True)
    assert load_app(write("app.json", json.dumps(plain).encode())) == app
    assert load_app(write("app.yml", yaml.safe_dump(plain).encode())) == app


ROLE = "name: a\nroles:\n  - name: r\n    entrypoint: e\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "# nothing", ":1: is empty"),
        ("a.yaml", "- a", ":1: app: expected a mapping"),
        ("a.yaml", ROLE + "    arg:\n      - x", r":5: roles\[0\].arg: .*did you mean 'args'"),
        ("a.yaml", ROLE + "    num_replicas: two", ":5: .*expected a whole number, not 'two'"),
        ("a.yaml", ROLE + "    num_replicas: 1000000", ":5: .*at most 10,000 replicas"),
        ("a.yaml", ROLE + "    env:\n      A: 1\n      A.B: [1]", ":7: .*expected a string"),
        ("a.yaml", ROLE + "    args:\n      - a\n      - echo a: b", r":7: roles\[0\].args\[1\]"),
        ("a.yaml", ROLE + "    image: [a]", ":5: .*expected a string"),
        ("a.yaml", ROLE + "  - name: s", ":5: .*has no entrypoint"),
        ("a.yaml", ROLE + "    name: s", ":5: 'name' is already set on line 3"),
        ("a.yaml", ROLE + "    env: {GPUS: 0,1, A: }", ":5: '1' has no value; .* needs quotes"),
        ("a.yaml", ROLE + "    env: {A: , SEED=1}", ":5: 'SEED=1' has no value; write KEY: VALUE"),
        ("a.yaml", ROLE + "    args: [a]\n    env: {SEED:1}", ":6: 'SEED:1' has no value"),
        ("a.yaml", ROLE + "\timage: i", ":5: is indented with a tab"),
        ("a.yaml", ROLE + "    args: [*x]", r":5: \*x names no anchor"),
        ("a.yaml", ROLE + "    image: {{ image }}", ":5: a key must be text"),
        ("a.yaml", ROLE + "    image: \x1b", ":5: holds the control character 0x1b"),
        ("a.yaml", ROLE + "---\n" + ROLE, ":6: a second document"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", ":1: the tag !!python/object"),
        ("a.yaml", "name:\u00a0a\nroles: []", ":2: .*line 1 has a no-break space"),
        ("a.yaml", ROLE + "    env:\n      A:\u00a0b", ":6: a no-break space"),
        ("a.json", "```json\n{}\n```", ":1: .*a Markdown fence"),
        ("a.yaml", "a: !!int x", ":1: 'x' is not a !!int"),
        ("a.json", '{"name": "a",\n"name": "b"}', ": 'name' is already set"),
        ("a.json", '{"name": "a"\n"roles": []}', ":2: expecting ',' delimiter"),
        (
            "a.json",
            '{"name": "a", "roles": [\n{"name": "r",\n"envs": {}}]}',
            r": roles\[0\].envs.*mean 'env'",
        ),
        ("a.json", "[" + "9" * 5000 + "]", ": the number 9+... is too long"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_mistake_names_its_file_and_line(write, name, text, message):
    path = write(name, text.encode())
    with pytest.raises(ConfigError, match=path + message):
        load_app(path)


def _chain(link, count):
    return "a0: &a0 x\n" + "".join(
        f"a{i + 1}: &a{i + 1} {link.replace('*', f'*a{i}')}\n" for i in range(count)
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bomb.yaml", _chain("[*, *, *, *, *, *, *, *, *]", 20), "1 MiB"),
        ("merges.yaml", _chain("{<<: [*, *, *, *]}", 25), "1 MiB"),
        ("wide.yaml", f"- &a {'x' * 2000}\n" + "- *a\n" * 2000, "1 MiB"),
        ("deep-aliases.yaml", _chain("[*]", 64), "64 levels"),
        ("cycle.yaml", "a: &a [x]\nb: &a [*a]", "names no anchor"),
        ("deep.yaml", "[" * 500_000, "64 levels"),
        ("dashes.yaml", "- " * 500_000, "64 levels"),
        ("deep.json", "[" * 65 + "]" * 65, "64 levels"),
        ("deeper.json", "[" * 500_000, "64 levels"),
        ("big.json", " " * 2**20 + "1", "1 MiB"),
    ],
    ids=lambda value: value[:17],
)
def test_limits_are_refused_in_flat_memory(write, name, text, message):
    path = write(name, text.encode())
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=message):
            load_document(path)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_a_file_at_the_limits_is_read(write):
    assert str(load_document(write("a.json", "[" * 64 + "]" * 64))).count("[") == 64
    assert str(load_document(write("a.yaml", _chain("[*]", 63)))["a63"]).count("[") == 63
    assert load_document(write("b.yaml", "x" * 2**20)) == "x" * 2**20


async def test_an_overlay_keeps_yamls_types_and_tuples(tmp_path):
    url = f"memory://{tmp_path.name}/pod[1].yaml"
    text = "a: !!python/tuple [x]\nb: [yes, 0644, 1:30, 2024-01-02, '1', !!str 2, null]"
    text += "\n80: 1.5\n---\n"
    fsspec.filesystem("memory").pipe_file(url, text.encode())
    app = AppDef("a", [Role("r", entrypoint="e", metadata={"fake": url})])
    async with Runner(plugins=[FakeScheduler()]) as runner:
        plan = await runner.dryrun(app, "fake")
    assert plan.app.roles[0].metadata["fake"] == {
        "a": ("x",),
        "b": [True, 0o644, "1:30", "2024-01-02", "1", "2", None],
        "80": 1.5,
    }


@pytest.mark.parametrize("source", ["absent.yaml", "memory://absent.yaml", "nothing://a", "."])
def test_a_source_that_cannot_be_read(source):
    with pytest.raises(ConfigError, match="cannot read"):
        load_document(source)


_pieces = [*"[]{},:?\"'#\n\t\\ a1/*!|%", ": ", "- ", "&a ", "*a", "<<: ", "\\ud800", ROLE]
_pieces += [f"    {field}: " for field in vars(Role(""))]


@given(text=st.lists(st.sampled_from(_pieces)), name=st.sampled_from(["a.yaml", "a.json"]))
def test_any_text_gives_an_app_or_our_error(write, text, name):
    path = write(name, "".join(text).encode())
    try:
        load_app(path)
    except ConfigError as error:
        assert str(error).startswith(f"{path}:")
