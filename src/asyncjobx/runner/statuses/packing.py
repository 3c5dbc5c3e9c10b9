"""Statuses as bytes, for those that are kept by the thousand.

A status is six objects or more, which every full garbage collection visits while the event loop
stands still. It does not visit bytes. These never leave the process.
"""

from __future__ import annotations

import pickle

from asyncjobx.model.status import AppStatus

KEPT_WHOLE = 1000
"""Nothing is packed while there are at most this many, as packing takes time."""

Packed = AppStatus | bytes


def pack(status: AppStatus) -> Packed:
    try:
        return pickle.dumps(status, pickle.HIGHEST_PROTOCOL)
    except Exception:  # a plugin has put an object of its own into it
        return status


def unpack(packed: Packed) -> AppStatus:
    status: AppStatus = pickle.loads(packed) if isinstance(packed, bytes) else packed
    return status
