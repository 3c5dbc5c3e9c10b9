"""A JobSet, with one replicated Job per role."""

from __future__ import annotations

from asyncjobx import RetryPolicy, Role
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.render.guard import add_guard_container
from asyncjobx_kubernetes.render.jobs import job_spec
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.pods import PodIdentity, annotation
from asyncjobx_kubernetes.schema import Json

# SET-ROLE-0-9999-xxxxx, a pod's name, has to fit 63 characters.
_MAX_NAME, _MAX_ROLE = 35, 14


def jobset(draft: Draft, helper_image: str) -> Json:
    name = schema.service_label(draft.submission.app_id, _MAX_NAME)
    together = any(_restarts_others(draft, role) for role in draft.retried)
    for role in draft.retried if together else ():
        if role.retry_policy is RetryPolicy.REPLICA:
            draft.submission.warn(
                f"role {role.name}: as another role restarts the whole JobSet, this one does too"
            )
    rank0_host = draft.rank0_host(f"{name}-{_role_name(draft.roles[0])}-0-0")
    jobs = []
    for role in draft.roles:
        retries = 0 if together else role.max_retries
        counter = schema.JOBSET_ATTEMPT if together else schema.JOB_ATTEMPT
        attempt = annotation(counter) if together or retries else "0"
        identity = PodIdentity(annotation(schema.JOB_INDEX), attempt, rank0_host)
        template = {
            "metadata": draft.metadata({schema.ROLE: role.name}),
            "spec": job_spec(draft, role, identity, retries=retries),
        }
        add_guard_container(template["spec"], helper_image)
        jobs.append({"name": _role_name(role), "replicas": 1, "template": template})
    spec: Json = {
        "network": {"enableDNSHostnames": True, "subdomain": draft.subdomain},
        "replicatedJobs": jobs,
    }
    if together:
        spec["failurePolicy"] = _failure_policy(draft)
    if draft.options.kueue_queue:
        spec["suspend"] = True
    return schema.JOBSET.new(draft.root_metadata(name), spec=spec)


def _failure_policy(draft: Draft) -> Json:
    # A deadline is the time limit or a cancel. A failure that no rule matches restarts the set.
    rules: list[Json] = [
        {"name": "deadline", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]}
    ]
    if unretried := [_role_name(role) for role in draft.roles if not role.max_retries]:
        rules.append(
            {"name": "noRetries", "action": "FailJobSet", "targetReplicatedJobs": unretried}
        )
    return {"maxRestarts": draft.restart_budget("JobSet"), "rules": rules}


def _restarts_others(draft: Draft, role: Role) -> bool:
    peers = role.retry_policy is not RetryPolicy.REPLICA and role.num_replicas > 1
    return peers or (role.retry_policy is RetryPolicy.APPLICATION and len(draft.roles) > 1)


def _role_name(role: Role) -> str:
    return schema.service_label(role.name, _MAX_ROLE)
