from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncjobx import InvalidOptionError
from asyncjobx.plugins import option
from asyncjobx_hpc.contract import BatchOptions


@dataclass(frozen=True)
class SlurmOptions(BatchOptions):
    partition: str | None = option(None, help="The partition, or several joined by commas.")
    account: str | None = option(None, help="The account to charge.")
    qos: str | None = option(None, help="The quality of service.")
    time: str | None = option(
        None, help="Slurm's own time limit, such as 2:00:00. By default the app's `time_limit`."
    )
    constraint: str | None = option(None, help="Features that the nodes must have.")
    comment: str | None = option(None, help="A comment on the job.")
    mail_user: str | None = option(None, name="mail-user", help="Who gets Slurm's mail.")
    mail_type: str | None = option(None, name="mail-type", help="When, such as END or FAIL.")
    replicas_per_node: int = option(1, help="How many replicas of a role share a node.")
    gpu_flag: Literal["gpus-per-node", "gpus-per-task", "gres"] = option(
        "gpus-per-node", help="The flag that asks for GPUs."
    )
    nomem: bool = option(False, help="Ask for no memory, on clusters that do not schedule it.")
    queue_sweeps: bool = option(
        True,
        help="Submit a sweep at once, as job arrays. Turn it off where you may queue only a few "
        "jobs: then the launcher stays to enforce `--limit`.",
    )
    sbatch_flags: list[str] = option(
        [], help="More flags, each as `--name` or `--name=value`. They replace the generated ones."
    )
    srun_flags: list[str] = option([], help="The same for each role's `srun`.")
    container: Literal["pyxis", "apptainer"] | None = option(
        None, help="Run roles that have an image in it. With workspace_type=docker, pyxis."
    )
    container_flags: list[str] = option([], help="More arguments for the container runtime.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replicas_per_node < 1:
            raise InvalidOptionError("replicas_per_node", "option replicas_per_node is below 1")
