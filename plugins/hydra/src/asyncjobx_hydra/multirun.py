"""One `--multirun` command: a single asyncjobx sweep, however many batches the sweeper makes."""

import asyncio
import copy
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.errors import CompactHydraException, HydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from asyncjobx import AppStatus, AsyncJobXError, HomeError, Runner
from asyncjobx_hydra import configs, folders, resuming
from asyncjobx_hydra.batch import Batch
from asyncjobx_hydra.blocking import run_blocking
from asyncjobx_hydra.code import FirstCode
from asyncjobx_hydra.options import SWEEP_OPTIONS
from asyncjobx_hydra.record import Header, Record
from asyncjobx_hydra.report import Report
from asyncjobx_hydra.sources import source_digests
from asyncjobx_hydra.trials import Trial, state_for_jobs

_INTERRUPTED = 130  # a shell's exit code for Ctrl-C


class Multirun(Callback):
    """It is one of Hydra's callbacks too, as nothing else tells which batch was the last."""

    def __init__(
        self, context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._task_function = task_function
        self._context = HydraContext(context.config_loader, copy.copy(context.callbacks))
        context.callbacks.callbacks = [*context.callbacks.callbacks, self]
        self._sweeper_config, self._config = config, copy.deepcopy(config)
        configs.remove_scheduler_cfg(config)
        self._report = Report()
        self._code = FirstCode()
        self._record: Record | None = None
        self._id = ""
        self._earlier: dict[str, AppStatus] = {}
        """The runs of the launcher that this one resumes, by key."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        self._close(finished=True)

    def run_batch(self, overrides: Sequence[Sequence[str]], first_num: int) -> list[JobReturn]:
        try:
            trials = self._compose(overrides, first_num)
            with self._report.batch(len(trials)):
                returns = run_blocking(self._run(trials))
        except KeyboardInterrupt:
            self._close(finished=False)
            if self._id:
                self._report.say(
                    "\nInterrupted. Trials that were submitted go on.\n"
                    "  To resume the sweep: run the same command again\n"
                    f"  To stop it:          asyncjobx cancel {self._id}"
                )
            raise SystemExit(_INTERRUPTED) from None
        except BaseException as error:
            self._close(finished=False)
            if isinstance(error, AsyncJobXError):
                raise CompactHydraException(f"error: {error}") from error
            raise
        if failed := sum(one.status is JobStatus.FAILED for one in returns):
            # Most sweepers now raise, with no callback. One that goes on reopens the record.
            self._close(finished=True)
            self._report.say(f"{failed} of {len(returns)} trials failed.")
        return returns

    def _close(self, *, finished: bool) -> None:
        if self._record:
            self._record.close(finished=finished)

    def _compose(self, overrides: Sequence[Sequence[str]], first_num: int) -> list[Trial]:
        setup_globals()
        if not self._id:
            with configs.as_current(self._sweeper_config):
                self._sweep_dir = Path(os.path.abspath(self._sweeper_config.hydra.sweep.dir))
            OmegaConf.copy_cache(self._sweeper_config, self._config)
            self._options = configs.launcher_options(self._config)
        load = self._context.config_loader.load_sweep_config
        return [
            Trial(num, each, load(self._config, list(each)))
            for num, each in enumerate(overrides, first_num)
        ]

    async def _run(self, trials: list[Trial]) -> list[JobReturn]:
        async with Runner() as runner:
            record = await self._open_record(runner)
            if not self._id:
                await self._begin(runner, record, trials)
            for trial in trials:
                self._assign(record, trial)
            record.save(*(trial.entry for trial in trials))
            context, singletons = state_for_jobs(self._context)
            apps = {}
            for trial in trials:
                marker = folders.prepare(Path(trial.entry.sweep_dir), self._id)
                apps[trial.entry.key] = trial.app(self._task_function, context, singletons, marker)
                self._code.keep_modules(apps[trial.entry.key], trial.names)
                await asyncio.sleep(0)  # lets Ctrl-C through
            batch = Batch(runner, self._id, record, self._report, trials, self._swept(trials))
            await batch.run(apps, self._options, self._earlier, self._code)
        if batch.errors:
            raise CompactHydraException(
                f"error: {len(batch.errors)} of {len(trials)} trials could not be submitted or "
                f"collected: {batch.errors[min(batch.errors)]}\n"
                "The same command tries those again, and repeats no trial that has run."
            )
        return [batch.returns[trial.num] for trial in trials]

    async def _open_record(self, runner: Runner) -> Record:
        if self._record is None:
            if (folder := await runner.plugin_folder("hydra")) is None:
                raise HomeError("the Hydra launcher needs a home")
            self._record = Record(folder / configs.command_digest(self._config))
        if not (self._record.open() or self._id or self._options.resume is False):
            raise CompactHydraException(
                "The same command is running in another process. To start a second sweep beside "
                "it, add hydra.launcher.resume=false"
            )
        return self._record

    async def _begin(self, runner: Runner, record: Record, trials: list[Trial]) -> None:
        """Take up the sweep that the record names, or start one."""
        old, resume, say = record.header, self._options.resume, self._report.say
        outputs = [self._sweep_dir, *([Path(old.folder)] if old else [])]
        new = Header(
            id=_new_id(self._config.hydra.job.name),
            folder=str(self._sweep_dir),
            times=configs.saved_times(self._config),
            config=configs.config_digest(self._config),
            sources=source_digests(outputs),
        )
        if old and resume is False:  # its cluster may be out of reach, so it is not asked
            say(f"Leaving the interrupted sweep {old.id}. To stop it: asyncjobx cancel {old.id}")
            old = None
        earlier = await resuming.trial_statuses(runner, old.id, self._options) if old else {}
        statuses = [*earlier.values()]
        if old and resuming.can_resume(old, new, record.entries, statuses, trials, resume, say):
            header, self._earlier = old, earlier
            for config in (self._config, *(trial.config for trial in trials)):
                configs.restore_times(config, old.times)
            say(f"Resuming the sweep {old.id}")
        else:
            record.begin(header := new)
            say(f"Starting the sweep {new.id}")
        self._id = header.id
        folders.prepare(Path(header.folder), header.id)
        folders.redirect(self._sweep_dir, Path(header.folder))
        say(f"  Outputs:   {header.folder}\n  Live logs: asyncjobx watch {header.id}")

    def _assign(self, record: Record, trial: Trial) -> None:
        """Give the trial the id and folder that it had before, if it is still the same trial."""
        entry = record.entries.get(trial.num)
        if entry is None:
            entry = trial.new_entry(self._id)
        elif entry.overrides != trial.overrides_digest or (
            entry.config != trial.config_digest and not self._options.resume
        ):
            entry = trial.new_entry(self._id, f"-{trial.config_digest[:6]}")
            self._report.say(
                f"#{trial.num} differs from the earlier one; it runs in {entry.folder}"
            )
        trial.assign(self._id, entry)
        for name in SWEEP_OPTIONS:
            if getattr(trial.options, name) != getattr(self._options, name):
                raise CompactHydraException(
                    f"hydra.launcher.{name} is for the whole sweep, but #{trial.num} changes it"
                )

    def _swept(self, trials: list[Trial]) -> dict[str, dict[str, str]]:
        """Each trial's swept values. The fixed overrides are left out, as one may be a password."""
        typed = configs.plain(self._config.hydra.overrides)["task"]
        params = configs.plain(self._config.hydra.sweeper).get("params") or {}
        written = [f"{name}={value}" for name, value in params.items()]
        latest = {}  # the command line wins
        for line in [*written, *typed]:
            with suppress(HydraException):  # a sweeper's `params` may have a syntax of their own
                parsed = OverridesParser.create().parse_override(line)
                latest[parsed.get_key_element()] = parsed
        fixed = {name for name, one in latest.items() if not one.is_sweep_override()}
        return {
            trial.entry.key: {
                name.lstrip("+"): value
                for name, _, value in (override.partition("=") for override in trial.overrides)
                if name not in fixed
            }
            for trial in trials
        }


def _new_id(job_name: str) -> str:
    """A short DNS label, which every scheduler accepts."""
    stem = re.sub(r"[^a-z0-9]+", "-", job_name.lower()).lstrip("-0123456789")[:24].rstrip("-")
    return f"{stem or 'hydra'}-{secrets.token_hex(4)}"
