"""botocore's exceptions as our own."""

from __future__ import annotations

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import HttpRefusedError, HttpUnavailableError, int_at, text_at, value_at

_THROTTLED = {
    "TooManyRequestsException",
    "Throttling",
    "ThrottlingException",
    "ThrottledException",
    "RequestLimitExceeded",
    "SlowDown",
}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "MissingAuthenticationTokenException",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_QUOTA = {"ResourceLimitExceeded", "LimitExceededException", "ServiceQuotaExceededException"}

# Exceptions are matched by name, because botocore is imported only by the first call.
_NO_CREDENTIALS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "CredentialRetrievalError",
    "ProfileNotFound",
    "SSOError",
    "TokenRetrievalError",
    "LoginError",
}
_NEVER_CONNECTED = {"ClientConnectorError", "ConnectionTimeoutError", "gaierror"}
_IN_TRANSIT = {"HTTPClientError", "ConnectionError", "IncompleteReadError"}
_RENEW = "Sign in again (aws sso login, aws configure), or set the option profile"


class BadCredentials(BackendRefusedError):
    """The credentials are missing, expired or wrong."""


def translate(error: Exception, service: str, operation: str) -> AsyncJobXError:
    """`service` is the name for messages, with its region."""
    kinds = _kinds(error)
    if kinds & _NO_CREDENTIALS:
        return BadCredentials(f"no usable AWS credentials: {str(error).rstrip('.')}. {_RENEW}")
    if "ClientError" in kinds and isinstance(reply := getattr(error, "response", None), dict):
        return _from_reply(reply, service, operation)
    if "ParamValidationError" in kinds:
        return HttpRefusedError(
            f"the {operation} request is not valid: {' '.join(str(error).split())}"
        )
    # botocore sends its own requests for credentials, so it still has errors of transport.
    if "SSLError" in kinds:
        return HttpRefusedError(f"cannot trust {service}: {error}")
    if _kinds(value_at(getattr(error, "kwargs", None), "error")) & _NEVER_CONNECTED:
        return BackendUnavailableError(f"cannot reach {service}: {error}")
    if "BotoCoreError" in kinds and not kinds & _IN_TRANSIT:
        return HttpRefusedError(f"cannot call {service}: {error}")
    return HttpUnavailableError(f"{service} gave no readable reply to {operation}: {error}")


def _from_reply(reply: object, service: str, operation: str) -> AsyncJobXError:
    code, reason = text_at(reply, "Error", "Code"), text_at(reply, "Error", "Message")
    status = int_at(reply, "ResponseMetadata", "HTTPStatusCode") or 500
    reason = " ".join(reason[:2000].split())  # a proxy may send a whole page
    said = f"{reason.rstrip('.')} ({code})" if reason else code or f"status {status}"
    if code in _THROTTLED or status == 429:
        message = f"{service} is throttling {operation}"
        return HttpUnavailableError(message, 429, retry_after=1.0, sent=False)
    if status >= 500 or status == 408:
        return HttpUnavailableError(f"{service} failed at {operation}: {said}")
    if code in _BAD_CREDENTIALS or "security token included in the request" in reason:
        return BadCredentials(f"{service} refused the credentials: {said}. {_RENEW}")
    if code in _QUOTA or "maximum number of" in reason.lower():
        advice = "Wait for other jobs to end, or ask for more in Service Quotas"
        return HttpRefusedError(f"a quota of {service} is used up: {said}. {advice}", code=code)
    return HttpRefusedError(f"{service} refused {operation}: {said}", status, code=code)


def _kinds(error: object) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}
