"""Which files of a project stay out of its workspace."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

PULLED = "the default for pulled outputs"
ENV_FILE = "the default for .env files"
VIRTUAL_ENVIRONMENT = "the default for virtual environments"
BYTECODE = "the default for __pycache__"

_Match = Callable[[str], object]
_GLOB_TOKEN = re.compile(r"\\(.)|\[[!^]?+\]?+[^\]]*\]", re.DOTALL)
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) ++$|(?<=\\ ) ++$")
_ENV_NAME = re.compile(r"\.env([._-].*|rc)?|.*\.env", re.DOTALL)


class _Pattern(NamedTuple):
    match: _Match
    line: str
    place: str

    @property
    def negated(self) -> bool:
        return self.line.startswith("!")

    @property
    def is_wildcard(self) -> bool:
        """Whether it matches any name, as `!*/` and `!src/**` do."""
        return not posixpath.basename(self.line.rstrip("/")).strip("!*?")

    def __str__(self) -> str:
        return f"the rule {self.line!r} at {self.place}"


class IgnoreRules:
    """A builder's own rules for one project, which leave out more than the usual ones do.

    Paths are relative to the project's root, and a folder is asked about before what is in it.

    Args:
        read: Returns the text of a file of the project, or None if there is no such file.
    """

    required: ClassVar[Collection[str]] = ()
    """Files in the project's root that the builder needs, and no rule leaves out."""

    def __init__(self, read: Callable[[str], str | None]) -> None:
        self.read = read

    def ignores(self, path: str, is_folder: bool) -> bool:
        """Whether to leave this path out."""
        return False

    def enters(self, folder: str) -> bool:
        """Whether an ignored folder may still hold something that is not ignored."""
        return False

    def explain(self, path: str) -> str:
        """Name the rule that ignores the path. Users read it after the words "left out by"."""
        return "the workspace builder's rules"


class ProjectRules:
    """The rules that every builder obeys. A folder is asked about before what is in it.

    `tracks` tells whether git tracks a path, and `base` is the project's place in its repository.
    `exclude_files` are git's weakest ignore files, whose patterns start at the repository's top.
    """

    def __init__(
        self,
        read: Callable[[str], str | None],
        tracks: Callable[[str], bool],
        base: Sequence[str] = (),
        exclude_files: Sequence[str] = (),
    ) -> None:
        self._read = read
        self._tracks = tracks
        self._own = [
            self._load(".asyncjobxignore", _git_pattern),
            self._load(".torchxignore", _torchx_pattern),
        ]
        self._outer = self._load_outer(base)
        for rules in (self._load(name, _git_pattern) for name in exclude_files):
            above = ("/".join(base[: depth + 1]) for depth in range(len(base)))
            found = (_last_match(rules, folder, True) for folder in above)
            if not any(pattern and not pattern.negated for pattern in found):  # as in `_load_outer`
                self._outer.append(([*base], rules))
        self._git: dict[str, list[_Pattern]] = {}
        self.only_tracked: dict[str, str] = {}
        """Folders that keep only their tracked files, with the rule that excludes the rest."""

    def excluding(self, path: str, is_folder: bool) -> str | None:
        """The rule that leaves `path` out, if one does."""
        parents = [path[:i] for i, character in enumerate(path) if character == "/"]
        own = _first(_last_match(patterns, path, is_folder, parents) for patterns in self._own)
        if own and not own.negated:
            return str(own)
        # A wildcard brings back what git ignores, but a secret or a huge folder has to be named.
        rule = None if own and not own.is_wildcard else self._default(path, is_folder)
        if own is None and rule is None:
            rule = self.only_tracked.get(posixpath.dirname(path))
            rule = rule or self._gitignored(path, is_folder, parents)
        if rule and self._tracks(path):
            if is_folder:
                self.only_tracked[path] = rule
            return None
        if is_folder and own and self._default(path, is_folder):
            self._git[f"{path}/"] = []  # a virtual environment's own .gitignore holds `*`
        return rule

    def _default(self, path: str, is_folder: bool) -> str | None:
        name = posixpath.basename(path)
        if not is_folder and name.startswith(".") and name.endswith(".pulled"):
            return PULLED
        if not is_folder:
            return ENV_FILE if _ENV_NAME.fullmatch(name) else None
        if name == "__pycache__":
            return BYTECODE
        manifest = self._read(posixpath.join(posixpath.dirname(path), f".{name}.pulled")) or ""
        if '"made": true' in manifest.partition("\n")[0]:  # else the folder is the user's own
            return PULLED
        marks = (self._read(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta/history"))
        return VIRTUAL_ENVIRONMENT if any(text is not None for text in marks) else None

    def _gitignored(self, path: str, is_folder: bool, parents: list[str]) -> str | None:
        def matches() -> Iterator[_Pattern | None]:
            for prefix in [*(f"{parent}/" for parent in reversed(parents)), ""]:
                if prefix not in self._git:
                    self._git[prefix] = self._load(f"{prefix}.gitignore", _git_pattern)
                yield _last_match(self._git[prefix], path[len(prefix) :], is_folder)
            for names, patterns in self._outer:
                yield _last_match(patterns, "/".join([*names, path]), is_folder)

        pattern = _first(matches())
        return str(pattern) if pattern and not pattern.negated else None

    def _load_outer(self, base: Sequence[str]) -> list[tuple[list[str], list[_Pattern]]]:
        """The repository's `.gitignore` files above the project, each with the way down from it."""
        outer: list[tuple[list[str], list[_Pattern]]] = []
        for depth, name in enumerate(base):
            nearest = self._load("../" * (len(base) - depth) + ".gitignore", _git_pattern)
            outer = [([name], nearest), *(([*names, name], rules) for names, rules in outer)]
            pattern = _first(_last_match(rules, "/".join(names), True) for names, rules in outer)
            if pattern and not pattern.negated:
                return []  # These rules ignore the project itself, so they are not meant for it.
        return outer

    def _load(self, name: str, parse: Callable[[str, str], _Pattern | None]) -> list[_Pattern]:
        lines = enumerate((self._read(name) or "").split("\n"), 1)
        patterns = (parse(line.removesuffix("\r"), f"{name}:{number}") for number, line in lines)
        return [pattern for pattern in patterns if pattern]


def _first(patterns: Iterable[_Pattern | None]) -> _Pattern | None:
    return next(filter(None, patterns), None)


def _last_match(
    patterns: list[_Pattern], path: str, is_folder: bool, parents: Sequence[str] = ()
) -> _Pattern | None:
    """None leaves the decision to the next file."""
    for pattern in reversed(patterns):
        if (is_folder or not pattern.line.endswith("/")) and pattern.match(path):
            return pattern
        # `*` then `!src` means all of src, where git would keep an empty folder.
        if parents and pattern.negated and any(map(pattern.match, parents)):
            break
    return None


def _torchx_pattern(line: str, place: str) -> _Pattern | None:
    """One glob for the whole path, so `*` crosses slashes; `#` starts a comment anywhere."""
    line = line.partition("#")[0].strip()
    glob = line.removeprefix("!").removeprefix("./").strip("/")
    return _Pattern(re.compile(fnmatch.translate(glob)).match, line, place) if glob else None


def _git_pattern(line: str, place: str) -> _Pattern | None:
    # Libraries for this syntax also match all that lies below a match, which would leave a
    # folder that another file brings back empty.
    line = _TRAILING_SPACES.sub("", line)
    glob = line.removeprefix("!").removesuffix("/")
    return _Pattern(_git_matcher(glob), line, place) if glob and line[0] != "#" else None


def _git_matcher(glob: str) -> _Match:
    if "/" not in glob:
        match_name = _name_matcher(glob)
        return lambda path: match_name(path.rpartition("/")[2])
    globs = glob.removeprefix("/").split("/")
    if globs[-1] == "**":
        globs.append("*")  # what is inside, but not the folder itself
    steps = [None if part == "**" else _name_matcher(part) for part in globs]

    def match(path: str) -> bool:
        names = path.split("/")
        reached: Sequence[int] = [0]
        for step in steps:
            if step is None:
                reached = range(reached[0], len(names) + 1)
            elif not (reached := [i + 1 for i in reached if i < len(names) and step(names[i])]):
                return False
        return len(names) in reached

    return match


def _name_matcher(glob: str) -> _Match:
    def for_fnmatch(token: re.Match[str]) -> str:
        if escaped := token[1]:
            return f"[{escaped}]" if escaped in "*?[" else escaped
        return f"[!{token[0][2:]}" if token[0].startswith("[^") else token[0]

    return re.compile(fnmatch.translate(_GLOB_TOKEN.sub(for_fnmatch, glob))).match
