"""`.dockerignore`, as Docker reads it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from asyncjobx import WorkspaceError
from asyncjobx.plugins import IgnoreRules

DOCKERFILE = "Dockerfile.torchx"
_TOKEN = re.compile(r"\*\*+/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    negated: bool
    fixed_start: str
    rule: str


class DockerIgnoreRules(IgnoreRules):
    """Patterns start at the root and cover all that is below a match. The last match wins."""

    required = (DOCKERFILE,)

    def __init__(self, read: Callable[[str], str | None]) -> None:
        super().__init__(read)
        lines = (read(".dockerignore") or "").split("\n")
        self._patterns = [
            _pattern(line.strip(), f".dockerignore:{number}")
            for number, line in enumerate(lines, 1)
            if line.strip() and line[0] != "#"
        ]

    def ignores(self, path: str, is_folder: bool) -> bool:
        return bool(self.explain(path))

    def explain(self, path: str) -> str:
        matches = (p for p in reversed(self._patterns) if p.regex.fullmatch(path))
        return next(("" if p.negated else p.rule for p in matches), "")

    def enters(self, folder: str) -> bool:
        inside = f"{folder}/"
        return any(
            p.negated and (p.fixed_start.startswith(inside) or inside.startswith(p.fixed_start))
            for p in self._patterns
        )


def _pattern(line: str, place: str) -> _Pattern:
    glob = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    try:
        if line == "!":
            raise re.error("nothing follows the '!'")
        tokens = _TOKEN.findall(glob)
        regex = "".join(_regex(token, i == len(tokens)) for i, token in enumerate(tokens, 1))
        compiled = re.compile(f"{regex}(?:/.*)?", re.DOTALL)
    except re.error as error:
        raise WorkspaceError(f"{place}: {line!r} is no pattern: {error.msg}") from None
    fixed_start = re.split(r"[*?[\\]", glob)[0]
    return _Pattern(compiled, line.startswith("!"), fixed_start, f"the rule {line!r} at {place}")


def _regex(token: str, is_last: bool) -> str:
    if token.startswith("**"):
        return ".*" if is_last else "(?:.*/)?"
    if token in ("[", "\\"):
        raise re.error(f"its {token!r} is left open")
    if token.startswith("["):
        negation = "^" if token[1] == "^" else ""
        members = re.findall(r"\\?.", token[1 + len(negation) : -1], re.DOTALL)
        return f"[{negation}{''.join(m if m == '-' else re.escape(m[-1]) for m in members)}]"
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1])
