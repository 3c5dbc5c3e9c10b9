"""What a policy's `asyncjobx_admit(request)` is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from asyncjobx.model.app import AppDef, Plan


@dataclass(kw_only=True, slots=True)
class AdmissionRequest:
    """One app before it is planned. Edit `app` and `cfg`, or raise to refuse it.

    A plain `asyncjobx_admit` runs in a worker thread and an async one on the event loop, and
    either may run for several apps at once.
    """

    app: AppDef
    """A checked copy, with its workspace assigned and its overlay files read."""
    cfg: dict[str, Any]
    """The options that the caller or the configuration set, converted and under their own names.

    Secrets are masked. Removing a key leaves that option at its default.
    """
    scheduler: str
    """Its own name, whichever alias or `NAME@DISTRIBUTION` the caller wrote."""
    distribution: str
    """The one that provides the scheduler."""
    location: str
    """Where `cfg` leads, as in the handle. To send the app elsewhere, edit `cfg`."""
    plan: Plan | None = None
    """Set in a second call, if the caller changed the plan: by hand, `pre_proc` or an overlay.

    `plan.request` is what would be sent. This call can only refuse: its edits are dropped. An
    edited request is refused without it, unless every policy sets `allow_edited_plans = True`.
    """
