"""The two schedulers. They differ in the objects that they write and look for."""

from __future__ import annotations

import abc
import asyncio
import builtins
import dataclasses
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    AsyncJobXError,
    BindMount,
    DeviceMount,
    RetryPolicy,
    VolumeMount,
)
from asyncjobx.plugins import (
    Capabilities,
    ExecRequest,
    GangStopper,
    HttpRefusedError,
    JobRecord,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
    parse_json,
    text_at,
)
from asyncjobx_kubernetes import launching, schema, stopping
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.api.location import locate
from asyncjobx_kubernetes.deleting import Deleter
from asyncjobx_kubernetes.events import Events
from asyncjobx_kubernetes.executing import execute
from asyncjobx_kubernetes.inventory import APPS_PER_YIELD, Found, Inventory
from asyncjobx_kubernetes.log_copies import held_copies, stored_copies
from asyncjobx_kubernetes.logs import LogReader, lacks_logs, log_sources
from asyncjobx_kubernetes.options import ClusterOptions, KubernetesOptions, McadOptions
from asyncjobx_kubernetes.render.appwrapper import appwrapper
from asyncjobx_kubernetes.render.jobs import plain_jobs
from asyncjobx_kubernetes.render.jobset import jobset
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.volcano import volcano_job
from asyncjobx_kubernetes.schema import Json, Kind

OptionsT = TypeVar("OptionsT", bound=ClusterOptions)
_EXACT_CANCELS = 5
_COMMON = Capabilities(
    id_pattern=schema.DNS_LABEL.pattern,
    id_rule="lowercase letters, digits and inner '-'",
    max_id_length=63,
    mounts=(BindMount, VolumeMount, DeviceMount),
    needs_image=True,
    secrets=True,
    time_limit=True,
    workspace="docker",
    overlays="kubernetes",
    reasons=True,
    stderr_tail=True,
    uids=True,
    outputs="root",
    poll_interval=5,
    log_poll_interval=0.5,
    log_source_interval=30,
)


class _ClusterScheduler(Scheduler[OptionsT]):
    _name: ClassVar[str]
    _custom_kinds: ClassVar[Sequence[Kind]]

    def __init__(self, context: SchedulerContext[OptionsT]) -> None:
        super().__init__(context)
        self._client = Client(context.options, context.location)
        self._inventory = Inventory(self._client, self._name, self._custom_kinds)
        self._logs = LogReader(self._client, self._inventory, context.locate_outputs)
        self._deleter = Deleter(self._client, self._inventory)
        self._events = Events(self._client)
        self._stopper = GangStopper()

    @classmethod
    def locate(cls, options: OptionsT) -> str:
        return locate(options)

    @abc.abstractmethod
    def _render(self, draft: Draft, options: OptionsT) -> builtins.list[Json]: ...

    def plan(self, submission: Submission[OptionsT]) -> Json:
        """A list that `kubectl create -f` takes too. It lacks the Secret of an app with secrets."""
        draft = Draft(submission, self._name, self._client.namespace)
        workloads = self._render(draft, submission.options)
        service = draft.service(workloads[0]["apiVersion"])
        return {"apiVersion": "v1", "kind": "List", "items": [service, *workloads]}

    async def submit(self, submission: Submission[OptionsT], request: Any) -> str:
        kinds = (schema.JOB, *self._custom_kinds)
        uid = await launching.Launch(self._client, submission, request, kinds).run()
        self._inventory.expect(submission.app_id, uid)
        return uid

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        return await self._statuses(await self._inventory.read(app_ids))

    async def list(self) -> Mapping[str, AppStatus]:
        return await self.list_matching({})

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        statuses = await self._statuses(await self._inventory.fetch(metadata=metadata))
        return {
            i: status
            if isinstance(status, AppStatus)
            else AppStatus(AppState.UNKNOWN, msg=str(status))
            for i, status in statuses.items()
        }

    def changes(self) -> AsyncGenerator[Collection[str], None]:
        return self._inventory.changes()

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        # Patch only the version that was read, so an app that has just ended keeps its outcome.
        # The last try drops that condition, because a busy app's version keeps changing.
        for left in reversed(range(_EXACT_CANCELS + 1)):
            try:
                app = await self._inventory.fetch_one(app_id)
                if app and app.uid == (uid := uid or app.uid):
                    await stopping.cancel(self._client, app, exact=bool(left))
                return
            except HttpRefusedError as error:
                if error.status != 409 or not left:
                    raise

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        if schema.DNS_LABEL.fullmatch(app_id):
            await self._deleter.delete(app_id, uid)

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        if schema.DNS_LABEL.fullmatch(app_id) and schema.DNS_LABEL.fullmatch(uid):
            return await self._deleter.final_status(app_id, uid)
        return None

    async def describe(self, app_id: str) -> AppDef | None:
        service = await self._client.get(schema.SERVICE, schema.service_name(app_id))
        if text_at(service, "metadata", "labels", schema.SCHEDULER) != self._name:
            return None
        stored = text_at(service, "metadata", "annotations", schema.DEFINITION)
        return JobRecord(definition=parse_json(stored)).app()

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        app = self._inventory.mirrored(app_id)
        if app is None or app.uid != status.uid or app.status().roles != status.roles:
            app = await self._inventory.fetch_one(app_id)
        if app and app.uid != status.uid:
            app = None
        sources = log_sources(app, status, held_copies(app))
        if app and lacks_logs(sources):
            stored = await stored_copies(app, status, self.context.locate_outputs)
            sources = log_sources(app, status, [*held_copies(app), *stored])
        return sources

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._logs.read(request)

    async def exec(self, request: ExecRequest) -> int:
        return await execute(self._client, await self._inventory.fetch_one(request.app_id), request)

    async def close(self) -> None:
        await self._inventory.fetch_one.close()
        await self._client.close()

    async def _statuses(self, found: Found) -> dict[str, AppStatus | AsyncJobXError]:
        statuses: dict[str, AppStatus | AsyncJobXError] = {}
        waiting, stops = [], {}
        for count, (app_id, app) in enumerate(found.items(), 1):
            if count % APPS_PER_YIELD == 0:
                await asyncio.sleep(0)
            try:
                if isinstance(app, AsyncJobXError):
                    raise app
                status = statuses[app_id] = app.status()
            except AsyncJobXError as error:
                statuses[app_id] = error
                continue
            if not status.is_terminal():
                waiting.append((app, status))
                if app.jobs_to_stop() or app.job_to_abort():
                    stops[app_id] = partial(stopping.stop_remaining, self._client, app)
            elif app.counter:
                stops[app_id] = partial(stopping.remove_counter, self._client, app)
        await self._events.explain(waiting)
        return await self._stopper.stop(statuses, stops)


class KubernetesScheduler(_ClusterScheduler[KubernetesOptions]):
    Options = KubernetesOptions
    capabilities = dataclasses.replace(
        _COMMON,
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        sidecars=True,
        interruptions=True,
        checkpoints=True,
    )
    _name = "kubernetes"
    _custom_kinds = (schema.VOLCANO_JOB, schema.JOBSET)

    def capabilities_for(self, options: KubernetesOptions) -> Capabilities:
        if not (options.queue or options.jobset):
            return self.capabilities
        policies = (RetryPolicy.APPLICATION, RetryPolicy.REPLICA)
        return dataclasses.replace(_COMMON, retry_policies=policies, elastic=bool(options.queue))

    def _render(self, draft: Draft, options: KubernetesOptions) -> builtins.list[Json]:
        if options.queue:
            return [volcano_job(draft, options.queue)]
        return (
            [jobset(draft, options.helper_image)] if options.jobset else plain_jobs(draft, options)
        )


class McadScheduler(_ClusterScheduler[McadOptions]):
    Options = McadOptions
    capabilities = dataclasses.replace(_COMMON, retry_policies=(RetryPolicy.APPLICATION,))
    _name = "kubernetes_mcad"
    _custom_kinds = (schema.APPWRAPPER_1, schema.APPWRAPPER_2)

    def _render(self, draft: Draft, options: McadOptions) -> builtins.list[Json]:
        return [appwrapper(draft, options)]
