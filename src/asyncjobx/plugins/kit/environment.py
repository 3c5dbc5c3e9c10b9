"""The variables that a job may inherit from its submitter."""

from __future__ import annotations

import os


def copy_environment() -> dict[str, str]:
    """A copy of `os.environ`, whose own `copy` raises if another thread removes a variable."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
