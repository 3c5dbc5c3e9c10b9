"""Where the dashboard is, and the credentials for it. The plain functions may read files."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from pathlib import Path
from subprocess import DEVNULL
from urllib.parse import urlsplit

import anyio

from asyncjobx import BackendRefusedError, InvalidOptionError
from asyncjobx.plugins import parse_json
from asyncjobx_ray.options import RayOptions

_PORT = 8265
_LAUNCHED = "cluster="  # a location that names a launcher's cluster, whose head may move


def locate(options: RayOptions) -> str:
    if options.cluster_config_file:
        if options.dashboard_address:
            raise InvalidOptionError(
                "dashboard_address", "give dashboard_address or cluster_config_file, not both"
            )
        return _LAUNCHED + (options.cluster_name or _name_in(options.cluster_config_file))
    if options.cluster_name:
        raise InvalidOptionError("cluster_name", "option cluster_name needs cluster_config_file")
    return _normalize(options.dashboard_address or _ambient_address() or _local_address())


def is_configured(location: str, options: RayOptions) -> bool:
    """Whether the user's options or variables name the location. Only it gets credentials."""
    named = []
    # A setting that cannot be read names nothing, and must not hide the other one.
    with contextlib.suppress(InvalidOptionError):
        named.append(locate(options))
    with contextlib.suppress(InvalidOptionError):
        named.append(_normalize(_ambient_address()))
    return (location if location.startswith(_LAUNCHED) else _normalize(location)) in named


def how_to_configure(location: str, url: str) -> str:
    table = "under [schedulers.ray] in asyncjobx.toml"
    if location.startswith(_LAUNCHED):
        return f'set cluster_name = "{location.removeprefix(_LAUNCHED)}" {table}'
    return f'set $RAY_API_SERVER_ADDRESS, or dashboard_address {table}, to "{url}"'


async def base_url(location: str, options: RayOptions) -> str:
    if location.startswith(_LAUNCHED):
        location = await _head_of(location.removeprefix(_LAUNCHED), options.cluster_config_file)
    location = _normalize(location)
    return location if "://" in location else f"http://{location}"


def find_headers(options: RayOptions) -> dict[str, str]:
    """$RAY_JOB_HEADERS and the token. As in Ray, an Authorization among them takes its place."""
    text = os.environ.get("RAY_JOB_HEADERS", "").strip()
    headers = parse_json(text) if text else {}
    if not isinstance(headers, dict) or not all(
        re.fullmatch(r"[!#-'*+.^-`|~A-Za-z0-9-]+", name)
        and isinstance(value, str)
        and value.isprintable()
        for name, value in headers.items()
    ):
        raise BackendRefusedError(  # without the text, which holds credentials
            '$RAY_JOB_HEADERS must be JSON like {"NAME": "VALUE"}, with each value one line of text'
        )
    if "authorization" not in map(str.lower, headers) and (token := find_token(options)):
        headers["Authorization"] = f"Bearer {token}"
    return headers


def find_token(options: RayOptions) -> str:
    token = options.token or os.environ.get("RAY_AUTH_TOKEN")
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        path = os.path.expanduser(named or "~/.ray/auth_token")
        try:
            token = Path(path).read_text(errors="replace")
        except OSError as error:
            if named or not isinstance(error, FileNotFoundError):
                raise BackendRefusedError(f"cannot read Ray's token: {error}") from None
            return ""
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise BackendRefusedError("Ray's token has characters that no token can have")
    return token.strip()


def _ambient_address() -> str:
    # Without a scheme, RAY_ADDRESS names another of the head's ports.
    other = os.environ.get("RAY_ADDRESS", "")
    is_url = other.startswith(("http://", "https://"))
    return os.environ.get("RAY_API_SERVER_ADDRESS") or (other if is_url else "")


def _local_address() -> str:
    """The default, unless $RAY_ADDRESS says that the cluster is on another machine.

    Only Ray's own protocols tell where its dashboard is, and a guess would get the token.
    """
    other = os.environ.get("RAY_ADDRESS", "").strip()
    host = re.sub(r"^\w+://(.*@)?|(:\d+)?([/?].*)?$", "", other)
    is_local = other in ("", "auto", "local") or host.lower() == "localhost"
    with contextlib.suppress(ValueError):
        is_local = ipaddress.ip_address(host.strip("[]")).is_loopback
    if not is_local:
        raise InvalidOptionError(
            "dashboard_address",
            f"$RAY_ADDRESS names a cluster at {host}, but not its dashboard: set the option "
            f"dashboard_address or $RAY_API_SERVER_ADDRESS, usually to http://{host}:{_PORT}",
        )
    return f"127.0.0.1:{_PORT}"


def _normalize(address: str) -> str:
    """One spelling for each address, so that its apps have one handle."""
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[@?#\s]", address):
        shown = "" if "@" in address or "?" in address else f", not {address!r}"
        raise InvalidOptionError(
            "dashboard_address",
            "Ray's dashboard_address is HOST:PORT or an http or https URL, "
            f"without credentials or a query{shown}",
        )
    port = "" if url.port or url.scheme == "https" else f":{80 if '://' in address else _PORT}"
    scheme = "https://" if url.scheme == "https" else ""
    return f"{scheme}{url.netloc.lower()}{port}{url.path.rstrip('/')}"


def _name_in(config_file: str) -> str:
    try:
        text = Path(config_file).expanduser().read_text(errors="replace")
    except OSError as error:
        message = f"option cluster_config_file: {error}"
        raise InvalidOptionError("cluster_config_file", message) from None
    name = re.search(r"""^cluster_name:[ \t]*["']?([\w.-]+)""", text, re.MULTILINE)
    return name[1] if name else "default"


async def _head_of(name: str, config_file: str | None) -> str:
    if not config_file:
        message = f"set cluster_config_file to find the Ray cluster {name!r}"
        raise InvalidOptionError("cluster_config_file", message)
    path = os.path.expanduser(config_file)  # noqa: ASYNC240 (it reads no file)
    command = ["ray", "get-head-ip", f"--cluster-name={name}", path]
    try:
        with anyio.fail_after(120):
            done = await anyio.run_process(command, stdin=DEVNULL, check=False)
    except OSError as error:  # a timeout too
        cause = str(error) or "it gave no answer in 2 minutes"
        raise BackendRefusedError(f"cluster_config_file needs Ray's command: {cause}") from None
    lines = (done.stderr if done.returncode else done.stdout).decode(errors="replace").splitlines()
    if done.returncode or not lines:
        raise BackendRefusedError(f"`ray get-head-ip` found no head: {''.join(lines[-1:])}")
    return lines[-1].strip()
