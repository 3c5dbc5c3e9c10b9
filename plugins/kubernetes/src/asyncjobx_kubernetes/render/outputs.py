"""Create a run's output folder before the program starts, on storage that outlasts the pod."""

from __future__ import annotations

import copy
import posixpath
from pathlib import PurePosixPath

from asyncjobx import Role, UnsupportedError
from asyncjobx.plugins import dict_at, list_at, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.fields import count_at, flag_at
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.schema import Json

# The extra mount goes elsewhere, because files cannot be renamed from one mount into another.
_SPARE_PATH = "/.asyncjobx-outputs"
_EPHEMERAL = {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image"}
_SHARED_WITH_INIT = ("image", "imagePullPolicy", "resources", "securityContext")


def create_output_dir(template: Json, draft: Draft, role: Role, output_dir: str) -> None:
    """The template has its overlays, so their mounts count too."""
    spec, own = template["spec"], template["metadata"]["annotations"][schema.CONTAINER]
    container = next(each for each in spec["containers"] if each["name"] == own)
    folder = _path(output_dir)
    mount, volume = _persistent_mount(spec, container, role, folder)
    if draft.options.output_mkdir:
        init = {key: copy.deepcopy(container[key]) for key in _SHARED_WITH_INIT if key in container}
        init |= {"name": "asyncjobx-outputs", "volumeMounts": [dict(mount)]}
        init["command"] = ["mkdir", "-p", str(folder).replace("$", "$$")]
        if "subPathExpr" in mount:
            init["env"] = copy.deepcopy(list_at(container, "env"))
        spec["initContainers"] = [*list_at(spec, "initContainers"), init]
        return

    # Kubelet creates the `subPath` of a mount, so the image needs no shell and no `mkdir`.
    key, inside = "subPath", str(folder.relative_to(_path(text_at(mount, "mountPath"))))
    if text_at(mount, "subPathExpr"):
        key, inside = "subPathExpr", inside.replace("$", "$$")
    inside = posixpath.join(text_at(mount, key), inside)
    container["volumeMounts"].append({"name": mount["name"], "mountPath": _SPARE_PATH, key: inside})
    if host_path := dict_at(volume, "hostPath"):
        host_path.setdefault("type", "DirectoryOrCreate")  # a subPath needs its volume to exist
    user = dict_at(spec, "securityContext") | dict_at(container, "securityContext")
    if (count_at(user, "runAsUser") or flag_at(user, "runAsNonRoot")) and "fsGroup" not in user:
        draft.submission.warn(
            f"role {role.name} does not run as root, and its output folder will belong to root, "
            "with the mode of its volume; set output_mkdir=true, or an fsGroup"
        )


def _persistent_mount(
    spec: Json, container: Json, role: Role, folder: PurePosixPath
) -> tuple[Json, Json]:
    """The mount that the folder lies on, and its volume."""
    mounts = {
        _path(text_at(m, "mountPath")): dict_at(m) for m in list_at(container, "volumeMounts")
    }
    parent = next((path for path in folder.parents if path in mounts), None)
    if parent is None:
        raise _refusal(role, folder, "under none of its mounts, so results would go with the pod")
    mount = mounts[parent]
    volumes = {text_at(v, "name"): dict_at(v) for v in list_at(spec, "volumes")}
    volume = volumes.get(text_at(mount, "name"), {}) if "name" in mount else {}
    if volume.keys() <= {"name"} or volume.keys() & _EPHEMERAL:
        raise _refusal(role, folder, f"on the mount {parent}, which goes with the pod")
    if flag_at(mount, "readOnly") or any(flag_at(source, "readOnly") for source in volume.values()):
        raise _refusal(role, folder, f"on the mount {parent}, which is read-only")
    return mount, volume


def _path(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


def _refusal(role: Role, folder: PurePosixPath, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"role {role.name}: output_root {folder.parent} is {problem}; mount lasting storage there, "
        """or run this app without outputs: -cfg 'output_root="",output_url=""'"""
    )
