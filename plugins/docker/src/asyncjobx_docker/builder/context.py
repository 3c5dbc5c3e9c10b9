"""What a build is made from: the workspace's files and a Dockerfile, as a tar stream."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asyncjobx.plugins import WorkspaceFile
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.images import REFERENCE
from asyncjobx_docker.builder.dockerignore import DOCKERFILE

_FROM_IMAGE = "ARG IMAGE\nFROM $IMAGE\n"
_FROM = re.compile(r"^[ \t]*FROM(?:[ \t]+--\S+)*[ \t]+(\S+)(?:[ \t]+AS[ \t]+(\S+))?", re.I | re.M)
_ARG = re.compile(r"""^[ \t]*ARG[ \t]+(\w+)=["']?([^\s"']*)""", re.I | re.M)
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}
# The daemon tells a changed file by its size and the second of its mtime, so it would miss an edit
# in the second of the build. With a fixed time, the base's old .pyc files could pass as new.
_BACKDATED = 10  # seconds


@dataclass(frozen=True)
class Placement:
    """How a workspace with no Dockerfile is copied into the role's image."""

    folder: str | None
    """None for the image's own working directory."""
    owner: str | None
    """None for root."""

    def dockerfile(self) -> str:
        """The files lie in a folder of their own, so that this is not copied with them."""
        copy = f"COPY --chown={self.owner}" if self.owner else "COPY"
        if self.folder in (None, "/"):
            return f"{_FROM_IMAGE}{copy} workspace/ ./\n"
        # COPY comes first, because a folder that WORKDIR creates belongs to root.
        return f"{_FROM_IMAGE}{copy} workspace/ {self.folder}/\nWORKDIR {self.folder}\n"

    def mode(self, file: WorkspaceFile) -> int:
        """A copied folder gives its mode to the image's, and `/tmp` must stay open to all."""
        is_tmp = (self.folder, file.path, file.kind) == ("/", "tmp", "folder")
        return 0o1777 if is_tmp else file.mode


@dataclass(frozen=True)
class BuildContext:
    files: Sequence[WorkspaceFile]
    arguments: dict[str, str]
    dockerfile: str | None
    """The text of the workspace's own, if it has one."""

    def bases(self) -> list[str]:
        """The images that the Dockerfile starts from, as far as a plain reading tells."""
        text = _FROM_IMAGE if self.dockerfile is None else self.dockerfile
        values = dict(reversed(_ARG.findall(text))) | self.arguments
        stages = _FROM.findall(text)
        names = {_VARIABLE.sub(lambda v: values.get(v[1] or v[2], "?"), n) for n, _ in stages}
        names -= {"scratch", *(alias.lower() for _, alias in stages)}
        return sorted(filter(REFERENCE.fullmatch, names))

    def tar(self, now: float, placement: Placement | None) -> Iterator[bytes]:
        """Reads the files. Raises `WorkspaceError` if one has changed since it was listed."""
        prefix, mtime = "", int(now) - _BACKDATED
        if placement:
            prefix = "workspace/"
            yield archive.entry(DOCKERFILE, placement.dockerfile().encode())
            yield archive.header(prefix, type=tarfile.DIRTYPE, mode=0o755, mtime=mtime)
        for file in self.files:
            if prefix + file.path == ".dockerignore":
                continue  # the daemon would apply it again, and to the other projects too
            mode = placement.mode(file) if placement else file.mode
            fields = {"type": _TYPES[file.kind], "mode": mode, "linkname": file.target}
            yield archive.header(prefix + file.path, size=file.size, mtime=mtime, **fields)
            if file.kind == "file":
                yield from file.chunks()
                yield archive.padding(file.size)
        yield archive.END
