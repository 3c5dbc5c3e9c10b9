import os
import shutil
import subprocess
import sys

import fsspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asyncjobx import Workspace, WorkspaceError
from asyncjobx.plugins import IgnoreRules, digest_files, list_workspace


def listed(projects, **arguments):
    projects = projects if isinstance(projects, dict) else {projects: ""}
    return list_workspace(Workspace({str(k): v for k, v in projects.items()}), **arguments)


def paths(projects, **arguments):
    files = listed(projects, **arguments)
    return {f.path for f in files if f.kind != "folder" and not f.path.endswith("ignore")}


FILES = {"a.csv", "keep.csv", "data/x/y.bin", "src/a.py", "src/m/b.csv", "src/m/data"}


@pytest.mark.parametrize("name", [".asyncjobxignore", ".torchxignore"])
@pytest.mark.parametrize(
    ("rules", "left_out"),
    [
        ("data/", {"data/x/y.bin"}),
        ("*\n!src", {"a.csv", "keep.csv", "data/x/y.bin"}),
        ("*\n!src/\n*.csv", {"a.csv", "keep.csv", "data/x/y.bin", "src/m/b.csv"}),
        ("*.csv\n!keep.csv", {"a.csv", "src/m/b.csv"}),
        ("!keep.csv\n*.csv", {"a.csv", "keep.csv", "src/m/b.csv"}),
        ("\ufeff/a.csv  \r\n# keep.csv\r\n\r\n", {"a.csv"}),
    ],
)
def test_the_last_match_wins(tree, name, rules, left_out):
    assert paths(tree(*FILES, {name: rules})) == FILES - left_out


def test_rules_match_the_same_bytes_in_any_locale(tree):
    project = tree("café.txt", "kept", {".gitignore": "café.txt"})
    source = """if True:
        import asyncjobx, asyncjobx.plugins, sys
        assert sys.getfilesystemencoding() == "ascii"
        files = asyncjobx.plugins.list_workspace(asyncjobx.Workspace({".": ""}))
        print(sorted(file.path for file in files if file.kind == "file"))
    """
    variables = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    said = subprocess.check_output([sys.executable, "-c", source], cwd=project, env=variables)
    assert said == b"['.gitignore', 'kept']\n"


def test_only_in_torchxs_file_does_a_star_cross_slashes(tree):
    assert paths(tree(*FILES, {".asyncjobxignore": "src/*.csv"})) == FILES
    assert paths(tree({".torchxignore": "src/*.csv # why"})) == FILES - {"src/m/b.csv"}


def test_our_file_brings_back_what_git_ignores_and_no_more(tree):
    git = {".gitignore": "data/\n*.csv", "src/m/.gitignore": "data"}
    project = tree(*FILES, git, {".asyncjobxignore": "*\n!src\n!/data"})
    assert paths(project) == {"src/a.py", "data/x/y.bin"}


_NAMES = ["a/a/a", "a/a/b.c", "a/b/a/c", "a/c", "b/a", "b/b.c/a", "c", "#", "!", "*", "d e", "d "]
_GLOBS = ["a", "b", "c", "*", "**", "*.c", "?", "[ab]", "[^a]", "[!b]", r"\#", r"\*", r"d\ ", "d*"]
_line = st.builds(
    lambda head, parts, tail: head + "/".join(parts) + tail,
    st.sampled_from(["", "", "/", "!", "!/"]),
    st.lists(st.sampled_from(_GLOBS), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", " "]),
)
_rules = st.lists(_line, max_size=4).map("\n".join)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@settings(max_examples=settings().max_examples // 2)
@given(top=_rules, nested=_rules)
@example(top="*\n!a", nested="")
@example(top="a/**\n!a/c", nested="!b")
def test_gitignore_files_mean_what_they_mean_to_git(tree, top, nested):
    project = tree(*_NAMES, {".gitignore": top, "a/.gitignore": nested})
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    if not (project / ".git").exists():
        subprocess.run(["git", "init", "-q", project], check=True, env=env)
    command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    kept = subprocess.check_output(command, cwd=project, env=env, text=True).split("\0")
    assert paths(project) == set(kept) & set(_NAMES)


def test_git_the_home_and_pipes_are_out_whatever_the_rules(tree):
    project = tree("a", ".git/HEAD", "sub/.git", "state/FORMAT", {".asyncjobxignore": "!.git"})
    os.mkfifo(project / "pipe")
    alias = tree({"home": f"-> {project}/state"}, root="other") / "home"
    assert paths(project, home=alias) == {"a"}


def test_a_builder_may_bring_its_own_rules(tree):
    class Only(IgnoreRules):
        def ignores(self, path, is_folder):
            return path != self.read("wanted")

        def enters(self, folder):
            return True

    project = tree(*FILES, {"wanted": "src/m/b.csv"})
    assert [file.path for file in listed(project, rules=Only)] == ["src", "src/m", "src/m/b.csv"]
    assert listed(tree({".gitignore": "*.csv"}), rules=Only) == []  # the usual ones still apply


def test_later_projects_cover_earlier_ones(tree, tmp_path):
    one = tree("same", "only", "was_folder/x", "was_file", {"out": f"-> {tmp_path}"}, root="one")
    two = tree({"same": "two"}, "was_folder", "was_file/y", root="two")
    three = tree("z", "n", "m", "k", root="three")
    singles = {three / "z": "", three / "n": "named.txt", three / "m": "./a//b/"}
    files = listed(
        {one: "", two: ".", **singles, three / "k": "was_file", two / "was_file": "out/in"}
    )
    assert {f.path: b"".join(f.chunks()) for f in files if f.kind != "folder"} == {
        "same": b"two",
        "only": b"only",
        "was_folder": b"was_folder",
        "was_file/y": b"was_file/y",
        "was_file/k": b"k",
        "z": b"z",
        "named.txt": b"n",
        "a/b/m": b"m",
        "out/in/y": b"was_file/y",
    }


def test_the_digest_is_of_content_wherever_it_lies(tree, tmp_path):
    content = {"a": "1", "d/b": "2", ".gitignore": "*.log"}
    one, two = tree(content, root="one"), tree(content, "x.log", root="two")
    for path in [*one.rglob("*"), *two.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    os.utime(two / "a", (0, 0))
    url = f"memory://{tmp_path.name}/"
    fsspec.filesystem("memory").pipe({url + k: v.encode() for k, v in content.items()})
    seen = {digest_files(listed(source)) for source in (one, two, url, f"file://{one}")}
    assert len(seen) == 1
    for change in [
        lambda: (one / "a").write_text("3"),
        lambda: (one / "a").chmod(0o755),
        lambda: (one / "a").rename(one / "c"),
        lambda: (one / "empty").mkdir(),
        lambda: (one / "link").symlink_to("c"),
        lambda: ((one / "link").unlink(), (one / "link").symlink_to("d")),
    ]:
        change()
        digest = digest_files(listed(one))
        assert digest not in seen
        seen.add(digest)


@pytest.mark.parametrize("source", ["/nonexistent/code", "memory://absent", "nothing://a"])
def test_a_source_that_cannot_be_read(source):
    with pytest.raises(WorkspaceError, match=f"cannot read {source}"):
        listed(source)


def test_an_absolute_link_to_what_is_sent_points_at_the_copy(tree, tmp_path):
    root = tmp_path / "project"
    targets = {"conf/now": "conf/a.yaml", "lib": "pkg", "set": "data", "key": ".env", "out": "new"}
    links = {name: f"-> {root}/{target}" for name, target in targets.items()}
    files = ["conf/a.yaml", "pkg/a.py", "pkg/__pycache__/a.pyc", "data/a", "data/b.bin", ".env"]
    tree(*files, {".gitignore": "*.bin"}, links)
    (root / "new").mkdir()
    assert {file.path: file.target for file in listed({root: "in"}) if file.kind == "link"} == {
        "in/conf/now": "a.yaml",
        "in/lib": "pkg",
        **{f"in/{name}": f"{root}/{targets[name]}" for name in ("set", "key", "out")},
    }
