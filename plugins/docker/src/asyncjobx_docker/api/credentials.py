"""The registry credentials that `docker login` stored, in `config.json` or with a helper."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import subprocess
from collections.abc import Iterable
from typing import Any

from asyncjobx import ConfigError
from asyncjobx_docker.api.endpoint import config_folder, read_json

_HUB = "docker.io"
_HUB_KEY = "https://index.docker.io/v1/"  # the name under which Docker keeps its own registry
_HELPER_TIMEOUT = 60
Credentials = dict[str, str]


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return _canonical(first) if is_host else _HUB


async def auth_header(image: str) -> dict[str, str]:
    """For a push or a pull. Podman wants one even where there are no credentials."""
    found = await asyncio.to_thread(_find, registry_of(image))
    return {"X-Registry-Auth": _encoded(found or {"username": "", "password": ""})}


async def build_header(images: Iterable[str]) -> dict[str, str]:
    """For a build that may pull `images`. The daemon is told no other credentials."""
    known = {}
    for registry in sorted({registry_of(image) for image in images}):
        with contextlib.suppress(ConfigError):  # most builds pull nothing, and need no login
            if found := await asyncio.to_thread(_find, registry):
                known[found["serveraddress"]] = found
    return {"X-Registry-Config": _encoded(known)} if known else {}


def _find(registry: str) -> Credentials | None:
    path = config_folder() / "config.json"
    config = read_json(path)
    server = _HUB_KEY if registry == _HUB else registry
    try:
        helper = _entry(config.get("credHelpers"), registry)
        helper = config.get("credsStore") if helper is None else helper
        found = _ask(helper, server) if helper else None
        found = found or _stored(_entry(config.get("auths"), registry) or {})
    except ConfigError:
        raise
    except (ValueError, TypeError, AttributeError):
        # The error's own text could hold a secret.
        raise ConfigError(f"{path}: the entry for {registry} is malformed") from None
    return found and {**found, "serveraddress": server}


def _entry(entries: dict[str, Any] | None, registry: str) -> Any:
    entries = entries or {}
    matches = (entry for key, entry in entries.items() if _canonical(key) == registry)
    return entries.get(registry, next(matches, None))


def _canonical(server: str) -> str:
    host = server.rpartition("://")[2].partition("/")[0]
    return _HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _stored(entry: dict[str, str]) -> Credentials | None:
    keys = ("username", "password", "identitytoken", "registrytoken")
    found = {key: entry[key] for key in keys if entry.get(key)}
    if entry.get("auth"):
        found["username"], found["password"] = (
            base64.b64decode(entry["auth"]).decode().split(":", 1)
        )
    return found or None


def _ask(helper: str, server: str) -> Credentials | None:
    program = f"docker-credential-{helper}"
    try:
        reply = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"cannot ask {program} for the login to {server}: {error}") from None
    if reply.returncode:
        said = (reply.stdout + reply.stderr).decode(errors="replace").strip()
        if "credentials not found" in said:
            return None
        raise ConfigError(f"{program} gave no login for {server}: {said[:500]}")
    try:
        answer = json.loads(reply.stdout)
        user, secret = answer["Username"], answer["Secret"]
    except (ValueError, TypeError, KeyError):
        raise ConfigError(f"{program} gave an answer that is not a login") from None
    if user == "<token>":
        return {"identitytoken": secret}
    return {"username": user, "password": secret} if user or secret else None


def _encoded(value: object) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode()
