"""Tells, for `sweep` and `results`, whether the rows of a table ran different code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from asyncjobx.cli.output import note
from asyncjobx.cli.values import plural
from asyncjobx.model.status import provenance_fields

_LISTED = 5


def version_of(row: Mapping[str, Any]) -> str | None:
    version: str | None = (row["source"] or {}).get("version")
    return version


def note_mixed_code(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Say so if they did, and return whether they did."""
    counts = Counter(filter(None, map(version_of, rows)))
    if len(counts) < 2:
        return False
    examples = {version_of(row): row for row in rows}
    parts = [
        f"{plural(count, 'trial')} ran {provenance_fields(examples[version])['source']}"
        for version, count in counts.most_common(_LISTED)
    ]
    more = ", and more" if len(counts) > _LISTED else ""
    note(f"the trials ran {len(counts):,} versions of the code: {', '.join(parts)}{more}")
    return True
