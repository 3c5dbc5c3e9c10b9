"""The `docker` scheduler and the `docker` workspace builder."""

from asyncjobx.plugins import Provider, hookimpl

__all__: list[str] = []


@hookimpl
def asyncjobx_schedulers() -> list[Provider]:
    return [
        Provider(
            "docker",
            "asyncjobx_docker.scheduler.scheduler:DockerScheduler",
            aliases=("local_docker",),
            help="A container per replica, on one Docker or Podman daemon.",
        )
    ]


@hookimpl
def asyncjobx_workspaces() -> list[Provider]:
    return [
        Provider(
            "docker",
            "asyncjobx_docker.builder.builder:DockerBuilder",
            help="Builds the workspace onto the role's image, and pushes the result.",
        )
    ]
