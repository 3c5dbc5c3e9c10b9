"""The built-in plugin. It registers through the same hooks as any other."""

from functools import partial

from asyncjobx.plugins import Provider, hookimpl

_COMPONENTS = {
    "dist": ("ddp", "spmd", "torchrun"),
    "metrics": ("tensorboard",),
    "serve": ("torchserve",),
    "utils": ("binary", "booth", "copy", "echo", "python", "sh", "touch"),
}
_RESOURCES = {  # CPUs, GPUs, MB
    "gpu.small": (8, 1, 32 * 1024),
    "gpu.medium": (16, 2, 64 * 1024),
    "gpu.large": (32, 4, 128 * 1024),
    "gpu.xlarge": (64, 8, 256 * 1024),
    "cpu.nano": (1, 0, 512),
    "cpu.micro": (1, 0, 1024),
    "cpu.small": (1, 0, 2 * 1024),
    "cpu.medium": (2, 0, 4 * 1024),
    "cpu.large": (2, 0, 8 * 1024),
    "cpu.xlarge": (8, 0, 32 * 1024),
}


@hookimpl
def asyncjobx_schedulers() -> list[Provider]:
    return [
        Provider(
            "local",
            "asyncjobx.builtin.local.scheduler:LocalScheduler",
            aliases=("local_cwd",),
            help="Processes on this machine",
        )
    ]


@hookimpl
def asyncjobx_workspaces() -> list[Provider]:
    return [
        Provider(
            "dir",
            "asyncjobx.builtin.dir_workspace:DirWorkspaceBuilder",
            help="A snapshot folder, named by its content",
        )
    ]


@hookimpl
def asyncjobx_trackers() -> list[Provider]:
    return [
        Provider(
            "fsspec",
            "asyncjobx.builtin.fsspec_tracker:FsspecTracker",
            help="Files in a folder or a bucket",
        )
    ]


@hookimpl
def asyncjobx_components() -> list[Provider]:
    return [
        Provider(f"{module}.{name}", f"asyncjobx.components.{module}:{name}")
        for module, names in _COMPONENTS.items()
        for name in names
    ]


@hookimpl
def asyncjobx_named_resources() -> list[Provider]:
    from asyncjobx.model.app import Resource

    return [Provider(name, partial(Resource, *size)) for name, size in _RESOURCES.items()]
