"""A component's `--help`."""

from __future__ import annotations

import inspect
import shutil
import textwrap

from asyncjobx.components.signature import Component, Parameter
from asyncjobx.model.values import is_switch, spelling, type_name

_INDENT = " " * 6


def help_text(component: Component) -> str:
    import docstring_parser

    source = inspect.getdoc(component.definition) or ""
    try:
        doc = docstring_parser.parse(source)
        about = "\n\n".join(filter(None, [doc.short_description, doc.long_description]))
        notes = {p.arg_name.lstrip("\\*"): p.description or "" for p in doc.params}
    except docstring_parser.ParseError:
        about, notes = source, {}
    parameters = sorted(component.parameters.values(), key=lambda p: p is component.rest)
    usage = [
        f"usage: asyncjobx run [RUN FLAGS] {component.name}",
        *(f"{p.flags[-1]} {p.name.upper()}" for p in parameters if p.required),
        "[FLAGS]",
        *([f"[-- {component.rest.name.upper()}...]"] if component.rest else []),
    ]
    width = max(40, min(100, shutil.get_terminal_size().columns))
    lines = []
    for parameter in parameters:
        note = " ".join(notes.get(parameter.name, "").split())
        lines.append(f"  {_heading(parameter)}")
        lines += textwrap.wrap(note, width, initial_indent=_INDENT, subsequent_indent=_INDENT)
    return "\n\n".join(filter(None, [" ".join(usage), about, "\n".join(lines)]))


def _heading(parameter: Parameter) -> str:
    if not parameter.flags:
        return f"{parameter.name.upper()}..."
    value = "[true or false]" if is_switch(parameter.type) else f"<{type_name(parameter.type)}>"
    heading = f"{', '.join(parameter.flags)} {value}"
    if parameter.required:
        return f"{heading}  (required)"
    default = "" if parameter.default is None else spelling(parameter.default)
    return f"{heading}  (default: {default})" if default else heading
