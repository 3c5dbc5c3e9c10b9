"""A role's command for a backend that gives all of its replicas one container specification."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from asyncjobx.model.app import Role
from asyncjobx.model.errors import UnsupportedError
from asyncjobx.model.macros import macros
from asyncjobx.plugins.contracts.outputs import OUTPUT_ENV
from asyncjobx.plugins.kit.rendering import (
    RANK0_ENV,
    ShellExpression,
    check_utf8,
    replica_env,
    shell_keeps,
    shell_word,
)


@dataclass(frozen=True, kw_only=True)
class RoleCommand:
    """One command for all replicas of a role, for a backend that takes one container specification.

    A POSIX shell in the container works out what differs between replicas and attempts.
    """

    env: dict[str, str]
    """The variables for the backend to set."""
    script: str
    """Shell code that sets the other variables, and then runs the role's program with `exec`."""
    argv: list[str] | None
    """The same command as a list, or None if it needs a shell."""

    @classmethod
    def render(
        cls,
        role: Role,
        app_id: str,
        *,
        replica_id: str,
        attempt: str,
        rank0_host: str,
        backend_takes: Callable[[str, str], bool] = lambda name, value: True,
        make_output_dir: bool = False,
    ) -> RoleCommand:
        """Build the role's command and environment, with its macros filled in.

        Args:
            replica_id: As for `replica_env`, like `attempt` and `rank0_host`. Each is text, or a
                `ShellExpression` if it is known only in the container.
            backend_takes: Given a variable's name and value, whether the backend can set it. The
                shell sets the others.
            make_output_dir: Have the shell first create the folder that `OUTPUT_ENV` names.

        Raises:
            UnsupportedError: A text is not UTF-8. Or a variable's name is not valid in a shell, and
                the entrypoint has a `=`, so that `env` cannot pass the variable either.
        """
        for text in (role.entrypoint, *role.args, *role.env, *role.env.values()):
            check_utf8(text)
        own = replica_env(replica_id=replica_id, attempt=attempt, rank0_host=rank0_host)
        values = macros.Values("", app_id, replica_id, RANK0_ENV)
        varies = isinstance(replica_id, ShellExpression)
        env = {name: value for name, value in own.items() if not isinstance(value, ShellExpression)}
        words = {name: f'"{value}"' for name, value in own.items() if name not in env}
        for name, value in role.env.items():
            if name in own:
                continue
            filled = values.substitute(value)
            if (varies and macros.replica_id in value) or not backend_takes(name, filled):
                words[name] = shell_word(value, values.to_dict())
            else:
                env[name] = filled
        command = [role.entrypoint, *role.args]
        argv = None if words or make_output_dir else list(map(values.substitute, command))

        # A shell cannot export a name such as `a.b`, and some drop those that they inherit.
        odd = {name: shlex.quote(value) for name, value in env.items() if not shell_keeps(name)}
        odd |= {name: word for name, word in words.items() if not shell_keeps(name)}
        if odd and "=" in role.entrypoint:
            raise UnsupportedError(
                f"role {role.name}: a variable named {next(iter(odd))!r} cannot be passed to "
                "an entrypoint with '=' in it"
            )
        prefix = ["env", "--", *(f"{shlex.quote(k)}={v}" for k, v in odd.items())] if odd else []
        program = [shell_word(word, values.to_dict()) for word in command]
        steps = [f"export {name}={word}" for name, word in words.items() if name not in odd]
        if make_output_dir:
            steps.append(f'mkdir -p "${OUTPUT_ENV}" || exit')
        steps.append(" ".join(["exec", *prefix, *program]))
        return cls(env=env, script="; ".join(steps), argv=argv)

    @staticmethod
    def fill_macros(role: Role, app_id: str) -> Role:
        """Return a copy of the role with its macros filled in, to read overlays from.

        `${replica_id}` stays if the role has several replicas.
        """
        replica_id = macros.replica_id if role.num_replicas > 1 else "0"
        return macros.Values("", app_id, replica_id, RANK0_ENV).apply(role)
