"""Create an app's objects, all or none.

The Service comes first and claims the id, for a run whose uid it carries. It gets its owners last,
so it also tells whether the launch was completed, and goes when someone deletes the workload with
kubectl. The Secret and the counter come after the workloads, so that they always have an owner.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Sequence
from typing import Any

from asyncjobx import (
    AppExistsError,
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
    SubmitUnknownError,
    UsageError,
)
from asyncjobx.plugins import HttpRefusedError, Submission, dict_at, list_at, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.fields import flag_at
from asyncjobx_kubernetes.read.objects import read_object
from asyncjobx_kubernetes.read.records import Record
from asyncjobx_kubernetes.render.secrets import secret_data
from asyncjobx_kubernetes.schema import Json, Kind


class Launch:
    def __init__(
        self, client: Client, submission: Submission[Any], request: Any, kinds: Sequence[Kind]
    ) -> None:
        self._client = client
        self._submission = submission
        self._kinds = {(kind.api_version, kind.name): kind for kind in (schema.SERVICE, *kinds)}
        self._query = {
            "fieldValidation": "Strict" if submission.options.validate_spec else "Ignore"
        }
        objects = list_at(request, "items")
        if len(objects) < 2 or [self._kind(o) for o in objects].count(schema.SERVICE) != 1:
            raise UsageError("plan.request['items'] has to hold the Service and the workloads")
        self._service = next(o for o in objects if self._kind(o) is schema.SERVICE)
        others = [o for o in objects if o is not self._service]
        self._workloads = [o for o in others if not _label(o, schema.COUNTER)]
        self._counters = [o for o in others if _label(o, schema.COUNTER)]
        self._secrets = secret_data(submission)
        self._uid = submission.uid

    async def run(self) -> str:
        """Returns the uid of the run."""
        if self._submission.options.validate_spec:
            await self._validate_wrapped_jobs()
        claim = await self._claim()
        try:
            if owners := list_at(claim, "metadata", "ownerReferences"):
                return await self._confirm(claim, owners[0])
            self._join(claim)
            try:
                created = await self._start()
            except (AppExistsError, BackendRefusedError):
                await self._roll_back(claim)
                raise
            await self._complete(claim, created)
        except _StillDeleting:
            raise
        except BackendUnavailableError as error:
            raise SubmitUnknownError(self._submission.handle, str(error)) from error
        return self._uid

    def _join(self, existing: Json) -> None:
        """Continue the run that an earlier submit began. Uids are random, so replacing is safe."""
        uid = _run_uid(existing)
        if uid != self._uid and schema.DNS_LABEL.fullmatch(uid):
            objects = json.dumps([self._service, self._workloads, self._counters])
            objects = objects.replace(self._uid, uid)
            self._service, self._workloads, self._counters = json.loads(objects)
            self._uid = uid

    async def _validate_wrapped_jobs(self) -> None:
        """An AppWrapper's schema takes anything, and its controller would fail much later."""
        for workload in self._workloads:
            wrapped = [
                *(dict_at(c, "template") for c in list_at(workload, "spec", "components")),
                *(
                    dict_at(item, "generictemplate")
                    for item in list_at(workload, "spec", "resources", "GenericItems")
                ),
            ]
            for job in (o for o in wrapped if text_at(o, "apiVersion") == schema.JOB.api_version):
                try:
                    await self._client.create(schema.JOB, job, {**self._query, "dryRun": "All"})
                except HttpRefusedError as error:
                    if error.status in (400, 422):  # the rest is not about the Job's content
                        raise

    async def _claim(self) -> Json:
        claim = await self._create(self._service)  # nothing has started if this reply is lost
        launched = list_at(claim, "metadata", "ownerReferences")
        same_kind = _annotation(claim, schema.KIND) == _annotation(self._service, schema.KIND)
        if not (launched or same_kind):
            raise AppExistsError(self._submission.handle)
        return claim

    async def _confirm(self, claim: Json, owner: object) -> str:
        workload = await self._client.get(self._kind(owner), text_at(owner, "name"))
        if text_at(workload, "metadata", "uid") == text_at(owner, "uid"):
            return _run_uid(workload)
        if len(list_at(claim, "metadata", "ownerReferences")) > 1:  # the other roles may remain
            return schema.run_uid(_label(claim, schema.UID), text_at(owner, "uid"))
        await self._client.delete(self._record(claim))
        raise _StillDeleting(self._submission.handle)

    async def _start(self) -> list[Json]:
        # Several Jobs are created suspended, so that none runs unless all were accepted.
        held = len(self._workloads) > 1 and not any(
            flag_at(workload, "spec", "suspend") for workload in self._workloads
        )
        await self._create_secret([], {"dryRun": "All"})  # a refusal comes before anything starts

        async def create(index: int) -> Json:
            workload = self._workloads[index]
            if held:
                workload = copy.deepcopy(workload)
                workload["spec"]["suspend"] = True
            return await self._create(workload)

        created: list[Json] = []
        for index in range(len(self._workloads)):
            created.append(await create(index))
            self._join(created[0])
        # A launch that release 0.1.0 began has Jobs without a supervisor, for which the newer ones
        # would wait in vain.
        for index, job in enumerate(created):
            if _annotation(created[-1], schema.RULES) and not _annotation(job, schema.RULES):
                await self._client.delete(self._record(job))
                created[index] = await create(index)
        await self._create_secret(created, {})
        for workload in created if held else ():
            if not await self._client.patch(self._record(workload), {"spec": {"suspend": False}}):
                raise BackendRefusedError(
                    f"{self._submission.handle} was deleted during its launch"
                )
        for counter in self._counters:
            owner = {"ownerReferences": [self._record(created[0]).reference()]}
            await self._create({**counter, "metadata": counter["metadata"] | owner})
        return created

    async def _create_secret(self, owners: list[Json], query: dict[str, str]) -> None:
        if not self._secrets:
            return
        name = schema.run_name(self._submission.app_id, self._uid)
        metadata = {"name": name, **self._ownership(owners)}
        secret = schema.SECRET.new(metadata, immutable=True, data=self._secrets)
        try:
            await self._client.create(schema.SECRET, secret, query)
        except BackendError as error:
            message = str(error)
            for value in filter(None, self._secrets.values()):  # the Runner masks only plain text
                message = message.replace(value, "***")
            if not isinstance(error, HttpRefusedError):
                raise BackendUnavailableError(message) from None
            # Its name holds the uid, so one that exists is from an earlier try. A full quota
            # refuses before the name is looked at.
            if error.status != 409 and not (
                error.status == 403 and await self._secret_exists(name)
            ):
                raise BackendRefusedError(f"{_NO_SECRET}: {message}") from None

    async def _create(self, wanted: Json) -> Json:
        """The new object, or the one that the same submit has made before."""
        kind = self._kind(wanted)
        try:
            created = await self._client.create(kind, wanted, self._query)
        except HttpRefusedError as error:
            refusal = error
        else:
            if not text_at(created, "metadata", "uid"):
                raise BackendUnavailableError(f"{self._client.server} sent back no {kind.name}")
            return created
        existing = None
        if refusal.status in (403, 409):  # a full quota refuses before the name is looked at
            try:
                existing = await self._existing(wanted)
            except HttpRefusedError:
                raise refusal from None
        if existing is None and refusal.status != 409:
            if refusal.status == 404 and "namespaces" not in str(refusal):
                raise BackendRefusedError(f"{self._client.server} has no {kind}; {_HINTS[kind]}")
            raise refusal
        if existing is None or "deletionTimestamp" in dict_at(existing, "metadata"):
            raise _StillDeleting(self._submission.handle)
        if _label(wanted, schema.COUNTER) and _run_uid(existing) != self._uid:
            raise _StillDeleting(self._submission.handle)  # the cluster collects an earlier run's
        if _identity(existing) != _identity(wanted):
            raise AppExistsError(self._submission.handle)
        return existing

    async def _complete(self, claim: Json, created: list[Json]) -> None:
        owners = self._ownership(created)
        # If this is refused the app still runs, but only `delete` will remove its Service.
        with contextlib.suppress(HttpRefusedError):
            if not await self._client.patch(self._record(claim), {"metadata": owners}):
                # A rival submit of the same app was refused, and has deleted the Service.
                service = {**self._service, "metadata": self._service["metadata"] | owners}
                await self._client.create(schema.SERVICE, service)

    async def _roll_back(self, claim: Json) -> None:
        with contextlib.suppress(HttpRefusedError):
            for wanted in self._workloads:
                if not schema.DNS_LABEL.fullmatch(text_at(wanted, "metadata", "name")):
                    continue
                with contextlib.suppress(HttpRefusedError):
                    existing = await self._existing(wanted)
                    # If the claim has gone meanwhile, the same app may have begun a later run.
                    later = _label(existing, schema.UID) not in ("", self._uid)
                    if existing and _identity(existing) == _identity(wanted) and not later:
                        await self._client.delete(self._record(existing))
            await self._client.delete(self._record(claim))

    async def _secret_exists(self, name: str) -> bool:
        with contextlib.suppress(BackendRefusedError):
            return await self._client.get(schema.SECRET, name) is not None
        return False

    async def _existing(self, wanted: Json) -> Json | None:
        return await self._client.get(self._kind(wanted), text_at(wanted, "metadata", "name"))

    def _record(self, existing: Json) -> Record:
        return read_object(self._kind(existing), existing)

    def _ownership(self, owners: list[Json]) -> Json:
        """The metadata that makes an object part of the run, to be deleted with `owners`."""
        return {
            "labels": dict_at(self._service, "metadata", "labels"),
            "ownerReferences": [self._record(owner).reference() for owner in owners],
        }

    def _kind(self, data: object) -> Kind:
        key = text_at(data, "apiVersion"), text_at(data, "kind")
        if key not in self._kinds:
            raise UsageError(f"this scheduler does not create or read {key[1]} ({key[0]})")
        return self._kinds[key]


class _StillDeleting(BackendUnavailableError):
    def __init__(self, handle: str) -> None:
        super().__init__(f"an earlier {handle} is still being deleted", retry_after=1)


_NO_SECRET = (
    "cannot create the Kubernetes Secret for this app's secrets (that takes the verb create on "
    "secrets; without it, name an existing Secret in the option secret_env)"
)
_HINTS = {
    schema.SERVICE: "is that an API server?",
    schema.JOB: "is that an API server?",
    schema.VOLCANO_JOB: "install Volcano, or leave out the option queue",
    schema.JOBSET: "install JobSet, or leave out the option jobset",
    schema.APPWRAPPER_1: "install MCAD, or set api_version=v1beta2",
    schema.APPWRAPPER_2: "install AppWrapper, or set api_version=v1beta1",
}


def _annotation(data: Json, key: str) -> str:
    return text_at(data, "metadata", "annotations", key)


def _label(data: object, key: str) -> str:
    return text_at(data, "metadata", "labels", key)


def _run_uid(data: object) -> str:
    return schema.run_uid(_label(data, schema.UID), text_at(data, "metadata", "uid"))


def _identity(data: Json) -> tuple[str, str, str]:
    fingerprint = _annotation(data, schema.FINGERPRINT)
    return fingerprint, _label(data, schema.SCHEDULER), _label(data, schema.APP_ID)
