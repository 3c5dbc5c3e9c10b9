"""Tells waiters in other homes how a deleted run ended.

A trace is an empty package, which Ray drops after ten minutes. The Jobs API says only whether a
package exists, so the outcome is in its name.
"""

from __future__ import annotations

import io

from asyncjobx import AppState, AppStatus
from asyncjobx.plugins import short_name
from asyncjobx_ray.client import Client
from asyncjobx_ray.replies import FINAL_STATES


async def store(client: Client, uid: str, state: AppState) -> None:
    await client.ensure_package(_name(uid, state), io.BytesIO)


async def find(client: Client, uid: str) -> AppStatus | None:
    for state in FINAL_STATES:
        if await client.hold_package(_name(uid, state)):
            return AppStatus(state, msg="it was deleted, and only its state is known", uid=uid)
    return None


def _name(uid: str, state: AppState) -> str:
    return f"asyncjobx_1_{short_name(uid)}_{state.name}.zip"
