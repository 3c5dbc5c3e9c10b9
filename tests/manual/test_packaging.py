"""Every distribution builds, installs outside the checkout and runs the main job.

Tests reach no index, so third-party packages are borrowed from this environment.
"""

import ast
import graphlib
import importlib
import importlib.metadata
import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
CORE_NEEDS = "cloudpickle anyio idna typing_extensions argcomplete pluggy PyYAML fsspec"
CORE_NEEDS += " rich markdown-it-py mdurl pygments"
BUILD_NEEDS = "hatchling packaging pathspec trove-classifiers tomlkit"
PIP = [sys.executable, "-m", "pip", "--quiet"]
UV = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "plugins"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "tests")
        )
    for name in ("all.txt", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("wheels")
    for project in [repository, *(repository / "plugins" / name for name in PLUGINS)]:
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out, cwd=project)
    return sorted(out.iterdir())


def environment(folder, packages):
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for name in packages.split():
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def install(tool, bin_folder, *requirements, **options):
    python = ["--python", bin_folder / "python"]
    command = [*PIP, *python, "install"] if tool == "pip" else [*UV, "pip", "install", *python]
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run(*command, *flags, *requirements, **options)


def main_job(bin_folder):
    def asyncjobx(*arguments):
        return run(bin_folder / "asyncjobx", *arguments, cwd=bin_folder.parent)

    assert asyncjobx("run", "-d", "--id", "a", "--", "echo", "hello") == "local:///a\n"
    assert "hello" in asyncjobx("watch", "a")
    return {row["distribution"] for row in json.loads(asyncjobx("plugins", "--json"))}


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_core_needs_no_backend_and_every_wheel_installs(tool, wheels, tmp_path):
    bin_folder = environment(tmp_path / "venv", CORE_NEEDS)
    install(tool, bin_folder, wheels[0])
    assert main_job(bin_folder) == {"asyncjobx"}
    missing = [bin_folder / "asyncjobx", "run", "-s", "slurm", "--", "true"]
    assert "./plugins/hpc" in subprocess.run(missing, capture_output=True, text=True).stderr

    install(tool, bin_folder, *wheels[1:])
    assert main_job(bin_folder) >= {
        f"asyncjobx-{name}" for name in PLUGINS if name not in ("hydra", "torchx")
    }
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    for package in [ROOT / "src/asyncjobx", *ROOT.glob("plugins/*/src/asyncjobx_*")]:
        files = [p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
        assert package / "py.typed" in files
        assert [p for p in files if not (site / p.relative_to(package.parent)).exists()] == []


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_git_url_installs(tool, repository, tmp_path):
    bin_folder = environment(tmp_path / "venv", f"{CORE_NEEDS} {BUILD_NEEDS}")
    url = f"file://localhost{repository}"  # older pips want a host
    install(
        tool,
        bin_folder,
        f"asyncjobx @ git+{url}",
        f"asyncjobx-hpc @ git+{url}#subdirectory=plugins/hpc",
    )
    assert main_job(bin_folder) == {"asyncjobx", "asyncjobx-hpc"}


def test_one_command_installs_every_plugin(repository, tmp_path):
    bin_folder = environment(tmp_path / "venv", f"{CORE_NEEDS} {BUILD_NEEDS}")
    install("pip", bin_folder, "-r", "all.txt", cwd=repository)
    assert "asyncjobx-hpc" in main_job(bin_folder)
    found = {path.name.partition("-")[0] for path in tmp_path.glob("venv/lib/*/*/asyncjobx_*-info")}
    assert found == {f"asyncjobx_{name}" for name in PLUGINS if name != "example"}


def test_plugins_import_only_public_names():
    suffixes = ("", ".local", ".plugins", ".specs", ".testing", ".tracker")
    suffixes += (".gang", ".gang.processes", ".gang.source")
    public = {f"asyncjobx{suffix}" for suffix in suffixes}
    for path in ROOT.glob("plugins/*/src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                ours = {
                    alias.name for alias in node.names if alias.name.split(".")[0] == "asyncjobx"
                }
                assert ours <= public, path
            elif isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "asyncjobx":
                assert node.module in public, path
                exported = importlib.import_module(node.module).__all__
                others = {alias.name for alias in node.names} - {"*", *exported}
                assert {f"{node.module}.{name}" for name in others} <= public, path


def test_no_modules_import_each_other_in_a_circle():
    """Imports under TYPE_CHECKING and inside functions count too."""
    packages = ["asyncjobx", *(path.name for path in ROOT.glob("plugins/*/src/asyncjobx_*"))]
    graph = grimp.build_graph(*packages, cache_dir=None)
    graphlib.TopologicalSorter(
        {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    ).prepare()
