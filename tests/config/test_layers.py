import os
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx import AppDef, ConfigError, Role, Runner, UnknownPluginError
from asyncjobx.config import policy
from asyncjobx.config.display import toml_key, toml_value
from asyncjobx.config.settings import Config
from asyncjobx.config.toml_files import load_toml
from asyncjobx.plugins.contracts import hooks
from asyncjobx.testing import FakeScheduler

APP = AppDef("a", [Role("r", entrypoint="true")])


async def options(cfg=None, **arguments):
    async with Runner(plugins=[FakeScheduler()], **arguments) as runner:
        return (await runner.dryrun(APP, "fake", cfg)).cfg


async def test_each_source_beats_those_below_it(write, site, monkeypatch):
    for name in [
        "site.toml",
        "project/.torchxconfig",
        "user/.torchxconfig",
        "home/config.toml",
        "project/asyncjobx.toml",
    ]:
        toml = f'[schedulers.fake]\nqueue = "{name}"\n[profiles.p.schedulers.fake]\ncluster = "c"'
        write(name, toml if name.endswith("toml") else f"[fake]\nqueue = {name}")
        assert (await options())["queue"] == name
    write("site.toml", '[profiles.p.schedulers.fake]\nqueue = "profile"')
    monkeypatch.setenv("ASYNCJOBX_PROFILE", "p")
    assert await options() == {"queue": "profile", "cluster": "c"}
    assert (await options({"queue": "argument"}))["queue"] == "argument"


def test_only_the_nearest_project_file_is_read(write, load, monkeypatch):
    write("asyncjobx.toml", 'scheduler = "far"\n[run]\ncomponent = "far"')
    near = write("project/asyncjobx.toml", 'scheduler = "near"')
    monkeypatch.chdir("sub")
    config = load()
    assert (config.scheduler, config.run_defaults, config.files) == ("near", {}, [near])


def test_a_strangers_file_in_a_public_folder_is_not_read(write, load, monkeypatch, tmp_path):
    path = write("asyncjobx.toml", 'scheduler = "theirs"')
    if os.geteuid() == 0:
        os.chown(path, 4242, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert load().scheduler == "theirs"
    tmp_path.chmod(0o1777)
    assert load().scheduler == "local"
    assert "another user's" in load().notes[0]


def test_a_deleted_working_folder_is_no_error(load, monkeypatch):
    monkeypatch.chdir("sub")
    os.rmdir("../sub")
    assert load().scheduler == "local"


async def test_explicit_config_replaces_the_files_but_not_the_sites_limits(write, site, load):
    write("project/asyncjobx.toml", "not even TOML")
    write(
        "site.toml", 'scheduler = "s"\n[plugins]\nblock = ["schedulers:fake"]\npin.trackers.a="b"'
    )
    for source in ({"plugins": {"block": []}}, write("own.toml", "plugins.block = []")):
        assert (load(source).scheduler, load(source).plugins.pins) == ("local", {})
        with pytest.raises(UnknownPluginError, match="blocked"):
            await options(config=source)


def test_later_files_and_profiles_only_narrow_the_plugins(write, site, load):
    write("site.toml", '[plugins]\nallow = ["a", "b", "c"]\nblock = ["c"]')
    write("home/config.toml", '[profiles.p.plugins]\nallow = ["b", "c", "d"]\nblock = []')
    offers = load(profile="p").plugins.offers
    assert [name for name in "abcd" if offers("schedulers", ["x"], name)] == ["b"]
    assert policy.KINDS == hooks.KINDS


def test_an_unknown_profile_is_an_error_where_profiles_could_be_meant(write, load, monkeypatch):
    write("home/config.toml", "[profiles.prod]")
    assert load(profile="prod").profile == "prod"
    monkeypatch.setenv("ASYNCJOBX_PROFILE", "prd")
    with pytest.raises(ConfigError, match=r"'prd' \(\$ASYNCJOBX_PROFILE\); did you mean 'prod'"):
        load()
    assert load(profile="").profile is load({}).profile is None
    with pytest.raises(ConfigError, match="no profile 'prod'"):
        load({}, profile="prod")


def test_an_alias_is_the_same_scheduler_and_the_layer_decides(write, load):
    write("home/config.toml", "[schedulers.local]\na = 1\n[schedulers.local_cwd]\na = 0")
    write("project/asyncjobx.toml", "[schedulers.local_cwd]\na = 2")
    assert [s.value for _, s in load().scheduler_options(["local", "local_cwd"])] == [0, 1, 2]


def test_a_components_file_may_be_spelt_in_any_way(write, load):
    write("project/asyncjobx.toml", '[components."jobs.py:train"]\nlr = 3')
    for path in ("jobs.py", "./jobs.py", os.path.abspath("jobs.py")):
        assert list(load().component_defaults(f"{path}:train")) == ["lr"]
    assert load().component_defaults("other/jobs.py:train") == {}


def test_dotted_names_need_no_quotes(write, load):
    write("home/config.toml", '[components."dist.ddp"]\nj = "1x1"\nh = "big"')
    write(
        "project/asyncjobx.toml",
        '[components.dist.ddp]\nj = "2x8"\n[plugins.pin]\ntrackers.a.b="c"',
    )
    config = load()
    assert {k: s.value for k, s in config.component_defaults("dist.ddp").items()} == {
        "j": "2x8",
        "h": "big",
    }
    assert config.component_defaults("dist.spmd") == {}
    assert config.plugins.pinned("trackers", "a.b") == "c"


@pytest.mark.parametrize("typed", ["1.10", "1e3", "01:30:00", "2024-05-01", "7", "true"])
async def test_a_toml_scalar_where_a_string_is_meant_keeps_its_text(write, typed):
    write("project/asyncjobx.toml", f"[schedulers.fake]\nqueue = {typed}")
    assert (await options())["queue"] == typed


def test_trackers_merge_switch_off_and_obey_torchxs_variables(write, load, monkeypatch):
    write(
        "user/.torchxconfig", "[torchx:tracker]\nold =\n[tracker:old]\nconfig = c\n[tracker:x]\nk=v"
    )
    write("home/config.toml", '[trackers.b]\nroot = "1"\nkeep = 1\n[trackers.gone]')
    write("project/asyncjobx.toml", '[trackers.b]\nroot = "2"\n[trackers.gone]\nenabled = "no"')
    assert list(load().trackers.items()) == [
        ("b", {"root": "2", "keep": 1}),
        ("old", {"config": "c"}),
    ]
    assert load().disabled_trackers == {"gone"}
    monkeypatch.setenv("TORCHX_TRACKERS", "x, old")
    monkeypatch.setenv("TORCHX_TRACKER_OLD_CONFIG", "env")
    assert list(load().trackers.items()) == [("x", {"k": "v"}), ("old", {"config": "env"})]
    monkeypatch.setenv("TORCHX_TRACKERS", "")
    assert load().trackers == {}


def test_toml_as_people_save_it(write, load, saved):
    write(
        "project/asyncjobx.toml", saved('scheduler = "é"\n[run]\nworkspace = {a = "", b = "c"}\n')
    )
    assert (load().scheduler, load().run_defaults) == ("é", {"workspace": '{"a": "", "b": "c"}'})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nschedular = "x"', ":2: schedular: unknown key; did you mean 'scheduler'"),
        ("[profiles.p]\n\ntracker = 1", ":3: profiles.p.tracker: .*did you mean 'trackers'"),
        ("[slurm]\na = 1", ":1: slurm: unknown key; there are: scheduler, schedulers"),
        ("[scheduler.slurm]\na = 1", r":1: .*options go under \[schedulers.NAME\]"),
        ("[schedulers]\npartition = 1", ":2: schedulers.partition: expected a table"),
        ('[plugins]\nblock = "x"', ":2: plugins.block: expected a list"),
        ('[plugins]\nblock = ["a, b"]', ":2: .*neither a distribution"),
        ('[plugins]\nallow = ["shedulers:a"]', ":2: .*did you mean 'schedulers'"),
        ('[plugins.pin.scheduler]\na = "b"', ":1: .*did you mean 'schedulers'"),
        ("[plugins.pin.trackers]\na = 1", ":2: .*expected a name, not 1"),
        ("[trackers.a]\nenabled = 2", ":2: .*expected true or false"),
        ("[schedulers.a]\nb = True", ":2: invalid value; .*a switch is true or false"),
        ("a = \u201cb\u201d", ":1: .*line 1 has a curly quote"),
        ("a = 1\na = 2\n", ":2: .*set twice"),
        ("a = [\n1,\n", ":2: invalid value"),
        ("a = " + "9" * 5000, ":1: exceeds the limit"),
        (b"\n# caf\xe9", ":2: is not UTF-8"),
        ("a = " + "[" * 500_000, ":1: .*64 levels"),
        ("a = " + "{a=" * 100_000, ":1: .*64 levels"),
        ("\n" + "a." * 400_000 + "a = 1", ":2: .*64 levels"),
        ("#" * (2**20 + 1), ": .*1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_its_file_and_line(write, load, text, message):
    path = write("project/asyncjobx.toml", text.encode() if isinstance(text, str) else text)
    with pytest.raises(ConfigError, match=path + message):
        load()


async def test_a_misspelt_option_names_its_line_and_others_sections_are_no_error(write):
    text = '''\
        [schedulers.absent]
        script = """
        [schedulers.fake]
        qeue = "no key" \\""" """
        items = [  # ]
          {qeue = 1}, ["]"],
        ]
        [ schedulers . 'fake' ]
        "qeue" = "x"
    '''
    write("project/asyncjobx.toml", text)
    with pytest.raises(ConfigError, match=r"asyncjobx.toml:9: .*did you mean 'queue'"):
        await options()


def test_sources_that_cannot_be_used(load, tmp_path):
    for source in ["absent.toml", tmp_path, 5, {1: 2}, {"plugins": []}]:
        with pytest.raises(ConfigError):
            load(source)


@given(text=st.lists(st.sampled_from([*"[]{}=,.\"'#\n\\ a1", "plugins", "pin", "profiles"])))
def test_any_text_gives_a_config_or_our_error(write, load, text):
    path = write("fuzz.toml", "".join(text).encode())
    try:
        load(path)
    except ConfigError as error:
        assert str(error).startswith(f"{path}:")


_keys = st.text("ab .#=[]{},", min_size=1)
_values = st.recursive(
    st.text("a\"'\\\n#[]{}=,") | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_keys, inner, max_size=2),
    max_leaves=4,
)


@given(data=st.dictionaries(_keys, _values, max_size=4))
def test_each_key_is_found_on_its_line(write, data):
    text = "\n".join(f"{toml_key(key)} = {toml_value(value)}" for key, value in data.items())
    read, lines = load_toml(write("lines.toml", text.encode()))
    assert read == data == tomllib.loads(text)
    assert [lines[key,] for key in data] == list(range(1, len(data) + 1))


def test_without_files_no_parser_is_imported():
    code = (
        "import sys; from asyncjobx.config.settings import Config; Config.load(home=None);"
        "print(*{'tomllib', 'yaml', 'fsspec', 'json', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_site_file_that_cannot_be_reached_is_not_taken_for_absent(tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")  # like a closed folder, but for root too
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "loop/site.toml"))
    with pytest.raises(ConfigError, match=r"loop/site\.toml"):
        Config.load({}, home=None)


@pytest.mark.parametrize("source", [None, {}])
def test_a_site_file_that_is_named_must_exist(load, tmp_path, monkeypatch, source):
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "unmounted/site.toml"))
    with pytest.raises(ConfigError, match=r"SITE_CONFIG names .*unmounted/site\.toml, which does"):
        load(source)
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", "/dev/null")
    assert load(source).files == []
