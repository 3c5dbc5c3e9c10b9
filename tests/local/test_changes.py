"""How often `local` has its apps polled."""

import asyncio
from unittest.mock import Mock

import pytest

from asyncjobx.builtin.local.changes import Changes
from asyncjobx.builtin.local.records import owners


@pytest.mark.parametrize(("apps", "is_gathered"), [(5, False), (1000, True)])
async def test_changes_are_gathered_only_among_many_apps(apps, is_gathered, monkeypatch):
    here, pauses = owners.this_host(), []
    changes = Changes("apps", here, Mock(), Mock(), Mock())

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    stream = changes.stream()
    changes._on_event(b"first")
    assert await anext(stream) == {"first"}
    for number in range(apps):
        changes.running(f"a{number}", {"id": "o", **here}, (0, None))
    assert not pauses
    changes._on_event(b"a1")
    assert await anext(stream) == {"a1"}
    assert bool(pauses) == is_gathered
    await stream.aclose()
