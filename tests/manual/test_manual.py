"""The manual's examples run, its commands parse, its links lead somewhere and its tables are true.

A block that cannot run here follows a line `<!-- not run: WHY -->`, and is only parsed. A shell
block runs if it follows `<!-- run -->`. Nothing on a remote scheduler's page runs.
"""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from asyncjobx.cli import plugin
from asyncjobx.cli.dispatch import parser_for
from asyncjobx.config.policy import PluginPolicy
from asyncjobx.config.settings import Config
from asyncjobx.plugins.loading.registry import Registry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUN_PYTHON = """
import ast, asyncio, sys
source = sys.stdin.read()
result = eval(compile(source, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
result and asyncio.run(result)
"""
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text())
    return [(note, code) for note, language, code in found if language in languages]


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") or any(n == "run" for n, _ in blocks(p, "sh"))],
    ids=lambda page: page.stem,
)
def test_examples_run(page, tmp_path):
    remote = page.parent.name == "schedulers" and page.stem != "local"
    for script in ("train.py", "eval.py"):
        (tmp_path / script).write_text("print('step 1')")
    for note, language, code in BLOCK.findall(page.read_text()):
        if name := re.match(r"# (\w+\.\w+)\n", code):  # a file that later blocks use
            (tmp_path / name[1]).write_text(code)
        if language == "python" and (remote or note.startswith("not run: ")):
            compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif language == "python" or (note == "run" and not remote):
            command = [sys.executable, "-c", RUN_PYTHON] if language == "python" else ["sh", "-e"]
            done = subprocess.run(command, input=code, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


@each_page
def test_commands_and_configuration_parse(page, tmp_path):
    registry = Registry(PluginPolicy(), [plugin])
    for _, code in blocks(page, "sh", "console"):
        for line in re.findall(
            r"^(?:\$ )?asyncjobx (\w.*)", code.replace("\\\n", " "), re.MULTILINE
        ):
            name, *words = shlex.split(re.split(r" [|>&] ", line)[0], comments=True)
            if "--help" not in words:
                parser_for(registry.find("commands", name))[1].parse_args(words)
    for _, code in blocks(page, "toml"):
        if not re.search(r"^\[(project|build-system)", code, re.MULTILINE):
            (tmp_path / "asyncjobx.toml").write_text(code)
            Config.load(tmp_path / "asyncjobx.toml", home=None)


@each_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_no_install_command_asks_an_index_for_our_names():
    for page in [*PAGES, *ROOT.glob("plugins/*/README.md")]:
        for arguments in re.findall(r"pip install ([^`\n#]*(?:#subdir[^`\n]*)?)", page.read_text()):
            assert not re.search(r"(^|[ \"'])asyncjobx[\w\[\],-]*(?! @)([ \"']|$)", arguments), page
            if "plugins/" in arguments:  # alone, a plugin would fetch a stranger's `asyncjobx`
                assert re.search(r"(^| )\.( |$)|asyncjobx @|--no-deps", arguments), page


def test_option_tables_and_the_public_api_match_the_code():
    """After a deliberate change, run scripts/docs. A released line may only gain optional parts."""
    command = [sys.executable, ROOT / "scripts/docs", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
