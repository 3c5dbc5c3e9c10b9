"""The `name` and `j` arguments of the `dist` components, for components of your own."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import PurePosixPath

from asyncjobx.components._common import exactly_one
from asyncjobx.model.errors import ComponentError
from asyncjobx.specs import resource

_TOPOLOGY = re.compile(r"(?:(?:(?P<least>\d+):)?(?P<nodes>\d+)x)?(?P<processes>\d+)")


@dataclass
class StructuredNameArgument:
    """`EXPERIMENT/RUN`, where either side may be empty. A name with no slash is the run's."""

    experiment_name: str
    run_name: str

    def __str__(self) -> str:
        return f"{self.experiment_name}/{self.run_name}"

    @classmethod
    def parse_from(
        cls,
        name: str,
        m: str | None = None,
        script: str | None = None,
        default_experiment_name: str = "default-experiment",
    ) -> StructuredNameArgument:
        """By default the run is named after the program, which is the module `m` or `script`."""
        _, program = exactly_one({"--script": script, "-m": m})
        stem = program.rpartition(".")[2] if m else PurePosixPath(program).stem
        experiment, _, run = name.partition("/") if "/" in name else ("", "", name)
        return cls(experiment or default_experiment_name, run or stem)


@dataclass
class StructuredJArgument:
    """`NODESxPROCESSES`, or `NODES` with one process for each GPU of a named resource."""

    nnodes: int
    nproc_per_node: int

    def __str__(self) -> str:
        return f"{self.nnodes}x{self.nproc_per_node}"

    @classmethod
    def parse_from(cls, h: str, j: str) -> StructuredJArgument:
        least, nodes, processes, _ = parse_nnodes(with_processes(j, h))
        if least < nodes:
            raise ComponentError(f"j must look like 2 or 2x8 here, not {j!r}, which is elastic")
        return cls(nodes, processes)


def parse_nnodes(j: str) -> tuple[int, int, int, str]:
    """The fewest nodes, the most, the processes on each, and the value of torchrun's `--nnodes`."""
    if parts := _TOPOLOGY.fullmatch(str(j).strip()):
        nodes, processes = int(parts["nodes"] or 1), int(parts["processes"])
        least = int(parts["least"] or nodes)
        if 0 < least <= nodes and processes:
            return least, nodes, processes, f"{least}:{nodes}" if parts["least"] else str(nodes)
    raise ComponentError(f"j must look like 8, 2x8 or 2:4x8 (2 to 4 nodes of 8), not {j!r}")


def with_processes(j: str, h: str) -> str:
    """`j`, with one process for each GPU of `h` if it gives only the nodes."""
    gpus = resource(h=h).gpu
    if "x" not in str(j):
        if gpus < 1:
            raise ComponentError(f"{h} has no GPUs to count processes by: write -j {j}xPROCESSES")
        return f"{j}x{gpus}"
    processes = parse_nnodes(j)[2]
    if gpus > 0 and processes != gpus:
        message = f"-j {j} starts {processes} processes on each node, but {h} has {gpus} GPUs"
        warnings.warn(message, stacklevel=3)
    return j
