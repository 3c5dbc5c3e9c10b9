"""Finds the apps that a home has lately added, also under an id that it had before."""

from __future__ import annotations

import os

from asyncjobx.home.layout import Home
from asyncjobx.runner.routing import Router


def recent_handles(home: Home, router: Router, since: float) -> list[str]:
    """Goes by the folders' times, so it may name older apps that changed too. Blocks."""
    handles = []
    for place in home.places():
        folder, prefix = home.folder(place), router.prefix(place)
        if _has_changed(f"{folder}", since):  # else no app's folder was made in it
            app_ids = sorted(home.app_ids(place))
            handles += [prefix + i for i in app_ids if _has_changed(f"{folder}/{i}", since)]
    return handles


def _has_changed(path: str, since: float) -> bool:
    try:
        return os.stat(path).st_mtime >= since
    except OSError:  # it was deleted meanwhile
        return False
