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

# The files lie in a folder of their own, so that this Dockerfile is not copied with them.
_PATCH = "ARG IMAGE\nFROM $IMAGE\nCOPY workspace/ ./\n"
_FROM = re.compile(r"^[ \t]*FROM(?:[ \t]+--\S+)*[ \t]+(\S+)(?:[ \t]+AS[ \t]+(\S+))?", re.I | re.M)
_ARG = re.compile(r"""^[ \t]*ARG[ \t]+(\w+)=["']?([^\s"']*)""", re.I | re.M)
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}
# The daemon tells a changed file by its size and the second of its mtime, so it would miss an edit
# in the second of the build. With a fixed time, the base's old .pyc files could pass as new.
_BACKDATED = 10  # seconds


@dataclass(frozen=True)
class BuildContext:
    files: Sequence[WorkspaceFile]
    arguments: dict[str, str]
    dockerfile: str | None
    """The text of the workspace's own, if it has one."""

    def bases(self) -> list[str]:
        """The images that the Dockerfile starts from, as far as a plain reading tells."""
        text = _PATCH if self.dockerfile is None else self.dockerfile
        values = dict(reversed(_ARG.findall(text))) | self.arguments
        stages = _FROM.findall(text)
        names = {_VARIABLE.sub(lambda v: values.get(v[1] or v[2], "?"), n) for n, _ in stages}
        names -= {"scratch", *(alias.lower() for _, alias in stages)}
        return sorted(filter(REFERENCE.fullmatch, names))

    def tar(self, now: float) -> Iterator[bytes]:
        """Reads the files. Raises `WorkspaceError` if one has changed since it was listed."""
        prefix, mtime = "", int(now) - _BACKDATED
        if self.dockerfile is None:
            prefix = "workspace/"
            yield archive.entry(DOCKERFILE, _PATCH.encode())
            yield archive.header(prefix, type=tarfile.DIRTYPE, mode=0o755, mtime=mtime)
        for file in self.files:
            if prefix + file.path == ".dockerignore":
                continue  # the daemon would apply it again, and to the other projects too
            fields = {"type": _TYPES[file.kind], "mode": file.mode, "linkname": file.target}
            yield archive.header(prefix + file.path, size=file.size, mtime=mtime, **fields)
            if file.kind == "file":
                yield from file.chunks()
                yield archive.padding(file.size)
        yield archive.END
