"""References to secret values. Only the reference is ever stored, shown or hashed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Secret:
    """A value for `Role.env` that is read at submit, on the machine that submits."""

    source: Literal["from_env", "from_file"]
    name: str
    """The name of the variable, or the path of the file."""

    @classmethod
    def from_env(cls, name: str) -> Secret:
        """The submitter's environment variable of that name."""
        return cls("from_env", name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Secret:
        """The text of a UTF-8 file, without the spaces and line ends that close it."""
        return cls("from_file", os.fspath(path))

    def __repr__(self) -> str:
        return f"Secret.{self.source}({self.name!r})"
