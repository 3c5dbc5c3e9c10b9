"""A Volcano job, with a task per replica, which gives each the `VC_ROLE_K_HOSTS` of TorchX."""

from __future__ import annotations

from asyncjobx import RetryPolicy, Role
from asyncjobx.plugins import short_name
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.render.jobs import time_limit
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.pods import PodIdentity, annotation, pod_template
from asyncjobx_kubernetes.schema import Json

# JOB-ROLE-9999-0, a pod's name, has to fit 63 characters.
_MAX_NAME, _MAX_ROLE = 40, 15


def volcano_job(draft: Draft, queue: str) -> Json:
    # The svc plugin adopts, and later deletes, any Service that has the job's name. The dot adds
    # a hash to the name, so that the id `mlflow` does not cost the namespace its `mlflow`.
    name = schema.service_label(f"{draft.submission.app_id}.vc", _MAX_NAME)
    retries = draft.restart_budget("Volcano")
    if retries and any(_on_eviction(draft, role) == "RestartJob" for role in draft.roles):
        draft.submission.warn("Volcano counts an eviction as a retry")
    # Volcano has one count for all restarts. Without retries, only evictions add to it.
    budget = retries or draft.submission.app.max_interruptions
    attempt = annotation(schema.VOLCANO_ATTEMPT) if budget else "0"
    rank0_host = draft.rank0_host(f"{name}-{_task_name(draft.roles[0], 0)}-0")
    tasks = []
    for role in draft.roles:
        needed = role.min_replicas or role.num_replicas
        if needed < role.num_replicas:
            draft.submission.warn(
                f"role {role.name}: Volcano needs its first {needed} replicas rather than any "
                f"{needed}, and does not restart the others"
            )
        for replica in range(role.num_replicas):
            task = _task_name(role, replica)
            own: Json = {"hostname": f"{name}-{task}-0"}
            if seconds := time_limit(draft):
                own["activeDeadlineSeconds"] = seconds
            identity = PodIdentity(str(replica), attempt, rank0_host)
            template = pod_template(draft, role, identity, {"spec": own})
            template["metadata"]["annotations"][schema.REPLICA] = str(replica)
            fields = {"name": task, "replicas": 1, "minAvailable": int(replica < needed)}
            policies = {"policies": _policies(draft, role)} if replica < needed else {}
            tasks.append({**fields, **policies, "template": template})
    svc = ["--publish-not-ready-addresses"]
    if any(role.port_map for role in draft.roles):
        svc.append("--disable-network-policy")  # which would admit only the job's own pods
    spec: Json = {
        "schedulerName": "volcano",
        "queue": queue,
        "minAvailable": sum(role.min_replicas or role.num_replicas for role in draft.roles),
        "maxRetry": min(budget + 1, schema.INT32_MAX),  # it counts attempts, and reads 0 as 3
        "plugins": {"svc": svc, "env": []},
        "tasks": tasks,
    }
    if draft.options.priority_class:
        spec["priorityClassName"] = draft.options.priority_class
    return schema.VOLCANO_JOB.new(draft.root_metadata(name), spec=spec)


def _policies(draft: Draft, role: Role) -> list[Json]:
    actions = {"PodFailed": _on_failure(draft, role), "PodEvicted": _on_eviction(draft, role)}
    return [{"event": event, "action": action} for event, action in actions.items() if action]


def _on_failure(draft: Draft, role: Role) -> str:
    if not role.max_retries:
        return "TerminateJob"  # unlike a restart, it keeps the failed pod and its log
    return "RestartTask" if _restarts_alone(draft, role) else "RestartJob"


def _on_eviction(draft: Draft, role: Role) -> str | None:
    """To Volcano any deleted pod is evicted, even one that had succeeded and was collected.

    So this must not end the app. With no action, Volcano replaces the pod and counts nothing.
    """
    if not draft.submission.app.max_interruptions:
        return "TerminateJob"  # the app must not run twice
    return None if _restarts_alone(draft, role) else "RestartJob"


def _restarts_alone(draft: Draft, role: Role) -> bool:
    one_of_many = role.num_replicas == 1 and len(draft.roles) > 1
    policy = role.retry_policy
    return policy is RetryPolicy.REPLICA or (policy is RetryPolicy.ROLE and one_of_many)


def _task_name(role: Role, replica: int) -> str:
    return f"{short_name(role.name, _MAX_ROLE)}-{replica}"
