"""Make plain Jobs keep the life cycle's rules with nobody watching.

Where the Job controller can count all that an app needs, the program runs as it is, beside a guard
(`guard.py`). Otherwise a shell script supervises it. Its parts are in `shell/`.
"""

from __future__ import annotations

import math
import zlib

from asyncjobx import InvalidAppError, Role, UnsupportedError
from asyncjobx.plugins import list_at, shell_keeps
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.options import KubernetesOptions
from asyncjobx_kubernetes.render.metadata import Draft
from asyncjobx_kubernetes.render.parts import (
    WORK_FOLDER,
    annotation_field,
    busybox_container,
    main_container,
    on_disruption,
    on_exit,
)
from asyncjobx_kubernetes.render.secrets import secret_names
from asyncjobx_kubernetes.render.variables import carried_variables
from asyncjobx_kubernetes.schema import Json
from asyncjobx_kubernetes.shell import script

_POD_INFO = "/.asyncjobx-pod"  # the scripts name it too
_INSTALL = 'mkdir -p "$0"; cp /bin/busybox "$0"; "$0/busybox" --install -s "$0"'
_DEFAULT_GRACE = 30
_EXIT_SECONDS = 15  # for a supervisor's last reports, once its program is gone
_SILENCE = 15  # seconds, after which the leader takes a replica's pod for dead
_REPORTS_PER_SECOND = 25  # each costs the leader two processes
# Kubelet's limits on termination messages, in bytes. A pod's containers get equal shares.
_MAX_MESSAGE, _MAX_POD_MESSAGES = 4096, 12 * 1024
_TAIL_SIZE = 3000  # bytes of stderr or of the log; as base64 they still fit a message
_MAX_HELD = 8  # logs of evicted peers in one message
_LAUNCH = script("launch")
_SUPERVISE = "".join(map(script, ("leader", "continuations", "logs", "replica")))


def needs_supervisor(draft: Draft, options: KubernetesOptions) -> bool:
    """Only a supervisor can copy the program's log into an output folder."""
    return bool(_has_own_rules(draft) or draft.submission.output_dir or options.always_use_helper)


def _has_own_rules(draft: Draft) -> bool:
    """A Job has one budget of restarts, sends no signal, and restarts no peers."""
    app = draft.submission.app
    return bool(draft.replicas > 1 or (draft.retried and app.max_interruptions) or app.checkpoint)


def add_supervisor(
    spec: Json, draft: Draft, role: Role, options: KubernetesOptions, leader: str, counter: str
) -> None:
    """`leader` and `counter` are the hosts of the first replica and, if any, of the counter."""
    template, main = spec["template"], main_container(spec)
    pod, shell = template["spec"], "/bin/sh"
    if pod.get("hostNetwork") and (draft.replicas > 1 or counter):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    if draft.replicas > 1:
        _check_network(pod, draft, role)
    # An output folder alone must not ask the image for a shell.
    only_for_log = options.helper_image and not _has_own_rules(draft)
    if draft.replicas > 1 or options.always_use_helper or only_for_log:
        pod["initContainers"] = [*list_at(pod, "initContainers"), _helper(pod, main, options)]
        shell = schema.HELPER_SHELL
    if not main.get("command"):
        raise UnsupportedError(f"role {role.name}: its overlay leaves no command to supervise")
    if odd := [n for n in draft.submission.secrets.get(role.name, ()) if not shell_keeps(n)]:
        raise UnsupportedError(
            f"role {role.name}: its supervisor's shell cannot pass on {odd[0]!r}, and a secret is "
            "never put on a command line; give it another name"
        )
    grace = pod.get("terminationGracePeriodSeconds", _DEFAULT_GRACE)
    if not isinstance(grace, int):
        problem = f"terminationGracePeriodSeconds must be a whole number, not {grace!r}"
        raise InvalidAppError(f"role {role.name}: metadata.kubernetes", problem)
    # The supervisor kills the program, and must outlive it to say that the pod was interrupted.
    pod["terminationGracePeriodSeconds"] = grace + _EXIT_SECONDS

    containers = len(pod["containers"]) + len(list_at(pod, "initContainers"))
    settings = _settings(draft, role, options)
    settings.update(leader=leader, counter=counter, grace=grace)
    settings.update(message_size=min(_MAX_MESSAGE, _MAX_POD_MESSAGES // containers))
    template["metadata"]["annotations"][schema.SCRIPT] = _script(main, settings)
    main["env"] = [*list_at(main, "env"), *carried_variables(main, role)]
    _run_under_script(pod, main, shell)
    _set_failure_policy(spec, draft, role)

    # The leader keeps the time. Its clock starts anew with its pod, so the Job gets a deadline too.
    pod.pop("activeDeadlineSeconds", None)
    if (limit := spec.pop("activeDeadlineSeconds", 0)) and not draft.submission.app.checkpoint:
        spec["activeDeadlineSeconds"] = min(limit + grace + 2 * _SILENCE, schema.INT32_MAX)


def port(draft: Draft) -> int:
    """Apps on the host's network rarely share one, and torchrun's ports are higher."""
    return 20000 + zlib.crc32(draft.submission.app_id.encode()) % 9000


def _script(main: Json, settings: dict[str, object]) -> str:
    # The script masks secrets in what it stores, so it stores no output if it cannot read one.
    secrets = secret_names(main)
    readable = [name for name in secrets if shell_keeps(name)]
    settings = {**settings, "can_mask": int(readable == secrets)}
    # The secrets become its arguments first, as a setting may have the name of one.
    arguments = "set --" + "".join(f' "${name}"' for name in readable) + "\n"
    assignments = "".join(f"{name}='{value}'\n" for name, value in settings.items())
    return _LAUNCH + arguments + assignments + _SUPERVISE


def _run_under_script(pod: Json, main: Json, shell: str) -> None:
    """The script is an annotation, which kubelet mounts as a file."""
    items = [
        {"path": "script", **annotation_field(schema.SCRIPT)},
        {"path": "stopped", **annotation_field(schema.STOPPED)},
        {"path": "uid", "fieldRef": {"fieldPath": "metadata.uid"}},
    ]
    pod["volumes"] = [
        *list_at(pod, "volumes"),
        {"name": "asyncjobx", "emptyDir": {}},
        {"name": "asyncjobx-pod", "downwardAPI": {"items": items}},
    ]
    main["volumeMounts"] = [
        *list_at(main, "volumeMounts"),
        {"name": "asyncjobx", "mountPath": WORK_FOLDER},
        {"name": "asyncjobx-pod", "mountPath": _POD_INFO},
    ]
    main["env"] = [
        *list_at(main, "env"),
        {"name": "ASYNCJOBX_SHELL", "value": shell},
        {"name": "ASYNCJOBX_FAILURES", "valueFrom": annotation_field(schema.JOB_ATTEMPT)},
        {"name": "ASYNCJOBX_RESTARTS", "valueFrom": annotation_field(schema.JOB_IGNORED)},
    ]
    main["command"] = [shell, f"{_POD_INFO}/script", *main["command"]]
    main.pop("terminationMessagePath", None)


def _set_failure_policy(spec: Json, draft: Draft, role: Role) -> None:
    """The supervisor's exit code tells the Job controller what to do with its replica."""
    # No rule fails a gang's Job, since that would delete the other pods and their logs.
    actions = {
        schema.EXIT_NOT_STARTED: "FailIndex",
        schema.EXIT_INTERRUPTED: "FailJob",  # only a lone replica exits so
        schema.EXIT_END: "FailIndex",
        schema.EXIT_RETRY: "Count",
        schema.EXIT_RESTART: "Ignore",
    }
    container = main_container(spec)["name"]
    rules = [on_exit(action, container, "In", code) for code, action in actions.items()]
    rules.append(on_disruption("Ignore"))
    # A pod that was killed whole is replaced once more, since only that tells its peers.
    max_failures = role.max_retries + _spare_replicas(role) + (draft.replicas > 1)
    if (checkpoint := draft.submission.app.checkpoint) and continues_by_failing(draft):
        max_failures = checkpoint.max_continuations
        rules.append(on_exit("FailIndex", None, "NotIn", 0))  # a true failure is no continuation
    spec["podFailurePolicy"] = {"rules": rules}
    spec["backoffLimit"] = schema.INT32_MAX
    spec["backoffLimitPerIndex"] = min(max_failures, schema.INT32_MAX)


def _settings(draft: Draft, role: Role, options: KubernetesOptions) -> dict[str, object]:
    """The script's variables. Times are in seconds."""
    app, checkpoint = draft.submission.app, draft.submission.app.checkpoint
    interval = math.ceil(draft.replicas / _REPORTS_PER_SECOND)
    settings: dict[str, object] = {
        "uid": draft.submission.uid,
        "port": port(draft),
        "replicas": draft.replicas,
        "roles": len(draft.roles),
        "interval": interval,  # between a replica's reports
        "silence": _SILENCE + 2 * (interval - 1),
        "gang_timeout": options.gang_timeout,
        "max_interruptions": app.max_interruptions + sum(map(_spare_replicas, draft.roles)),
        "time_limit": math.ceil(app.time_limit or 0),
        "signal": checkpoint.signal if checkpoint else "",
        "before": math.ceil(checkpoint.before) if checkpoint else 0,
        "max_continuations": checkpoint.max_continuations if checkpoint else 0,
        "continues_by_failing": int(continues_by_failing(draft)),
        "log_folder": schema.LOG_FOLDER,
        "tail_size": _TAIL_SIZE,
        "max_held": _MAX_HELD,
        "exit_retry": schema.EXIT_RETRY,
        "exit_restart": schema.EXIT_RESTART,
        "exit_end": schema.EXIT_END,
        "exit_interrupted": schema.EXIT_INTERRUPTED,
    }
    # Replicas are numbered through all roles. `load_role` in leader.sh reads these lines.
    first = 0
    for index, each in enumerate(draft.roles):
        size, policy = each.num_replicas, each.retry_policy.name
        minimum = size - _spare_replicas(each)
        rules = first, size, minimum, each.max_retries, policy, int(each.sidecar)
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
    return busybox_container(pod, main, options.helper_image) | {
        "name": schema.HELPER,
        "command": ["/bin/busybox", "sh", "-ec", _INSTALL, f"{WORK_FOLDER}/bin"],
        "volumeMounts": [{"name": "asyncjobx", "mountPath": WORK_FOLDER}],
    }


def _check_network(pod: Json, draft: Draft, role: Role) -> None:
    renamed = pod.get("subdomain") != draft.subdomain or "hostname" in pod
    if renamed or pod.get("dnsPolicy") == "Default":
        raise UnsupportedError(
            f"role {role.name}: with its overlay's hostname, subdomain or dnsPolicy, the replicas "
            "cannot find each other, and so could not be stopped or restarted together"
        )


def continues_by_failing(draft: Draft) -> bool:
    """A lone replica without retries has the Job count its continuations, as failures."""
    checkpoint = draft.submission.app.checkpoint
    failures_are_free = draft.replicas == 1 and not draft.retried
    return bool(checkpoint and checkpoint.max_continuations and failures_are_free)


def _spare_replicas(role: Role) -> int:
    return role.num_replicas - (role.min_replicas or role.num_replicas)
