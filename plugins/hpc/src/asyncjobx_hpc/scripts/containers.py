"""Container runtimes, as the shell words that come before a script.

`$dir` is the job's folder, and `$outputs` the run's output folder.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from asyncjobx import BindMount, DeviceMount, Role, UnsupportedError
from asyncjobx_hpc.scripts.rendering import snapshot_digest, workspace_is_in_image

# A container is no child of `docker run`, and would outlive one that is killed. So a helper removes
# it. As LSF may kill the helper too, `docker run` also gets an input that ends only when it does.
_DOCKER_RUN = r"""
name=asyncjobx-$(od -An -N8 -tx8 /dev/urandom | tr -d " ")
setsid sh -c "trap \"\" INT TERM HUP; tail --pid=$$ -s 0.2 -f /dev/null && docker rm -f $name" \
  </dev/null >/dev/null 2>&1 &
pipe=${TMPDIR:-/tmp}/$name
mkfifo -m 600 "$pipe" 2>/dev/null && exec <>"$pipe" && rm "$pipe" && echo >&0
exec docker run --rm --init --name="$name" "$@"
"""
# In the container, kills the program when that input ends. Its one line shows that it is connected.
_DIE_WITH_DOCKER_RUN = (
    "exec 3<&0 </dev/null; "
    '( trap "" HUP INT TERM USR1 USR2; '  # the program may signal its whole process group
    "{ read -r _ && { read -r _; kill -s KILL $$; }; } <&3 >/dev/null 2>&1 & ); "
    'exec /bin/sh "$@" 3<&-'
)
# Apptainer ignores an image's WORKDIR, but keeps it among the JSON objects of the .sif file.
# Arguments: the folder to use if it is unset or /, the image, and a command that runs the image.
_WORKDIR = r"""
default=$1 sif=$2; shift 2
[ -e "$sif" ] || sif=$("$@" /bin/sh -c "printf %s \"\$APPTAINER_CONTAINER\"")
found=$(apptainer sif list "$sif" | while read -r id rest; do
  case $rest in *JSON*) apptainer sif dump "$id" "$sif"; echo ;; esac
done | sed -n "s/.*[{,]\"WorkingDir\":\"\(\/[^\"][^\"]*\)\".*/\1/p")
printf %s "${found:-$default}"
"""
_ARCHIVES = ("docker-archive:", "oci-archive:", "oci:")
_REGISTRY = re.compile(r"(docker://)?([\w-]+\.[\w.-]+(?::\d+)?|[\w.-]+:\d+)/([^/].*)")
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")


def apptainer(role: Role, flags: Sequence[str]) -> list[str]:
    image = _apptainer_image(role)
    words = ["--nv"] if role.resource and role.resource.gpu > 0 else []
    words += [f"--bind={bind}" for bind in _binds(role, "Apptainer")]
    words += [*flags, image, "/bin/sh"]
    ours = ['--bind="$dir"', '--bind="$outputs"']
    if not snapshot_digest(role) and not any(re.match("--[pc]wd", flag) for flag in flags):
        default = "/" if workspace_is_in_image(role) else '"$dir"'
        script, command = shlex.quote(_WORKDIR), [image, "apptainer", "exec", *flags, image]
        ours.append(
            f'--pwd="$(/bin/sh -c {script} sh {default} {shlex.join(command)} 2>/dev/null)"'
        )
    return ["apptainer", "exec", *ours, *map(shlex.quote, words)]


def _apptainer_image(role: Role) -> str:
    image = _image(role)
    if "://" in image or image.startswith(("/", "docker-daemon:")):
        return image
    if not (image.endswith(".sif") or image.startswith(_ARCHIVES)):
        return f"docker://{image}"
    if not image.partition(":")[2].startswith("/"):
        raise UnsupportedError(f"role {role.name}: give {image} by its full path on the cluster")
    return image


def pyxis(role: Role, flags: Sequence[str]) -> list[str]:
    """Flags for `srun`."""
    image = _image(role)
    # Enroot spells a registry REGISTRY#IMAGE, and sends its requests to exactly that host.
    if parts := _REGISTRY.fullmatch(image):
        scheme, registry, name = parts.groups("")
        if registry in _DOCKER_HUB:
            registry, name = "registry-1.docker.io", name if "/" in name else f"library/{name}"
        image = f"{scheme}{registry}#{name}"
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
    if not any(re.fullmatch("-i?ti?|--tty(=.*)?", flag) for flag in flags):  # Docker would refuse
        words = ["--interactive", *words, "-c", _DIE_WITH_DOCKER_RUN, "sh"]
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
