"""The files of a workspace and their digest, for every builder. All of it blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import posixpath
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple

from asyncjobx.model.errors import WorkspaceError
from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.kit.git_index import GitIndex
from asyncjobx.plugins.kit.ignore import BYTECODE, IgnoreRules, ProjectRules

_CHUNK = 1 << 20
_SECOND = 10**9


@dataclass(slots=True)
class WorkspaceFile:
    """`path` is relative to the workspace's root; `mode` holds permission bits only."""

    path: str
    kind: Literal["file", "link", "folder"]
    mode: int
    size: int = 0
    target: str = ""
    """Where a link points."""
    source: str = ""
    sha256: str | None = None
    """Of a file's content, once `digest_files` has read it."""
    _filesystem: Any = field(default=None, repr=False)
    _stamp: object = field(default=None, repr=False)  # changes with the content; None if unsure

    def open(self) -> IO[bytes]:
        """The file as it is now. `chunks` also checks that it is as it was."""
        with _reading(self.source):
            opener: Callable[..., IO[bytes]] = getattr(self._filesystem, "open", open)
            return opener(self.source, "rb")

    def chunks(self) -> Iterator[bytes]:
        """The content. Raises `WorkspaceError` if it is not what was listed and digested."""
        content, size = hashlib.sha256(), 0
        with self.open() as file, _reading(self.source):
            while (chunk := file.read(_CHUNK)) and (size := size + len(chunk)) <= self.size:
                content.update(chunk)
                yield chunk
        if size != self.size or self.sha256 not in (None, content.hexdigest()):
            raise WorkspaceError(
                f"{self.source} changed while the workspace was being made; submit again, "
                "or leave it out with an ignore file"
            )
        self.sha256 = content.hexdigest()


class LeftOut(NamedTuple):
    """A file that a rule keeps out of a workspace, or a folder, except for its tracked files."""

    path: str
    """Where it would have been in the workspace. A folder's ends in a slash."""
    source: str
    rule: str


class Listing(list[WorkspaceFile]):
    """The files of a workspace, and what a user should be told about the choice."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: list[LeftOut] = []
        self.warnings: list[str] = []


def list_workspace(
    workspace: Workspace,
    *,
    home: str | os.PathLike[str] | None = None,
    rules: Callable[[Callable[[str], str | None]], IgnoreRules] = IgnoreRules,
) -> Listing:
    """List the files of all of a workspace's projects. It blocks.

    The usual ignore files and defaults always apply. `.git`, sockets, pipes and devices are never
    listed.

    Args:
        home: `WorkspaceContext.home`, which is never listed either.
        rules: A subclass of `IgnoreRules`, to leave out more.

    Returns:
        A list of `WorkspaceFile`, with the attributes `left_out` and `warnings` for the plan. Each
            folder comes before what is in it and nothing lies below a link, so the list is safe to
            write out in order.

    Raises:
        WorkspaceError: A source or an ignore file cannot be read.
    """
    listing = Listing()
    merged: dict[str, WorkspaceFile] = {}
    for source, place in workspace.projects.items():
        folder = "/".join(name for name in place.split("/") if name not in ("", "."))
        with _reading(source):
            project = _project(source, home)
            root = project.root()
            if root.kind == "folder":
                if folder:
                    _add(merged, dataclasses.replace(root, path=folder))
                for file, rule in _walk(project, rules, root, listing.warnings):
                    path = posixpath.join(folder, file.path)
                    if rule:
                        path += "/" if file.kind == "folder" else ""
                        listing.left_out.append(LeftOut(path, file.source, rule))
                    else:
                        _add(merged, dataclasses.replace(file, path=path))
                continue
        if not folder or place.endswith("/") or _is_folder(merged, folder):
            folder = posixpath.join(folder, posixpath.basename(source))
        _add(merged, dataclasses.replace(root, path=folder))
    listing += _in_order(merged.values())
    listing.left_out = sorted(x for x in listing.left_out if x.path not in merged)
    _point_links_at_copies(listing)
    return listing


def list_folder(folder: str | os.PathLike[str]) -> list[WorkspaceFile]:
    """Everything in a local folder, whatever its ignore files say. Raises `WorkspaceError`."""
    with _reading(os.fspath(folder)):
        project = _LocalProject(os.fspath(folder), None)
        files = list(project.children(project.root()))
        for file in files:  # the list grows as the loop goes
            if file.kind == "folder":
                files.extend(project.children(file))
    return _in_order(files)


def left_out_of(source: str, tracked: Iterable[str]) -> list[LeftOut]:
    """Apply the ignore rules to a repository's files, for a builder that does not read the folder.

    Args:
        source: The local folder that has the ignore files.
        tracked: The files' paths, relative to `source`.

    Returns:
        What the rules leave out. A folder stands for all the files in it.

    Raises:
        WorkspaceError: The folder or an ignore file cannot be read.
    """
    left_out = {}
    with _reading(source):
        project = _LocalProject(source, None)
        root, rules = project.root().source, ProjectRules(project.read, lambda path: True)
        excluding = functools.cache(rules.excluding)
        for path in tracked:
            for part in [*(path[: i + 1] for i, c in enumerate(path) if c == "/"), path]:
                if rule := excluding(part.rstrip("/"), part.endswith("/")):
                    left_out[part] = LeftOut(part, os.path.join(root, part.rstrip("/")), rule)
                    break
    return list(left_out.values())


def digest_files(files: Iterable[WorkspaceFile], cache: dict[str, Any] | None = None) -> str:
    """Hash the paths, modes and content of files, and set the `sha256` of each. It blocks.

    Args:
        files: From `list_workspace`, in its order.
        cache: A dict to keep between calls, so that unchanged files are not read again.

    Returns:
        32 hex digits, which depend on neither the files' location nor their times.

    Raises:
        WorkspaceError: A file cannot be read, or changed while it was being read.
    """
    cache = {} if cache is None else cache
    digest = hashlib.sha256(b"workspace 1\0")
    for file in files:
        if file.kind == "file":
            stamp, known = cache.get(file.source, (None, None))
            if stamp is not None and stamp == file._stamp:
                file.sha256 = known
            else:
                for _ in file.chunks():
                    pass
                cache[file.source] = (file._stamp, file.sha256)
        record = f"{file.path}\0{file.kind}\0{file.mode:o}\0{file.sha256 or file.target}\0"
        digest.update(record.encode(errors="surrogateescape"))
    return digest.hexdigest()[:32]


def _point_links_at_copies(listing: Listing) -> None:
    """Make an absolute link relative if all that it points to is sent too.

    Otherwise the job would read later edits through it, and on another machine it would dangle.
    """
    links = [file for file in listing if os.path.isabs(file.target)]
    if not links:
        return
    copies = {file.source: file for file in listing if file._filesystem is None}
    filled = {folder for file in listing if file.kind == "file" for folder in _above(file.path)}
    lacking = (entry.path for entry in listing.left_out if entry.rule != BYTECODE)
    whole = filled - {folder for path in lacking for folder in _above(path)}
    for link in links:
        copy = copies.get(os.path.realpath(link.target))
        if copy and (copy.kind == "file" or copy.path in whole):
            link.target = posixpath.relpath(f"/{copy.path}", posixpath.dirname(f"/{link.path}"))


def _above(path: str) -> Iterator[str]:
    return (path[:i] for i, character in enumerate(path) if character == "/")


def _in_order(files: Iterable[WorkspaceFile]) -> list[WorkspaceFile]:
    return sorted(files, key=lambda file: file.path.split("/"))


def _is_folder(merged: dict[str, WorkspaceFile], path: str) -> bool:
    return path in merged and merged[path].kind == "folder"


def _add(merged: dict[str, WorkspaceFile], file: WorkspaceFile) -> None:
    parent = posixpath.dirname(file.path)
    while parent and not _is_folder(merged, parent):
        merged[parent] = WorkspaceFile(parent, "folder", 0o755)
        parent = posixpath.dirname(parent)
    if file.kind != "folder" and _is_folder(merged, file.path):
        for path in [path for path in merged if path.startswith(f"{file.path}/")]:
            del merged[path]
    merged[file.path] = file


def _walk(
    project: _LocalProject | _RemoteProject,
    builder_rules: Callable[[Callable[[str], str | None]], IgnoreRules],
    root: WorkspaceFile,
    warnings: list[str],
) -> Iterator[tuple[WorkspaceFile, str | None]]:
    """Each file, with the rule that leaves it out if one does."""
    read = project.read
    if isinstance(project, _LocalProject):
        index = GitIndex(root.source, warnings)
        usual = ProjectRules(read, index.tracks, index.base, index.exclude_files())
    else:
        usual = ProjectRules(read, lambda path: False)
    extra, folders = builder_rules(read), [root]
    while folders:
        folder = folders.pop()
        if isinstance(project, _LocalProject) and (rule := usual.only_tracked.get(folder.path)):
            # Skip untracked files without a stat: this may be a huge data set with a `.gitkeep`.
            names = set(os.listdir(folder.source)) - {".git"}
            tracked = [name for name in names if index.tracks(f"{folder.path}/{name}")]
            children = project.children(folder, tracked)
            if len(tracked) < len(names):
                yield folder, rule
        else:
            children = project.children(folder)
        for file in children:
            path, is_folder = file.path, file.kind == "folder"
            if posixpath.basename(path) == ".git":
                continue
            if path in extra.required and not is_folder:
                yield file, None
            elif isinstance(project, _LocalProject) and file.source in project.own_output:
                yield file, "the default for the launcher's own output"
            elif rule := usual.excluding(path, is_folder):
                yield file, rule
            elif not extra.ignores(path, is_folder):
                yield file, None
                folders += [file] if is_folder else []
            elif is_folder and extra.enters(path):
                folders.append(file)
            else:
                yield file, extra.explain(path)


def _project(source: str, home: str | os.PathLike[str] | None) -> _LocalProject | _RemoteProject:
    path = source.removeprefix("file://")
    return _RemoteProject(source) if "://" in path else _LocalProject(path, home)


class _LocalProject:
    def __init__(self, path: str, home: str | os.PathLike[str] | None) -> None:
        self._path = os.path.realpath(os.path.expanduser(path))
        self._home = home and os.path.realpath(home)
        self._now = time.time_ns()
        self._streams = []
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                self._streams.append(os.fstat(descriptor))
        self.own_output: set[str] = set()
        """The files that this process prints to, such as nohup.out. They grow during a submit."""

    def root(self) -> WorkspaceFile:
        if root := self._describe("", self._path):
            return root
        raise OSError("it is neither a folder nor a file")

    def read(self, path: str) -> str | None:
        source = os.path.join(self._path, path)
        if not os.path.isfile(source):
            return None
        with open(source, "rb") as file:
            text = _rules_text(file.read(), source)
        return os.fsdecode(text.encode(errors="surrogateescape"))  # encoded like file names

    def children(
        self, folder: WorkspaceFile, names: list[str] | None = None
    ) -> Iterator[WorkspaceFile]:
        for name in os.listdir(folder.source) if names is None else names:
            source = os.path.join(folder.source, name)
            try:
                file = self._describe(posixpath.join(folder.path, name), source)
            except FileNotFoundError:
                continue  # an editor's scratch file, gone already
            if file and source != self._home:
                yield file

    def _describe(self, path: str, source: str) -> WorkspaceFile | None:
        info = os.lstat(source)
        mode = info.st_mode & 0o777
        if stat.S_ISDIR(info.st_mode):
            return WorkspaceFile(path, "folder", mode | 0o700, source=source)
        if stat.S_ISLNK(info.st_mode):
            return WorkspaceFile(path, "link", 0o777, target=os.readlink(source), source=source)
        if not stat.S_ISREG(info.st_mode):
            return None
        if any(os.path.samestat(info, stream) for stream in self._streams):
            self.own_output.add(source)
        # A second write within one tick of the file system's clock would leave the same times.
        tick = _SECOND // 10 if info.st_ctime_ns % _SECOND else 2 * _SECOND
        settled = self._now - info.st_ctime_ns > tick
        stamp = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns) if settled else None
        return WorkspaceFile(path, "file", mode, info.st_size, source=source, _stamp=stamp)


class _RemoteProject:
    def __init__(self, url: str) -> None:
        import fsspec

        self._filesystem, self._path = fsspec.core.url_to_fs(url)
        self._filesystem.invalidate_cache()  # fsspec shares instances, and they keep listings

    def root(self) -> WorkspaceFile:
        return self._describe("", self._filesystem.info(self._path))

    def read(self, path: str) -> str | None:
        source = posixpath.join(self._path, path)
        if not self._filesystem.isfile(source):
            return None
        return _rules_text(self._filesystem.cat_file(source), source)

    def children(self, folder: WorkspaceFile) -> Iterator[WorkspaceFile]:
        for info in self._filesystem.ls(folder.source, detail=True):
            source = info["name"].rstrip("/")
            name = posixpath.basename(source)
            # A bucket lists the folder's own marker too, and a key may be "." or "..".
            if source != folder.source.rstrip("/") and name not in ("", ".", ".."):
                yield self._describe(posixpath.join(folder.path, name), info)

    def _describe(self, path: str, info: dict[str, Any]) -> WorkspaceFile:
        source, mode = info["name"], info.get("mode")
        if info["type"] == "directory":
            return WorkspaceFile(path, "folder", 0o755, source=source)
        file = WorkspaceFile(path, "file", 0o644, info["size"], source=source)
        if isinstance(mode, int) and mode & 0o400:
            file.mode = mode & 0o777
        file._filesystem, file._stamp = self._filesystem, info.get("ETag") or info.get("etag")
        return file


def _rules_text(data: bytes, source: str) -> str:
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # what PowerShell's `>` writes
    text = (
        data.decode("utf-16", "replace") if utf16 else data.decode("utf-8-sig", "surrogateescape")
    )
    # Read as one line, as git does, such a file would exclude none of the files that it names.
    if source.endswith("ignore") and "\n" not in text and re.search(r"\r[^\r\]]", text):
        raise WorkspaceError(
            f"{source} has only carriage returns between its rules, and those end no line; "
            "save it with LF or CRLF line ends"
        )
    return text


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except WorkspaceError:
        raise
    except Exception as error:  # each fsspec backend has errors of its own
        name = getattr(error, "filename", None) or source
        missing = "it does not exist" if isinstance(error, FileNotFoundError) else error
        cause = getattr(error, "strerror", None) or missing
        raise WorkspaceError(f"cannot read {name} for the workspace: {cause}") from error
