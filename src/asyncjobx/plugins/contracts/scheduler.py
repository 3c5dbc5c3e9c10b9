"""The contract between a Runner and a scheduler.

A scheduler translates: apps into native requests, native replies into statuses, and its client's
exceptions into `BackendRefusedError` or `BackendUnavailableError`. Polling, retrying, marking
statuses stale, splitting lines and resuming logs are the Runner's work.

Everything is passed in dataclasses that the Runner makes, so they can gain fields without
breaking a plugin.
"""

from __future__ import annotations

import abc
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from asyncjobx.model.app import AppDef, RetryPolicy
from asyncjobx.model.errors import AsyncJobXError, UnsupportedError
from asyncjobx.model.mounts import Mount
from asyncjobx.model.options import NoOptions
from asyncjobx.model.secrets import Secret
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.logs import LogItem, LogRequest, LogSource
from asyncjobx.plugins.contracts.outputs import Outputs

if TYPE_CHECKING:
    from asyncjobx.plugins.contracts.exec import ExecRequest

OptionsT = TypeVar("OptionsT")


def new_uid() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a scheduler honours. The Runner refuses or warns about the rest before `plan`.

    A role's `image`, `resource` and `port_map` are not covered: `plan` warns of those itself.
    """

    # Refused when an app asks for more.
    id_pattern: str = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
    id_rule: str = "letters, digits, '_', '.' and '-', starting with a letter or a digit"
    max_id_length: int = 128
    max_roles: int | None = None
    max_replicas: int | None = None
    mounts: Collection[type[Mount]] = ()
    after: bool = False
    needs_image: bool = False
    limits: bool = False
    """It enforces the limit of `Submission.group`. Without that, the launcher stays to do so."""
    sidecars: bool = False
    secrets: bool = False
    """It gives `Submission.secret_values` to the job by a route that stores and shows none."""
    secret_advice: str = ""
    """Without `secrets`: the end of the refusal, which names the backend's own secret store."""

    # A warning when an app asks for more.
    retry_policies: Collection[RetryPolicy] = ()
    elastic: bool = False
    time_limit: bool = False
    interruptions: bool = False
    """An interruption is never a success, and restarts the app up to `max_interruptions` times."""
    checkpoints: bool = False

    workspace: str | None = None
    """The default workspace builder. With None, a workspace is refused."""
    in_place: bool = False
    """Jobs see the submitter's folder, so the command line sends no workspace unless asked."""
    remote: bool = True
    """Jobs run on other machines: images are pushed, and the command line does not attach."""
    single_host: bool = False
    """With `remote`: all jobs share one machine, so an Executor limits how many run at once."""
    overlays: str | None = None
    """The key in `metadata` under which an overlay may be given as a file name."""
    undeclared_overlays: bool = False
    """It may read overlays under any key, so policies treat all but plain labels as overlays."""
    keeps_records: bool = False
    """Keeps a folder per app in `context.directory`; the Runner writes no record of its own.

    Any name there that does not start with a dot is taken for an app's id.
    """

    reasons: bool = False
    """Every FAILED or CANCELLED status has a `reason`."""
    stderr_tail: bool = False
    """Without an error file, a failed replica's `structured_error_msg` is the end of its stderr."""
    uids: bool = False
    """Every status has a `uid`, and `cancel`, `delete` and `logs` touch no other run."""
    outputs: Literal["own", "root"] | None = None
    """Who chooses the run's output folder. It needs `uids`.

    With "own" the scheduler does: it sets `OUTPUT_ENV` and implements `outputs`. With "root" the
    user does: the Runner adds the options `output_root` and `output_url`, sets the variable and
    `Submission.output_dir`, and reads the files. Either way the scheduler has the folder exist
    before the program starts, and reports it as `AppStatus.output_dir`.
    """
    inputs: bool = False
    """With its own `outputs`: it stores `Submission.inputs`. With "root" the Runner does."""

    # Pacing, in seconds.
    poll_interval: float = 2.0
    """Between polls of every watched app. It grows to `max_poll_interval` while nothing changes."""
    max_poll_interval: float = 15.0
    min_poll_gap: float = 0.0
    """Between any two polls, whatever asks for them."""
    max_poll_batch: int | None = None
    """The most ids in one `poll`. Set it if several small polls cost no more than one big one:
    the Runner then holds fewer statuses at a time."""
    listing_lag: float = 0.0
    """How long after a submit `poll` may still miss the app."""
    log_lag: float = 0.0
    """How long after an app's end its last lines may arrive."""
    log_poll_interval: float = 1.0
    """Before a followed read that has returned is opened again."""
    log_source_interval: float | None = None
    """Between calls of `log_sources`, where sources can appear with no change of status."""
    max_concurrent_submits: int = 32
    max_batch: int = 0
    """Above 0, the apps of a `map` go to `submit_batch`, up to so many at a time."""


@dataclass(frozen=True, kw_only=True)
class SchedulerContext(Generic[OptionsT]):
    """What one scheduler instance serves: one location, reached in one way."""

    location: str
    """What `locate` returned, here or on the machine that made the handle."""
    options: OptionsT
    """The reader's configuration. Rely on `connection` options only; required ones may be None."""
    directory: Path | None
    """This scheduler and location's folder in the home. It may not exist; None without a home."""
    locate_outputs: Callable[[str, AppStatus], Awaitable[str]] | None = None
    """With `outputs="root"`: the path or URL at which this machine reads the output folder of
    a run, given its app's id and status. It raises `OutputError` if that is not known."""


@dataclass(frozen=True)
class Group:
    """The trials of one sweep. An app starts only while fewer than `limit` of its group run."""

    name: str
    """Valid as an app id. A sweep that is resumed has the same name, and maybe another limit."""
    limit: int | None = None


@dataclass(kw_only=True)
class Submission(Generic[OptionsT]):
    """One app on its way to the backend."""

    app: AppDef
    """A checked copy. Each role's `env` has the launcher's variables, but for `replica_env`'s.

    All values in `env` are text, as secrets are kept apart in `secrets`.
    Macros are still in place. A workspace is pinned: it is either part of `role.image`, or lies
    in `role.workspace.directory`, which exists by the time of `submit`.
    """
    app_id: str
    handle: str
    options: OptionsT
    fingerprint: str
    """Store it with the job: it tells a repeated submit from another app under the same id."""
    definition: dict[str, Any]
    """The caller's app as JSON, for `describe` to give to `app_from_dict`."""
    after: Sequence[str] = ()
    """Ids of apps at this location that must succeed first."""
    id_is_new: bool = False
    """The id was generated and never sent before, so no earlier job can have it."""
    warnings: list[str] = field(default_factory=list)
    uid: str = field(default_factory=new_uid)
    """16 random hex digits. Store them with the job if this submit is the one that starts it."""
    output_dir: str | None = None
    """The run's folder under the option `output_root`, if that is set. Store it with the job."""
    secrets: dict[str, dict[str, Secret]] = field(default_factory=dict)
    """Each role's secret variables, as references. `plan` may add more."""
    secret_values: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    """The values of `secrets`, by role and variable. They are set only during `submit`.

    They take no macros, and never go into the request, a label, an argument or a message.
    """
    group: Group | None = None
    """Set for the apps of a `map`. It has a limit only where the scheduler declares `limits`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """The run's code and options, as JSON. The Runner stores it, unless `keeps_records`."""
    inputs: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Files by name, which may be large. They are set only during `submit`.

    If this submit starts the run, they are whole in `INPUTS_FOLDER` of its output folder before
    a program starts, and the program can read them and write beside them. `Outputs` gives them
    like any other file. They never go into the request or a record.
    """
    environment: Mapping[str, str] | None = field(default=None, repr=False)
    """If jobs inherit the submitter's variables, give them these in place of `os.environ`.

    It is set where the submit may come long after the user's call, as from an `Executor`. It may
    hold secrets, so never store it.
    """

    def warn(self, message: str) -> None:
        """Tell the caller of something that will not be honoured."""
        if message not in self.warnings:
            self.warnings.append(message)


class Scheduler(abc.ABC, Generic[OptionsT]):
    """One backend at one location. Its methods are called concurrently, and may be cancelled.

    The module is imported, and `locate` and `__init__` are called, off the event loop. None of
    them may talk to a server: connect on first use.
    """

    Options: ClassVar[type] = NoOptions
    """A dataclass; see `option`."""
    capabilities: Capabilities = Capabilities()
    """An instance may replace them in `__init__`, to suit its connection options.

    `workspace`, `outputs` and `keeps_records` are always read from the class.
    """

    def __init__(self, context: SchedulerContext[OptionsT]) -> None:
        self.context = context

    @classmethod
    def locate(cls, options: OptionsT) -> str:
        """Text, without secrets, from which another machine can find jobs with these options."""
        return ""

    def capabilities_for(self, options: OptionsT) -> Capabilities:
        """What is refused or warned of under these options, if that depends on them."""
        return self.capabilities

    @abc.abstractmethod
    def plan(self, submission: Submission[OptionsT]) -> Any:
        """The native request, as data that a user can read and edit. Does no I/O.

        Raises `UnsupportedError` if the job would be wrong; `submission.warn`s about the rest.
        """

    @abc.abstractmethod
    async def submit(self, submission: Submission[OptionsT], request: Any) -> str | None:
        """Start `request` under exactly `submission.app_id`, all of it or nothing.

        If the id is taken, start nothing: return when the stored fingerprint is the same, having
        finished whatever an interrupted submit left undone, and raise `AppExistsError` when not.
        Raise `BackendUnavailableError` when nothing can have started, and `SubmitUnknownError`
        when something may have. The Runner calls again after either.

        With `uids`, return the uid of the run that has the id: an earlier submit's, if this one
        is a repeat. An app in `after` means the run that has that id now, even once it is deleted.
        """

    async def submit_batch(
        self, batch: Sequence[tuple[Submission[OptionsT], Any]]
    ) -> Sequence[str | AsyncJobXError | None]:
        """With `max_batch`: submit apps of one group, each given with its request.

        Return for each, in order, what `submit` would return or raise. A raised error counts for
        all. Those that are worth another try come again in a later batch.
        """
        raise UnsupportedError("this scheduler takes no batches")

    @abc.abstractmethod
    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        """The statuses of many apps, in as few calls as the backend allows.

        Leave out an id only when the backend answered and has no such app. Give an error for
        one app's trouble, and raise when the backend cannot be asked. The Runner sets `handle`
        and `stale`, and keeps the objects: never change one that was returned.

        With `uids`, a job that has no stored uid gets one from what the backend knows of it,
        which is the same for every reader and for the whole life of the job.
        """

    @abc.abstractmethod
    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        """Have the app stop and end CANCELLED, keeping its record. An ended app stays as it is.

        Only a scheduler with `uids` is passed `uid`. If another run has the id, do nothing.
        """

    @abc.abstractmethod
    async def list(self) -> Mapping[str, AppStatus]:
        """The apps that asyncjobx submitted at this location, by id."""

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        """At least those apps of `list` whose metadata has all these values.

        Implement it where the backend can filter. The Runner drops any others that it returns.
        """
        return await self.list()

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        """Remove an app that has ended or was cancelled, and so free its id. Keep its outputs.

        Only a scheduler with `uids` is passed `uid`. If another run has the id, leave that run
        alone, even if it takes the id during this call. `uid` is None when `poll` had no such
        app: then remove only what an interrupted submit left, and never a run.

        With its own `outputs`, return where they are kept, or None if the run left no file.
        """
        return None

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        """How a run ended that `poll` no longer gives, if the backend has kept a trace of it.

        It is asked for those who were waiting when another home deleted the run. One that was
        deleted while unfinished is CANCELLED. A repeated submit asks too, and runs again if so.
        """
        return None

    def outputs(self, app_id: str, status: AppStatus) -> Outputs:
        """The outputs of the run that `status` is of, also after it was deleted. Does no I/O."""
        raise UnsupportedError("this scheduler keeps no outputs")

    async def describe(self, app_id: str) -> AppDef | None:
        """The app as it was submitted, if the backend keeps it."""
        return None

    async def provenance(self, app_id: str, uid: str | None) -> dict[str, Any] | None:
        """The run's `Submission.provenance`, for `rerun`. Optional without `keeps_records`."""
        return None

    async def image_ids(self, app_id: str, uid: str | None) -> Mapping[str, str]:
        """By role, the id of the image that the run had. Without it, `rerun` warns of a tag.

        A rerun's `Submission.provenance` has them by image name as `same_images`. If such a name
        now leads to another image, `submit` runs the earlier one or raises `WorkspaceError`.
        """
        return {}

    async def changes(self) -> AsyncGenerator[Collection[str], None]:
        """Ids whose status may have changed, as the backend pushes them. They are polled at once.

        It runs while apps are watched, and is opened again after an error. Regular polls repair
        whatever it misses. With `Capabilities.uids`, it may yield a dict from each id to None or to
        its final status, which then reaches that run's waiters without a poll.
        """
        return
        yield

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        """The app's logs so far, earlier attempts too. Asked again when the status changes."""
        raise UnsupportedError("this scheduler has no logs")

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        """Read one source from the place that `request` names; see `LogRequest`."""
        raise UnsupportedError("this scheduler has no logs")

    async def exec(self, request: ExecRequest) -> int:
        """Run a command where a replica runs, and return its exit code; 128 + N after signal N.

        The command gets the replica's environment and working directory, and never changes the
        app's outcome. If the call is cancelled, end the command. Touch no run but that of
        `request.status`. The Runner never repeats this call.
        """
        raise UnsupportedError("this scheduler cannot run a command in a job")

    async def close(self) -> None:
        """Release connections and tasks. Never stops a job."""
