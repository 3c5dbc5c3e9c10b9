"""The four placeholders that a scheduler fills in. All other text, `$$` too, stays as it is."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from typing import Any

from asyncjobx.model.app import Role

MACRO = re.compile(r"\$\{(img_root|app_id|replica_id|rank0_env)\}")


class macros:
    """Placeholders for a role's `entrypoint`, `args`, `env` values and `metadata`.

    `rank0_env` becomes the *name* of the variable that holds rank 0's host.
    """

    img_root = "${img_root}"
    app_id = "${app_id}"
    replica_id = "${replica_id}"
    rank0_env = "${rank0_env}"

    @dataclass
    class Values:
        """What the macros stand for in one replica. A scheduler makes one for each.

        Attributes:
            img_root: The folder that holds the role's image or workspace.
            app_id: The app's id.
            replica_id: The replica's number in its role, as text.
            rank0_env: The name of the variable that holds rank 0's host; see `RANK0_ENV`.
        """

        img_root: str
        app_id: str
        replica_id: str
        rank0_env: str

        def substitute(self, text: str) -> str:
            """One pass: a value that itself looks like a macro is not filled in again."""
            return MACRO.sub(lambda macro: str(getattr(self, macro[1])), text)

        def apply(self, role: Role) -> Role:
            """A deep copy of `role` with the macros filled in."""
            role = copy.deepcopy(role)
            role.entrypoint = self._fill(role.entrypoint)
            role.args = self._fill(role.args)
            role.env = self._fill(role.env)
            role.metadata = self._fill(role.metadata)
            return role

        def to_dict(self) -> dict[str, str]:
            """The values by the macros' names."""
            return dict(vars(self))

        def _fill(self, value: Any) -> Any:
            if isinstance(value, str):
                return self.substitute(value)
            if isinstance(value, dict):
                return {key: self._fill(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(self._fill, value))
            return value
