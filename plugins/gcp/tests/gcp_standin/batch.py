"""Batch. As the documentation allows, a job's other tasks run on after one has failed."""

import re
import time
import uuid
from collections import Counter

from google.cloud.batch_v1 import types
from google.longrunning.operations_pb2 import Operation

from gcp_standin.protocol import RpcError, page, parse_filter, require
from gcp_standin.tasks import Task

PARENT = "projects/lab/locations/us-central1"
_BY_NUMBER = "projects/1234/locations/us-central1"  # replies may name the project so


class Job:
    def __init__(self, job_id, message, logs, secrets):
        self.message = job = types.Job.pb()()
        job.CopyFrom(message)
        job.name, job.uid = f"{_BY_NUMBER}/jobs/{job_id}", f"{job_id[:13]}-{uuid.uuid4()}"[:40]
        job.create_time.FromNanoseconds(time.time_ns())
        job.task_groups[0].name = f"{job.name}/taskGroups/group0"
        self.tasks = [
            Task(job, index, logs, secrets) for index in range(job.task_groups[0].task_count)
        ]
        self.state = job.status.state = "QUEUED"

    def tick(self):
        if self.state == "CANCELLATION_IN_PROGRESS":
            for task in self.tasks:
                if task.state == "RUNNING":
                    task.end(137, retry=False)
                elif not task.has_ended:
                    task.move("UNEXECUTED")
            self.move("CANCELLED")
        elif self.state == "QUEUED":
            self.move("SCHEDULED")
        elif self.state == "SCHEDULED":
            self.move("RUNNING")
        if self.state == "RUNNING":
            for task in self.tasks:
                task.tick()
            if all(task.has_ended for task in self.tasks):
                failed = any(task.state == "FAILED" for task in self.tasks)
                self.move("FAILED" if failed else "SUCCEEDED")

    def move(self, state, more=""):
        self.say(
            f"Job state is set from {self.state} to {state} for job {self.message.name}.{more}"
        )
        self.state = self.message.status.state = state

    def say(self, description):
        event = self.message.status.status_events.add(description=description)
        event.event_time.FromNanoseconds(time.time_ns())

    def reply(self):
        if self.state not in ("QUEUED", "SCHEDULED"):
            counts = self.message.status.task_groups["group0"].counts
            counts.clear()
            counts.update(Counter(task.state for task in self.tasks))
        return self.message


class Batch:
    def __init__(self, logs):
        self.jobs = {}
        self.run_jobs = True
        self.finish_deletions = True
        self.page_size = 100
        self.unlisted = set()  # ids that the listing does not show yet
        self.secrets = {}  # Secret Manager's values, by the name of their version
        self._logs = logs

    def tick(self):
        for job_id, job in list(self.jobs.items()) if self.run_jobs else ():
            if job.state == "DELETION_IN_PROGRESS" and self.finish_deletions:
                for task in self.jobs.pop(job_id).tasks:
                    task.kill()
            job.tick()

    def add(self, job_id, message):
        job = self.jobs[job_id] = Job(job_id, message, self._logs, self.secrets)
        return job

    def CreateJob(self, request):
        _check_place(request.parent)
        job = request.job
        require(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", request.job_id), "a bad job id")
        require(len(job.task_groups) == 1, "only one task group is supported")
        require(0 <= job.task_groups[0].task_spec.max_retry_count <= 10, "too many retries")
        require(len(job.task_groups[0].task_spec.lifecycle_policies) <= 1, "only one policy")
        require(len(job.labels) <= 64, "too many labels")
        for key, value in job.labels.items():
            require(re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"), key)
        if request.job_id in self.jobs:
            raise RpcError("ALREADY_EXISTS", f"Resource '{request.job_id}' already exists")
        return self.add(request.job_id, job).reply()

    def GetJob(self, request):
        return self._job(request.name).reply()

    def ListJobs(self, request):
        _check_place(request.parent)
        holds = parse_filter(request.filter)
        found = [
            job
            for job_id, job in self.jobs.items()
            if holds(lambda key, of=job.message.labels: of.get(key.removeprefix("labels."), ""))
            and job_id not in self.unlisted
        ]
        found, token = page(found, request, self.page_size)
        return types.ListJobsResponse.pb()(jobs=[j.reply() for j in found], next_page_token=token)

    def ListTasks(self, request):
        job = self._job(request.parent.removesuffix("/taskGroups/group0"))
        found, token = page([task.message for task in job.tasks], request, self.page_size)
        return types.ListTasksResponse.pb()(tasks=found, next_page_token=token)

    def CancelJob(self, request):
        job = self._job(request.name)
        if job.state not in ("QUEUED", "SCHEDULED", "RUNNING"):
            raise RpcError("FAILED_PRECONDITION", f"a job in state {job.state} cannot be cancelled")
        job.move("CANCELLATION_IN_PROGRESS")
        return Operation(name="operations/cancel")

    def DeleteJob(self, request):
        self._job(request.name).move("DELETION_IN_PROGRESS")
        return Operation(name="operations/delete")

    def _job(self, name):
        parent, _, job_id = name.partition("/jobs/")
        _check_place(parent)
        if job_id not in self.jobs:
            raise RpcError("NOT_FOUND", f"Resource '{name}' was not found")
        return self.jobs[job_id]


def _check_place(parent):
    _, project, _, location = parent.split("/")
    if project != "lab":
        raise RpcError("PERMISSION_DENIED", f"Permission denied on resource project {project}.")
    if parent != PARENT:
        message = f"Permission denied on 'locations/{location}' (or it may not exist)."
        raise RpcError("PERMISSION_DENIED", message)
