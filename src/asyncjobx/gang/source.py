"""Tells which code a folder holds: its commit, and a digest that changes with every edit.

Code is what git tracks, but for the kinds of file that jobs write, and the files that a command
names, with the modules that its scripts import from the folder. So a job's outputs do not count.

All of it blocks. Run as `python source.py FOLDER DIGEST [FILE...]`, it prints the result as JSON,
and fails if DIGEST is not empty and the code has another.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

CHANGED = "its code has changed since the run that it repeats; --current-code runs today's code"
"""Why a rerun failed at its start."""
# The patterns are compiled on first use, as every supervisor imports this module.
_SUFFIXES = (".py", ".sh", ".R", ".jl", ".js", ".pl", ".rb", ".lua")
_WRITTEN = (
    r"(?i)\.(log|out|err|pyc|pt|pth|ckpt|safetensors|db)$"
    r"|(^|/)(metric|result|output|out|log)s?([-_.]?\d[^/]*)?\.(jsonl?|txt|csv|tsv)$"
)
_OUTPUT = (
    _WRITTEN + r"|\.(csv|tsv|jsonl|png|jpe?g|svg|gif|pdf|html|ipynb|npy|npz|pkl|h5|parquet)$"
    r"|(^|/)(readme|changelog)\.md$"
)
# What stands before a file in a command, such as `--out` or `--log-config`, tells its use.
_READS = r"(?i)(?<![a-z])(<|i|in|inputs?|from|load|conf|config|cfg|template|schema)(?![a-z])"
_WRITES = (
    r"(?i)>|^-o$|^(tee|touch)$|(^-|^(?=.*=$))(.*[^a-z])?"
    r"(out|output|save|write|dump|export|dest|dst|log|result|metric|report)s?"
    r"([-_.]?(file|path|to|name|json|csv))*=?$"
)
_TOKEN = r"""[<>]+|[^\s;&|()<>"'=,]+=?"""
_IMPORT = r"(?m)^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[\w., ]+)"
_CONFIG = r"""["']([\w./-]{1,200}\.(?:ya?ml|toml|ini|cfg|gin))["']"""
_INDEX_ENTRY = (
    r"(\d+) (\w+) \d\t([^\0]*)\0(?:  ctime: (\d+):\d+\n  mtime: (\d+):(\d+)\n"
    r".*\n.*\n  size: (\d+)\tflags: (\w+)\n)?"
)
# None of these reads the working tree, so git runs no filter that the repository has configured.
_QUESTIONS = (
    "ls-files -z --stage --debug",
    "rev-parse --verify --quiet HEAD",
    "diff-index -z --cached --name-only HEAD --",
)
_GIT_ENV = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none", "GIT_OPTIONAL_LOCKS": "0"}
_GIT_TIMEOUT = 30
_LINK_MODES = ("160000", "120000")
_SKIP_WORKTREE = 1 << 30
_MAX_BYTES = 16 << 20  # a larger file is known by its size and time
_MAX_NAMED_BYTES = 4 << 20  # a larger file that a command names is data
_MAX_NAMED = 256
_MAX_NEW = 4
_MAX_SCRIPTS = 2000
_SETTLED = 2.0  # seconds; until then a file may change again within one tick of its disk's clock


def repository_of(directory: str) -> str | None:
    """The top of the git checkout that holds the folder."""
    while not os.access(f"{directory}/.git", os.F_OK):
        directory, below = os.path.split(directory)
        if not below:
            return None
    return directory


def scripts_of(words: Sequence[str]) -> list[str]:
    """The paths that a command may run. Those that do not exist do no harm."""
    paths = [word for word in words if word.endswith(_SUFFIXES) and len(word) < 1024]
    if words and words[0].startswith(("./", "../", "${img_root}/")) and "python" not in words[0]:
        paths.append(words[0])
    if any(mark in (text := " ".join(words)) for mark in (".py", ".sh", "-m")):
        paths += _named_in(text)
    return sorted({path.replace("${img_root}/", "") for path in paths})


def files_of(words: Sequence[str]) -> list[str]:
    """A command's scripts, and its other words that may be files which it does not write."""
    named: dict[str, bool] = {}
    before = ""
    for word in words[1:]:
        tokens, flag = re.findall(_TOKEN, word[:8192]), before
        for token in tokens:
            if len(tokens) == 1 or "." in token or "/" in token:
                named[token] = named.get(token, True) and _is_read(token, before)
            before = token
        if len(tokens) > 1 and " " in word and len(word) < 256:  # it may be one name
            flag, _, value = word.partition("=") if word[0] == "-" else (flag, "", word)
            named[value] = _is_read(value, flag)
    paths = [path.replace("${img_root}/", "") for path, is_read in named.items() if is_read]
    return sorted({*scripts_of(words), *paths[:_MAX_NAMED]})


class Sources:
    """Git is asked again only after a commit, a checkout or the like, and a file after an edit."""

    def __init__(self) -> None:
        self._checkouts: dict[str, tuple[object, _Checkout | None]] = {}
        self._files: dict[str, tuple[object, str, list[str]]] = {}

    def read(
        self, folder: str, scripts: Iterable[str] = (), sent: Iterable[str] = ()
    ) -> dict[str, Any]:
        """`commit`, `dirty`, `directory` and `digest`, each None where it is not known.

        `sent` are the files of a workspace. An untracked program among them makes it dirty.
        """
        import hashlib

        directory = os.path.realpath(folder)
        blobs = self._reached(directory, scripts)  # first, as the job is reading them now
        top = repository_of(directory)
        checkout = self._checkout(top) if top else None
        commit = dirty = None
        if checkout:
            commit, dirty = checkout.commit, checkout.staged
            for path, (blob, stamp) in checkout.files.items():
                is_output = path in checkout.outputs
                if (found := blobs.get(path)) is None:
                    if dirty and is_output:
                        continue
                    is_clean = stamp is None or stamp == _stamp(path)
                    found = blob if is_clean else self._file(path)[0]
                if not is_output:
                    blobs[path] = found
                dirty = dirty or found != blob
            programs = {f"{directory}/{name}" for name in sent if name.endswith(_SUFFIXES)}
            dirty = dirty or any(
                path.startswith(f"{top}/") and not path.startswith(checkout.links) and _stamp(path)
                for path in (blobs.keys() | programs) - checkout.files.keys()
            )
        start = f"{top or directory}/"
        listing = [f"{path.removeprefix(start)}\0{blob}" for path, blob in blobs.items() if blob]
        digest = hashlib.sha256(os.fsencode("\0".join(sorted(listing)))).hexdigest()[:32]
        return {
            "commit": commit,
            "dirty": dirty if commit else None,
            "directory": folder,
            "digest": digest if listing else None,
        }

    def read_again(self, folder: str, files: Sequence[str], digest: str | None) -> dict[str, Any]:
        """As `read`, for a rerun of the code that had `digest`.

        If it has that digest without some named files, they were missing then: they are outputs.
        """
        import itertools

        found = self.read(folder, files)
        if not digest or found["digest"] == digest:
            return found
        stamps = {f: _stamp(os.path.join(folder, f)) for f in files if not f.endswith(_SUFFIXES)}
        newest = sorted((stamp[1], file) for file, stamp in stamps.items() if stamp)[-_MAX_NEW:]
        for count in range(1, len(newest) + 1):
            for outputs in itertools.combinations([file for _, file in newest], count):
                without = self.read(folder, [file for file in files if file not in outputs])
                if without["digest"] == digest:
                    return without
        return found

    def _checkout(self, top: str) -> _Checkout | None:
        git = f"{top}/.git"
        if os.path.isfile(git):  # in a worktree or a submodule
            git = os.path.join(top, os.fsdecode(_content(git)).removeprefix("gitdir:").strip())
        stamps = [_stamp(f"{git}/{name}") for name in ("index", "HEAD", "logs/HEAD")]
        if top not in self._checkouts or self._checkouts[top][0] != stamps:
            answers = _ask_git(top)
            checkout = _Checkout(top, stamps[0], *answers) if answers and answers[0] else None
            self._checkouts[top] = stamps, checkout
        return self._checkouts[top][1]

    def _reached(self, directory: str, scripts: Iterable[str]) -> dict[str, str]:
        """The git hash of each script, and of each file that the scripts import or name in turn."""
        paths = [os.path.normpath(os.path.join(directory, script)) for script in scripts]
        paths = [path for path in paths if path.endswith(_SUFFIXES) or _is_small(path)]
        programs = [path for path in paths if path.endswith(_SUFFIXES) or os.access(path, os.X_OK)]
        roots = sorted({directory, *map(os.path.dirname, programs)})
        blobs: dict[str, str] = {}
        seen, names = set(paths), set[str]()
        for path in paths:  # it grows
            if "/site-packages/" in path or len(blobs) == _MAX_SCRIPTS:
                continue
            blob, mentioned = self._file(path)
            if blob:
                blobs[path] = blob
            for name in [name for name in mentioned if name not in names]:
                names.add(name)
                found = {os.path.normpath(os.path.join(root, name)) for root in roots} - seen
                seen |= found
                paths += sorted(found)
        return blobs

    def _file(self, path: str) -> tuple[str, list[str]]:
        """The hash that git would give the file, empty if it is missing; and what it may run."""
        import hashlib

        if not (stamp := _stamp(path)):
            return "", []
        if (known := self._files.get(path)) and known[0] == stamp:
            return known[1:]
        if stamp[2] > _MAX_BYTES:
            return str(stamp[1:]), []
        data = _content(path)
        blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
        text, mentioned = data.decode("utf-8-sig", "replace"), []
        if path.endswith(".py"):
            mentioned = list(dict.fromkeys([*_imported_by(path, text), *_configs_in(text)]))
        elif path.endswith(".sh") or text.startswith("#!"):
            mentioned = _named_in(text)
        if time.time() - stamp[0] > _SETTLED:
            self._files[path] = stamp, blob, mentioned
        return blob, mentioned


class _Checkout:
    """What git says of a checkout. A file whose stamp is as in git's index has that blob."""

    def __init__(
        self, top: str, index: tuple[int, int, int] | None, entries: str, head: str, staged: str
    ) -> None:
        is_output = re.compile(_OUTPUT).search
        self.commit = head.strip() or None
        self.staged = bool(staged)
        self.files: dict[str, tuple[str, object]] = {}
        self.outputs: set[str] = set()
        """Files that can make the checkout dirty, but are code only if a command names them."""
        self.links: tuple[str, ...] = ()
        """Submodules and symbolic links, below which this repository tracks nothing."""
        for mode, blob, path, changed, seconds, nanos, size, flags in re.findall(
            _INDEX_ENTRY, entries
        ):
            modified = int(seconds or 0) * 10**9 + int(nanos or 0)
            stamp: object = (int(changed or 0), modified, int(size or 0))
            if mode in _LINK_MODES:
                self.links += (f"{top}/{path}/",)
            if mode in _LINK_MODES or int(flags or "0", 16) & _SKIP_WORKTREE:
                stamp = None  # it is no plain file here, so git's word counts
            elif not index or modified >= index[1]:
                stamp = "it may have been edited in the same tick"
            self.files[f"{top}/{path}"] = blob, stamp
            if is_output(path):
                self.outputs.add(f"{top}/{path}")


def _ask_git(top: str) -> list[str] | None:
    import subprocess

    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | _GIT_ENV
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    calls = []
    try:
        for question in _QUESTIONS:
            command = ["git", "-C", top, "-c", "core.fsmonitor=", *question.split()]
            calls.append(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, **pipes))
        return [os.fsdecode(call.communicate(timeout=_GIT_TIMEOUT)[0]) for call in calls]
    except (OSError, subprocess.TimeoutExpired):
        for call in calls:
            with call:
                call.kill()
        return None


def _is_read(word: str, before: str) -> bool:
    """Whether the word, if it is a file, is one that the command reads."""
    if len(word) > 1023 or re.search(r"^-|^/(proc|sys|dev)/|/bin/python|=$|^[^a-zA-Z]*$", word):
        return False
    if re.search(_WRITES, before):
        return False
    is_flag = before.startswith(("-", "<")) or before.endswith("=")
    return bool(is_flag and re.search(_READS, before)) or not re.search(_WRITTEN, word)


def _is_small(path: str) -> bool:
    stamp = _stamp(path)
    return bool(stamp and (stamp[2] <= _MAX_NAMED_BYTES or path.endswith(".ipynb")))


def _named_in(text: str) -> list[str]:
    """The scripts and the `-m` modules in a shell's text."""
    words = re.split(r"""[\s;&|()<>"'=]+""", text)
    modules = [word for flag, word in zip(words, words[1:], strict=False) if flag == "-m"]  # noqa: RUF007
    paths = [word for word in words if word.endswith(_SUFFIXES)]
    for module in modules:
        paths += [*_module_files(module), f"{module.replace('.', '/')}/__main__.py"]
    return paths


def _imported_by(path: str, text: str) -> Iterator[str]:
    for package, names in re.findall(_IMPORT, text):
        dots = len(package) - len(package.lstrip("."))
        start = os.path.join(os.path.dirname(path), *[".."] * (dots - 1)) if dots else ""
        for name in ["", *re.findall(r"(?:^\(?|,)\s*([\w.]+)", names)]:
            yield from (os.path.join(start, file) for file in _module_files(f"{package}.{name}"))


def _configs_in(text: str) -> Iterator[str]:
    """The configuration files that a script names, except in a line that seems to write one."""
    for found in re.finditer(_CONFIG, text):
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.end() + 40].partition("\n")[0]
        if not re.search(r"""["'][wax][bt+]*["']|save|dump|write""", line):
            yield found[1]


def _module_files(module: str) -> Iterator[str]:
    parts = [part for part in module.split(".") if part]
    for count in range(1, len(parts) + 1):
        path = "/".join(parts[:count])
        yield from (f"{path}.py", f"{path}/__init__.py")


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return (found.st_ctime_ns // 10**9, found.st_mtime_ns, found.st_size) if is_file else None


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


if __name__ == "__main__":
    result = Sources().read_again(sys.argv[1], sys.argv[3:], sys.argv[2])
    sys.stdout.write(json.dumps(result) + "\n")
    sys.exit(sys.argv[2] not in ("", result["digest"]))
