"""Turns a sweeper's overrides into an app, and a job's outcome into what the sweeper expects."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from asyncjobx import AppDef, Resource, Secret, function_app, parse_mounts
from asyncjobx.specs import resource
from asyncjobx_hydra import code, configs, job
from asyncjobx_hydra.options import LauncherOptions
from asyncjobx_hydra.record import Entry

cloudpickle.register_pickle_by_value(job)


class Trial:
    entry: Entry
    options: LauncherOptions
    names: tuple[str, ...]
    """All three are set by `assign`."""

    def __init__(self, num: int, overrides: Sequence[str], config: DictConfig) -> None:
        self.num, self.overrides, self.config = num, list(overrides), config
        self.overrides_digest = configs.digest(self.overrides)
        self.config_digest = configs.config_digest(config)
        config.hydra.job.num = num

    def new_entry(self, sweep_id: str, suffix: str = "") -> Entry:
        """`suffix` keeps its id and folder apart from an earlier trial with the same number."""
        key, hydra = f"{self.num}{suffix}", self.config.hydra
        hydra.job.id = f"{sweep_id}-{key}"
        with configs.as_current(self.config):
            sweep_dir, subdir = os.path.abspath(hydra.sweep.dir), f"{hydra.sweep.subdir}{suffix}"
        if os.path.isabs(subdir) or ".." in Path(subdir).parts:
            # On another machine such a subdir would lead out of the job's output folder.
            sweep_dir, subdir = os.path.split(os.path.normpath(os.path.join(sweep_dir, subdir)))
        return Entry(self.num, key, self.overrides_digest, self.config_digest, sweep_dir, subdir)

    def assign(self, sweep_id: str, entry: Entry) -> None:
        """Fix the id and the folder, so that the launcher and the job agree on them."""
        self.entry, hydra = entry, self.config.hydra
        hydra.job.id = f"{sweep_id}-{entry.key}"
        hydra.sweep.dir, hydra.sweep.subdir = (
            path.replace("${", r"\${") for path in (entry.sweep_dir, entry.subdir)
        )
        hydra.runtime.output_dir = os.path.normpath(entry.folder).replace("${", r"\${")
        self.options = configs.launcher_options(self.config)
        configs.make_portable(self.config)
        self.names = code.dotted_names(self.config)

    def app(
        self, task_function: TaskFunction, context: HydraContext, singletons: Any, marker: Path
    ) -> AppDef:
        config, hydra, options = self.config, self.config.hydra, self.options
        place = str(marker), marker.stat().st_ino
        named = code.references_to(self.names)
        app = function_app(job.run_trial, task_function, config, context, singletons, place, named)
        app.name, app.time_limit = hydra.job.name, options.time_limit
        # The record decides whether this is an earlier launcher's trial. The pickled call cannot:
        # it differs by whatever the script computes as it starts, such as a time or a seed.
        app.inputs = {
            name: replace(item, digest=configs.digest([hydra.job.id, name]))
            for name, item in app.inputs.items()
        }
        [role] = app.roles
        role.image, role.max_retries = options.image, options.retries
        role.resource = _resource(options)
        role.mounts = [mount for text in options.mounts for mount in parse_mounts(text)]
        role.env |= options.env | {name: Secret.from_env(name) for name in options.secrets}
        return app

    def job_return(self, status: JobStatus, value: object) -> JobReturn:
        """Made here, since the job's own has that machine's paths, and a killed job has none."""
        config, hydra = self.config, self.config.hydra
        chdir = not version.base_at_least("1.2") if hydra.job.chdir is None else hydra.job.chdir
        task_config = copy.deepcopy(config)
        with flag_override(task_config, ["struct", "readonly"], False):
            del task_config["hydra"]
        hydra_config = OmegaConf.create({"hydra": hydra})
        hydra_config.hydra._set_parent(config)  # its interpolations may name the task's keys
        return JobReturn(
            overrides=configs.plain(hydra.overrides)["task"],
            cfg=task_config,
            hydra_cfg=hydra_config,
            working_dir=hydra.runtime.output_dir if chdir else os.getcwd(),
            task_name=hydra.job.name,
            status=status,
            _return_value=value,
        )


def state_for_jobs(context: HydraContext) -> tuple[HydraContext, Any]:
    """The context and Hydra's global state, such as custom resolvers, without plugins' schemas."""
    state = Singleton.get_state()
    store = state["instances"][ConfigStore]
    for group in ("launcher", "sweeper"):  # the job's Hydra registers the plugins that it has
        store.repo["hydra"].pop(group, None)
    # The config loader refers to the store, and has to get the cleaned copy too.
    loader = copy.deepcopy(context.config_loader, {id(ConfigStore.instance()): store})
    return HydraContext(loader, context.callbacks), state


def _resource(options: LauncherOptions) -> Resource | None:
    given = {"cpu": options.cpus, "gpu": options.gpus, "memMB": options.memMB}
    numbers: dict[str, Any] = {name: n for name, n in given.items() if n is not None}
    if options.resource:
        return replace(resource(h=options.resource), **numbers)
    return replace(Resource(cpu=-1, gpu=0, memMB=-1), **numbers) if numbers else None
