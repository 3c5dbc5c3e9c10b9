"""Stop an app and keep its objects. Suspending is not enough, because Kueue would resume it."""

from __future__ import annotations

import asyncio
import contextlib
from datetime import UTC, datetime

from asyncjobx import AppState, BackendError
from asyncjobx.plugins import dict_at, ignoring, list_at, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.records import Workload
from asyncjobx_kubernetes.schema import Json

_NO_QUEUE = "asyncjobx-cancelled"  # Kueue never admits from a queue that does not exist
_KUBELET_DELAY = 30  # seconds
_RESTART_TIMEOUT = 60  # seconds


async def cancel(client: Client, app: App, *, exact: bool) -> None:
    """With `exact`, raises a 409 if an object has changed since `app` was read."""
    if app.roots[0].rules and (app.gang_verdict or app.has_failed()):
        await stop_remaining(client, app)  # it keeps the outcome that it has
        return
    if (owner := app.owner) and not app.has_failed():
        await _cancel_owner(client, owner, exact)
    for job in app.jobs:
        if not (job.finished or job.failing):
            await _stop_job(client, app, job, exact=exact and not owner)
    await remove_counter(client, app)


async def remove_counter(client: Client, app: App) -> None:
    """The leader dismisses it too, if both are running then. It goes with the app in any case."""
    if app.counter:
        with contextlib.suppress(BackendError):
            await client.delete(app.counter)


async def stop_remaining(client: Client, app: App) -> None:
    """Stop what still runs in an app that has failed or was cancelled."""
    calls = [_stop_job(client, app, job) for job in app.jobs_to_stop()]
    if job := app.job_to_abort():
        calls.append(_abort(client, job))
    for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
        raise error


async def _stop_job(client: Client, app: App, job: Workload, *, exact: bool = False) -> None:
    """End the pods rather than the Job if possible: a failed Job deletes its pods and their logs.

    The Job gets a later deadline too, in case this process dies halfway.
    """
    reason = schema.OTHER_ROLE_FAILED if app.gang_verdict or app.has_failed() else schema.CANCELLED
    patch = _mark(job, reason, exact)
    at_once = {"activeDeadlineSeconds": 0}  # it also keeps a suspended Job from ever starting a pod
    pods = [pod for pod in app.pods_of(job) if pod.live]
    whole = len(pods) + job.succeeded == job.completions
    running = pods and all(pod.state is AppState.RUNNING and not pod.deleting for pod in pods)
    if job.supervised:  # its pods end when they are told to, and are not replaced
        whole, running = True, any(pod.busy for pod in pods)
    # An owner would take a pod's end for a failure, and restart.
    if app.owner or not (whole and running and job.started):
        await client.patch(job, {**patch, "spec": at_once})
        return
    age = max(0, int((datetime.now(UTC) - job.started).total_seconds()))
    deadline = age + max(pod.grace_period for pod in pods) + _KUBELET_DELAY
    spec: Json = {"activeDeadlineSeconds": min(deadline, job.deadline or deadline)}
    end: Json = {"metadata": {"annotations": {schema.STOPPED: reason}}}
    if not job.supervised:
        # With retries left, the first pod to end has to fail the Job, or it would be replaced.
        spec["backoffLimit"] = job.failed if job.retries else schema.INT32_MAX
        spec["maxFailedIndexes"] = None
        end = {"spec": {"activeDeadlineSeconds": 1}}
    await client.patch(job, {**patch, "spec": spec})
    calls = (client.patch(pod, end) for pod in pods)
    if any(isinstance(r, Exception) for r in await asyncio.gather(*calls, return_exceptions=True)):
        await client.patch(job, {"spec": at_once})


async def _cancel_owner(client: Client, owner: Workload, exact: bool) -> None:
    if owner.finished:
        return
    patch = _mark(owner, schema.CANCELLED, exact)
    if owner.kind is schema.VOLCANO_JOB:
        await _wait_for_restart(client, owner)
        await _abort(client, owner)
        patch = _mark(owner, schema.CANCELLED, False)  # the abort has changed its version
    elif owner.kind is schema.APPWRAPPER_1:
        current = await client.get(owner.kind, owner.name)
        patch["spec"] = _expiring_spec(list_at(current, "spec", "resources", "GenericItems"))
    else:
        # Suspended and then resumed by Kueue, an AppWrapper would make its Jobs anew.
        if not owner.admitted:
            patch["spec"] = {"suspend": True}
        if owner.kind is schema.APPWRAPPER_2:
            # With no time for pods to start, it also fails if it has yet to create its Jobs.
            no_waits = dict.fromkeys(schema.APPWRAPPER_WAITS, "0s")
            patch["metadata"]["annotations"] |= {schema.APPWRAPPER_RETRIES: "0", **no_waits}
    await client.patch(owner, patch)


async def _wait_for_restart(client: Client, job: Workload) -> None:
    """Volcano drops a command that comes while the job restarts."""
    phase = job.phase
    for _ in range(_RESTART_TIMEOUT):
        if phase != "Restarting":
            return
        await asyncio.sleep(1)
        phase = text_at(await client.get(job.kind, job.name), "status", "state", "phase")


async def _abort(client: Client, job: Workload) -> None:
    # A command takes no precondition, so look first whether the name is still this job's.
    if text_at(await client.get(job.kind, job.name), "metadata", "uid") != job.uid:
        return
    target = job.reference()
    metadata = {"name": f"abort-{job.uid}", "ownerReferences": [target]}
    command = schema.VOLCANO_COMMAND.new(metadata, action="AbortJob", target=target)
    with ignoring(409):
        await client.create(schema.VOLCANO_COMMAND, command)


def _expiring_spec(wrapped: list[object]) -> Json:
    """MCAD cannot hold an AppWrapper back, so its Jobs are made to end as soon as they appear."""
    for item in map(dict_at, wrapped):
        if text_at(item, "generictemplate", "apiVersion") == schema.JOB.api_version:
            dict_at(item, "generictemplate", "spec")["activeDeadlineSeconds"] = 0
            item["completionstatus"] = "Complete,Failed"
    return {"resources": {"GenericItems": wrapped}, "schedulingSpec": {"minAvailable": None}}


def _mark(workload: Workload, reason: str, exact: bool) -> Json:
    metadata: Json = {"annotations": {schema.STOPPED: workload.stopped or reason}}
    if workload.requeued:
        metadata["annotations"][schema.REQUEUED] = "true"
    if exact:
        metadata["resourceVersion"] = workload.version
    if workload.queue and workload.suspended:
        metadata["labels"] = {schema.KUEUE_QUEUE: _NO_QUEUE}
    return {"metadata": metadata}
