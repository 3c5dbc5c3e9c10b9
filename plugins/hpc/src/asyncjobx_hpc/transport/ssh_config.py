"""Turns the settings that `ssh -G` prints into a login for asyncssh."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import anyio
import asyncssh

from asyncjobx_hpc.transport.processes import Settings

# asyncssh reads these as OpenSSH does. In a file, it skips the algorithms that it does not know.
_COPIED = (
    *("addressfamily", "bindaddress", "ciphers", "compression", "kexalgorithms", "macs"),
    *("gssapiauthentication", "gssapidelegatecredentials", "preferredauthentications"),
    *("hostkeyalias", "serveralivecountmax", "tcpkeepalive"),
)


class NeedsOpenSshError(Exception):
    """The settings ask for something that only the system's client does."""


@contextlib.asynccontextmanager
async def login_arguments(settings: Settings) -> AsyncIterator[dict[str, Any]]:
    """For `asyncssh.connect`, inside the block. They do not cover `proxy_command`."""
    if _first(settings, "revokedhostkeys") or _first(settings, "proxyusefdpass") == "yes":
        raise NeedsOpenSshError
    if await anyio.Path(_first(settings, "controlpath")).is_socket():  # a master has logged in
        raise NeedsOpenSshError
    async with contextlib.AsyncExitStack() as stack:
        config = stack.enter_context(tempfile.NamedTemporaryFile("w", buffering=1))  # noqa: SIM115
        settings = {**settings, "ciphers": [_quickest_first(_first(settings, "ciphers"))]}
        config.writelines(f"{key} {settings[key][0]}\n" for key in _COPIED if key in settings)
        in_agent: list[asyncssh.SSHKeyPair] = []
        with contextlib.suppress(OSError, ValueError):  # as for ssh, a dead agent has no keys
            if path := _agent_path(settings):
                agent = await stack.enter_async_context(asyncssh.connect_agent(path))
                in_agent += await agent.get_keys()
        yield {
            "host": _first(settings, "hostname"),
            "port": int(_first(settings, "port")),
            "username": _first(settings, "user"),
            "config": [config.name],
            "known_hosts": await anyio.to_thread.run_sync(_known_hosts, settings),
            "client_keys": await anyio.to_thread.run_sync(_keys, settings, in_agent) or None,
            "agent_path": None,
            "env": settings.get("setenv", []),
            "send_env": settings.get("sendenv", []),
        }


def proxy_command(settings: Settings, ssh: list[str]) -> list[str] | None:
    """The program whose stdin and stdout lead to the host, if any. `ssh` reaches a jump host."""
    if jumps := _first(settings, "proxyjump"):
        earlier, _, last = _expand(jumps, settings).rpartition(",")
        target = f"[{_first(settings, 'hostname')}]:{_first(settings, 'port')}"
        flags = [*(("-J", earlier) if earlier else ()), "-W", target]
        return [*ssh, *flags, "--", f"ssh://{last.removeprefix('ssh://')}"]
    command = _expand(_first(settings, "proxycommand"), settings)
    return [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {command}"] if command else None


def _quickest_first(ciphers: str) -> str:
    """Of the ciphers that the config allows, AES-GCM takes the least time at both ends."""
    return ",".join(sorted(ciphers.split(","), key=lambda name: "-gcm@" not in name))


def _first(settings: Settings, key: str) -> str:
    value = settings.get(key, [""])[0]
    return "" if value == "none" else value


def _expand(text: str, settings: Settings) -> str:
    """`ssh -G` leaves the tokens in some settings."""
    tokens = {"%h": "hostname", "%p": "port", "%r": "user", "%n": "host"}
    values = {token: _first(settings, key) for token, key in tokens.items()}
    values |= {"%%": "%", "%d": os.path.expanduser("~")}
    if not all(values.get(token) for token in re.findall("%.", text)):
        raise NeedsOpenSshError
    return re.sub("%.", lambda token: values[token[0]], text)


def _paths(settings: Settings, key: str) -> list[str]:
    paths = (_expand(path, settings) for path in settings.get(key, []))
    return [os.path.expanduser(os.path.expandvars(path)) for path in paths]


def _agent_path(settings: Settings) -> str:
    path = _first({"identityagent": ["SSH_AUTH_SOCK"], **settings}, "identityagent")
    if path == "SSH_AUTH_SOCK" or path.startswith("$"):
        return os.environ.get(path.removeprefix("$"), "")
    return os.path.expanduser(path)


def _known_hosts(settings: Settings) -> asyncssh.SSHKnownHosts:
    """Never None or an empty list, which mean "trust any key" and "use the default file"."""
    names = f"{_first(settings, 'userknownhostsfile')} {_first(settings, 'globalknownhostsfile')}"
    paths = map(os.path.expanduser, names.split())
    return asyncssh.read_known_hosts([path for path in paths if os.path.isfile(path)])


def _keys(settings: Settings, in_agent: list[asyncssh.SSHKeyPair]) -> list[asyncssh.SSHKeyPair]:
    """In ssh's order: the agent's keys that the config names, its others, then those in files."""
    if _first(settings, "pubkeyauthentication") in ("false", "no"):
        return []
    certificates = list(filter(os.path.isfile, _paths(settings, "certificatefile")))
    in_files: list[asyncssh.SSHKeyPair] = []
    named = set()
    for path in _paths(settings, "identityfile"):
        # A file may be missing, be encrypted, or hold only the public half of an agent's key.
        with contextlib.suppress(OSError, ValueError):
            in_files += asyncssh.load_keypairs([path], certlist=certificates)
        for public in (path, f"{path}.pub"):
            with contextlib.suppress(OSError, ValueError):
                named.add(asyncssh.read_public_key(public).public_data)
    first = [key for key in in_agent if key.key_public_data in named]
    only_named = _first(settings, "identitiesonly") == "yes"
    others = [] if only_named else [key for key in in_agent if key not in first]
    return [*first, *others, *in_files]
