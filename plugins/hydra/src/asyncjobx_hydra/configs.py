"""Reads, compares and cleans Hydra's configs."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from asyncjobx_hydra.options import LauncherOptions

_CFG_OVERRIDE = re.compile(r"[+~]*hydra\.launcher\.cfg\b")
# These may differ between a launcher and the one that resumes its sweep.
_INCIDENTAL_OVERRIDE = re.compile(r"[+~]*hydra\.(verbose|launcher\.(resume|limit))\b")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")


def plain(config: DictConfig, *, resolve: bool = False) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, enum_to_str=True))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve as it does in the config's own job."""
    holder = HydraConfig.instance()
    before = holder.cfg
    holder.set_config(config)
    try:
        yield
    finally:
        holder.cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def launcher_options(config: DictConfig) -> LauncherOptions:
    with as_current(config):
        return LauncherOptions(**plain(config.hydra.launcher, resolve=True))


def command_digest(config: DictConfig) -> str:
    """The same whenever the same command is typed in the same folder."""
    hydra = config.hydra
    overrides = [*plain(hydra.overrides)["hydra"], *plain(hydra.overrides)["task"]]
    kept = [override for override in overrides if not _INCIDENTAL_OVERRIDE.match(override)]
    sources = [source.path for source in hydra.runtime.config_sources]
    return digest(
        [hydra.runtime.cwd, plain(hydra.job)["name"], hydra.job.config_name, sources, kept]
    )


def config_digest(config: DictConfig) -> str:
    """Of the config as written, with the variables that it reads.

    Interpolations stay unresolved, as the likes of `${now:...}` differ at each start.
    """
    values = plain(config)
    hydra = values["hydra"]
    del hydra["overrides"], hydra["runtime"], hydra["verbose"]
    for name in ("resume", "limit"):
        hydra["launcher"].pop(name, None)
    variables = {name: os.environ.get(name) for name in _VARIABLE.findall(repr(values))}
    return digest([values, variables])


def saved_times(config: DictConfig) -> str:
    """What `${now:...}` has given so far, for `restore_times`."""
    return json.dumps([*OmegaConf.get_cache(config)["now"].items()])


def restore_times(config: DictConfig, saved: str) -> None:
    OmegaConf.get_cache(config)["now"].update({tuple(key): at for key, at in json.loads(saved)})


def remove_scheduler_cfg(config: DictConfig) -> None:
    """Hydra saves its configs in the sweep dir, and a scheduler's options may hold a token."""
    hydra = config.hydra
    hydra.launcher.cfg = {}
    overrides = plain(hydra.overrides)["hydra"]
    hydra.overrides.hydra = [line for line in overrides if not _CFG_OVERRIDE.match(line)]


def make_portable(config: DictConfig) -> None:
    """Let a job load the config without the launcher's and the sweeper's packages."""
    remove_scheduler_cfg(config)
    for group in ("launcher", "sweeper"):
        values = plain(config.hydra[group])
        config.hydra[group] = None  # else the new node would keep the old one's class
        config.hydra[group] = values
