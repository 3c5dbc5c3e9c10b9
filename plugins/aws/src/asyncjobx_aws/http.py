"""aiobotocore's HTTP session, without redirects. Importing it is slow."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession  # type: ignore[import-untyped]


class Session(AIOHTTPSession):  # type: ignore[misc]
    """aiohttp would send the session token and the request to any host that a redirect names.

    botocore itself follows none, and aiobotocore has no setting for it.
    """

    async def _get_session(self, proxy_url: str | None) -> Any:
        session = await super()._get_session(proxy_url)
        return SimpleNamespace(request=partial(session.request, allow_redirects=False))
