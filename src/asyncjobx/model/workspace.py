"""The code that travels with a role."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from asyncjobx.model.errors import InvalidAppError

_MAPPING = re.compile(r"^\{|:(\s|$)")


@dataclass
class Workspace:
    """Maps each source, a path or an fsspec URL, to a folder of the job's workspace.

    `""` is the root, and later sources cover earlier ones. `digest` is set by
    `Runner.build_workspace`: such a workspace is built already, and is used as it is.
    """

    projects: dict[str, str]
    digest: str | None = None

    def __bool__(self) -> bool:
        return bool(self.projects)

    def __hash__(self) -> int:
        return hash((frozenset(self.projects.items()), self.digest))

    def __str__(self) -> str:
        """A form that `from_str` reads back."""
        if not self.projects:
            return ""
        if self.is_unmapped_single_project():
            [source] = self.projects
            if source == source.strip() and not _MAPPING.search(source):
                return source
        return json.dumps(self.projects, ensure_ascii=False)

    def is_unmapped_single_project(self) -> bool:
        """Whether it has one source, which goes to its root."""
        return list(self.projects.values()) == [""]

    @property
    def directory(self) -> str | None:
        """The local folder that holds the built snapshot; None if it went into the image."""
        return next(iter(self.projects), None) if self.digest else None

    @staticmethod
    def from_str(text: str | None) -> Workspace:
        """Read one source, or a YAML mapping of sources to folders: `{src: "", lib: vendor}`.

        Raises:
            InvalidAppError: The text looks like a mapping, but is not one of that shape.
        """
        text = (text or "").strip()
        if not _MAPPING.search(text):
            return Workspace({text: ""} if text else {})
        import yaml

        try:
            projects = yaml.load(text, yaml.BaseLoader)  # scalars stay text: `2024` is a folder
        except (yaml.YAMLError, RecursionError) as error:
            raise InvalidAppError("workspace", f"cannot read {text!r}: {error}") from None
        if not isinstance(projects, dict) or not all(isinstance(v, str) for v in projects.values()):
            raise InvalidAppError("workspace", f"expected `source: folder` pairs, not {text!r}")
        return Workspace({k: "" if v in ("null", "~") else v for k, v in projects.items()})
