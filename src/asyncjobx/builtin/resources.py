"""The generic named resources."""

import functools

from asyncjobx.model.app import Resource
from asyncjobx.plugins import Provider

_SIZES = {  # CPUs, GPUs, MB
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


def providers() -> list[Provider]:
    return [Provider(name, functools.partial(Resource, *size)) for name, size in _SIZES.items()]
