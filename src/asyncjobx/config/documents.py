"""Reads YAML and JSON files, named by a path or an fsspec URL. All of it blocks."""

from __future__ import annotations

from typing import Any

from asyncjobx.config.json_files import parse_json
from asyncjobx.config.nodes import Node
from asyncjobx.config.text import read_text


def load_document(source: str) -> Any:
    """The data in a file. Raises `ConfigError`."""
    return load_nodes(source).plain()


def load_nodes(source: str) -> Node:
    """A file whose name ends in `.json` is JSON, and any other is YAML."""
    if source.lower().endswith(".json"):
        return parse_json(read_text(source), source)
    from asyncjobx.config.yaml_files import parse_yaml

    return parse_yaml(read_text(source), source)
