"""The colours, and the small pieces of text that several widgets draw."""

from __future__ import annotations

import zlib
from collections import Counter

from rich.text import Text
from textual.theme import Theme

from asyncjobx_ui.model.runs import PHASES

BACKGROUND, RAISED, SELECTED = "#16181f", "#20232e", "#2c3654"
TEXT, DIM, FAINT = "#d8dee9", "#8b94a7", "#434a5c"
RED, GREEN, YELLOW, CYAN, BLUE = "#f7768e", "#9ece6a", "#e0af68", "#7dcfff", "#7aa2f7"
_NAME_COLOURS = (CYAN, "#bb9af7", GREEN, YELLOW, "#73daca", "#ff9e64")

THEME = Theme(
    "asyncjobx",
    primary=BLUE,
    foreground=TEXT,
    background=BACKGROUND,
    surface=RAISED,
    panel=FAINT,
    success=GREEN,
    warning=YELLOW,
    error=RED,
)
SIGNS = dict(zip(PHASES, "✗?●○■✓", strict=True))
COLOURS = dict(zip(PHASES, (RED, YELLOW, CYAN, DIM, YELLOW, GREEN), strict=True))


def colour_of(name: str) -> str:
    """Stable for a name, and different for replicas that follow each other."""
    return _NAME_COLOURS[(zlib.crc32(name[:-1].encode()) + ord(name[-1])) % len(_NAME_COLOURS)]


def fit(text: str | Text, width: int, style: str = "", *, right: bool = False) -> Text:
    """Exactly so many columns."""
    fitted = Text(text, style) if isinstance(text, str) else text
    fitted.truncate(max(1, width), overflow="ellipsis")
    fitted.align("right" if right else "left", max(0, width))
    return fitted


def shorten_id(name: str, width: int) -> str:
    """Cut inside, as ids may differ at either end."""
    if len(name) <= width or width < 3:
        return name
    head = (width - 1) * 2 // 3
    return f"{name[:head]}…{name[len(name) - (width - 1 - head) :]}"


def tally(counts: Counter[str], *, words: bool = False) -> Text:
    return Text("  " if words else " ").join(
        Text(f"{SIGNS[p]} {counts[p]:,} {p}" if words else f"{SIGNS[p]}{counts[p]:,}", COLOURS[p])
        for p in PHASES
        if counts[p]
    )


def progress_bar(counts: Counter[str], width: int) -> Text:
    """Each state that is there gets a cell at least, so one failure among thousands shows."""
    phases = [p for p in ("succeeded", "cancelled", "failed", "unknown", "running") if counts[p]]
    phases += ["pending"] if counts["pending"] else []
    bar, seen = Text(), 0
    for left, phase in zip(range(len(phases) - 1, -1, -1), phases, strict=True):
        seen += counts[phase]
        end = min(max(round(width * seen / counts.total()), len(bar) + 1), width - left)
        bar.append("━" * (end - len(bar)), FAINT if phase == "pending" else COLOURS[phase])
    return bar


def key_hints(hints: list[tuple[str, str]], width: int) -> Text:
    """As many as fit, and always the last."""
    texts = [Text.assemble(" ", (key, f"bold {BLUE}"), (f" {what} ", DIM)) for key, what in hints]
    while len(texts) > 1 and sum(map(len, texts)) > width:
        del texts[-2]
    return Text().join(texts)
