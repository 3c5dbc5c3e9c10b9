"""The options of the scheduler and of the builder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncjobx import InvalidOptionError
from asyncjobx.plugins import option

_HOST_HELP = (
    "The daemon: unix://PATH or tcp://HOST:PORT. By default $DOCKER_HOST, the current Docker "
    "context, or the usual socket of Docker or Podman."
)


@dataclass(frozen=True)
class DockerOptions:
    docker_host: str | None = option(None, help=_HOST_HELP, connection=True)
    copy_env: list[str] = option(
        [], help="Globs of this shell's variables to pass on as secrets, such as WANDB_*."
    )
    env: dict[str, str] = option(
        {}, help="Variables for every replica. They beat copy_env; a role's own beat both."
    )
    privileged: bool = option(False, help="Give the containers all devices and capabilities.")
    user: str | None = option(None, help="Run as this USER or UID:GID, not as the image's user.")
    network: str | None = option(
        None, help="An existing user-defined network to join, in place of one for the app."
    )
    ports: Literal["any", "same", "none"] = option(
        "any",
        help="Where port_map is published on the daemon's machine: on any free ports, on the "
        "same numbers (replica 0 of each role only), or not at all.",
    )
    port_address: str = option(
        "127.0.0.1", help="The address that published ports listen on; 0.0.0.0 for all."
    )
    shm_mb: int | None = option(None, help="The size of /dev/shm. By default the role's memMB.")
    pull: Literal["missing", "always", "never"] = option(
        "missing", help="When to pull an image. With always, a local copy serves if that fails."
    )
    grace_period: int = option(10, help="Seconds between SIGTERM and SIGKILL.")
    daemon_logging: bool = option(
        False, help="Use the daemon's log driver and rotation, which may drop lines unnoticed."
    )

    def __post_init__(self) -> None:
        if self.grace_period < 0:
            raise InvalidOptionError("grace_period", "grace_period cannot be negative")
        if self.shm_mb is not None and self.shm_mb < 1:
            raise InvalidOptionError("shm_mb", "shm_mb must be at least 1")


@dataclass(frozen=True)
class BuilderOptions:
    docker_host: str | None = option(None, help=_HOST_HELP)
    image_repo: str | None = option(
        None,
        help="Where images are pushed for jobs on other machines, such as "
        "registry.example.com/team/jobs. It takes no tag: that is the content's digest.",
    )
    quiet: bool = option(False, help="Report no progress of builds and pushes.")
