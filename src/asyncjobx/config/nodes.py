"""A parsed YAML or JSON file that still knows its lines and how its scalars were spelt."""

from __future__ import annotations

from typing import Any, NamedTuple

from asyncjobx.config.text import fault


class Node(NamedTuple):
    """`value` is a scalar, a list or tuple of nodes, or a dict of nodes by their keys' text."""

    value: Any
    line: int | None = None
    text: str | None = None
    """A scalar as it was typed."""

    def plain(self, shape: Any = None) -> Any:
        """The data. `shape` is a function that reads a scalar's node, or a dict of shapes by key.

        In such a dict `*` is for any other key or index, and `""` for a scalar in that place.
        """
        shapes = shape if isinstance(shape, dict) else {"": shape}
        if isinstance(self.value, dict):
            items = self.value.items()
            return {key: node.plain(shapes.get(key or "*", shapes.get("*"))) for key, node in items}
        if isinstance(self.value, list | tuple):
            return type(self.value)(node.plain(shapes.get("*")) for node in self.value)
        return read(self) if (read := shapes.get("")) else self.value


def add_pair(mapping: dict[str, Node], key: Node, value: Node, source: str) -> None:
    if key.text is None:
        raise fault(source, key.line, "a key must be text; a value that starts with { needs quotes")
    if earlier := mapping.get(key.text):
        where = f" on line {earlier.line}" if earlier.line else ""
        raise fault(source, key.line, f"{key.text!r:.80} is already set{where}")
    mapping[key.text] = Node(value.value, key.line, value.text)
