import json
import sys
import threading

import pytest

from asyncjobx import AppDef, ComponentError, Resource
from asyncjobx.plugins import Provider, hookimpl
from asyncjobx.specs import resource


def write(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True, parents=True)
        (project / name).write_text(text)


def component(imports="", name="NAME"):
    return f"from asyncjobx import AppDef\n{imports}\ndef c():\n    return AppDef({name})\n"


@pytest.mark.parametrize("package", [{}, {"proj/__init__.py": ""}], ids=["folder", "package"])
@pytest.mark.parametrize("source", ["proj.names", ".names", "names"])
async def test_a_file_is_a_real_module(project, load, package, source):
    job = component(f"from {source} import NAME")
    write(project, {**package, "proj/names.py": "NAME = 'found'", "proj/job.py": job})
    assert (await load("proj/job.py:c")).name == "found"


async def test_a_module_in_the_current_folder(project, load):
    write(project, {"proj/job.py": component(name="__name__")})
    assert (await load("proj.job:c")).name == "proj.job"


async def test_postponed_annotations_and_dataclasses(project, load):
    text = """from __future__ import annotations
import dataclasses, typing
from asyncjobx import AppDef
if typing.TYPE_CHECKING:
    from pathlib import Path
@dataclasses.dataclass
class Train:
    data: Path
    sizes: list[int]
    def build(self):
        return AppDef(f"{self.data.name} {sum(self.sizes)}")
"""
    write(project, {"my job.py": text})
    assert (await load("my job.py:Train", ["--data", "a/b", "--sizes", "1,2"])).name == "b 3"


async def test_a_file_replaces_no_module_and_no_other_file(project, load):
    write(project, {f"{d}/json.py": component(name=repr(d)) for d in ("a-1", "b-1")})
    assert [(await load(f"{d}/json.py:c")).name for d in ("a-1", "b-1")] == ["a-1", "b-1"]
    assert sys.modules["json"] is json


@pytest.mark.parametrize("file", ["proj/acme.py", "acme.py"])
@pytest.mark.parametrize("package", [{}, {"proj/__init__.py": ""}], ids=["folder", "package"])
async def test_a_file_shadows_nothing_that_is_installed(project, load, file, package):
    installed = {"site/acme/__init__.py": "", "site/acme/specs.py": "NAME = 'installed'"}
    write(project, {**installed, **package, file: component("from acme.specs import NAME")})
    sys.path.append(str(project / "site"))
    assert (await load(f"{file}:c")).name == "installed"


async def test_a_file_runs_as_named_though_its_package_is_installed(project, load):
    write(project, {"site/proj/__init__.py": "NAME = 'installed'", "site/proj/job.py": ""})
    job = component("from . import NAME", "f'edited, {NAME}'")
    write(project, {"proj/__init__.py": "import not_built", "proj/job.py": job})
    sys.path.append(str(project / "site"))
    assert (await load("proj/job.py:c")).name == "edited, installed"


async def test_a_files_siblings_win_over_those_of_earlier_files(project, load):
    for folder in ("a-1", "b-1"):
        write(project, {f"{folder}/names.py": f"NAME = {folder!r}"})
    write(project, {"a-1/job.py": component(name="'a'")})
    write(project, {"b-1/job.py": component("from names import NAME")})
    assert [(await load(f"{d}/job.py:c")).name for d in ("a-1", "b-1")] == ["a", "b-1"]


@pytest.mark.parametrize("line", ["import torchx.specs", "from torchx import specs"])
async def test_a_file_named_torchx_is_not_taken_for_torchx(project, load, line):
    write(project, {"proj/torchx.py": line})
    with pytest.raises(ComponentError, match="install TorchX"):
        await load("proj/torchx.py:c")


async def test_a_file_runs_again_only_when_edited(project, load, capsys):
    for name in "aab":
        write(project, {"job.py": component("print('ran')", repr(name))})
        assert (await load("job.py:c")).name == name
    assert capsys.readouterr().out == "ran\n" * 2


@pytest.mark.parametrize(
    ("reference", "text", "message"),
    [
        ("utils.ecoh", "", "did you mean 'utils.echo'"),
        ("gone.py:c", "", "there is no file gone.py"),
        ("proj.gone:c", "", "No module named 'proj'"),
        ("job.py", "", "job.py:FUNCTION"),
        ("job.py:trian", "def train(): ...", "did you mean 'train'"),
        ("job.py:c", "c = 5", "not a function"),
        ("job.py:c", "def c(:", "SyntaxError.*line 1"),
        ("job.py:c", "\nraise SystemExit(3)", r"SystemExit: 3 \(.*job.py, line 2\)"),
        ("job.py:c", "def c():\n  1 / 0", r"ZeroDivisionError.*job.py, line 2"),
        ("job.py:c", "async def c():\n  1 / 0", r"ZeroDivisionError.*job.py, line 2"),
        ("job.py:c", "def c(): ...", "returned None, not an AppDef"),
    ],
)
async def test_mistakes(project, load, reference, text, message):
    write(project, {"job.py": text})
    with pytest.raises(ComponentError, match=message):
        await load(reference)


async def test_a_component_runs_off_the_loop_with_the_runners_plugins(load):
    def foreign():
        return threading.current_thread(), resource(h="ours")

    class Plugin:
        @hookimpl
        def asyncjobx_components(self):
            return [Provider("c", foreign)]

        @hookimpl
        def asyncjobx_named_resources(self):
            return [Provider("ours", lambda: Resource(7, 0, 1))]

        @hookimpl
        def asyncjobx_convert_app(self, app):
            return AppDef("converted", metadata={"made": app})

    thread, size = (await load("c", plugins=[Plugin()])).metadata["made"]
    assert (thread is threading.current_thread(), size.cpu) == (False, 7)
