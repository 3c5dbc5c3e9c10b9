"""Finds the daemon and its certificates as the `docker` command does. All of it blocks."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import ssl
from pathlib import Path
from typing import Any

from asyncjobx import ConfigError
from asyncjobx.plugins import dict_at

DEFAULT_HOST = "unix:///var/run/docker.sock"


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or "~/.docker").expanduser()


def read_json(path: Path) -> dict[str, Any]:
    """One of Docker's own files; empty if there is none."""
    try:
        content = json.loads(path.read_bytes().strip() or b"{}")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no JSON object")
    return content


def find_host(given: str | None) -> str:
    return checked_host(given or os.environ.get("DOCKER_HOST") or _context_host() or _socket())


def checked_host(host: str) -> str:
    """`host` in a form that means the same in any working directory."""
    scheme, _, address = host.partition("://")
    if scheme == "unix" and address:
        return f"unix://{os.path.abspath(address)}"
    if scheme in ("tcp", "http", "https") and address and "@" not in address:
        return host.rstrip("/")
    raise ConfigError(
        f"a Docker daemon is named unix://PATH or tcp://HOST:PORT, and this {scheme[:20]!r} "
        "address is neither; to go through SSH, forward the socket with `ssh -L`"
    )


def is_configured(host: str, given: str | None) -> bool:
    """Whether the user's own settings name `host`. Anyone can write one into a handle."""
    for named in given, None:
        with contextlib.suppress(ConfigError):
            if find_host(named) == host:
                return True
    return False


def tls_context(host: str, trusted: bool) -> ssl.SSLContext | None:
    """From the context that names `host`, or else from the environment.

    The environment's client certificate is shown only to a `trusted` host.
    """
    folder, verify = None, True
    for meta in sorted(config_folder().glob("contexts/meta/*/meta.json")):
        endpoint = _endpoint(meta)
        certificates = config_folder() / "contexts/tls" / meta.parent.name / "docker"
        if endpoint.get("Host") == host and certificates.is_dir():
            folder, verify = certificates, not endpoint.get("SkipTLSVerify")
            trusted = True
    if not folder and (os.environ.get("DOCKER_TLS_VERIFY") or host.startswith("https:")):
        folder = Path(os.environ.get("DOCKER_CERT_PATH") or config_folder())
    if not folder:
        return None
    authority, certificate = folder / "ca.pem", folder / "cert.pem"
    try:
        context = ssl.create_default_context(cafile=authority if authority.exists() else None)
        if trusted and certificate.exists():
            context.load_cert_chain(certificate, folder / "key.pem")
    except OSError as error:
        raise ConfigError(f"cannot use the certificates in {folder}: {error}") from None
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _context_host() -> str | None:
    folder = config_folder()
    name = os.environ.get("DOCKER_CONTEXT") or read_json(folder / "config.json").get(
        "currentContext"
    )
    if name in (None, "", "default"):
        return None
    key = hashlib.sha256(str(name).encode(errors="replace")).hexdigest()
    if host := _endpoint(folder / "contexts/meta" / key / "meta.json").get("Host"):
        return str(host)
    raise ConfigError(f"the Docker context {name!r} is not in {folder}")


def _endpoint(meta: Path) -> dict[str, Any]:
    return dict_at(read_json(meta), "Endpoints", "docker")


def _socket() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    paths = [
        DEFAULT_HOST.removeprefix("unix://"),
        f"{runtime}/docker.sock",
        os.path.expanduser("~/.docker/run/docker.sock"),
        f"{runtime}/podman/podman.sock",
        "/run/podman/podman.sock",
    ]
    return next((f"unix://{path}" for path in paths if os.path.exists(path)), DEFAULT_HOST)
