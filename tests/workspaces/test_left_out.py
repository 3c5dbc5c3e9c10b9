"""What travels: tracked files, the safe defaults, and the scripts that a role runs."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from asyncjobx import AppDef, InvalidAppError, Role, Runner, Secret, Workspace, WorkspaceError
from asyncjobx.components import dist, utils
from asyncjobx.plugins import Provider, WorkspaceBuilder, WorkspacePlan, hookimpl, list_workspace
from asyncjobx.testing import FakeScheduler

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def git(folder, *arguments):
    settings = ["user.name=t", "user.email=t@example.com", "protocol.file.allow=always"]
    command = ["git", *(word for s in settings for word in ("-c", s)), *map(str, arguments)]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)


def commit(folder, *names):
    git(folder, "init")
    git(folder, "add", "-f", *names)
    git(folder, "commit", "-m", "x")
    return folder


def listed(folder):
    return list_workspace(Workspace({str(folder): ""}))


def paths(folder):
    return {f.path for f in listed(folder) if f.kind != "folder" and ".git" not in f.path} - {
        ".asyncjobxignore",
        ".torchxignore",
    }


@pytest.fixture
def repository(tree):
    project = tree(
        "pkg/data/__init__.py", "pkg/data/big", "pkg/key", "pkg/.env.example", "pkg/.env"
    )
    tree({".gitignore": "data/\nkey\n"})
    return commit(project, ".gitignore", "pkg/data/__init__.py", "pkg/.env.example")


@needs_git
def test_what_git_excludes_outside_the_tree_stays_behind(tree, tmp_path_factory, monkeypatch):
    project = commit(tree("pkg/a.py", "pkg/creds.json", "pkg/id.pem", "pkg/kept.pem"), "pkg/a.py")
    tree({".gitignore": "!kept.pem\n"})
    (project / ".git/info").mkdir(exist_ok=True)
    (project / ".git/info/exclude").write_text("/pkg/creds.json\n")
    folder = tmp_path_factory.mktemp("user")
    (folder / "ignore").write_text("*.pem\n")
    (folder / "config").write_text(f"[core]\nexcludesFile = {folder}/ignore\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(folder / "config"))
    assert paths(project) == {"pkg/a.py", "pkg/kept.pem"}
    assert paths(project / "pkg") == {"a.py", "kept.pem"}


TRACKED = {"pkg/data/__init__.py", "pkg/.env.example"}


@needs_git
@pytest.mark.parametrize("name", [".asyncjobxignore", ".torchxignore"])
def test_tracked_files_travel_unless_our_files_exclude_them(repository, name):
    assert paths(repository) == TRACKED
    assert {path: rule for path, _, rule in listed(repository).left_out} == {
        "pkg/.env": "the default for .env files",
        "pkg/data/": "the rule 'data/' at .gitignore:1",
        "pkg/key": "the rule 'key' at .gitignore:2",
    }
    (repository / name).write_text("pkg/data/\n")
    assert paths(repository) == {"pkg/.env.example"}


@needs_git
def test_a_subfolder_has_its_repositorys_index_and_rules(repository):
    assert paths(repository / "pkg") == {"data/__init__.py", ".env.example"}
    assert paths(repository / "pkg/data") == {"__init__.py", "big"}  # chosen, though ignored


@needs_git
def test_worktrees_and_submodules(repository, tree, tmp_path, monkeypatch):
    git(repository, "worktree", "add", tmp_path / "other")
    outer = commit(tree({".gitignore": "vendor/\n"}, "vendor/junk", root="outer"), ".gitignore")
    git(outer, "submodule", "add", "-f", repository, "vendor/lib")
    tree("vendor/lib/untracked", root="outer")
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "absent"))  # as inside a git hook
    assert paths(tmp_path / "other") == TRACKED
    assert paths(outer) == {f"vendor/lib/{path}" for path in TRACKED}


@needs_git
def test_a_repositorys_configuration_runs_no_program(repository, tmp_path):
    git(repository, "config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    assert paths(repository) == TRACKED
    assert not (tmp_path / "ran").exists()
    git(repository, "ls-files")
    assert (tmp_path / "ran").exists()


@needs_git
def test_without_an_answer_from_git_there_is_a_warning(repository, tree, monkeypatch):
    (repository / ".git/index").write_text("damaged")
    assert "cannot tell which files git tracks" in listed(repository).warnings[0]
    monkeypatch.setenv("PATH", "")
    assert paths(repository) == set()
    assert "git is not installed" in listed(repository).warnings[0]
    assert listed(tree(".env", root="plain")).warnings == []


PRIVATE = {".env", "a/.env.local", "a/prod.env", ".envrc", "a/__pycache__/m.pyc"}
PRIVATE |= {"tools/pyvenv.cfg", "tools/bin/python", "conda/conda-meta/history"}
PLAIN = {"env/grid.py", "venv/notes", "a/.environment.py", "a/env.py"}


@pytest.mark.parametrize(
    ("name", "rules", "back"),
    [
        ("unused", "", set()),
        (".asyncjobxignore", "!.env", {".env"}),
        (".asyncjobxignore", "!.env*", {".env", "a/.env.local", ".envrc"}),
        (".asyncjobxignore", "!tools", {"tools/pyvenv.cfg", "tools/bin/python"}),
        (".asyncjobxignore", "!*/\n!a/**\n!a", set()),
        (".gitignore", "!.env", set()),
    ],
)
def test_the_defaults_yield_only_to_a_rule_that_names_the_file(tree, name, rules, back):
    project = tree(*PRIVATE, *PLAIN, {"tools/.gitignore": "*", name: rules})
    assert paths(project) - {name} == PLAIN | back


@pytest.mark.parametrize("name", [".gitignore", ".asyncjobxignore", ".torchxignore"])
def test_a_bare_carriage_return_ends_no_line(tree, name):
    project = tree("Icon", "Icon\r", "a", "b", "c", {name: "Icon[\r]\r\na\rb\nc\n"})
    assert paths(project) == {"Icon", "a", "b"}
    with pytest.raises(WorkspaceError, match=f"{name} has only carriage returns"):
        listed(tree({name: "a\rb\r"}))


def command(text, *more):
    entrypoint, *args = text.split()
    return AppDef("a", [Role("r", entrypoint=entrypoint, args=[*args, *more])])


@pytest.fixture
async def dryrun(tree, tmp_path):
    project = tree("out/x.py", "out/pkg/__main__.py", "out/go.sh", "out/a.out", "main.py", "token")
    tree({".gitignore": "# results\nout/\n"})
    async with Runner({}, tmp_path / "home", [FakeScheduler(secrets=True)]) as runner:
        yield lambda app: runner.dryrun(app, "fake", workspace=project)


@pytest.mark.parametrize(
    "app",
    [
        command("out/a.out"),
        command("${img_root}/out/go.sh"),
        command("python3.12 -u -X dev ./out/x.py"),
        command("/usr/bin/python -um out.x"),
        command("python -m out.pkg"),
        command("python -m torch.distributed.run --nproc_per_node 2 out/x.py"),
        command("torchrun --nnodes 1 out/x.py"),
        command("uv run python out/x.py"),
        command("bash -eo pipefail out/go.sh"),
        command("bash -lc", "set -e\nA=1 exec python out/x.py > log"),
        utils.python(script="out/x.py"),
        utils.python(m="out.x"),
        utils.sh("python", "out/x.py"),
        utils.sh("python", "out/x.py", "${app_id}"),
        utils.sh("sh", "-c", "pip list && python -m out.x"),
        dist.ddp(script="out/x.py"),
        dist.ddp(m="out.x"),
    ],
)
async def test_a_script_that_is_left_out_is_refused(dryrun, app):
    with pytest.raises(WorkspaceError, match=r"runs out/.*'out/' at \.gitignore:2.*add !out to"):
        await dryrun(app)


@pytest.mark.parametrize(
    "app",
    [
        command("python out/only_in_the_image.py"),
        command("python main.py out/x.py"),
        command("python -m out"),
        command("python -c pass out/x.py"),
        command("echo out/x.py"),
        command("sh -c", "make && out/a.out"),
        command("sh -c", "cd /app && python out/x.py"),
        command("sh -c", "echo it's"),
        dist.ddp("--config", "out/x.py", script="main.py"),
    ],
)
async def test_other_commands_are_not(dryrun, app):
    assert (await dryrun(app)).left_out == {app.roles[0].name: {"out/": RULE}}


RULE = "the rule 'out/' at .gitignore:2"


async def test_a_secrets_file_may_not_travel(dryrun, tree, tmp_path):
    app = command("python main.py")
    app.roles[0].env["TOKEN"] = Secret.from_file(tree() / "token")
    with pytest.raises(InvalidAppError, match="token holds a secret"):
        await dryrun(app)
    async with Runner({}, tmp_path / "home", [FakeScheduler()]) as runner:
        with pytest.raises(InvalidAppError, match="token holds a secret"):
            await runner.build_workspace(app, "fake", workspace=tree())
    tree({".asyncjobxignore": "token"})
    assert "token" not in (await dryrun(app)).files["r"]


async def test_a_builder_of_the_first_contract_gets_the_checks(tree, tmp_path):
    class TakesSome(WorkspaceBuilder):
        async def plan(self, role):
            return WorkspacePlan(digest="d", directory=str(tmp_path), files=["a.py", ".env"])

        async def build(self, plan, progress):
            pass

    plugin = SimpleNamespace(asyncjobx_workspaces=hookimpl(lambda: [Provider("some", TakesSome)]))
    project = tree("a.py", "b.py", ".env", {".gitignore": "b.py"})
    async with Runner({}, tmp_path / "home", [FakeScheduler(), plugin]) as runner:
        arguments = {"scheduler": "fake", "cfg": {"workspace_type": "some"}, "workspace": project}
        plan = await runner.dryrun(command("python a.py"), **arguments)
        assert plan.warnings == ["the workspace builder takes .env, which should be left out"]
        with pytest.raises(WorkspaceError, match=r"\.gitignore:1"):
            await runner.dryrun(command("python b.py"), **arguments)
