"""Mounts, and their `type=bind,src=/a,dst=/b` spelling."""

from __future__ import annotations

import os.path
from collections.abc import Iterable
from dataclasses import dataclass

from asyncjobx.model.errors import InvalidAppError, suggestion
from asyncjobx.model.grammar import parse_bool


@dataclass
class BindMount:
    """A path of the host."""

    src_path: str
    dst_path: str
    read_only: bool = False


@dataclass
class VolumeMount:
    """A Docker volume, a Kubernetes claim or an EFS id."""

    src: str
    dst_path: str
    read_only: bool = False


@dataclass
class DeviceMount:
    """A device of the host. `permissions` has letters from `rwm`."""

    src_path: str
    dst_path: str
    permissions: str = "rwm"


Mount = BindMount | VolumeMount | DeviceMount
MOUNT_TYPES: dict[str, type[Mount]] = {
    "bind": BindMount,
    "volume": VolumeMount,
    "device": DeviceMount,
}
_KEYS = {
    "type": "type",
    "src": "src",
    "source": "src",
    "dst": "dst",
    "destination": "dst",
    "target": "dst",
    "readonly": "readonly",
    "read_only": "readonly",
    "perm": "perm",
}


def parse_mounts(options: str | Iterable[str]) -> list[Mount]:
    """Read `key=value` items, in a list or joined by commas. Each `type` opens a new mount.

    Raises:
        InvalidAppError: A key is unknown, missing or repeated.
    """
    groups: list[dict[str, str]] = []
    for item in options.split(",") if isinstance(options, str) else options:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not key and not equals:
            continue
        if key not in _KEYS:
            raise InvalidAppError("mounts", f"unknown key {key!r}{suggestion(key, _KEYS)}")
        if key == "type":
            groups.append({})
        elif not groups:
            raise InvalidAppError("mounts", f"a mount starts with type=, not with {item!r}")
        if _KEYS[key] in groups[-1]:
            raise InvalidAppError("mounts", f"{key!r} is given twice for one mount")
        groups[-1][_KEYS[key]] = "true" if _KEYS[key] == "readonly" and not equals else value
    return [_mount(f"mounts[{index}]", group) for index, group in enumerate(groups)]


def _mount(field: str, keys: dict[str, str]) -> Mount:
    kind, src, dst = keys["type"], keys.get("src"), keys.get("dst")
    if kind not in MOUNT_TYPES:
        raise InvalidAppError(field, f"type must be bind, volume or device, not {kind!r}")
    if not src:
        raise InvalidAppError(field, "src is missing")
    if (foreign := "readonly" if kind == "device" else "perm") in keys:
        raise InvalidAppError(field, f"a {kind} mount takes no {foreign}")
    if kind == "device":
        permissions = keys.get("perm", "rwm")
        if not permissions or set(permissions) - set("rwm"):
            raise InvalidAppError(field, f"perm takes letters from 'rwm', not {permissions!r}")
        return DeviceMount(src, dst or src, permissions)
    if not dst:
        raise InvalidAppError(field, "dst is missing")
    try:
        read_only = parse_bool(keys.get("readonly", "false"))
    except ValueError as error:
        raise InvalidAppError(f"{field}.readonly", str(error)) from None
    if kind == "bind":
        return BindMount(os.path.expanduser(src), dst, read_only)
    return VolumeMount(src, dst, read_only)
