"""Small components: commands, Python programs and files."""

from __future__ import annotations

import os
import shlex

from asyncjobx.components._common import exactly_one, helper_role
from asyncjobx.model.app import AppDef, Resource, Role
from asyncjobx.model.errors import ComponentError
from asyncjobx.model.macros import MACRO
from asyncjobx.specs import parse_mounts, resource


def echo(msg: str = "hello world", image: str | None = None, num_replicas: int = 1) -> AppDef:
    """Print a message.

    Args:
        msg: What to print.
        image: The image to run in, where the scheduler needs one.
        num_replicas: How many replicas print it.
    """
    # echo would interpret `-n`, and on some systems backslashes.
    plain = not msg.startswith("-") and "\\" not in msg
    role = Role(
        "echo",
        image,
        entrypoint="echo" if plain else "printf",
        args=[msg] if plain else [r"%s\n", msg],
        num_replicas=num_replicas,
        resource=Resource(cpu=1, gpu=0, memMB=1024),
    )
    return AppDef("echo", [role])


def touch(file: str, image: str | None = None) -> AppDef:
    """Create a file, or renew its time.

    Args:
        file: The file's path.
        image: The image to run in, where the scheduler needs one.
    """
    args = ["--", file] if str(file).startswith("-") else [file]
    size = Resource(cpu=1, gpu=0, memMB=1024)
    return AppDef("touch", [Role("touch", image, entrypoint="touch", args=args, resource=size)])


def sh(
    *args: str,
    image: str | None = None,
    num_replicas: int = 1,
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
    env: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    entrypoint: str | None = None,
) -> AppDef:
    """Run a command through sh.

    Each word arrives as it is. For pipes and variables, make the command `sh -c SCRIPT`.

    Args:
        args: The command and its arguments.
        image: The image to run in, where the scheduler needs one.
        num_replicas: How many replicas run it.
        cpu: CPUs for each replica.
        gpu: GPUs for each replica.
        memMB: Memory for each replica, in MB.
        h: A named resource, in place of cpu, gpu and memMB.
        env: Variables, as in A=1,B=2.
        max_retries: How often the app starts again after a failure.
        mounts: Mounts, as in type=bind,src=/data,dst=/data,readonly.
        entrypoint: A program that gets the words as its arguments, in place of sh.
    """
    if not args and not entrypoint:
        raise ComponentError("utils.sh needs a command, as in: utils.sh -- echo hello")
    role = Role(
        "sh",
        image,
        entrypoint=entrypoint or "sh",
        args=list(args) if entrypoint else _shell_arguments([str(word) for word in args]),
        env={"LOGLEVEL": os.environ.get("LOGLEVEL", "WARNING"), **(env or {})},
        num_replicas=num_replicas,
        max_retries=max_retries,
        resource=resource(cpu, gpu, memMB, h),
        mounts=parse_mounts(mounts or ()),
    )
    return AppDef("sh", [role])


def _shell_arguments(words: list[str]) -> list[str]:
    # A macro's value may hold a quote, so it must not be filled into the script's text.
    if any(map(MACRO.search, words)):
        return ["-c", '"$@"', "sh", *words]
    return ["-c", shlex.join(words)]


def python(
    *args: str,
    m: str | None = None,
    c: str | None = None,
    script: str | None = None,
    image: str | None = None,
    name: str = "torchx_utils_python",
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
    num_replicas: int = 1,
    env: dict[str, str] | None = None,
    mounts: list[str] | None = None,
) -> AppDef:
    """Run a Python module, script or line of code.

    Args:
        args: The program's arguments.
        m: The module to run.
        c: The code to run.
        script: The file to run.
        image: The image to run in, where the scheduler needs one.
        name: The app's name.
        cpu: CPUs for each replica.
        gpu: GPUs for each replica.
        memMB: Memory for each replica, in MB.
        h: A named resource, in place of cpu, gpu and memMB.
        num_replicas: How many replicas run it.
        env: Variables, as in A=1,B=2.
        mounts: Mounts, as in type=bind,src=/data,dst=/data,readonly.
    """
    flag, program = exactly_one({"-m": m, "-c": c, "--script": script})
    role = Role(
        "python",
        image,
        entrypoint="python",
        args=[program, *args] if script else [flag, program, *args],
        env={**({"HYDRA_MAIN_MODULE": m} if m else {}), **(env or {})},
        num_replicas=num_replicas,
        resource=resource(cpu, gpu, memMB, h),
        mounts=parse_mounts(mounts or ()),
    )
    return AppDef(name, [role])


def binary(
    *args: str,
    entrypoint: str,
    name: str = "torchx_utils_binary",
    num_replicas: int = 1,
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    h: str | None = None,
    image: str | None = None,
) -> AppDef:
    """Run a program, with no shell.

    Args:
        args: The program's arguments.
        entrypoint: The program.
        name: The app's name.
        num_replicas: How many replicas run it.
        cpu: CPUs for each replica.
        gpu: GPUs for each replica.
        memMB: Memory for each replica, in MB.
        h: A named resource, in place of cpu, gpu and memMB.
        image: The image to run in, where the scheduler needs one.
    """
    role = Role(
        "binary",
        image,
        entrypoint=entrypoint,
        args=list(args),
        num_replicas=num_replicas,
        resource=resource(cpu, gpu, memMB, h),
    )
    return AppDef(name, [role])


def copy(src: str, dst: str, image: str | None = None, mounts: list[str] | None = None) -> AppDef:
    """Copy one file between paths or fsspec URLs.

    Args:
        src: The file to read.
        dst: The file to write. Its folders are created.
        image: An image that has asyncjobx, where the scheduler needs one.
        mounts: Mounts, as in type=bind,src=/data,dst=/data,readonly.
    """
    role = helper_role("torchx-utils-copy", image, "copy_file", src=src, dst=dst)
    role.mounts = parse_mounts(mounts or ())
    return AppDef(role.name, [role])


def booth(
    x1: float,
    x2: float,
    trial_idx: int = 0,
    tracker_base: str = "/tmp/torchx-util-booth",
    image: str | None = None,
) -> AppDef:
    """Evaluate the Booth function, as a trial for testing a sweep.

    The value, which is 0 at (1, 3), is stored as `booth_eval` in an `FsspecResultTracker`.

    Args:
        x1: The first coordinate.
        x2: The second coordinate.
        trial_idx: The key under which the result is stored.
        tracker_base: The tracker's folder or fsspec URL.
        image: An image that has asyncjobx, where the scheduler needs one.
    """
    arguments = {"x1": x1, "x2": x2, "trial_idx": trial_idx, "tracker_base": tracker_base}
    role = helper_role("torchx-utils-booth", image, "booth", **arguments)
    return AppDef(role.name, [role])
