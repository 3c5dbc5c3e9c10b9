"""Credentials for a cluster, through kubernetes_asyncio. Blocks: it may run a login program."""

from __future__ import annotations

import asyncio
import math
import os
import re
import ssl
import time
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx_kubernetes.api.location import Access, address
from asyncjobx_kubernetes.read.fields import items, mapping, text

_LOGIN_TIMEOUT = 120
_RENEW_AT = 0.8  # of a token's life
_TOKEN_FILE_LIFE = 600  # seconds; kubelet replaces a pod's token well before its hour is up
_QUOTED_ENTRY = re.compile(r"/\{['\"].*\}", re.DOTALL)  # how the library names one, secrets and all


@dataclass(frozen=True)
class Credentials:
    url: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None = field(repr=False)
    authorization: str | None = field(repr=False)
    renew_at: float
    """By `time.time`. Those that tell no expiry are renewed once the server rejects them."""


def load_credentials(access: Access) -> Credentials:
    try:
        return asyncio.run(asyncio.wait_for(_load(access), _LOGIN_TIMEOUT))
    except BackendRefusedError:
        raise
    except TimeoutError:
        raise BackendUnavailableError(f"the login for {access.server} took too long") from None
    except Exception as error:  # the library has no error tree of its own
        source = f"the context {access.context}" if access.context else "this pod's service account"
        cause = _QUOTED_ENTRY.sub("", str(error))
        raise BackendRefusedError(f"cannot get credentials from {source}: {cause}") from None


async def _load(access: Access) -> Credentials:
    from kubernetes_asyncio import client, config
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    settings, renew_at = client.Configuration(), math.inf
    if access.context is None:
        config.load_incluster_config(settings, try_refresh_token=False)
        renew_at = time.time() + _TOKEN_FILE_LIFE
    else:
        files = KubeConfigMerger(os.pathsep.join(access.files))
        for path, document in files.config_files.items():
            _resolve_login_program(document, access.user, os.path.dirname(path))
        loader = KubeConfigLoader(
            files.config,
            access.context,
            config_base_path=None,
            config_persister=lambda _: files.save_changes(),  # an OIDC refresh token is used once
        )
        await loader.load_and_set(settings)
        if expiry := getattr(loader, "exec_plugin_expiry", None):
            # A program that hands out a cached token to its last moment is not asked in a loop.
            renew_at = time.time() + max(1.0, (expiry.timestamp() - time.time()) * _RENEW_AT)
    url = str(settings.host)
    if address(url) != access.server:
        raise BackendRefusedError(f"the configuration no longer leads to {access.server}")

    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' CAs fail it; kubectl takes them
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    authorization = settings.api_key.get("BearerToken")
    return Credentials(
        url=url,
        tls=tls,
        server_name=settings.tls_server_name,
        proxy=settings.proxy or (_proxy_for(url) if access.context else None),
        authorization=authorization and authorization.strip(),
        renew_at=renew_at,
    )


def _resolve_login_program(document: object, user: str, folder: str) -> None:
    """To kubectl, a relative path starts at the kubeconfig; to the library, at our own folder."""
    for entry in items(document, "users"):
        login = mapping(entry, "user", "exec")
        if text(entry, "name") == user and os.sep in text(login, "command"):
            login["command"] = os.path.abspath(os.path.join(folder, login["command"]))


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    if local or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
