"""Asks git which files of a folder it tracks. All of it blocks."""

from __future__ import annotations

import contextlib
import os
import posixpath
import subprocess
from pathlib import Path

# A repository's own configuration could name programs in two ways: a file system monitor, and the
# transport over which a partial clone fetches what it lacks. Both are turned off.
_GIT = ["git", "-c", "core.fsmonitor="]
_NO_FETCH = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
# Inside a git hook these are set, and name the hook's repository.
_OTHER_REPOSITORY = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
_TIMEOUT = 120


class GitIndex:
    """The tracked paths below `root`. Git runs only once it is needed, and once per repository."""

    def __init__(self, root: str, warnings: list[str]) -> None:
        self._root = Path(root)
        self._warnings = warnings
        self._tracked: dict[str, set[str]] = {}
        top = next(filter(_is_repository, [self._root, *self._root.parents]), None)
        self.base = self._root.relative_to(top).parts if top else ()
        """The folders that lead from the top of the repository down to `root`."""
        self._top = top
        if top is None:
            self._tracked[""] = set()

    def tracks(self, path: str) -> bool:
        """Whether `path` is tracked, or is a folder that holds something tracked."""
        return path in self._tracked_in(posixpath.dirname(path))

    def exclude_files(self) -> list[str]:
        """The repository's ignore files that are not in its tree, the stronger first."""
        if self._top is None:
            return []
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        questions = {
            ".git/info/exclude": "rev-parse --git-path info/exclude",
            f"{config}/git/ignore": "config --path core.excludesFile",
        }
        paths = []
        for usual, question in questions.items():
            answer = ""
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                answer = os.fsdecode(_git(self._top, question).stdout).removesuffix("\n")
            paths.append(str(self._top / (answer or usual)))
        return paths

    def _tracked_in(self, folder: str) -> set[str]:
        """The tracked paths of the nearest repository, which may be a submodule."""
        if folder not in self._tracked:
            if folder and not _is_repository(self._root / folder):
                self._tracked[folder] = self._tracked_in(posixpath.dirname(folder))
            else:
                self._tracked[folder] = tracked = set()
                for name in self._ask(self._root / folder):
                    path = posixpath.join(folder, name)
                    while path and path not in tracked:
                        tracked.add(path)
                        path = posixpath.dirname(path)
        return self._tracked[folder]

    def _ask(self, folder: Path) -> list[str]:
        try:
            done = _git(folder, "ls-files -z --cached")
        except FileNotFoundError:
            problem = "git is not installed"
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return os.fsdecode(done.stdout).split("\0")[:-1]
            problem = os.fsdecode(done.stderr).partition("\n")[0]
        self._warnings.append(
            f"cannot tell which files git tracks in {folder}, so all that .gitignore matches is "
            f"left out: {problem}"
        )
        return []


def _git(folder: Path, question: str) -> subprocess.CompletedProcess[bytes]:
    env = {k: v for k, v in os.environ.items() if k not in _OTHER_REPOSITORY} | _NO_FETCH
    command = [*_GIT, *question.split()]
    return subprocess.run(
        command, cwd=folder, env=env, input=b"", capture_output=True, timeout=_TIMEOUT
    )


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")  # a file, in a worktree or a submodule
