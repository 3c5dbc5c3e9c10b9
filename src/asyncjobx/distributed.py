"""Helpers for PyTorch programs that run both under torchrun and alone.

Only the functions that need PyTorch import it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

__all__ = [
    "init_pg",
    "is_local_rank0",
    "is_rank0",
    "local_cuda_device",
    "local_device",
    "local_rank",
    "on_local_rank0_first",
    "on_rank0_first",
    "rank",
    "world_size",
]


def rank() -> int:
    """From the process group, else from `RANK`, else 0."""
    return int(dist.get_rank() if (dist := _grouped()) else os.environ.get("RANK") or 0)


def world_size() -> int:
    """From the process group, else from `WORLD_SIZE`, else 1."""
    return int(dist.get_world_size() if (dist := _grouped()) else os.environ.get("WORLD_SIZE") or 1)


def local_rank() -> int:
    """This process's number on its node: `LOCAL_RANK`, else 0."""
    if number := os.environ.get("LOCAL_RANK"):
        return int(number)
    if _grouped() and world_size() > 1:
        message = "LOCAL_RANK is not set, so every process takes it for 0; launch with torchrun"
        warnings.warn(message, stacklevel=2)
    return 0


def is_rank0() -> bool:
    """Whether this is the first process of the group."""
    return rank() == 0


def is_local_rank0() -> bool:
    """Whether this is the first process of its node."""
    return local_rank() == 0


def local_cuda_device() -> torch.device:
    """The GPU whose number is the local rank."""
    import torch

    return torch.device("cuda", local_rank())


def local_device() -> torch.device:
    """In a process group, this process's GPU with NCCL and else the CPU; outside, any GPU."""
    import torch

    if dist := _grouped():
        return local_cuda_device() if "nccl" in dist.get_backend() else torch.device("cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def init_pg(backend: str = "auto", **kwargs: Any) -> torch.device:
    """Make the default process group, and return the device to compute on.

    `auto` is NCCL where it can be used, else Gloo. Without torchrun the group has one process.
    `kwargs` go to `torch.distributed.init_process_group`.
    """
    import torch
    import torch.distributed as dist

    if backend == "auto":
        backend = "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if not launched and not kwargs.keys() & {"store", "init_method"}:
        kwargs = {"store": dist.HashStore(), "rank": 0, "world_size": 1, **kwargs}
    if "nccl" in backend:
        torch.cuda.set_device(local_cuda_device())
    dist.init_process_group(backend, **kwargs)
    return local_device()


def on_rank0_first() -> contextlib.AbstractContextManager[None]:
    """The other ranks enter the block once rank 0 has left it. Every rank must call it."""
    return _first(is_rank0)


def on_local_rank0_first() -> contextlib.AbstractContextManager[None]:
    """As `on_rank0_first`, with local rank 0 of every node going first."""
    return _first(is_local_rank0)


@contextlib.contextmanager
def _first(leads: Callable[[], bool]) -> Iterator[None]:
    dist, leader = _grouped(), leads()
    if dist and not leader:
        dist.barrier()
    try:
        yield
    finally:
        if dist and leader:
            dist.barrier()


def _grouped() -> Any:
    """`torch.distributed` if there is a process group. Never imports PyTorch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None
