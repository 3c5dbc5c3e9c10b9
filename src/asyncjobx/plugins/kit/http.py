"""An aiohttp session with safe defaults, and HTTP's failures as our own errors.

The core does not depend on aiohttp: a plugin that calls `http_session` or `http_errors` must.

    session = await http_session(url)
    with http_errors(f"Ray at {url}"):
        async with session.get(f"{url}/api/jobs/") as response:
            if response.status >= 300:
                raise http_error(f"Ray said {response.reason}", response.status, response.headers)
"""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio.to_thread

from asyncjobx.model.errors import BackendRefusedError, BackendUnavailableError, SubmitUnknownError

if TYPE_CHECKING:
    import aiohttp

_CONNECT_TIMEOUT = 20
_LONGEST_RETRY_AFTER = 60.0


class HttpRefusedError(BackendRefusedError):
    """`status` is the HTTP status, or 0 if there was no reply. `code` is the API's own for it."""

    def __init__(self, message: str, status: int = 0, *, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class HttpUnavailableError(BackendUnavailableError):
    """`status` is the HTTP status, or 0 if there was no reply.

    `sent` is false if the request cannot have had an effect: it found no connection, or was
    throttled. Otherwise a submit must raise `SubmitUnknownError`, as `submit_errors` does.
    """

    def __init__(
        self, message: str, status: int = 0, *, retry_after: float | None = None, sent: bool = True
    ) -> None:
        super().__init__(message, retry_after=retry_after)
        self.status = status
        self.sent = sent


async def http_session(
    url: str,
    *,
    connector: aiohttp.BaseConnector | None = None,
    read_timeout: float | None = None,
    proxy: str | bool = True,
    middlewares: Sequence[aiohttp.ClientMiddlewareType] = (),
) -> aiohttp.ClientSession:
    """Make a session that follows no redirect, keeps no cookies and never reads `.netrc`.

    Args:
        url: The server's address, which chooses the proxy.
        connector: By default a TCP connector with no limit on connections.
        read_timeout: The seconds of silence after which a connection counts as dead.
        proxy: A URL, True for `proxy_for(url)`, or False for none. A Unix socket's connector never
            gets a proxy.
        middlewares: They see every request of the session, also those of another library.

    Returns:
        The session. The caller closes it, which closes the connector too.
    """
    await anyio.to_thread.run_sync(importlib.import_module, "aiohttp")  # The import is slow.
    import aiohttp

    if isinstance(connector, aiohttp.UnixConnector):
        proxy = False
    return aiohttp.ClientSession(
        connector=connector or aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=read_timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        # aiohttp's `trust_env` would also send the `default` login of .netrc to any host.
        proxy=proxy_for(url) if proxy is True else proxy or None,
        middlewares=[*middlewares, _refuse_redirects],
    )


def proxy_for(url: str) -> str | None:
    """The proxy that $HTTP_PROXY, $HTTPS_PROXY and $NO_PROXY choose. Loopback gets none."""
    parts = urlsplit(url)
    try:
        is_local = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        is_local = parts.hostname == "localhost"
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or is_local or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def http_error(
    message: str, status: int, headers: Mapping[str, str] | None = None
) -> HttpRefusedError | HttpUnavailableError:
    """Return the error for a failed reply, for the caller to raise.

    Args:
        message: The error's whole text.
        status: The reply's HTTP status.
        headers: The reply's headers. Retry-After gives `retry_after`, of at most a minute.

    Returns:
        `HttpUnavailableError` for 408, 429 and 5xx, which are worth a retry, and otherwise
            `HttpRefusedError`.
    """
    if status not in (408, 429) and status < 500:
        return HttpRefusedError(message, status)
    retry_after = _retry_after((headers or {}).get("Retry-After", ""))
    return HttpUnavailableError(message, status, retry_after=retry_after, sent=status != 429)


@contextlib.contextmanager
def http_errors(server: str) -> Iterator[None]:
    """Turn the exceptions of aiohttp and the OS into our own, whichever client sends the request.

    Put the reading of the reply inside the block too.

    Args:
        server: The backend's name in messages.

    Raises:
        HttpRefusedError: The certificate or the URL is bad, or the proxy refused.
        HttpUnavailableError: There was no connection, or no usable reply.
    """
    import aiohttp

    try:
        yield
    except aiohttp.ClientSSLError as error:
        raise HttpRefusedError(f"cannot trust {server}: {error}") from error
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise HttpUnavailableError(f"cannot reach {server}: {error}", sent=False) from error
    # The next three are not chained: they quote the request's token or the proxy's password.
    except aiohttp.InvalidURL:
        raise HttpRefusedError(f"the URL of {server}, or of its proxy, is not valid") from None
    except aiohttp.ClientHttpProxyError as error:
        message = f"cannot reach {server}: the proxy answered {error.status} {error.message}"
        if error.status < 500:
            raise HttpRefusedError(message) from None
        raise HttpUnavailableError(message, sent=False) from None
    except aiohttp.ClientResponseError as error:
        raise HttpUnavailableError(f"no usable reply from {server}: {error.message}") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise HttpUnavailableError(f"no reply from {server}: {cause}") from error


@contextlib.contextmanager
def submit_errors(handle: str) -> Iterator[None]:
    """Wrap the request that starts a job. Put it outside `http_errors`.

    Args:
        handle: The submission's handle.

    Raises:
        SubmitUnknownError: In place of an `HttpUnavailableError` whose request was `sent`, as the
            job may have started.
    """
    try:
        yield
    except HttpUnavailableError as error:
        if error.sent:
            raise SubmitUnknownError(handle, str(error)) from error
        raise


@contextlib.contextmanager
def ignoring(*refusals: int | str) -> Iterator[None]:
    """Suppress an `HttpRefusedError` that has one of these statuses or codes."""
    try:
        yield
    except HttpRefusedError as error:
        if error.status not in refusals and error.code not in refusals:
            raise


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A redirect would take tokens and secrets to another address.

    This is a middleware so that it also covers WebSockets and other libraries' requests.
    """
    response = await send(request)
    if response.status in (301, 302, 303, 307, 308):
        response.close()
        raise HttpRefusedError(
            f"{request.url.origin()} answered {response.status}, and redirects are not followed; "
            "configure the server's own address",
            response.status,
        )
    return response


def _retry_after(header: str) -> float | None:
    """The header is a number of seconds or a date."""
    try:
        if header.isdecimal():
            seconds = float(header)
        else:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)
