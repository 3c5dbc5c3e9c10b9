"""What a dry run gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from asyncjobx.model.app import AppDef


@dataclass
class Plan:
    """A submit that has not happened yet. Edit `request`, then pass it to `Runner.schedule`.

    `app` is the app as the scheduler sees it, with the launcher's variables and the images that
    its workspaces will have. `cfg` holds every option's value, secrets masked. `files` lists
    what each role's workspace would hold, `sizes` is their total in bytes where known, and
    `left_out` maps each file or folder that stays behind to the rule that says so.
    """

    handle: str
    app: AppDef
    cfg: dict[str, Any]
    request: Any
    warnings: list[str] = field(default_factory=list)
    files: dict[str, list[str]] = field(default_factory=dict, repr=False)
    _launch: Any = field(default=None, repr=False, compare=False)
    sizes: dict[str, int | None] = field(default_factory=dict, repr=False)
    left_out: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
