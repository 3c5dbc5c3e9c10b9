"""Parses JSON into nodes. Comments and trailing commas are allowed."""

from __future__ import annotations

import json
import re
from typing import Any

from asyncjobx.config.nodes import Node, add_pair
from asyncjobx.config.text import MAX_DEPTH, TOO_DEEP, fault, syntax_fault

# These blank what `json` does not know, and keep the lines. The json5 package would read it all,
# but takes seconds for 100 kB and overflows the stack before 64 levels.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|((?://|#).*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?)")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_LONGEST_NUMBER = 4000  # Python converts no integer of over 4,300 digits


def parse_json(text: str, source: str) -> Node:
    """The nodes have no lines, as `json` tells only that of a syntax error."""

    def node(value: Any, depth: int) -> Node:
        if isinstance(value, list | tuple) and depth == MAX_DEPTH:
            raise RecursionError
        if type(value) is tuple:  # an object's pairs
            mapping: dict[str, Node] = {}
            for key, item in value:
                add_pair(mapping, Node(key, text=key), node(item, depth + 1), source)
            return Node(mapping)
        if isinstance(value, list):
            return Node([node(item, depth + 1) for item in value])
        if isinstance(value, _Number):
            if len(value) > _LONGEST_NUMBER:
                raise fault(source, None, f"the number {value:.20}... is too long")
            return Node(json.loads(value), text=str(value))
        return Node(value, text=json.dumps(value) if isinstance(value, bool) else value)

    text = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    numbers: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), _Number)
    try:
        return node(json.loads(text, object_pairs_hook=tuple, **numbers), 0)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise syntax_fault(source, text, error.lineno, problem[0].lower() + problem[1:]) from None
    except RecursionError:
        raise fault(source, None, TOO_DEEP) from None


class _Number(str):
    """A number as it was typed: as an argument, `1.10` must stay so."""


def _blank(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else " " + "\n" * match[1].count("\n")
