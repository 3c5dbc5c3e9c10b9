"""MkDocs hooks that add the README, the changelog and a page for each public module."""

import importlib
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
FROM_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"\[([^\[\]]*)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)")


def on_files(files, config):
    pages = {page: (ROOT / name).read_text("utf-8") for name, page in FROM_THE_ROOT.items()}
    documented = {}
    for module in re.findall(r"reference/([\w.]+)\.md", str(config.nav)):
        pages[f"reference/{module}.md"] = reference_page(module, documented)
    for page, content in pages.items():
        files.append(File.generated(config, page, content=content))
    return files


def reference_page(name, documented):
    """Each public name, under the first module that exports it."""
    module = importlib.import_module(name)
    parts, repeated = [f"# {name}", module.__doc__], []
    for export in sorted(module.__all__, key=str.lower):
        path = f"{name}.{export}"
        if (first := documented.setdefault((export, id(getattr(module, export))), path)) == path:
            parts.append(f"::: {path}")
        else:
            repeated.append(f"[`{export}`][{first}]")
    if repeated:
        parts.insert(2, f"It also exports {', '.join(repeated)}.")
    return "\n\n".join(parts)


def on_page_markdown(markdown, page, **_):
    """Links are written for a clone. One to a file that the site lacks becomes that file's path."""
    uri = page.file.src_uri
    folder = ROOT if uri in FROM_THE_ROOT.values() else (ROOT / "docs" / uri).parent

    def for_the_site(link):
        text, target, anchor = link.groups("")
        path = (folder / target).resolve(strict=True).relative_to(ROOT).as_posix()
        if not (path.startswith("docs/") or path in FROM_THE_ROOT):
            return text if path in text else f"{text} (`{path}`)"
        inside = FROM_THE_ROOT.get(path, path.removeprefix("docs/"))
        return f"[{text}]({'../' * uri.count('/')}{inside}{anchor})"

    return LINK.sub(for_the_site, markdown)
