"""Keep a kubernetes_asyncio client logged in. The library handles tokens, TLS and proxies."""

from __future__ import annotations

import asyncio
import math
import os
import re
import time
from dataclasses import dataclass
from typing import Any

import anyio.to_thread

from asyncjobx import BackendError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import SharedConnection, dict_at, http_session, list_at, proxy_for, text_at
from asyncjobx_kubernetes.api.location import Access, address, find_access
from asyncjobx_kubernetes.options import ClusterOptions

_LOGIN_TIMEOUT = 120
_RETRY_PAUSE = 10
_RENEW_AT = 0.8  # of a token's life
_QUOTED_ENTRY = re.compile(r"/\{['\"].*\}", re.DOTALL)  # the library's errors quote secrets


@dataclass
class Login:
    api: Any
    """An `ApiClient`."""
    renew_at: float
    """By `time.time`. A credential without an expiry is renewed once the server rejects it."""


class Authenticator:
    """Decides when to log in again. The library's `refresh_token` only polls, once a minute: it
    ignores rejections and new certificates, and ends at its first failure."""

    def __init__(self, options: ClusterOptions, location: str) -> None:
        self._options = options
        self._location = location
        self._login = SharedConnection(self._log_in, lambda login: time.time() < login.renew_at)
        # A new certificate takes a new client. The old one stays open for its watches and logs.
        self._clients: dict[object, Any] = {}

    async def login(self, rejected: Login | None = None) -> Login:
        if rejected:
            rejected.renew_at = 0
        try:
            return await self._login.get()
        except BackendError:
            if rejected or not (old := self._login.current):
                raise
            # A failed renewal must not end a wait while the old token still works.
            old.renew_at = time.time() + _RETRY_PAUSE
            return old

    async def close(self) -> None:
        await self._login.release()
        for api in self._clients.values():
            await api.close()

    async def _log_in(self) -> Login:
        run = anyio.to_thread.run_sync
        access = await run(find_access, self._options, self._location)
        try:
            # The library blocks while it is imported and reads files, so it gets a loop of its own.
            settings, renew_at, key = await run(
                lambda: asyncio.run(asyncio.wait_for(_load(access), _LOGIN_TIMEOUT)),
                abandon_on_cancel=True,
            )
            if key not in self._clients:
                self._clients[key] = await _new_client(settings)
        except TimeoutError:
            raise BackendUnavailableError(f"the login for {access.server} took too long") from None
        except Exception as error:  # the library has no error tree of its own
            source = f"the context {access.context}" if access.context else "this pod's account"
            cause = _QUOTED_ENTRY.sub("", str(error))
            raise BackendRefusedError(f"cannot log in with {source}: {cause}") from None
        self._clients[key].configuration = settings
        return Login(self._clients[key], renew_at)


async def _load(access: Access) -> tuple[Any, float, object]:
    """The library's settings, when to renew them, and a key that changes with any but the token."""
    from kubernetes_asyncio import client, config
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    settings: Any = client.Configuration()
    renew_at = math.inf
    if access.context is None:
        config.load_incluster_config(settings)  # it rereads the token when kubelet replaces it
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
            # Wait at least a second: a program may return a cached token until it has expired.
            renew_at = time.time() + max(1.0, (expiry.timestamp() - time.time()) * _RENEW_AT)
        # The library's `trust_env` would also proxy loopback, and .netrc would clash with a token.
        settings.proxy = settings.proxy or proxy_for(settings.host)
    if address(settings.host) != access.server:
        raise ValueError(f"it no longer leads to {access.server}")
    if settings.proxy and not settings.proxy.startswith(("http://", "https://")):
        raise ValueError("the proxy's URL must start with http:// or https://")
    # A token file may end in a newline, which a header cannot hold.
    settings.api_key = {name: token.strip() for name, token in settings.api_key.items()}
    settings.disable_strict_ssl_verification = True  # many clusters' CAs fail it, unlike in kubectl
    settings.connection_pool_maxsize = 0  # with the default, 100 followed logs block every call
    paths = settings.ssl_ca_cert, settings.cert_file, settings.key_file
    versions = [(path, os.stat(path).st_mtime_ns) for path in paths if path]
    key = (settings.proxy, settings.tls_server_name, settings.verify_ssl, *versions)
    return settings, renew_at, key


async def _new_client(settings: Any) -> Any:
    from kubernetes_asyncio.client import ApiClient

    api: Any = ApiClient(settings)  # it needs the running loop, so it loads its certificates there
    api.user_agent = "asyncjobx"
    # The library's session follows redirects, which would send secrets to another address, and
    # buffers 4 MiB for each stream. Ours takes over its connector, which holds the TLS settings.
    original = api.rest_client.pool_manager
    session = await http_session(settings.host, connector=original.connector, proxy=False)
    original.detach()
    api.rest_client.pool_manager = session
    return api


def _resolve_login_program(document: object, user: str, folder: str) -> None:
    """Resolve a relative command against the kubeconfig's folder, as kubectl does."""
    for entry in list_at(document, "users"):
        login = dict_at(entry, "user", "exec")
        if text_at(entry, "name") == user and os.sep in text_at(login, "command"):
            login["command"] = os.path.abspath(os.path.join(folder, login["command"]))
