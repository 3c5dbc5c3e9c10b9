"""Slurm, LSF and SSH hosts, and the base on which other batch systems can be added."""

from asyncjobx.plugins import Provider, hookimpl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx_hpc.batch import BatchScheduler
    from asyncjobx_hpc.contract import BatchOptions, BatchRequest, Job, Launch
else:

    def __getattr__(name):
        # Every command imports this module, and few of them need the rest.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from asyncjobx_hpc import batch, contract

        return getattr(batch if name == "BatchScheduler" else contract, name)


__all__ = ["BatchOptions", "BatchRequest", "BatchScheduler", "Job", "Launch"]


@hookimpl
def asyncjobx_schedulers() -> list[Provider]:
    return [
        Provider("slurm", "asyncjobx_hpc.slurm:Slurm", help="Slurm, here or over SSH."),
        Provider("lsf", "asyncjobx_hpc.lsf:Lsf", help="IBM Spectrum LSF, here or over SSH."),
        Provider("ssh", "asyncjobx_hpc.ssh.scheduler:Ssh", help="Processes on an SSH host."),
    ]
