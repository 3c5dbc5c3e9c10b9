"""The contract of a workspace builder, which makes a role's code reachable by its replicas."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from asyncjobx.model.app import Role
from asyncjobx.model.options import NoOptions

if TYPE_CHECKING:
    from asyncjobx.plugins.kit.files import LeftOut

OptionsT = TypeVar("OptionsT")

Progress = Callable[[str, int, int | None], None]
"""Takes what is being done, the units done and their total if known. Safe from any thread."""


@dataclass(frozen=True, kw_only=True)
class WorkspaceContext(Generic[OptionsT]):
    """What a workspace builder is made with."""

    options: OptionsT
    """Users give these among the scheduler's options."""
    remote: bool
    """Jobs run on other machines, so an image has to be pushed."""
    directory: Path | None
    """This builder's folder in the home. It may not exist; None without a home."""
    home: Path | None = None
    """The home itself, which is never part of a workspace."""


@dataclass(frozen=True, kw_only=True)
class WorkspacePlan:
    """What a build will make. It sets `image`, `directory` or both."""

    digest: str
    """Letters and digits that change with the content, and not with where or when it was read."""
    image: str | None = None
    """The role's image from now on."""
    directory: str | None = None
    """The local folder that will hold the snapshot."""
    files: Sequence[str] = ()
    """Paths inside the workspace, for a dry run to show."""
    warnings: Sequence[str] = ()
    ref: Any = None
    """For the builder's own use."""
    size: int | None = None
    """Of all files together, in bytes."""
    left_out: Sequence[LeftOut] | None = field(default=None, repr=False)
    """What the rules left out. If it is None, the Runner lists the local sources to find out."""


class WorkspaceBuilder(abc.ABC, Generic[OptionsT]):
    """Builds in two steps, so that a dry run shows the real request and changes nothing."""

    Options: ClassVar[type] = NoOptions

    def __init__(self, context: WorkspaceContext[OptionsT]) -> None:
        self.context = context

    @abc.abstractmethod
    async def plan(self, role: Role) -> WorkspacePlan:
        """Name the result of building `role.workspace` onto `role.image`.

        Reads the sources, off the event loop, but writes nothing and asks no backend.
        """

    @abc.abstractmethod
    async def build(self, plan: WorkspacePlan, progress: Progress) -> None:
        """Make the result, unless it is there already. Raises `WorkspaceError`.

        Other processes may build the same plan at once, and a half-made result is never used.
        """

    async def remove(self, plan: WorkspacePlan) -> None:
        """Remove the result, which no app of this home uses any more. By default it stays.

        Another process may have built it, so `plan` has only `digest`, `image` and `directory`,
        and the options have no secrets. No submit from this home uses it during the call, and it
        may be gone already. Keep what a job has written to, and what another home may use.
        """

    async def close(self) -> None:
        """Release connections."""
