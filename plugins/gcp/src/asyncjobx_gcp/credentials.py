"""Application default credentials, found and refreshed off the event loop.

gRPC could attach them itself, but it starts a thread for each call to do so, and reports an
expired sign-in as an outage.
"""

from __future__ import annotations

import time
from typing import Any

import anyio.to_thread

from asyncjobx import AsyncJobXError
from asyncjobx.plugins import SharedConnection
from asyncjobx_gcp.errors import translate_sign_in

Headers = list[tuple[str, str]]

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_RETRY_AFTER = 1.0  # seconds, so that a thousand calls do not each fail to sign in


class Credentials:
    def __init__(self) -> None:
        self._login = SharedConnection(self._log_in, lambda login: login[0].valid)
        self._failure: tuple[float, AsyncJobXError] | None = None

    async def headers(self) -> Headers:
        return (await self._login.get())[1]

    def forget(self, refused: Headers) -> None:
        if self._login.current and self._login.current[1] is refused:
            self._login.current = None

    async def close(self) -> None:
        await self._login.release()

    async def _log_in(self) -> tuple[Any, Headers]:
        if self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1]
        try:
            return await anyio.to_thread.run_sync(_sign_in)
        except Exception as error:
            self._failure = time.monotonic() + _RETRY_AFTER, translate_sign_in(error)
            raise self._failure[1] from error


def _sign_in() -> tuple[Any, Headers]:
    """Look up the credentials again for each token, as the user may have signed in since."""
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any = google.auth.default(scopes=_SCOPES)[0]
    credentials.refresh(Request())
    headers: dict[str, str] = {}
    credentials.apply(headers)
    return credentials, list(headers.items())
