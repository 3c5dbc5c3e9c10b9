"""Keeps secrets apart from the app while it is planned, and reads their values at submit."""

from __future__ import annotations

import copy
import dataclasses
import os
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path

from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import AsyncJobXError, InvalidAppError, UnsupportedError
from asyncjobx.model.secrets import Secret
from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.scheduler import Capabilities
from asyncjobx.runner.submitting.shells import shell_drops

References = dict[str, dict[str, Secret]]
Values = Mapping[str, Mapping[str, str]]
_MAX_BYTES = 128 * 1024 - 1024  # Linux starts no process with a variable of 128 KiB
_SHORTEST_REDACTED = 4  # masking shorter text would garble the message, and show the value by it


def take_secrets(app: AppDef, scheduler: str, capabilities: Capabilities) -> References:
    """Move the secrets out of the roles' `env`, so that no scheduler can render one as text."""
    references: References = {}
    for role in app.roles:
        for name in [name for name, value in role.env.items() if isinstance(value, Secret)]:
            if not capabilities.secrets:
                advice = capabilities.secret_advice or "use the backend's own secret store"
                raise UnsupportedError(
                    f"role {role.name}: {scheduler} has no private way to give the secret {name} "
                    f"to a job; {advice}"
                )
            if app.inputs and shell_drops(role, name):
                raise UnsupportedError(
                    f"role {role.name}: a function cannot get the secret {name}; "
                    "name it with letters, digits and _"
                )
            secret = role.env.pop(name)
            if secret.source == "from_file":  # the submit may come later, from another folder
                secret = Secret.from_file(Path(os.path.expanduser(secret.name)).absolute())
            references.setdefault(role.name, {})[name] = secret
    return references


def with_secrets(app: AppDef, references: References) -> AppDef:
    """The app with the references back in `env`, for a plan to show."""
    if not references:
        return app
    roles = [copy.copy(role) for role in app.roles]
    for role in roles:
        role.env = {**role.env, **references.get(role.name, {})}
    return dataclasses.replace(app, roles=roles)


def files_of_secrets(app: AppDef) -> set[str]:
    secrets = (v for role in app.roles for v in role.env.values() if isinstance(v, Secret))
    return {secret.name for secret in secrets if secret.source == "from_file"}


def check_not_shipped(secret_files: set[str], workspace: Workspace, files: Collection[str]) -> None:
    """Refuse a workspace that would carry the file of a secret along. Blocks."""
    for name in secret_files:
        path = Path(name).expanduser().resolve()
        for source, folder in workspace.projects.items():
            root = Path(source.removeprefix("file://")).expanduser().resolve()
            if path == root or (
                path.is_relative_to(root)
                and posixpath.normpath(posixpath.join(folder, path.relative_to(root))) in files
            ):
                raise InvalidAppError(
                    "workspace",
                    f"{name} holds a secret, and would travel with the workspace; "
                    "list it in .asyncjobxignore, or move it elsewhere",
                )


def read_secrets(references: References, environment: Mapping[str, str]) -> Values:
    """Blocks."""
    return {
        role: {
            name: _read(secret, environment, f"{role}.env.{name}")
            for name, secret in secrets.items()
        }
        for role, secrets in references.items()
    }


def redact(error: AsyncJobXError, values: Values) -> None:
    """Mask the values in an error's message: a backend may quote the request that it refuses."""
    texts = {v for role in values.values() for v in role.values() if len(v) >= _SHORTEST_REDACTED}
    if not texts:
        return
    message = str(error)
    for text in sorted(texts, key=len, reverse=True):
        message = message.replace(text, "***").replace(repr(text)[1:-1], "***")
    error.args = (message,)
    # The client's own exception may hold the whole request.
    error.__cause__ = error.__context__ = None


def _read(secret: Secret, environment: Mapping[str, str], at: str) -> str:
    if secret.source == "from_env":
        if (value := environment.get(secret.name)) is None:
            raise InvalidAppError(at, f"the secret's variable {secret.name} is not set")
    else:
        try:
            with open(secret.name, encoding="utf-8-sig") as file:
                value = file.read(2 * _MAX_BYTES).rstrip()
        except OSError as error:
            problem = f"cannot read the secret's file {secret.name}: {error.strerror}"
            raise InvalidAppError(at, problem) from None
        except UnicodeDecodeError:
            value = "\0"  # refused below, where no exception holds the file's bytes
        if not value:
            raise InvalidAppError(at, f"the secret's file {secret.name} is empty")
        if "\0" in value:
            raise InvalidAppError(at, f"the secret's file {secret.name} is not UTF-8 text")
    if len(os.fsencode(value)) > _MAX_BYTES:
        raise InvalidAppError(at, f"{secret!r} is too large for an environment variable")
    return value
