"""Tells waiters in other homes how a deleted run ended.

A trace is an empty package, which Ray drops after ten minutes. The Jobs API says only whether a
package exists, so the state is in its name. A failure's reason is in the name of a second one.
"""

from __future__ import annotations

import io

from asyncjobx import AppState, AppStatus, Reason
from asyncjobx.plugins import short_name
from asyncjobx_ray.client import Client
from asyncjobx_ray.replies import FINAL_STATES


async def store(client: Client, uid: str, status: AppStatus) -> None:
    if status.state is AppState.FAILED and status.reason:
        await client.ensure_package(_name(uid, status.reason), io.BytesIO)
    await client.ensure_package(_name(uid, status.state), io.BytesIO)


async def find(client: Client, uid: str) -> AppStatus | None:
    for state in FINAL_STATES:
        if await client.hold_package(_name(uid, state)):
            msg = "it was deleted, and only its state is known"
            return AppStatus(state, msg=msg, uid=uid, reason=await _reason(client, uid, state))
    return None


async def _reason(client: Client, uid: str, state: AppState) -> Reason | None:
    if state is not AppState.FAILED:
        return Reason.CANCELLED if state is AppState.CANCELLED else None
    for reason in Reason:
        if await client.hold_package(_name(uid, reason)):
            return reason
    return Reason.LOST


def _name(uid: str, outcome: AppState | Reason) -> str:
    return f"asyncjobx_1_{short_name(uid)}_{outcome.name}.zip"
