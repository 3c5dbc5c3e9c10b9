"""The kinds, labels and annotations that make up an app. Stored apps depend on every name here."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncjobx.plugins import INPUTS_FOLDER, short_name

Json = dict[str, Any]

FORMAT = 1
"""The version of what is stored with an app."""

# Labels.
SCHEDULER = "asyncjobx/scheduler"
APP_ID = "asyncjobx/app-id"
UID = "asyncjobx/uid"  # of the run; the first release wrote none
METADATA_PREFIX = "metadata.asyncjobx/"  # see `metadata_labels`
METADATA_LABELLED = "asyncjobx/metadata-labelled"  # the app has a label for each key of metadata
COUNTER = "asyncjobx/counter"  # on the Job that counts continuations, and on its pods
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"

# Annotations.
SUMMARY = "asyncjobx/app"  # what a status needs: name, metadata and roles
DEFINITION = "asyncjobx/definition"  # on the Service alone, which keeps lists small
FINGERPRINT = "asyncjobx/fingerprint"
KIND = "asyncjobx/kind"  # on the Service: what runs the app
OUTPUT_DIR = "asyncjobx/output-dir"
OUTCOME = "asyncjobx/outcome"  # the final status, written just before a delete
ROLE = "asyncjobx/role"
REPLICA = "asyncjobx/replica"  # where the controller gives no index
CONTAINER = "asyncjobx/container"  # the one that runs the role's command
RULES = "asyncjobx/rules"  # on a plain Job, as `Rules`; the first release wrote none
SCRIPT = "asyncjobx/script"  # on a pod: what supervises its program
REQUEUED = "asyncjobx/requeued"  # written with STOPPED, if Kueue had suspended it
STOPPED = "asyncjobx/stopped"  # why: one of the next two
CANCELLED = "cancelled"
OTHER_ROLE_FAILED = "other-role-failed"

# Annotations that controllers put on pods.
JOB_INDEX = "batch.kubernetes.io/job-completion-index"
JOB_ATTEMPT = "batch.kubernetes.io/job-index-failure-count"
JOB_IGNORED = "batch.kubernetes.io/job-index-ignored-failure-count"
JOBSET_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
VOLCANO_ATTEMPT = "volcano.sh/job-retry-count"

APPWRAPPER_RETRIES = "workload.codeflare.dev.appwrapper/retryLimit"
APPWRAPPER_WAITS = tuple(
    f"workload.codeflare.dev.appwrapper/{period}PeriodDuration"
    for period in ("admissionGrace", "warmupGrace", "retryPause")
)

DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# The container beside a program that has no supervisor. It sorts last, because kubectl shows the
# first container's end as the pod's.
GUARD = "zz-asyncjobx-guard"
HELPER = "asyncjobx-helper"  # the init container that copies busybox in
HELPER_SHELL = "/.asyncjobx/bin/sh"

LOG_MARK = "asyncjobx: start of the log of pod "  # and its uid; from replica.sh and guard.sh
LOG_FOLDER = f"{INPUTS_FOLDER}/pod-logs"  # in the output folder

# How the scripts exit, for the Job's failure policy.
EXIT_RETRY = 211
EXIT_RESTART = 212  # without spending a retry
EXIT_INTERRUPTED = 213
EXIT_END = 214
EXIT_NOT_STARTED = 128  # the runtime's code for a command that it cannot start

DNS_LABEL = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?")
_LABEL_TEXT = re.compile(r"(?!sha256-)[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
MAX_METADATA_LABELS = 32  # every pod carries them; an app with more keys gets none
INT32_MAX = 2**31 - 1


class Rules(NamedTuple):
    """What a reader must know of a role's life cycle."""

    supervised: bool
    policy: str
    retries: int
    minimum: int
    interruptions: int
    checkpoint: bool


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural} ({self.api_version})"

    def new(self, metadata: Json, **fields: Any) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


POD = Kind("v1", "Pod", "pods")
SERVICE = Kind("v1", "Service", "services")
SECRET = Kind("v1", "Secret", "secrets")
EVENT = Kind("v1", "Event", "events")
JOB = Kind("batch/v1", "Job", "jobs")
VOLCANO_JOB = Kind("batch.volcano.sh/v1alpha1", "Job", "jobs")
VOLCANO_COMMAND = Kind("bus.volcano.sh/v1alpha1", "Command", "commands")
JOBSET = Kind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets")
APPWRAPPER_1 = Kind("workload.codeflare.dev/v1beta1", "AppWrapper", "appwrappers")
APPWRAPPER_2 = Kind("workload.codeflare.dev/v1beta2", "AppWrapper", "appwrappers")


def service_name(app_id: str) -> str:
    """The app's headless Service. Creating it claims the id, whatever kind runs the app."""
    return short_name(f"peers-{app_id}")


def service_label(name: str, max_length: int) -> str:
    """A DNS label that starts with a letter, for controllers that name a Service after it."""
    return short_name(name if name[0].isalpha() else f"n.{name}", max_length)


def metadata_labels(metadata: Mapping[str, str]) -> dict[str, str]:
    """A key or a value that a label cannot hold is hashed."""
    return {METADATA_PREFIX + _as_label(key): _as_label(text) for key, text in metadata.items()}


def _as_label(text: str) -> str:
    if _LABEL_TEXT.fullmatch(text):
        return text
    return "sha256-" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def run_name(app_id: str, uid: str) -> str:
    """The name of a run's Secret, and of the Event that its deletion leaves."""
    return f"{app_id}.{uid}"


def run_uid(label: str, object_uid: str) -> str:
    """A run's uid: its label, or for a run without one, part of its first workload's own uid."""
    return label or object_uid.replace("-", "")[:16]
