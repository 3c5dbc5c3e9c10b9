"""An AppWrapper around an Indexed Job per role."""

from __future__ import annotations

import re
from dataclasses import replace

from asyncjobx import InvalidOptionError, Role, UnsupportedError
from asyncjobx.plugins import short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import McadOptions
from asyncjobx_kubernetes.render.jobs import first_job_host, job_name, job_spec
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.pods import PodIdentity, annotation
from asyncjobx_kubernetes.schema import Json, Kind

_MAX_POD_SETS = 8
# The co-scheduler's kind and label, as they were called in each AppWrapper's time.
_POD_GROUPS = {
    "v1beta1": ("scheduling.sigs.k8s.io/v1alpha1", "pod-group.scheduling.sigs.k8s.io"),
    "v1beta2": ("scheduling.x-k8s.io/v1alpha1", "scheduling.x-k8s.io/pod-group"),
}


def appwrapper(draft: Draft, options: McadOptions) -> Json:
    jobs = [_job(draft, role, options) for role in draft.roles]
    groups = [_pod_group(job, options) for job in jobs] if options.coscheduler_name else []
    build = _v1beta1 if options.api_version == "v1beta1" else _v1beta2
    return build(draft, options, groups, jobs)


def _v1beta1(draft: Draft, options: McadOptions, groups: list[Json], jobs: list[Json]) -> Json:
    """It has no `schedulingSpec`, with which MCAD would requeue a failing app for ever: MCAD counts
    requeuings in the status, but compares `maxNumRequeuings` with a field of the spec."""
    if options.kueue_queue:
        message = "option kueue_queue needs api_version=v1beta2: MCAD has its own queue"
        raise InvalidOptionError("kueue_queue", message)
    items = [{"replicas": 1, "generictemplate": group} for group in groups]
    for job in jobs:
        resources = job["spec"]["template"]["spec"]["containers"][0].get("resources") or {}
        demand = {"replicas": job["spec"]["completions"], "requests": {}, **resources}
        # MCAD holds the app's capacity until every Job has one of these conditions.
        item = {"completionstatus": "Complete,Failed", "custompodresources": [demand]}
        items.append({"replicas": 1, **item, "generictemplate": job})
    spec: Json = {"resources": {"GenericItems": items}}
    if options.priority is not None:
        spec["priority"] = options.priority
    if draft.retried and not _job_retries(draft, options):
        draft.submission.warn(
            "MCAD cannot limit its requeuings, so an app of several replicas is not retried; "
            "api_version=v1beta2 retries it"
        )
    if len(jobs) > 1:
        draft.submission.warn(
            "MCAD does not act on a failed role: the others run on until "
            "asyncjobx next reads the app's status"
        )
    return schema.APPWRAPPER_1.new(draft.root_metadata(_name(draft)), spec=spec)


def _v1beta2(draft: Draft, options: McadOptions, groups: list[Json], jobs: list[Json]) -> Json:
    if options.priority is not None:
        message = "option priority needs api_version=v1beta1; Kueue goes by priority_class"
        raise InvalidOptionError("priority", message)
    if len(jobs) > _MAX_POD_SETS:
        raise UnsupportedError(f"a v1beta2 AppWrapper holds at most {_MAX_POD_SETS} roles")
    budget = draft.restart_budget("an AppWrapper")
    if budget:
        draft.submission.warn(
            "an AppWrapper does not tell pods their attempt: ASYNCJOBX_ATTEMPT stays 0"
        )
    if budget and len(draft.retried) < len(draft.roles):
        draft.submission.warn("an AppWrapper restarts after a failure in any of its roles")
    components: list[Json] = [{"template": group} for group in groups]
    for job in jobs:
        pod_set = {"path": "template.spec.template", "replicas": job["spec"]["completions"]}
        components.append({"podSets": [pod_set], "template": job})
    spec: Json = {"components": components}
    if options.kueue_queue:
        spec["suspend"] = True
    metadata = draft.root_metadata(_name(draft), {schema.APPWRAPPER_RETRIES: str(budget)})
    return schema.APPWRAPPER_2.new(metadata, spec=spec)


def _job(draft: Draft, role: Role, options: McadOptions) -> Json:
    name, host = job_name(draft, role), first_job_host(draft)
    own: Json = {"metadata": {"labels": {}, "annotations": {}}, "spec": {}}
    if options.api_version == "v1beta1":
        own["metadata"]["labels"]["appwrapper.mcad.ibm.com"] = _name(draft)
    if options.coscheduler_name:
        own["metadata"]["labels"][_POD_GROUPS[options.api_version][1]] = name
        own["spec"]["schedulerName"] = options.coscheduler_name
    if options.network:
        own["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] = options.network
    variable = f"TORCHX_MCAD_{re.sub('[^A-Z0-9]', '', role.name.upper())}_0_HOSTS"
    role = replace(role, env={variable: host, **role.env})
    retries = _job_retries(draft, options)
    attempt = annotation(schema.JOB_ATTEMPT) if retries else "0"
    identity = PodIdentity(annotation(schema.JOB_INDEX), attempt, host)
    spec = job_spec(draft, role, identity, retries=retries, defaults=own)
    metadata = draft.metadata({schema.ROLE: role.name})
    return schema.JOB.new({"name": name, "namespace": draft.namespace, **metadata}, spec=spec)


def _job_retries(draft: Draft, options: McadOptions) -> int:
    """Under MCAD only the Job can retry. It restarts single pods, which suits a lone replica."""
    alone = sum(role.num_replicas for role in draft.roles) == 1
    return draft.roles[0].max_retries if alone and options.api_version == "v1beta1" else 0


def _pod_group(job: Json, options: McadOptions) -> Json:
    kind = Kind(_POD_GROUPS[options.api_version][0], "PodGroup", "podgroups")
    metadata = {key: job["metadata"][key] for key in ("name", "namespace")}
    metadata["labels"] = dict(job["metadata"]["labels"])
    return kind.new(metadata, spec={"minMember": job["spec"]["completions"]})


def _name(draft: Draft) -> str:
    return short_name(draft.submission.app_id)
