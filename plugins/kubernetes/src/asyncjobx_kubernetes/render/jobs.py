"""An Indexed Job per role: on their own, or inside a JobSet or an AppWrapper."""

from __future__ import annotations

import json
import math

from asyncjobx import Role
from asyncjobx.plugins import short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import KubernetesOptions
from asyncjobx_kubernetes.render.counter import counter_host, counter_job
from asyncjobx_kubernetes.render.guard import add_guard
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.pods import PodIdentity, annotation, pod_template
from asyncjobx_kubernetes.render.supervision import add_supervisor, needs_supervisor
from asyncjobx_kubernetes.schema import Json

_MAX_NAME = 63 - len("-9999")  # a pod's hostname is the Job's name and an index


def plain_jobs(draft: Draft, options: KubernetesOptions) -> list[Json]:
    if len(draft.roles) > 1 and options.kueue_queue:
        draft.submission.warn("Kueue admits each role's Job on its own; a jobset goes whole")
    app, supervised = draft.submission.app, needs_supervisor(draft, options)
    host, counter = first_job_host(draft), counter_host(draft, options)
    identity = PodIdentity(annotation(schema.JOB_INDEX), annotation(schema.JOB_ATTEMPT), host)
    jobs = []
    for role in draft.roles:
        spec = job_spec(draft, role, identity)
        if supervised:
            add_supervisor(spec, draft, role, options, leader=host, counter=counter)
        else:
            add_guard(spec, draft, role)
        if options.kueue_queue:
            spec["suspend"] = True
        rules = schema.Rules(
            supervised=supervised,
            policy=role.retry_policy.name,
            retries=role.max_retries,
            minimum=role.min_replicas or role.num_replicas,
            interruptions=app.max_interruptions,
            checkpoint=bool(app.checkpoint),
        )
        stored = {schema.ROLE: role.name, schema.RULES: json.dumps(rules._asdict())}
        jobs.append(schema.JOB.new(draft.root_metadata(job_name(draft, role), stored), spec=spec))
    return [*jobs, counter_job(draft, options, jobs[0])] if counter else jobs


def job_name(draft: Draft, role: Role) -> str:
    app_id = draft.submission.app_id
    # The dot makes `short_name` add a hash, which keeps role b of app a apart from the app a-b.
    return short_name(app_id if role is draft.roles[0] else f"{app_id}.{role.name}", _MAX_NAME)


def first_job_host(draft: Draft) -> str:
    return draft.rank0_host(f"{job_name(draft, draft.roles[0])}-0")


def job_spec(
    draft: Draft,
    role: Role,
    identity: PodIdentity,
    *,
    retries: int = 0,
    defaults: Json | None = None,
) -> Json:
    """The Job restarts single replicas `retries` times in all."""
    spec: Json = {
        "completionMode": "Indexed",
        "completions": role.num_replicas,
        "parallelism": role.num_replicas,
        "backoffLimit": min(retries, schema.INT32_MAX),
        "backoffLimitPerIndex": retries,  # also makes the controller number each pod's attempt
        "podReplacementPolicy": "Failed",  # never two pods of one replica at once
        "template": pod_template(draft, role, identity, defaults),
    }
    if seconds := time_limit(draft):
        # A pod's deadline keeps its log and exit code, but only a Job's deadline spans retries.
        (spec if draft.retried else spec["template"]["spec"])["activeDeadlineSeconds"] = seconds
    return spec


def time_limit(draft: Draft) -> int:
    return min(math.ceil(draft.submission.app.time_limit or 0), schema.INT32_MAX)
