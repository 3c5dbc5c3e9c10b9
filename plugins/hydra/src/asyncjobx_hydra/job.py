"""What a trial's job runs. It is pickled by value, so the job needs Hydra and nothing of ours."""

import os
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

REMOTE_SWEEP_DIR = "hydra-sweep"
"""The sweep dir of a job that does not see the launcher's, inside the job's output folder."""


def run_trial(
    task_function: TaskFunction,
    config: DictConfig,
    context: HydraContext,
    singletons: Any,
    marker: tuple[str, int],
    named: object,
) -> Any:
    """`marker` is the path and the inode of a folder in the launcher's sweep dir.

    `named` is here only to bring along the code that the config names.
    """
    Singleton.set_state(singletons)
    setup_globals()
    config.hydra.runtime.cwd = os.getcwd()
    if not _is_shared(*marker):
        config.hydra.sweep.dir = os.path.join(os.environ["ASYNCJOBX_OUTPUT_DIR"], REMOTE_SWEEP_DIR)
    outcome = run_job(task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    if outcome.status is JobStatus.FAILED:
        raise outcome._return_value  # so that the job fails too, and its retries apply
    return outcome.return_value


def _is_shared(path: str, inode: int) -> bool:
    """The inode tells the launcher's own folder from a copy that has the same path."""
    return os.access(path, os.W_OK) and os.stat(path).st_ino == inode
