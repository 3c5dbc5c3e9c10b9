"""Parses YAML into nodes, from the parser's events: no tag can make an object or run code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml

from asyncjobx.config.nodes import Node, add_pair
from asyncjobx.config.text import MAX_BYTES, MAX_DEPTH, TOO_DEEP, fault, syntax_fault
from asyncjobx.model.errors import ConfigError

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_SCALAR_TAGS = {"null": type(None), "bool": bool, "int": int, "float": int | float}
_WORDS = {
    spelling: value
    for value, words in ((None, "null ~"), (True, "true yes on"), (False, "false no off"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_NO_BREAK_SYNTAX = re.compile("(?:^-?|:)\u00a0")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,100}")
_INTEGER = re.compile(r"[-+]?(?:0|[1-9](?:_?[0-9]){0,100}|0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:[eE][-+][0-9]++)?")


def parse_yaml(text: str, source: str) -> Node:
    try:
        _check_limits(yaml.parse(text, _LOADER), source)
        documents = _Builder(yaml.parse(text, _LOADER), source).documents()
        _check_braces(yaml.scan(text, _LOADER), source)
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, source) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise fault(source, line, f"holds the control character {error.character:#04x}") from None
    if len(documents) > 1:
        raise fault(source, documents[1].line, "a second document starts here; one is expected")
    return documents[0] if documents else Node(None, 1)


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, source: str) -> ConfigError:
    lines = text.split("\n")
    line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    problem = str(error.problem)
    if "\t" in lines[line][: len(lines[line]) - len(lines[line].lstrip())]:
        problem = "is indented with a tab; YAML needs spaces"
    elif "nesting depth" in problem:  # newer libyaml has a limit too, and reads ahead of us
        problem = TOO_DEEP
    elif error.context_mark and error.context_mark.line != line:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return syntax_fault(source, text, line + 1, problem)


def _check_limits(events: Iterator[Any], source: str) -> None:
    """Measures the file as if its aliases were written out, and keeps nothing of it."""
    anchors: dict[str, tuple[int, int]] = {}  # the size and the depth of each
    parents: list[tuple[str | None, int, int]] = []  # the anchor, and the totals as it opened
    size = deepest = 0
    for event in events:
        if type(event) is yaml.ScalarEvent:
            size += len(event.value) + 1
            if event.anchor:
                anchors[event.anchor] = (len(event.value) + 1, 0)
            continue
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, size, deepest))
            anchors.pop(event.anchor or "", None)  # an alias inside it may not mean an older one
            size, deepest = size + 1, len(parents)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before, deepest_before = parents.pop()
            if anchor:
                anchors[anchor] = (size - size_before, deepest - len(parents))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                problem = f"*{event.anchor} names no anchor that ends above it; text needs quotes"
                raise fault(source, _line(event), problem)
            size += anchors[event.anchor][0]
            deepest = max(deepest, len(parents) + anchors[event.anchor][1])
        if deepest > MAX_DEPTH:
            raise fault(source, _line(event), TOO_DEEP)
        if anchors and size > MAX_BYTES:
            raise fault(source, _line(event), "its aliases expand to more than the limit of 1 MiB")


def _check_braces(tokens: Iterator[Any], source: str) -> None:
    """YAML takes the `1` of `{GPUS: 0,1}` for a key of its own, and `{A=1}` for a key alone."""
    in_braces: list[bool] = []
    expects_key = False
    for token in tokens:
        if expects_key and isinstance(token, yaml.ScalarToken):
            hint = "write KEY: VALUE, and text with a comma or in braces needs quotes"
            raise fault(source, _line(token), f"{token.value!r:.80} has no value; {hint}")
        if isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken):
            in_braces.append(isinstance(token, yaml.FlowMappingStartToken))
        elif isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken):
            in_braces.pop()
        starts_entry = isinstance(token, yaml.FlowMappingStartToken | yaml.FlowEntryToken)
        expects_key = starts_entry and in_braces[-1]


class _Builder:
    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Node] = {}

    def documents(self) -> list[Node]:
        roots = (self._node(event) for event in self._events if isinstance(event, yaml.NodeEvent))
        return [root for root in roots if root.value is not None]

    def _node(self, event: Any) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._anchors[str(event.anchor)]
        tag = event.tag and event.tag.removeprefix(_STANDARD)
        if isinstance(event, yaml.ScalarEvent) and tag in (None, "!", "str", *_SCALAR_TAGS):
            node = self._scalar(event, tag)
        elif isinstance(event, yaml.SequenceStartEvent) and tag in (None, "seq", "python/tuple"):
            items = self._children()
            node = Node(tuple(items) if tag == "python/tuple" else items, _line(event))
        elif isinstance(event, yaml.MappingStartEvent) and tag in (None, "map"):
            node = Node(self._mapping(), _line(event))
        else:
            shown = event.tag.replace(_STANDARD, "!!")
            problem = f"the tag {shown} is not supported here; text that starts with ! needs quotes"
            raise fault(self._source, _line(event), problem)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> list[Node]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event))
        return children

    def _mapping(self) -> dict[str, Node]:
        children = self._children()
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if key.text != "<<":
                add_pair(own, key, value, self._source)
                continue
            for other in reversed(value.value if isinstance(value.value, list) else [value]):
                if not isinstance(other.value, dict):
                    raise fault(self._source, key.line, "<< takes a mapping, or a list of them")
                merged.update(other.value)
        return merged | own

    def _scalar(self, event: Any, tag: str | None) -> Node:
        text = event.value
        if not event.style and "\u00a0" in text and _NO_BREAK_SYNTAX.search(text):
            problem = "a no-break space stands where YAML needs a plain one"
            raise fault(self._source, _line(event), problem)
        value = _resolve(text) if tag in _SCALAR_TAGS or not (tag or event.style) else text
        if tag in _SCALAR_TAGS and not isinstance(value, _SCALAR_TAGS[tag]):
            raise fault(self._source, _line(event), f"{text!r:.80} is not a !!{tag}")
        return Node(value, _line(event), text)


def _resolve(text: str) -> object:
    """YAML 1.1, as Kubernetes reads it: `0644` is octal, while `1:30` and dates are text."""
    if not text or text in _WORDS:
        return _WORDS.get(text)
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _OCTAL.fullmatch(text):
        return int(text, 8)
    return float(text) if _FLOAT.fullmatch(text) else text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
