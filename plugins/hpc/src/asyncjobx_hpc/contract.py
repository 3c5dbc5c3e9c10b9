"""What passes between `BatchScheduler` and its subclasses."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeVar

from asyncjobx import AppState, InvalidOptionError
from asyncjobx.plugins import Scheduler, Submission, option


@dataclass(frozen=True)
class BatchOptions:
    """The options of every batch system."""

    host: str | None = option(
        None,
        connection=True,
        help="The login node, as [USER@]HOST[:PORT] or a name from the SSH config. "
        "Without it, this machine's commands are used.",
    )
    transport: Literal["asyncssh", "ssh", "local"] = option(
        "asyncssh",
        connection=True,
        help="How `host` is reached. `ssh` runs the system's client, and so reuses a "
        "ControlMaster login. `local` says that this machine is part of that cluster.",
    )
    ssh_config: str | None = option(
        None, connection=True, help="An SSH config file to read in place of ~/.ssh/config."
    )
    job_dir: str | None = option(
        None,
        help="Holds job folders and workspaces, on a file system that all nodes share. "
        "By default ~/.asyncjobx-jobs on the cluster.",
    )
    poll_interval: float = option(
        5.0,
        connection=True,
        help="Seconds between polls of the queue. It grows sixfold while nothing changes.",
    )
    setup: list[str] = option(
        [], help="Lines of bash that run once before the replicas start, such as `module load`."
    )
    grace_period: int = option(
        10, help="Seconds from SIGTERM to SIGKILL when a retry or `time_limit` stops replicas."
    )

    def __post_init__(self) -> None:
        if self.poll_interval <= 0:
            raise InvalidOptionError("poll_interval", "option poll_interval must be above 0")
        if self.grace_period < 0:
            raise InvalidOptionError("grace_period", "option grace_period cannot be negative")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The batch system's own part of a request. It is run from the job's folder.

    `command` submits the batch script, and sends its output to `batch.log`. `job` is a shell word
    that gives the job's number in that script. `functions` is bash for it, where `$dir` is the
    job's folder, `$outputs` its output folder and `$job` that number. It must define:

    - `find_hosts`, which sets `rank0` to an address of the first replica's host;
    - `launch ROLE_INDEX ARG...`, which starts `/bin/sh replica.sh ARG... REPLICA` for each replica
      of a role, in the background, and calls `track $!` after each process that it starts.
      REPLICA is a number, or the name of a variable that will hold it.

    Such a process must fail when a replica of it does, and stop them on SIGTERM. For the capability
    `checkpoints`, define `requeue`, which has the job stopped and run again. These are optional,
    and fail where the answer is no or unknown:

    - `job_is_ending`: is the batch system stopping the job?
    - `job_is_running`: is it sure not to be? Then a signal is meant for the programs.
    - `job_is_over`: is it stopping the job, and sure not to run it again?
    - `interruption` prints why it is stopping the job, if that is a preemption, a lost node or
      a requeue. `drop_job` then keeps the job from running again.
    - `job_end` prints when it will end the job for its time, in seconds since 1970.
    """

    command: Sequence[str]
    job: str
    functions: str
    directives: Sequence[str] = ()
    """Lines for the top of the batch script, where the batch system reads more flags."""
    containers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By role, shell words that run a command in its container; empty if `launch` does that.

    The container must see `$dir` at its own path, and may write there. If it does not see
    `$outputs` likewise, its outputs stay in `$dir` until the app is deleted.
    """


@dataclass
class BatchRequest:
    """A plan's request: `files` go into the job's folder, and `command` is run there.

    It is given `batch.sh` on its standard input.
    """

    command: list[str]
    files: dict[str, str]


class Job(NamedTuple):
    """What the batch system says of one job. `cause` is for people.

    With `directory`, from which it was submitted, a job is still known after it is renamed.
    `task` is set for a task of one of our arrays, as in the record `array`.
    """

    name: str
    state: AppState
    cause: str = ""
    directory: str = ""
    task: str = ""


OptionsT = TypeVar("OptionsT", bound=BatchOptions)


class BatchSystem(Scheduler[OptionsT]):
    """What a subclass of `BatchScheduler` defines: it writes commands and reads their replies.

    Patterns must mean the same to bash's `=~` and to Python.
    """

    name: ClassVar[str]
    """Names the folder, within `job_dir`, of this system's jobs."""
    program: ClassVar[str]
    """If it is not on the login node's PATH, the user's login profile is read."""
    commands: ClassVar[str]
    """Bash for the login node, run once in each shell. It defines these functions:

    - `list_jobs` prints the user's jobs for `read_queue`, and fails unless the listing is whole;
    - `find_job NAME` prints a line for each unfinished job of that name: its number, then a path
      in the folder that it was submitted from;
    - `cancel_job NUMBER` succeeds also if the job has ended already;
    - `list_history NUMBER...`, which is optional, prints forgotten jobs for `read_history`;
    - `cluster_name`, which is optional, prints the name that tells this cluster from others with
      the same job folders. Each further line is a mark, such as a controller's host: clusters with
      one name count as one only if they have a mark in common.
    """
    accepted: ClassVar[str]
    """Matches the line of the submit command's output whose first group is the job's number."""
    in_doubt: ClassVar[str]
    """Matches the errors after which a job may have been accepted all the same."""
    unavailable: ClassVar[str]
    """Matches the errors that are worth another try."""
    keeps_all_history: ClassVar[bool] = False
    """Whether `list_history` succeeds exactly where the cluster keeps accounts, whatever it finds.
    A job that it lacks may then be another cluster's."""

    @abc.abstractmethod
    def launch(self, submission: Submission[OptionsT]) -> Launch:
        """How to submit the app as a job named `submission.app_id`, and start its replicas."""

    @abc.abstractmethod
    def after_flags(self, jobs: Sequence[str]) -> Sequence[str]:
        """Make a job wait until these have succeeded, and be cancelled if one does not."""

    @abc.abstractmethod
    def read_queue(self, text: str) -> Mapping[str, Job] | None:
        """Jobs by number, from the output of `list_jobs`. None if that is not a listing."""

    def read_history(self, text: str) -> Mapping[str, Job]:
        """Jobs by number, from the output of `list_history`."""
        return {}

    def read_farewell(self, text: str) -> Job | None:
        """Why a job was stopped, if the end of its `batch.log` tells. The name is not used."""
        return None
