"""Offers `hydra/launcher=asyncjobx`.

Hydra runs this module whenever any Hydra app starts, so asyncjobx is imported only by `setup`.
"""

from collections.abc import Sequence

from asyncjobx_hydra.options import LauncherOptions
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

ConfigStore.instance().store("asyncjobx", LauncherOptions, "hydra/launcher", provider="asyncjobx")


class AsyncJobXLauncher(Launcher):
    def __init__(self, **options: object) -> None:
        """The options are read from each trial's config instead, as they may depend on it."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from asyncjobx_hydra.multirun import Multirun

        self._multirun = Multirun(hydra_context, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._multirun.run_batch(job_overrides, initial_job_idx)
