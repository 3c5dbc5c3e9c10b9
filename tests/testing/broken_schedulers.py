"""The `local` scheduler, with one fault each. A plugin, so that other processes find them too."""

import asyncio
import copy
import hashlib
import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import replace

from asyncjobx import AppExistsError, AppState, Reason, Stream
from asyncjobx.builtin.local.scheduler import LocalScheduler
from asyncjobx.plugins import LogChunk, Provider, hookimpl


@hookimpl
def asyncjobx_schedulers():
    classes = [c for c in globals().values() if isinstance(c, type) and issubclass(c, Sound)]
    return [Provider(cls.__name__, cls) for cls in classes]


class Sound(LocalScheduler):
    """Has no fault, and offers three places to put one."""

    capabilities = replace(LocalScheduler.capabilities, poll_interval=0.1, max_poll_interval=0.1)

    def edit_role(self, role):
        pass

    def edit_status(self, status):
        pass

    def on_submit(self, app_id):
        pass

    def plan(self, submission):
        request = super().plan(submission)
        for role in request["roles"]:
            self.edit_role(role)
        return request

    async def submit(self, submission, request):
        self.on_submit(submission.app_id)
        return await super().submit(submission, request)

    async def poll(self, app_ids):
        statuses = copy.deepcopy(await super().poll(app_ids))
        for status in statuses.values():
            self.edit_status(status)
        return statuses

    async def delete(self, app_id, uid=None):
        """Really stops a job that a subclass has lied about, so that none outlives its test."""
        status = (await super().poll([app_id])).get(app_id)
        while status and status.uid == uid and not status.is_terminal():
            await super().cancel(app_id, uid)
            await asyncio.sleep(0.01)
            status = (await super().poll([app_id])).get(app_id)
        return await super().delete(app_id, uid)

    async def present_uid(self, app_id):
        status = (await super().poll([app_id])).get(app_id)
        return status and status.uid


# 1. A job outlives its launcher.


class StopsJobsOnClose(Sound):
    mine = ()

    def on_submit(self, app_id):
        self.mine = (*self.mine, app_id)

    async def close(self):
        for app_id in self.mine:
            await self.cancel(app_id)
            while not (await self.poll([app_id]))[app_id].is_terminal():
                await asyncio.sleep(0.01)
        await super().close()


class KeepsJobsInMemory(Sound):
    known = set()

    def on_submit(self, app_id):
        self.known.add(app_id)

    async def poll(self, app_ids):
        return await super().poll([app_id for app_id in app_ids if app_id in self.known])


class OnlySaysCancelled(Sound):
    cancelled = set()

    async def cancel(self, app_id, uid=None):
        self.cancelled.add(app_id)

    async def poll(self, app_ids):
        statuses = await super().poll(app_ids)
        for app_id in self.cancelled & set(statuses):
            statuses[app_id].state, statuses[app_id].reason = AppState.CANCELLED, Reason.CANCELLED
        return statuses

    async def log_sources(self, app_id, status):
        """Waits for another tick, or a job that is starved of CPU would pass for a stopped one."""
        sources = await super().log_sources(app_id, status)
        if app_id in self.cancelled:
            stdout = sources[0].ref[0]
            size = os.path.getsize(stdout)
            while os.path.getsize(stdout) == size:
                await asyncio.sleep(0.01)
        return sources


# 2. Your id is the id.


class TakesAnyAppForTheSame(Sound):
    async def submit(self, submission, request):
        try:
            return await super().submit(submission, request)
        except AppExistsError:
            return None


class RunsAnEndedAppAgain(Sound):
    ended = set()

    async def log_sources(self, app_id, status):
        self.ended.add(app_id)  # not in `poll`, so that the first submits cannot race with it
        return await super().log_sources(app_id, status)

    async def submit(self, submission, request):
        if submission.app_id in self.ended:
            await self.delete(submission.app_id, await self.present_uid(submission.app_id))
        return await super().submit(submission, request)


class CutsIdsShort(Sound):
    async def submit(self, submission, request):
        return await super().submit(replace(submission, app_id=submission.app_id[:63]), request)

    async def poll(self, app_ids):
        statuses = await super().poll([app_id[:63] for app_id in app_ids])
        return {app_id: statuses[app_id[:63]] for app_id in app_ids if app_id[:63] in statuses}

    async def log_sources(self, app_id, status):
        return await super().log_sources(app_id[:63], status)


# 3. The status is true.


class TakesAnyEndForSuccess(Sound):
    def edit_status(self, status):
        if status.state is AppState.FAILED:
            status.state = AppState.SUCCEEDED


class GoesByRankZero(Sound):
    def edit_status(self, status):
        rank_zero = status.roles[0].replicas[0]
        if status.state is AppState.FAILED and rank_zero.state is not AppState.FAILED:
            status.state = AppState.SUCCEEDED


class TakesAnOutageForNoApps(Sound):
    async def poll(self, app_ids):
        return {} if "OUTAGE" in os.environ else await super().poll(app_ids)


class BlamesEveryEndOnAnError(Sound):
    def edit_status(self, status):
        status.reason = status.reason and Reason.ERROR


class TellsNoCause(Sound):
    def edit_status(self, status):
        status.msg = status.msg.partition(":")[0]


class TellsAnEarlierAttemptsCause(Sound):  # as does a search of one log for all attempts
    def edit_status(self, status):
        if status.reason and "out of memory" in self.logs_of(status):
            status.reason = Reason.OUT_OF_MEMORY

    def logs_of(self, status):
        app_id = os.path.basename(status.output_dir).removesuffix(f"-{status.uid}")
        return "".join(p.read_text() for p in self.context.directory.glob(f"{app_id}/*.stderr"))


class ForgetsADeletedDependency(Sound):
    def edit_status(self, status):
        if status.reason is Reason.DEPENDENCY:
            status.msg = ""


class FailsAStoppedSidecar(Sound):
    def edit_status(self, status):
        if status.state is AppState.SUCCEEDED:
            status.roles[-1].replicas[0].state = AppState.FAILED


class TakesAnInterruptionForSuccess(Sound):
    """Goes by the exit code, as `local` must where only the program gets the signal."""

    capabilities = replace(Sound.capabilities, interruptions=True)


class TakesAnInterruptionForAnError(TakesAnInterruptionForSuccess):
    def edit_role(self, role):
        role["command"][2] = role["command"][2].replace("exit 0", "exit 1")
        role["max_retries"] = 1


class NeverContinues(Sound):
    def plan(self, submission):
        request = super().plan(submission)
        if request["checkpoint"]:
            request["checkpoint"] |= {"max_continuations": 0, "before": 64.9}  # and no long wait
        return request


class TakesALastCheckpointForSuccess(Sound):
    def edit_status(self, status):
        if status.reason and status.roles[0].replicas[0].exit_code in (0, -signal.SIGUSR1):
            status.state = AppState.SUCCEEDED


# 4. Each log line arrives once.


class RepeatsLinesOnResuming(Sound):
    async def logs(self, request):
        shift = 0 if request.follow else request.offset
        async for item in super().logs(replace(request, offset=request.offset - shift)):
            yield LogChunk(item.data, item.offset + shift) if shift else item


class LosesStderr(Sound):
    async def log_sources(self, app_id, status):
        return [s for s in await super().log_sources(app_id, status) if s.stream != Stream.STDERR]


class CallsEverythingStdout(Sound):
    async def log_sources(self, app_id, status):
        sources = await super().log_sources(app_id, status)
        return [replace(source, attempt=None, stream=Stream.STDOUT) for source in sources]


class GivesWholeLinesOnly(Sound):
    async def logs(self, request):
        async for item in super().logs(request):
            if isinstance(item, LogChunk):
                item = item._replace(data=item.data[: item.data.rfind(b"\n") + 1])
            yield item


# 5. Retries mean one thing.


class CountsAttemptsAsRetries(Sound):
    def edit_role(self, role):
        role["max_retries"] = max(0, role["max_retries"] - 1)


class SharesOneBudget(Sound):
    def plan(self, submission):
        self.budget = max(role.max_retries for role in submission.app.roles)
        return super().plan(submission)

    def edit_role(self, role):
        role["max_retries"] = self.budget


class AlwaysRestartsTheApp(Sound):
    def edit_role(self, role):
        role["retry_policy"] = "APPLICATION"


# 6. Text stays text.


class ExpandsVariables(Sound):
    def edit_role(self, role):
        role["command"][3:] = [word.replace("$HOME", "/home") for word in role["command"][3:]]


class DropsEmptyArguments(Sound):
    def edit_role(self, role):
        role["command"] = [word for word in role["command"] if word]


class LosesLastNewlines(Sound):  # as a shell's $(...) does
    def edit_role(self, role):
        role["env"] = {name: value.rstrip("\n") for name, value in role["env"].items()}


# 7. A good guest.


class Sleeps(Sound):
    def on_submit(self, app_id):
        time.sleep(0.001)


class WaitsForACommand(Sound):
    async def cancel(self, app_id, uid=None):
        subprocess.call(["true"])
        await super().cancel(app_id, uid)


class HandlesSignals(Sound):
    def on_submit(self, app_id):
        signal.signal(signal.SIGHUP, lambda *_: None)


class SetsUpLogging(Sound):
    def __init__(self, context):
        super().__init__(context)
        logging.basicConfig()


class StartsAThreadPerJob(Sound):
    def __init__(self, context):
        super().__init__(context)
        self.closed = threading.Event()

    def on_submit(self, app_id):
        threading.Thread(target=self.closed.wait, daemon=True).start()

    async def close(self):
        self.closed.set()
        await super().close()


# Runs, outputs, limits and secrets.


class GivesEveryRunOneUid(Sound):
    def plan(self, submission):
        submission.uid = hashlib.sha256(submission.app_id.encode()).hexdigest()[:16]
        return super().plan(submission)


class CancelsWhicheverHasTheId(Sound):
    async def cancel(self, app_id, uid=None):
        await super().cancel(app_id)
        while not (await self.poll([app_id]))[app_id].is_terminal():
            await asyncio.sleep(0.01)


class DeletesWhicheverHasTheId(Sound):
    async def delete(self, app_id, uid=None):
        return await super().delete(app_id, await self.present_uid(app_id))


class DeletesOutputs(Sound):
    async def delete(self, app_id, uid=None):
        if kept := await super().delete(app_id, uid):
            shutil.rmtree(kept)
        return kept


class SharesTheSnapshot(Sound):
    def plan(self, submission):
        request = super().plan(submission)
        request["roles"][0]["cwd"] = submission.app.roles[0].workspace.directory
        return request


class ImportsLiveFiles(Sound):
    def edit_role(self, role):
        del role["env"]["ASYNCJOBX_MODULE_FOLDERS"]


class LogsToAPlainFile(Sound):
    def edit_role(self, role):
        script = 'f=$ASYNCJOBX_OUTPUT_DIR/e; "$@" 2>>"$f"; cat "$f" >&2'
        role["command"] = ["sh", "-c", script, "sh", *role["command"]]


class IgnoresTheLimit(Sound):
    def plan(self, submission):
        submission.group = None
        return super().plan(submission)


class StoresSecrets(Sound):
    async def submit(self, submission, request):
        request = copy.deepcopy(request)
        for role in request["roles"]:
            role["env"].update(submission.secret_values.get(role["name"], {}))
        return await super().submit(submission, request)
