"""The exceptions of Google's clients as our own."""

from __future__ import annotations

import re

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import HttpRefusedError, HttpUnavailableError
from asyncjobx_gcp.options import Place

_THROTTLE_PAUSE = 5.0  # seconds; quotas are counted by the minute

_RENEW = (
    "Sign in with `gcloud auth application-default login`, or set $GOOGLE_APPLICATION_CREDENTIALS"
)
_NEVER_CONNECTED = ("failed to connect to all addresses", "dns resolution", "errors resolving")
_BAD_PLACE = re.compile(
    r"(?i)(invalid|unknown|unsupported) (location|project)|^location \S+ is not"
)
_REFUSALS = {
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
    "PERMISSION_DENIED",
    "UNIMPLEMENTED",
}


class BadCredentials(BackendRefusedError):
    """The credentials are missing, expired or wrong."""


def translate(error: Exception, service: str, method: str, place: Place) -> AsyncJobXError:
    """A refusal's `code` is the name of its gRPC status."""
    # Read by attribute, because Google's modules are imported only by the first call.
    code = getattr(getattr(error, "grpc_status_code", None), "name", "")
    said = _one_line(getattr(error, "message", None) or error)
    if code == "UNAUTHENTICATED":
        return BadCredentials(f"{service} refused the credentials: {said}. {_RENEW}")
    if code == "RESOURCE_EXHAUSTED":
        if method != "CreateJob" or "per minute" in said.lower():
            message = f"{service} is throttling project {place.project}: {said}"
            return HttpUnavailableError(message, 429, retry_after=_THROTTLE_PAUSE, sent=False)
        advice = "Wait for other jobs to end, or ask for more in the console's Quotas page"
        return HttpRefusedError(f"a quota of project {place.project} is used up: {said}. {advice}")
    # Google gives either code for both a missing and a forbidden resource.
    if code in ("NOT_FOUND", "PERMISSION_DENIED") or (
        code in _REFUSALS and _BAD_PLACE.search(said)
    ):
        return HttpRefusedError(
            f"{service} refused {method} in project {place.project!r}, location "
            f"{place.location!r}: {said}. Check the options project and location, that the API is "
            "enabled there, and your IAM roles",
            code=code,
        )
    if code in _REFUSALS:
        return HttpRefusedError(f"{service} refused {method}: {said}", code=code)
    if any(words in said.lower() for words in _NEVER_CONNECTED):
        return BackendUnavailableError(f"cannot reach {service}: {said}")
    return HttpUnavailableError(f"{service} gave no readable reply to {method}: {said}")


def translate_sign_in(error: Exception) -> AsyncJobXError:
    """An error in finding credentials or in getting a token for them."""
    said = _one_line(error.args[0] if error.args else error)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "TransportError" in kinds or getattr(error, "retryable", False):
        return BackendUnavailableError(f"cannot get a Google Cloud access token: {said}")
    problem = "expired or were revoked" if "RefreshError" in kinds else "are missing or unusable"
    return BadCredentials(f"the Google Cloud credentials {problem}: {said}. {_RENEW}")


def _one_line(text: object) -> str:
    return " ".join(str(text)[:2000].split()).rstrip(".")
