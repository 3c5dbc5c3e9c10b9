"""Container runtimes, as the shell words that come before a script.

`$dir` is the job's folder, and `$outputs` the run's output folder.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from asyncjobx import BindMount, DeviceMount, Role, UnsupportedError

# A container is no child of `docker run`, and would outlive one that is killed.
_DOCKER_RUN = r"""
name=asyncjobx-$(od -An -N8 -tx8 /dev/urandom | tr -d " ")
setsid sh -c "trap \"\" INT TERM HUP; tail --pid=$$ -s 0.2 -f /dev/null && docker rm -f $name" \
  </dev/null >/dev/null 2>&1 &
exec docker run --rm --init --name="$name" "$@"
"""


def apptainer(role: Role, flags: Sequence[str]) -> list[str]:
    image = _image(role)
    if image.endswith(".sif") and "://" not in image and not image.startswith("/"):
        raise UnsupportedError(f"role {role.name}: give {image} by its full path on the cluster")
    if "://" not in image and not image.startswith("/"):
        image = f"docker://{image}"
    words = ["--nv"] if role.resource and role.resource.gpu > 0 else []
    words += [f"--bind={bind}" for bind in _binds(role, "Apptainer")]
    words += [*flags, image, "/bin/sh"]
    return ["apptainer", "exec", '--bind="$dir"', '--bind="$outputs"', *map(shlex.quote, words)]


def pyxis(role: Role, flags: Sequence[str]) -> list[str]:
    """Flags for `srun`."""
    image = _image(role)
    # Enroot spells a registry REGISTRY#IMAGE.
    image = re.sub(r"^([\w-]+(?:\.[\w.-]+)(?::\d+)?|[\w.-]+:\d+)/(?!/)", r"\1#", image)
    mounts = "".join(f",{bind}" for bind in _binds(role, "pyxis"))
    return [
        shlex.quote(f"--container-image={image}"),
        '--container-mounts="$dir:$dir,$outputs:$outputs"'
        + (shlex.quote(mounts) if mounts else ""),
        *map(shlex.quote, flags),
    ]


def docker(role: Role, flags: Sequence[str]) -> list[str]:
    words = []
    if resource := role.resource:
        words += [f"--cpus={resource.cpu}"] if resource.cpu > 0 else []
        words += [f"--memory={resource.memMB}m"] if resource.memMB > 0 else []
    for mount in role.mounts:
        if isinstance(mount, DeviceMount):
            words.append(
                f"--device={_pair(role, mount.src_path, mount.dst_path)}:{mount.permissions}"
            )
        else:
            kind, source = (
                ("bind", mount.src_path) if isinstance(mount, BindMount) else ("volume", mount.src)
            )
            _pair(role, source, mount.dst_path)
            access = ",readonly" if mount.read_only else ""
            words.append(f"--mount=type={kind},src={source},dst={mount.dst_path}{access}")
    words += [*flags, "--entrypoint=/bin/sh", _image(role)]
    # Docker's daemon is outside the job, so it has to be told which GPUs are the job's.
    gpus = ['"--gpus=\\"device=$CUDA_VISIBLE_DEVICES\\""'] if resource and resource.gpu > 0 else []
    run = shlex.join(["/bin/sh", "-c", _DOCKER_RUN, "sh"])
    volumes = ['--volume="$dir:$dir"', '--volume="$outputs:$outputs"']
    return [run, *volumes, *gpus, *map(shlex.quote, words)]


def _image(role: Role) -> str:
    if not role.image or role.image.startswith("-"):
        raise UnsupportedError(f"role {role.name}: {role.image!r} is not an image")
    return role.image


def _binds(role: Role, runtime: str) -> list[str]:
    binds = []
    for mount in role.mounts:
        if not isinstance(mount, BindMount):
            raise UnsupportedError(f"role {role.name}: {runtime} has no {type(mount).__name__}")
        binds.append(_pair(role, mount.src_path, mount.dst_path) + (":ro" * mount.read_only))
    return binds


def _pair(role: Role, source: str, target: str) -> str:
    if set(source + target) & set(':,"'):
        raise UnsupportedError(f"role {role.name}: a mount's paths cannot hold ':', ',' or '\"'")
    return f"{source}:{target}"
