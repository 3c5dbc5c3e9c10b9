"""Make a plain Job keep the life cycle's rules with nobody watching.

Where the Job controller can count all that an app needs, the program runs as it is, beside a guard.
Otherwise a shell script supervises it. The scripts are in `shell/`.
"""

from __future__ import annotations

import copy
import math
import zlib

from asyncjobx import InvalidAppError, Role, UnsupportedError
from asyncjobx.plugins import dict_at, int_at, list_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import KubernetesOptions
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.secrets import secret_names
from asyncjobx_kubernetes.schema import Json
from asyncjobx_kubernetes.shell import script

_WORK, _POD_INFO = "/.asyncjobx", "/.asyncjobx-pod"  # the scripts name these too
_INSTALL = 'mkdir -p "$0"; cp /bin/busybox "$0"; "$0/busybox" --install -s "$0"'
_DEFAULT_GRACE = 30
_EXIT_SECONDS = 15  # for a supervisor's last reports, once its program is gone
_DEADLINE_SLACK = 10  # seconds by which a guard may misjudge the age of its pod
_SILENCE = 15  # seconds, after which the leader takes a replica's pod for dead
_REPORTS_PER_SECOND = 25  # each costs the leader two processes
_NOBODY = 65534
_GUARD, _LAUNCH, _LEADER, _REPLICA = map(script, ("guard", "launch", "leader", "replica"))


def needs_supervisor(draft: Draft, options: KubernetesOptions) -> bool:
    """A Job has one budget of restarts, sends no signal, and restarts no peers."""
    app = draft.submission.app
    two_budgets = draft.retried and app.max_interruptions
    return bool(draft.replicas > 1 or two_budgets or app.checkpoint or options.always_use_helper)


def add_guard(spec: Json, draft: Draft, role: Role) -> None:
    """For a lone replica, whose Job then restarts it when it is interrupted."""
    app, pod, main = draft.submission.app, spec["template"]["spec"], _main(spec)
    guard = add_guard_container(spec)
    on_interruption = "Count" if app.max_interruptions else "FailJob"
    rules = [
        _on_disruption(on_interruption),
        _on_exit(on_interruption, schema.GUARD, "In", schema.EXIT_INTERRUPTED),
    ]
    if deadline := int_at(pod, "activeDeadlineSeconds"):
        pod["volumes"] = [*list_at(pod, "volumes"), {"name": "asyncjobx", "emptyDir": {}}]
        guard["volumeMounts"] = [{"name": "asyncjobx", "mountPath": _WORK, "readOnly": True}]
        guard["command"].append(str(max(0, deadline - _DEADLINE_SLACK)))
        rules.append(_on_exit("FailJob", schema.GUARD, "In", schema.EXIT_END))
    rules.append(_on_exit("Count" if role.max_retries else "FailJob", main["name"], "NotIn", 0))
    rules.append(_on_exit("FailJob", schema.GUARD if role.max_retries else None, "NotIn", 0))
    budget = min(role.max_retries or app.max_interruptions, schema.INT32_MAX)
    spec.update(podFailurePolicy={"rules": rules}, backoffLimit=budget, backoffLimitPerIndex=budget)


def add_guard_container(spec: Json, helper_image: str = "") -> Json:
    """It fails a pod that is stopped early. Without a helper, it runs the role's own image."""
    pod, main = spec["template"]["spec"], _main(spec)
    if not pod.get("hostPID"):
        pod["shareProcessNamespace"] = True
    if helper_image:
        guard, shell = _busybox(pod, main, helper_image), ["/bin/busybox", "sh"]
        text = 'sleep() { /bin/busybox sleep "$1"; }\n' + _GUARD
    else:
        guard = _copied(main, "image", "imagePullPolicy", "securityContext")
        shell, text = ["/bin/sh"], _GUARD
    nothing = {"cpu": "0", "memory": "0"}  # a quota wants these stated
    guard |= {
        "name": schema.GUARD,
        "command": [*shell, "-c", text.replace("$", "$$"), "guard", main["name"]],
        "resources": {"requests": nothing, "limits": dict(nothing)},
    }
    pod["containers"].append(guard)  # kubelet starts containers in order
    spec["template"]["metadata"]["annotations"].setdefault(schema.DEFAULT_CONTAINER, main["name"])
    return guard


def add_supervisor(
    spec: Json, draft: Draft, role: Role, options: KubernetesOptions, leader: str
) -> None:
    template, main = spec["template"], _main(spec)
    pod, shell = template["spec"], "/bin/sh"
    if draft.replicas > 1:
        _check_network(pod, draft, role)
    if draft.replicas > 1 or options.always_use_helper:
        pod["initContainers"] = [*list_at(pod, "initContainers"), _helper(pod, main, options)]
        shell = schema.HELPER_SHELL
    if not main.get("command"):
        raise UnsupportedError(f"role {role.name}: its overlay leaves no command to supervise")
    grace = pod.get("terminationGracePeriodSeconds", _DEFAULT_GRACE)
    if not isinstance(grace, int):
        problem = f"terminationGracePeriodSeconds must be a whole number, not {grace!r}"
        raise InvalidAppError(f"role {role.name}: metadata.kubernetes", problem)
    # The supervisor kills the program, and must outlive it to say that the pod was interrupted.
    pod["terminationGracePeriodSeconds"] = grace + _EXIT_SECONDS
    secrets = secret_names(main)
    readable = [name for name in secrets if name.isascii() and name.isidentifier()]
    settings = _settings(draft, role, options)
    settings.update(leader=leader, grace=grace, shows_tail=int(readable == secrets))
    assignments = "set --" + "".join(f' "${name}"' for name in readable) + "\n"
    assignments += "".join(f"{name}='{value}'\n" for name, value in settings.items())
    template["metadata"]["annotations"][schema.SCRIPT] = _LAUNCH + assignments + _LEADER + _REPLICA
    files = {"script": schema.SCRIPT, "stopped": schema.STOPPED}
    items = [{"path": path, **_annotation(key)} for path, key in files.items()]
    pod["volumes"] = [
        *list_at(pod, "volumes"),
        {"name": "asyncjobx", "emptyDir": {}},
        {"name": "asyncjobx-pod", "downwardAPI": {"items": items}},
    ]
    main["volumeMounts"] = [
        *list_at(main, "volumeMounts"),
        {"name": "asyncjobx", "mountPath": _WORK},
        {"name": "asyncjobx-pod", "mountPath": _POD_INFO},
    ]
    main["env"] = [
        *list_at(main, "env"),
        {"name": "ASYNCJOBX_SHELL", "value": shell},
        {"name": "ASYNCJOBX_FAILURES", "valueFrom": _annotation(schema.JOB_ATTEMPT)},
        {"name": "ASYNCJOBX_RESTARTS", "valueFrom": _annotation(schema.JOB_IGNORED)},
    ]
    main["command"] = [shell, f"{_POD_INFO}/script", *main["command"]]
    main.pop("terminationMessagePath", None)

    # No rule fails a gang's Job, since that would delete the other pods and their logs.
    actions = {
        schema.EXIT_NOT_STARTED: "FailIndex",
        schema.EXIT_INTERRUPTED: "FailJob",
        schema.EXIT_END: "FailIndex",
        schema.EXIT_RETRY: "Count",
        schema.EXIT_RESTART: "Ignore",
    }
    rules = [_on_exit(action, main["name"], "In", code) for code, action in actions.items()]
    rules.append(_on_disruption("Ignore"))
    # A pod that was killed whole is replaced once more, since only that tells its peers.
    per_index = role.max_retries + _spare(role) + (draft.replicas > 1)
    if continuations := _counted_continuations(draft):
        per_index = continuations
        rules.append(_on_exit("FailIndex", None, "NotIn", 0))
    spec["podFailurePolicy"] = {"rules": rules}
    spec["backoffLimit"] = schema.INT32_MAX
    spec["backoffLimitPerIndex"] = min(per_index, schema.INT32_MAX)
    # The leader keeps the time, but its clock goes with its pod.
    pod.pop("activeDeadlineSeconds", None)
    if (limit := spec.pop("activeDeadlineSeconds", 0)) and not draft.submission.app.checkpoint:
        spec["activeDeadlineSeconds"] = min(limit + grace + 2 * _SILENCE, schema.INT32_MAX)


def _settings(draft: Draft, role: Role, options: KubernetesOptions) -> dict[str, object]:
    app, checkpoint = draft.submission.app, draft.submission.app.checkpoint
    interval = math.ceil(draft.replicas / _REPORTS_PER_SECOND)
    settings: dict[str, object] = {
        "uid": draft.submission.uid,
        # Apps on the host's network rarely share a port, and torchrun's ports are higher.
        "port": 20000 + zlib.crc32(draft.submission.app_id.encode()) % 9000,
        "replicas": draft.replicas,
        "roles": len(draft.roles),
        "interval": interval,
        "silence": _SILENCE + 2 * (interval - 1),
        "timeout": options.gang_timeout,
        "interruptions": app.max_interruptions + sum(map(_spare, draft.roles)),
        "time_limit": math.ceil(app.time_limit or 0),
        "signal": checkpoint.signal if checkpoint else "",
        "before": math.ceil(checkpoint.before) if checkpoint else 0,
        "continuations": checkpoint.max_continuations if checkpoint else 0,
        "continues_by_failing": int(_counted_continuations(draft) > 0),
        "exit_retry": schema.EXIT_RETRY,
        "exit_restart": schema.EXIT_RESTART,
        "exit_end": schema.EXIT_END,
        "exit_interrupted": schema.EXIT_INTERRUPTED,
    }
    first = 0
    for index, each in enumerate(draft.roles):
        size, policy = each.num_replicas, each.retry_policy.name
        rules = first, size, size - _spare(each), each.max_retries, policy, int(each.sidecar)
        settings[f"role_{index}"] = " ".join(map(str, rules))
        if each is role:
            settings["offset"] = first
        first += size
    return settings


def _helper(pod: Json, main: Json, options: KubernetesOptions) -> Json:
    if not options.helper_image:
        raise UnsupportedError(
            "without helper_image, plain Jobs cannot stop or restart an app's replicas together, "
            "so it could hang; set helper_image to a static busybox, or use jobset or queue"
        )
    return _busybox(pod, main, options.helper_image) | {
        "name": schema.HELPER,
        "command": ["/bin/busybox", "sh", "-ec", _INSTALL, f"{_WORK}/bin"],
        "volumeMounts": [{"name": "asyncjobx", "mountPath": _WORK}],
    }


def _busybox(pod: Json, main: Json, image: str) -> Json:
    helper = _copied(main, "resources", "securityContext") | {"image": image}
    user = dict_at(pod, "securityContext") | dict_at(main, "securityContext")
    if user.get("runAsNonRoot") and "runAsUser" not in user:  # busybox's own user is root
        helper["securityContext"] = dict_at(helper, "securityContext") | {"runAsUser": _NOBODY}
    return helper


def _check_network(pod: Json, draft: Draft, role: Role) -> None:
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    renamed = pod.get("subdomain") != draft.subdomain or "hostname" in pod
    if renamed or pod.get("dnsPolicy") == "Default":
        raise UnsupportedError(
            f"role {role.name}: with its overlay's hostname, subdomain or dnsPolicy, the replicas "
            "cannot find each other, and so could not be stopped or restarted together"
        )


def _counted_continuations(draft: Draft) -> int:
    """How many the Job counts as failures, which keeps them apart from interruptions."""
    checkpoint = draft.submission.app.checkpoint
    unused = draft.replicas == 1 and not draft.retried
    return checkpoint.max_continuations if checkpoint and unused else 0


def _spare(role: Role) -> int:
    return role.num_replicas - (role.min_replicas or role.num_replicas)


def _main(spec: Json) -> Json:
    name = spec["template"]["metadata"]["annotations"][schema.CONTAINER]
    containers: list[Json] = spec["template"]["spec"]["containers"]
    return next(each for each in containers if each["name"] == name)


def _copied(container: Json, *keys: str) -> Json:
    return {key: copy.deepcopy(container[key]) for key in keys if key in container}


def _annotation(key: str) -> Json:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def _on_disruption(action: str) -> Json:
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def _on_exit(action: str, container: str | None, operator: str, code: int) -> Json:
    named = {"containerName": container} if container else {}
    return {"action": action, "onExitCodes": {**named, "operator": operator, "values": [code]}}
