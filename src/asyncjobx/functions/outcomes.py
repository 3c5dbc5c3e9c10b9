"""Reads what a function's job wrote; `job` has the format. Nothing else unpickles."""

from __future__ import annotations

import io
import json
import pickle
from typing import Any

from asyncjobx.functions import job
from asyncjobx.functions.packing import sent_classes
from asyncjobx.model.errors import AsyncJobXError


class FunctionError(AsyncJobXError):
    """A function's value or exception cannot be handed over as it is. The message says why."""


class RemoteTraceback(Exception):
    """The `__cause__` of a function's exception: its traceback in the job."""


class Outcome:
    """Of one attempt of one replica. `kind` is `begun`, `value`, `error` or `problem`."""

    def __init__(self, handle: str, replica: str, content: io.BytesIO) -> None:
        self._handle, self._replica, self._content = handle, replica, content
        self.kind, attempt, *version = content.readline().decode().split()
        self.attempt, self._python = int(attempt), " ".join(version)
        self.text = "" if self.kind == "value" else content.readline().decode().strip()
        self._report = _read_report(self.text) if self.kind == "error" else {}
        self.time: float = self._report.get("time", 0.0)

    def value(self) -> Any:
        """It blocks, as does `error`."""
        try:
            return self._load()
        except Exception as error:
            raise FunctionError(
                f"the value of {self._handle} cannot be unpickled here: "
                f"{type(error).__name__}: {error}"
            ) from error

    def error(self) -> Exception:
        try:
            error: object = self._load()
        except Exception:
            error = None
        # Raised here, these would end the caller's program, task or loop, and not report a failure.
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            error = FunctionError(self._report["summary"])
        trace = self._report["traceback"]
        cause = RemoteTraceback(f"in {self._replica} of {self._handle}\n{trace}")
        BaseException.__setattr__(error, "__cause__", cause)  # its class may be frozen
        if note := self._report["note"]:
            error.add_note(note)
        return error

    def _load(self) -> Any:
        return _Unpickler(self._content, self._python).load()


def _read_report(text: str) -> dict[str, Any]:
    """Raises `ValueError` if it is torn or damaged."""
    try:
        report = json.loads(text)
        return {
            "time": float(report["time"]),
            "summary": "".join(report["summary"]).strip(),
            "traceback": str(report["traceback"]).rstrip(),
            "note": str(report["note"] or ""),
        }
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the report of an error is damaged: {error!r}") from None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, python: str) -> None:
        super().__init__(file)
        self._python = python

    def find_class(self, module: str, name: str) -> Any:
        if module == job.MODULE:
            return _known_class(self._python) if name == "known_class" else getattr(job, name)
        # Plain data loads in any version, but another version's bytecode can crash the interpreter.
        if module.startswith("cloudpickle") and self._python != job.PYTHON:
            raise pickle.UnpicklingError(f"it has code of {self._python}, and this is {job.PYTHON}")
        return super().find_class(module, name)


def _known_class(python: str) -> Any:
    def find(key: str, pickled: bytes) -> Any:
        known = sent_classes.get(key)
        return _Unpickler(io.BytesIO(pickled), python).load() if known is None else known

    return find
