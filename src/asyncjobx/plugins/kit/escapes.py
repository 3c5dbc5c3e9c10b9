"""What a terminal would obey in a job's text."""

import re

ESCAPE_SEQUENCE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours, cursor moves, erasing and modes
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and the clipboard
    r"|\x1b[ -/]*[0-~]"
)
"""Matches one escape sequence. Remove them all before you show a job's text in a terminal."""
