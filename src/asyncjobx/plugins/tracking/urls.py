"""Prepares the URLs in a tracker's options for a job: absolute, and without credentials."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import quote

_RELATIVE_DATABASE = re.compile(r"sqlite(\+\w+)?:///(?![/?]|:memory:|file:|$)")
_RELATIVE_FILE = re.compile(r"file:(?![/~]|$)")
# Database drivers take a password with a bare `/` or `@`, but `host:80/a@b` has none.
_USER = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]{0,40}://)"
    r"(?:(?P<user>[^\s/:\[]*):(?!\d+[/?])(?:(?!://)[^\s@])*(?:@[^\s/?@]*)*|(?P<alone>[^\s/?]+))@",
    re.IGNORECASE,
)
_QUERY = re.compile(r"(?P<url>://[^\s?]*)\?(?P<query>[^\s'\"]+)")


def for_job(value: Any) -> Any:
    """An option's value. Within a table, entries that are named like secrets are left out."""
    if isinstance(value, dict):
        return {key: for_job(item) for key, item in value.items() if not _is_secret(key, item)}
    if isinstance(value, list | tuple):
        return [for_job(item) for item in value]
    return _absolute(without_credentials(value)) if isinstance(value, str) else value


def without_credentials(text: str) -> str:
    """Takes passwords and tokens out of every URL in the text."""

    def user(match: re.Match[str]) -> str:
        name = match["user"] or match["alone"]
        # Over HTTP a user's name can be a token. Elsewhere it can be part of the address.
        keep = name and not match["scheme"].lower().startswith("http")
        return f"{match['scheme']}{name}@" if keep else match["scheme"]

    def query(match: re.Match[str]) -> str:
        pairs = match["query"].split("&")
        kept = "&".join(pair for pair in pairs if not _is_secret(pair.partition("=")[0], pair))
        return f"{match['url']}?{kept}" if kept else match["url"]

    return _QUERY.sub(query, _USER.sub(user, text))


def _is_secret(name: object, value: object) -> bool:
    from asyncjobx.config.display import masked  # not at the top: every `run` imports this module

    return not isinstance(value, bool) and masked(str(name), "text") != "text"


def _absolute(url: str) -> str:
    if prefix := _RELATIVE_DATABASE.match(url):
        return prefix[0] + os.path.join(os.getcwd(), url[prefix.end() :])
    if prefix := _RELATIVE_FILE.match(url):
        return f"file://{os.path.join(quote(os.getcwd()), url[prefix.end() :])}"
    return url
