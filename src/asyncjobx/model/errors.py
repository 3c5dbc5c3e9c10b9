"""The error tree. Everything that asyncjobx raises on purpose is an `AsyncJobXError`.

The two errors that carry a status are in `status.py`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class AsyncJobXError(Exception):
    """The root of the tree."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses build their message from other arguments, so a copy must skip __init__.
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(cls: type[AsyncJobXError], args: tuple[object, ...]) -> AsyncJobXError:
    error = cls.__new__(cls)
    error.args = args
    return error


class UsageError(AsyncJobXError, ValueError):
    """The caller asked for something wrong. Nothing was started."""


class InvalidAppError(UsageError):
    """An app is malformed. `field` is the path to the fault, such as `roles[0].env.SEED`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class InvalidOptionError(UsageError):
    """A scheduler option is unknown, missing or of the wrong type. `key` names it."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class InvalidHandleError(UsageError):
    """A handle or an app id is malformed."""


class InvalidCursorError(UsageError):
    """A log cursor is malformed, or belongs to another app."""


class ConfigError(UsageError):
    """A configuration, app or overlay file cannot be used."""


class ComponentError(UsageError):
    """A component cannot be found, loaded or called with these arguments."""


class UnsupportedError(UsageError):
    """The scheduler cannot do this, and the job would be wrong without it."""


class UnknownPluginError(UsageError):
    """No installed plugin offers this name, or the configuration blocks it."""


class AdmissionError(AsyncJobXError):
    """A policy refused the app, or a required policy cannot be loaded. Nothing was submitted."""

    def __init__(self, policy: str, message: str, distribution: str | None = None) -> None:
        source = f" of {distribution}" if distribution else ""
        super().__init__(f"refused by policy {policy}{source}: {message}")
        self.policy = policy
        self.message = message


class UnknownAppError(AsyncJobXError, LookupError):
    """The backend answered, and has no such app."""

    def __init__(self, handle: str, message: str = "") -> None:
        super().__init__(message or f"unknown app: {handle}")
        self.handle = handle


class AppExistsError(AsyncJobXError):
    """The id is taken by an app that differs from the one submitted."""

    def __init__(self, handle: str) -> None:
        super().__init__(
            f"{handle} exists, and was submitted with another app, options or workspace; "
            "choose another id"
        )
        self.handle = handle


class BackendError(AsyncJobXError):
    """The backend did not do what it was asked."""


class BackendRefusedError(BackendError):
    """The backend said no: credentials, quota, an unknown queue. Asking again will not help."""


class BackendUnavailableError(BackendError):
    """The backend cannot be reached or is throttling. `retry_after` is its hint, in seconds."""

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class SubmitUnknownError(BackendError):
    """A submit may or may not have reached the backend. Repeating it under its id is safe."""

    def __init__(self, handle: str, cause: str) -> None:
        super().__init__(
            f"cannot tell whether {handle} was submitted ({cause}); "
            "submitting it again under the same id is safe"
        )
        self.handle = handle


class WorkspaceError(AsyncJobXError):
    """A workspace cannot be read, built or pushed."""


class OutputError(AsyncJobXError):
    """A run's outputs cannot be read, copied or removed."""


class HomeError(AsyncJobXError):
    """The home cannot be read or written, or a newer release wrote it."""


class PluginError(AsyncJobXError):
    """A plugin failed to load, or raised an error that it should have translated."""


class PluginConflictError(PluginError):
    """Several distributions offer one name, and nothing says which is meant."""


class RunnerClosedError(AsyncJobXError):
    """The Runner was closed before or during this call. Its jobs go on."""

    def __init__(self) -> None:
        super().__init__("the Runner is closed")


class PlanWarning(UserWarning):
    """The scheduler runs the app, but cannot honour a part of it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message that names the nearest known word, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word[:100], list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
