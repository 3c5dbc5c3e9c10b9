"""Environments that have a real TorchX, this checkout's code, and what else a test names."""

import os
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BRIDGE, CORE = HERE.parent, HERE.parents[2]
collect_ignore = ["acme", "inside"]  # they import TorchX


class Environment:
    """A virtual environment of links: to the service's packages, and to source folders."""

    def __init__(self, folder, torchx, *projects):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        if torchx:
            [packages] = Path(os.environ["ASYNCJOBX_TEST_TORCHX"], torchx).glob("lib/*/site-*")
        else:  # not as a site folder, and so without its editable installs
            # The example's policy is declared there, and one that cannot be loaded refuses all.
            packages = f"{sysconfig.get_path('purelib')}\n{CORE}/plugins/example/src"
        (self.site / "packages.pth").write_text(f"{packages}\n")
        for project in projects:
            self.link(project)

    def link(self, project):
        declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
        self.declare(declared["name"], declared["entry-points"])
        source = project / "src" if (project / "src").exists() else project
        (self.site / f"{declared['name']}.pth").write_text(f"{source}\n")

    def declare(self, name, groups):
        info = self.site / f"{name.replace('-', '_')}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        lines = [
            line
            for group, points in groups.items()
            for line in (f"[{group}]", *(f"{key} = {value}" for key, value in points.items()))
        ]
        (info / "entry_points.txt").write_text("\n".join(lines))

    def run(self, *arguments, code=0):
        variables = {**os.environ, "HOME": os.getcwd(), "ACME_ROOT": f"{os.getcwd()}/.acme"}
        variables["PATH"] = f"{self.python.parent}{os.pathsep}{variables['PATH']}"
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # TorchX is imported many times
        done = subprocess.run(
            [self.python, *arguments], env=variables, capture_output=True, text=True, timeout=280
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def cli(self, *arguments, code=0):
        done = self.run("-m", "asyncjobx", *arguments, code=code)
        assert "Traceback" not in done.stderr, done.stderr
        return done


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def environment(tmp_path_factory):
    def make(torchx, *, bridge=True, acme=True):
        projects = [CORE, *[BRIDGE] * bridge, *[HERE / "acme"] * acme]
        return Environment(tmp_path_factory.mktemp("venv"), torchx, *projects)

    return make


@pytest.fixture(params=["stable", "nightly"])
def team(request, environment):
    """A team's environment: TorchX 0.7 or the nightly, and the team's own TorchX plugins."""
    return environment(request.param)
