"""A job imports a project's modules from its copy, wherever Python would find the live ones."""

import subprocess
import sys

import pytest

from asyncjobx import AppDef, PlanWarning, Role, Runner, Workspace


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The site-packages of an active environment, which is not the launcher's."""
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=":")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return next(venv.glob("lib/*/site-packages"))


def running(*args, **fields):
    return AppDef("a", [Role("r", entrypoint="python", args=list(args), **fields)])


async def run_after_an_edit(app, workspace, module):
    """Python exits with the module's `V`, which is 0 in the snapshot."""
    async with Runner() as runner:
        pinned = await runner.build_workspace(app, workspace=workspace)
        module.write_text("V = 10")
        (await runner.wait(await runner.submit(pinned))).raise_for_status()


async def test_an_editable_src_folder_leads_to_the_snapshot(tree, site):
    project = tree({"src/mine/__init__.py": "V = 0"})
    (site / "mine.pth").write_text(f"# a comment\nimport os\n{project}/src\n")
    app = running("-c", "import sys, mine; sys.exit(mine.V)")
    workspace = Workspace({str(project): "vendor/mine"})
    await run_after_an_edit(app, workspace, project / "src/mine/__init__.py")


async def test_the_finder_of_setuptools_leads_to_the_snapshot(tree, site):
    project = tree({"mine/__init__.py": "V = 0", "bin/train.py": "import mine; exit(mine.V)"})
    (site / "mine.pth").write_text("import __editable___mine_1_finder")
    (site / "__editable___mine_1_finder.py").write_text(
        f"MAPPING: dict[str, str] = { ({'mine': f'{project}/mine'})!r}\n"
        f"import sys; sys.path.append({str(project)!r})\n"
    )
    await run_after_an_edit(running("bin/train.py"), project, project / "mine/__init__.py")


@pytest.mark.parametrize(
    "finder", ["MAPPING = {{'acme.mine': '{}'}}", "F.map_module('acme.mine', '{}/__init__.py')"]
)
async def test_a_finders_namespace_package_leads_to_the_snapshot(tree, site, finder):
    project = tree({"src/acme/mine/__init__.py": "V = 0"})
    (site / "mine.pth").write_text("import _finder")
    (site / "_finder.py").write_text(f'"""\n{finder.format(project / "src/acme/mine")}\n"""')
    app = running("-c", "import acme.mine; exit(acme.mine.V)")
    await run_after_an_edit(app, project, project / "src/acme/mine/__init__.py")


async def test_a_strict_install_leads_to_the_snapshot(tree, site):
    project = tree({"src/mine/__init__.py": "V = 0", ".gitignore": "build"})
    links, module = project / "build/__editable__.mine-1-py3-none-any", "mine/__init__.py"
    (links / "mine").mkdir(parents=True)
    (links / module).symlink_to(project / "src" / module)
    (site / "mine.pth").write_text(str(links))
    app = running("-c", "import mine; exit(mine.V)")
    await run_after_an_edit(app, project, project / "src" / module)


async def test_a_nested_job_imports_its_own_copy(tree, site, monkeypatch):
    project, outer = tree({"src/mine.py": "V = 0"}), tree({"src/mine.py": "V = 10"}, root="outer")
    (site / "mine.pth").write_text(f"{project}/src")
    monkeypatch.setenv("ASYNCJOBX_WORK_PATH", str(outer))
    monkeypatch.setenv("PYTHONPATH", f"{outer}/src")
    app = running("-c", "import mine; exit(mine.V)")
    await run_after_an_edit(app, project, project / "src/mine.py")


@pytest.mark.parametrize(
    ("file", "script", "warning"),
    [
        ("tests/__init__.py", "bin/train.py", None),
        ("profile.py", "train.py", None),
        ("profile.py", "bin/train.py", "installed module profile"),
        ("mapped/config.yaml", "bin/train.py", "installed module mapped"),
        ("listed.py", "bin/train.py", "installed module listed"),
        ("lib/__init__.py", "train.py", "import renamed from your live files"),
        ("mine/data/__init__.py", "train.py", "mine/data/ is left out"),
    ],
)
async def test_what_a_flat_project_is_warned_of(tree, site, file, script, warning):
    project = tree("mine/__init__.py", file, script, {".gitignore": "data"})
    other = tree("listed.py", "tests/__init__.py", root="other")
    mapping = {"mine": f"{project}/mine", "mapped": "/elsewhere/mapped"}
    mapping |= {"renamed": f"{project}/lib"} if file.startswith("lib") else {}
    (site / "all.pth").write_text(f"import _finder\n{other}")
    (site / "_finder.py").write_text(f"MAPPING = {mapping}")
    async with Runner() as runner:
        plan = await runner.dryrun(running(script), workspace=project)
    assert [warning in text for text in plan.warnings] == ([True] if warning else [])


async def test_a_rerun_of_the_current_code_looks_again(tree, site):
    project = tree({"src/mine.py": ""})
    (site / "datasets.py").write_text("V = 0")
    (site / "mine.pth").write_text(f"{project}/src")
    app = running("-c", "import datasets; exit(datasets.V)")
    async with Runner() as runner:
        first = await runner.wait(await runner.submit(app, workspace=project))
        tree({"src/datasets.py": "V = 10"})
        with pytest.warns(PlanWarning, match="installed module datasets"):
            handle = await runner.rerun(first.handle, current_code=True)
        (await runner.wait(handle)).raise_for_status()


async def test_the_roles_own_pythonpath_leads_to_the_snapshot(tree, site):
    project = tree({"src/mine.py": "V = 0"})
    app = running("-c", "import mine; exit(mine.V)", env={"PYTHONPATH": f"{project}/src/"})
    await run_after_an_edit(app, project, project / "src/mine.py")


async def test_a_copy_never_hides_a_library(tree, site):
    project = tree({"src/mine.py": "V = 0", "src/datasets/__init__.py": "V = 10"})
    (site / "datasets.py").write_text("V = 0")
    (site / "mine.pth").write_text(f"{project}/src")
    app = running("-c", "import datasets, mine; exit(datasets.V + mine.V)")
    async with Runner() as runner:
        with pytest.warns(PlanWarning, match="live files.*installed module datasets"):
            handle = await runner.submit(app, workspace=project)
        (await runner.wait(handle)).raise_for_status()


async def test_a_module_that_the_copy_lacks_is_named(tree, site):
    project = tree("src/mine/__init__.py", "src/mine/_version.py", {".gitignore": "_version.py"})
    (site / "mine.pth").write_text(f"{project}/src")
    async with Runner() as runner:
        (warning,) = (await runner.dryrun(running(), workspace=project)).warnings
        assert "add !/src/mine/_version.py to .asyncjobxignore" in warning
        tree({".asyncjobxignore": "!/src/mine/_version.py"})
        assert not (await runner.dryrun(running(), workspace=project)).warnings


async def test_folders_that_are_not_copied_change_nothing(tree, site, monkeypatch):
    project = tree("train.py", "build/mine.py", {".gitignore": "build"})
    (site / "others.pth").write_text(f"{project}/build\n{tree('x.py', root='other')}")
    monkeypatch.setenv("PYTHONPATH", ":src:/elsewhere")
    async with Runner() as runner:
        plan = await runner.dryrun(running(), workspace=project)
    assert "ASYNCJOBX_MODULE_FOLDERS" not in plan.app.roles[0].env


async def test_an_inherited_pythonpath_does_not_make_another_app(tree, monkeypatch):
    project, app = tree({"src/mine.py": ""}), AppDef("a", [Role("r", entrypoint="true")])
    async with Runner() as runner:
        monkeypatch.delenv("PYTHONPATH", raising=False)
        first = await runner.wait(await runner.submit(app, workspace=project, app_id="once"))
        monkeypatch.setenv("PYTHONPATH", f"{project}/src")
        again = await runner.wait(await runner.submit(app, workspace=project, app_id="once"))
    assert again.uid == first.uid


async def test_an_inherited_pythonpath_leads_to_the_snapshot(tree, monkeypatch):
    project = tree({"src/mine.py": "V = 0", "src/made.py": "V = 0", ".gitignore": "made.py"})
    monkeypatch.setenv("PYTHONPATH", f"{project}/src")
    code = "import sys, mine, made; sys.exit(mine.V + made.V)"
    app = AppDef("a", [Role("r", entrypoint=sys.executable, args=["-c", code])])
    async with Runner() as runner:
        pinned = await runner.build_workspace(app, workspace=project)
        first = await runner.wait(await runner.submit(app, workspace=project))
        (project / "src/mine.py").write_text("V = 10")
        for handle in (first.handle, await runner.submit(pinned), await runner.rerun(first.handle)):
            (await runner.wait(handle)).raise_for_status()
