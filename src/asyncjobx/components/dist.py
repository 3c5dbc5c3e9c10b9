"""PyTorch programs on one node or several, under torchrun."""

from __future__ import annotations

import os
import re
from importlib import resources

from asyncjobx.components._common import exactly_one
from asyncjobx.components.structured_arg import StructuredNameArgument, parse_nnodes, with_processes
from asyncjobx.model.app import AppDef, Role
from asyncjobx.model.errors import ComponentError
from asyncjobx.model.macros import macros
from asyncjobx.specs import parse_mounts, resource

# The Python beside torchrun is the one that has PyTorch.
_FIND_PYTHON = (
    't=$(command -v torchrun); for p in ${t:+"${t%/*}/python3" "${t%/*}/python"} python; '
    'do command -v "$p" >/dev/null && exec "$p" -c "$@"; done; exec python3 -c "$@"'
)
# The current folder leaves sys.path, so that a user's random.py does not replace a module.
_UNPACK = (
    "import sys; sys.path = [p for p in sys.path if p]; import base64, zlib; "
    "exec(compile(zlib.decompress(base64.b64decode(sys.argv.pop(1))), 'torchrun_node', 'exec'))"
)
_DEBUG_ENV = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "NCCL_DESYNC_DEBUG": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_SHOW_CPP_STACKTRACES": "1",
}


def ddp(
    *script_args: str,
    script: str | None = None,
    m: str | None = None,
    image: str | None = None,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 1024,
    j: str = "1x2",
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    mounts: list[str] | None = None,
    debug: bool = False,
    tee: int = 3,
) -> AppDef:
    """Run a PyTorch program under torchrun, where `-j N` means N processes on one node.

    Each node is one replica. The job needs only sh and PyTorch.

    Args:
        script_args: The program's arguments.
        script: The file to run.
        m: The module to run.
        image: An image that has PyTorch, where the scheduler needs one.
        name: EXPERIMENT/RUN; either side may be empty. The app is named after the run, and that
            by default after the program.
        h: A named resource for each node. It replaces any numbers given.
        cpu: CPUs for each node.
        gpu: GPUs for each node.
        memMB: Memory for each node, in MB.
        j: NODESxPROCESSES, or MIN:MAXxPROCESSES for an elastic app.
        env: Variables, as in A=1,B=2.
        metadata: The app's metadata, as in team=vision.
        max_retries: How often the app starts again after a failure.
        rdzv_port: The port on replica 0 where the nodes meet. With c10d, another if it is taken.
        rdzv_backend: torchrun's rendezvous backend, such as c10d or static.
        rdzv_conf: torchrun's rendezvous settings, as in join_timeout=900.
        mounts: Mounts, as in type=bind,src=/data,dst=/data,readonly.
        debug: Turn on the slow checks of CUDA, NCCL and torch.distributed.
        tee: The streams whose lines get their local rank: 0 none, 1 stdout, 2 stderr, 3 both.
    """
    _, program = exactly_one({"--script": script, "-m": m})
    least, nodes, processes, nnodes = parse_nnodes(j)
    if tee not in range(4):
        raise ComponentError(f"tee must be 0, 1, 2 or 3, not {tee!r}")
    if not 0 < rdzv_port < 65536:
        raise ComponentError(f"rdzv_port must be from 1 to 65535, not {rdzv_port}")
    names = StructuredNameArgument.parse_from(name, m, script)
    stem = StructuredNameArgument.parse_from("", m, script).run_name
    flags = [
        f"--nnodes={nnodes}",
        f"--nproc_per_node={processes}",
        f"--rdzv_backend={rdzv_backend}",
        f"--rdzv_id={macros.app_id}",
        *([f"--rdzv_conf={rdzv_conf}"] if rdzv_conf else []),
        f"--tee={tee}",
        "--role=",
        *(["--module"] if m else []),
    ]
    packed = resources.files("asyncjobx.components._jobs") / "torchrun_node.b64"
    node = [_UNPACK, "".join(packed.read_text("ascii").split())]
    role = Role(
        re.sub(r"[^A-Za-z0-9_.-]", "_", stem).lstrip(".-")[:100] or "worker",
        image,
        entrypoint="sh",
        args=["-c", _FIND_PYTHON, "torchrun", *node, str(rdzv_port), *flags, "--", program],
        env={
            "TORCHX_TRACKING_EXPERIMENT_NAME": names.experiment_name,
            "TORCHX_TRACKING_RUN_NAME": names.run_name,
            "LOGLEVEL": os.environ.get("LOGLEVEL", "WARNING"),
            **(_DEBUG_ENV if debug else {}),
            **(env or {}),
        },
        num_replicas=nodes,
        min_replicas=least if least < nodes else None,
        max_retries=max_retries,
        resource=resource(cpu, gpu, memMB, h),
        port_map={"c10d": rdzv_port},
        mounts=parse_mounts(mounts or ()),
    )
    role.args += script_args
    return AppDef(names.run_name, [role], dict(metadata or {}))


def torchrun(
    *script_args: str,
    script: str | None = None,
    m: str | None = None,
    image: str | None = None,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 1024,
    j: str = "1x2",
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    mounts: list[str] | None = None,
    debug: bool = False,
    tee: int = 3,
) -> AppDef:
    """As dist.ddp, but `-h NAME -j N` means N nodes with one process for each GPU."""
    options = {**locals(), "j": with_processes(j, h) if h else j}
    return ddp(*options.pop("script_args"), **options)


def spmd(
    *args: str,
    script: str | None = None,
    m: str | None = None,
    image: str | None = None,
    name: str = "/",
    h: str = "gpu.small",
    j: str = "1x1",
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
) -> AppDef:
    """As dist.ddp on a named resource, where `-j N` means N nodes with one process for each GPU."""
    options = {**locals(), "j": with_processes(j, h)}
    return ddp(*options.pop("args"), **options)


# The three share their flags, so the help for those is written once.
_notes = (ddp.__doc__ or "").partition("\n")[2]
torchrun.__doc__ = f"{torchrun.__doc__}\n{_notes}"
spmd.__doc__ = f"{spmd.__doc__}\n{_notes.replace('script_args:', 'args:')}"
