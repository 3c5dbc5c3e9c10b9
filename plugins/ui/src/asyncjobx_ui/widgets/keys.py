"""Key bindings that act in the order in which they were typed."""

from __future__ import annotations

from textual.binding import Binding


def key(keys: str, action: str) -> Binding:
    """An ordinary binding acts only once its key has bubbled up from the focused widget.

    By then the keys typed after it have gone to that widget too, though the first may have moved
    the focus. So the `c` of a quickly typed `/crash` would ask to cancel an app.
    """
    return Binding(keys, action, priority=True)
