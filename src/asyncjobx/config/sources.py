"""Finds the sources of configuration, and stacks them in their order of precedence."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from typing import Any

from asyncjobx.config.layer import Key, Layer, Setting
from asyncjobx.model.errors import ConfigError, suggestion

PROJECT_FILE = "asyncjobx.toml"
_SITE_FILE = "/etc/asyncjobx/config.toml"
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


class Sources:
    """`layers` and `files` are lowest precedence first. Making one blocks."""

    def __init__(
        self, source: ConfigSource, home: str | os.PathLike[str] | None, profile: str | None
    ) -> None:
        self.layers: list[Layer] = []
        self.files: list[str] = []
        self.notes: list[str] = []
        self._profiles: dict[str, list[Layer]] = {}
        if site := _site_file():
            self._add_toml(site, limits_only=source is not None)
        if source is None:
            self._add_usual_files(home)
        elif isinstance(source, Mapping):
            self._add_data(source, "the config argument", {})
        elif isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            (self._add_torchx if path.endswith(".torchxconfig") else self._add_toml)(path)
        else:
            raise ConfigError(f"config must be a path or a mapping, not {type(source).__name__}")
        # $ASYNCJOBX_PROFILE is ignored if a program's own configuration defines no profiles.
        if profile is None and (source is None or self._profiles):
            profile = os.environ.get("ASYNCJOBX_PROFILE")
        self.profile = profile or None
        if profile:
            self.layers += self._profile(profile)
        self.layers.append(_environment(self.layers))

    def _add_usual_files(self, home: str | os.PathLike[str] | None) -> None:
        for path in _torchx_files():
            self._add_torchx(path)
        if home is not None and os.path.lexists(path := os.path.join(home, "config.toml")):
            self._add_toml(path)
        if nearest := self._nearest_project_file():
            self._add_toml(nearest)

    def _add_torchx(self, path: str) -> None:
        from asyncjobx._torchx.config_file import read_torchxconfig

        self.layers.append(read_torchxconfig(path, self.notes))
        self.files.append(path)

    def _add_toml(self, path: str, *, limits_only: bool = False) -> None:
        from asyncjobx.config.toml_files import load_toml

        data, lines = load_toml(path)
        if limits_only:
            table = data.get("plugins", {})
            if isinstance(table, dict):
                table.pop("pin", None)
            data = {"plugins": table}
        self._add_data(data, path, lines)
        self.files.append(path)

    def _add_data(self, data: object, source: str, lines: dict[Key, int]) -> None:
        from asyncjobx.config.schema import read_layers

        def origin(key: Key) -> str:
            while key and key not in lines:
                key = key[:-1]
            return f"{source}:{lines[key]}" if key else source

        layer, profiles = read_layers(data, origin)
        self.layers.append(layer)
        for name, profile in profiles.items():
            self._profiles.setdefault(name, []).append(profile)

    def _profile(self, name: str) -> list[Layer]:
        if name not in self._profiles:
            known = ", ".join(self._profiles) or "none"
            hint = suggestion(name, self._profiles) or f"; there are: {known}"
            named_by = " ($ASYNCJOBX_PROFILE)" * (name == os.environ.get("ASYNCJOBX_PROFILE"))
            raise ConfigError(f"the configuration has no profile {name!r}{named_by}{hint}")
        return self._profiles[name]

    def _nearest_project_file(self) -> str | None:
        folder, below = _current_folder(), None
        while folder and folder != below:
            if os.path.lexists(path := os.path.join(folder, PROJECT_FILE)):
                # A configuration chooses what runs and where, and anyone can leave one in /tmp.
                foreign = os.lstat(path).st_uid not in (0, os.geteuid())
                if not (foreign and os.stat(folder).st_mode & stat.S_IWOTH):
                    return path
                self.notes.append(f"{path} is not read: it is another user's, in a public folder")
            folder, below = os.path.dirname(folder), folder
        return None


def _current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def _torchx_files() -> list[str]:
    if (named := os.environ.get("TORCHXCONFIG")) is not None:
        if named and not os.path.exists(os.path.expanduser(named)):
            raise ConfigError(f"$TORCHXCONFIG names {named}, which does not exist")
        return [named] if named else []
    # In TorchX the user's file beats the project's.
    folders = dict.fromkeys([_current_folder(), os.path.expanduser("~")])
    paths = (os.path.join(folder, ".torchxconfig") for folder in folders if folder)
    return [path for path in paths if os.path.isfile(path)]


def _environment(below: list[Layer]) -> Layer:
    """TorchX's variables, which choose the trackers and give each its `config` string."""
    layer: Layer = {}
    names = [key[1] for settings in below for key in settings if key[0] == "trackers"]
    if (listed := os.environ.get("TORCHX_TRACKERS")) is not None:
        chosen = [name.strip() for name in listed.split(",") if name.strip()]
        names = [*chosen, *names]
        for name in names:
            layer["trackers", name, "enabled"] = Setting(name in chosen, "$TORCHX_TRACKERS")
    for name in names:
        if text := os.environ.get(variable := f"TORCHX_TRACKER_{name.upper()}_CONFIG"):
            layer["trackers", name, "config"] = Setting(text, f"${variable}")
    return layer


def _site_file() -> str | None:
    """A site's limits must not vanish because of a typing error, or a folder not mounted."""
    named = os.environ.get("ASYNCJOBX_SITE_CONFIG")
    if not named:
        return _SITE_FILE if _may_exist(_SITE_FILE) else None
    if not _may_exist(named):
        raise ConfigError(f"$ASYNCJOBX_SITE_CONFIG names {named}, which does not exist")
    return None if named == os.devnull else named


def _may_exist(path: str) -> bool:
    """A site's limits must not vanish because their folder is closed to this user."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True
