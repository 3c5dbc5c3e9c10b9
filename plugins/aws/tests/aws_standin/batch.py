"""AWS Batch, with one queue."""

import asyncio
import copy
import fnmatch
import json
import re
import time
import uuid

from aws_standin.containers import Container
from aws_standin.protocol import AwsError, now_ms, page, require

QUEUE = "gpu"
_ARN = "arn:aws:batch:us-east-1:123456789012"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_TAG = re.compile(r"[\w .:/=+@-]{0,256}")
_ENDED = ("SUCCEEDED", "FAILED")


class Batch:
    def __init__(self, logs):
        self.jobs = {}  # by id, in the order of their submits
        self.nodes = {}
        self.definitions = []
        self.unlisted = set()  # ids that ListJobs does not show yet
        self.list_new_jobs = True
        self.run_jobs = True  # otherwise they stay RUNNABLE
        self.stop_delay = 20  # seconds that children live on after the main node
        self.minute = 1  # seconds, for timeouts
        self.secrets = {}  # Secrets Manager's values, by ARN
        self._logs = logs
        self._tasks = []
        self._stops = {}
        self._reclaimed = set()

    def RegisterJobDefinition(self, **request):
        require(_NAME.fullmatch(name := request["jobDefinitionName"]), "bad definition name")
        require(len(json.dumps(request)) <= 24 * 1024, "the definition is over 24 KiB")
        if layout := request.get("nodeProperties"):
            ranges = layout["nodeRangeProperties"]
            covered = [n for part in ranges for n in _nodes(part)]
            require(len(ranges) <= 5 and covered == [*range(layout["numNodes"])], "bad node ranges")
        else:
            require("instanceType" not in request["containerProperties"], "needs several nodes")
        revision = 1 + sum(d["jobDefinitionName"] == name for d in self.definitions)
        identity = {
            "jobDefinitionName": name,
            "jobDefinitionArn": f"{_ARN}:job-definition/{name}:{revision}",
            "revision": revision,
        }
        self.definitions.append({**request, **identity, "status": "ACTIVE"})
        return identity

    def DescribeJobDefinitions(self, jobDefinitionName, status):
        key = jobDefinitionName, status
        found = [d for d in self.definitions if (d["jobDefinitionName"], d["status"]) == key]
        return {"jobDefinitions": found}

    def SubmitJob(self, **request):
        require(_NAME.fullmatch(request["jobName"]), "bad job name")
        require(len(json.dumps(request)) <= 30 * 1024, "the request is over 30 KiB")
        require(all(map(_TAG.fullmatch, request.get("tags", {}).values())), "bad tag")
        require(len(request.get("dependsOn", ())) <= 20, "too many dependencies")
        require(request.get("timeout", {}).get("attemptDurationSeconds", 60) >= 60, "short timeout")
        require(request.setdefault("retryStrategy", {"attempts": 1})["attempts"] <= 10, "attempts")
        self._check_queue(request["jobQueue"])
        active = {d["jobDefinitionArn"]: d for d in self.definitions if d["status"] == "ACTIVE"}
        if not (definition := active.get(request["jobDefinition"])):
            raise AwsError("ClientException", "Job definition is not in an active state")
        containers = _containers(definition, request)
        job_id = str(uuid.uuid4())
        if not self.list_new_jobs:  # before a test's thread can see the job, and list it
            self.unlisted.add(job_id)
        kept = (
            "jobName",
            "jobQueue",
            "jobDefinition",
            "tags",
            "parameters",
            "dependsOn",
            "timeout",
        )
        job = self.jobs[job_id] = {
            **{key: request[key] for key in (*kept, "retryStrategy") if key in request},
            "jobId": job_id,
            "jobArn": f"{_ARN}:job/{job_id}",
            "status": "RUNNABLE",
            "createdAt": now_ms(),
            "attempts": [],
        }
        if "nodeProperties" in definition:
            job["nodeProperties"] = definition["nodeProperties"]
        else:
            job["container"] = containers[0]
        if self.run_jobs:
            self._stops[job_id] = asyncio.get_running_loop().create_future()
            self._tasks.append(asyncio.create_task(self._run(job, containers)))
        return {key: job[key] for key in ("jobId", "jobArn", "jobName")}

    def DescribeJobs(self, jobs):
        require(0 < len(jobs) <= 100, "DescribeJobs takes 1 to 100 ids")
        found = (self.jobs.get(id) or self.nodes.get(id) for id in sorted(jobs))
        return {"jobs": [job for job in found if job]}

    def ListJobs(self, jobQueue, filters=(), maxResults=100, nextToken=None):
        self._check_queue(jobQueue)
        require(len(filters) <= 1 and maxResults <= 100, "one filter, and pages of 100")
        jobs = [job for job in reversed(self.jobs.values()) if job["jobId"] not in self.unlisted]
        if not filters:
            jobs = [job for job in jobs if job["status"] == "RUNNING"]
        elif filters[0]["name"] == "JOB_NAME":
            [pattern] = filters[0]["values"]
            name = re.compile(pattern.replace("*", ".*"), re.IGNORECASE)
            jobs = [job for job in jobs if name.fullmatch(job["jobName"])]
        else:
            require(filters[0]["name"] == "AFTER_CREATED_AT", "unknown filter")
        found, token = page(jobs, nextToken, maxResults)
        keys = ("jobId", "jobArn", "jobName", "createdAt", "status")
        return {"jobSummaryList": [{k: job[k] for k in keys} for job in found], "nextToken": token}

    def TerminateJob(self, jobId, reason):
        job = self.jobs[jobId]
        if job["status"] not in _ENDED and not job.get("isTerminated"):
            job.update(isTerminated=True, statusReason=reason)
            if jobId in self._stops:
                self._stops[jobId].set_result(None)
            else:
                job.update(status="FAILED", stoppedAt=now_ms())
        return {}

    def TagResource(self, resourceArn, tags):
        job = self.jobs[resourceArn.rpartition("/")[2]]
        job["tags"] |= tags
        require(len(job["tags"]) <= 50, "too many tags")
        return {}

    def reclaim(self, job_id):
        """Take back the Spot instance of a running job. ECS sends SIGTERM first."""
        self._reclaimed.add(job_id)

    def _check_queue(self, queue):
        if queue != QUEUE:
            raise AwsError("ClientException", f"JobQueue [{_ARN}:job-queue/{queue}] not found.")

    async def _run(self, job, containers):
        earlier = [self.jobs[dependency["jobId"]] for dependency in job.get("dependsOn", ())]
        while any(other["status"] not in _ENDED for other in earlier):
            job["status"] = "PENDING"  # even once terminated
            await asyncio.sleep(0.02)
        succeeded, reason = False, "Dependent Job failed"
        if all(other["status"] == "SUCCEEDED" for other in earlier):
            for _ in range(job["retryStrategy"]["attempts"]):
                job["status"] = "RUNNABLE"
                await asyncio.sleep(0.05)
                if job.get("isTerminated"):
                    break
                succeeded, reason = await self._attempt(job, containers)
                if succeeded or "timeout" in reason or not _is_retried(job, reason):
                    break
        job.setdefault("statusReason", reason)
        job.update(status="SUCCEEDED" if succeeded else "FAILED", stoppedAt=now_ms())

    async def _attempt(self, job, containers):
        job.update(status="RUNNING", startedAt=now_ms())
        if any(_ecs_overrides_length(job, container) > 8192 for container in containers):
            return False, "Container Overrides length must be at most 8192"
        runs = [self._start(job, index, container) for index, container in enumerate(containers)]
        (main, first), ends = runs[0], [container.ended for _, container in runs]
        stop = self._stops[job["jobId"]]
        seconds = job.get("timeout", {}).get("attemptDurationSeconds", 10**6) * self.minute / 60
        deadline, in_time, lost = time.monotonic() + seconds, False, False
        while not (in_time or lost) and time.monotonic() < deadline:
            in_time, _ = await asyncio.wait(
                [first.ended, stop], timeout=0.05, return_when="FIRST_COMPLETED"
            )
            lost = job["jobId"] in self._reclaimed
        self._reclaimed.discard(job["jobId"])
        if first.ended.done() and first.exit_code == 0:
            await asyncio.wait(ends, timeout=self.stop_delay)
        for _, container in runs:
            container.stop()
        await asyncio.wait(ends)
        reason = (
            "Essential container in task exited"
            if in_time
            else "Job attempt duration exceeded timeout"
        )
        if lost:
            reason = "Host EC2 (instance i-0123456789abcdef0) terminated."
        told = {
            k: v
            for k, v in main["container"].items()
            if k in ("exitCode", "reason", "logStreamName")
        }
        times = {"startedAt": job["startedAt"], "stoppedAt": now_ms()}
        job["attempts"].append({"container": told, "statusReason": reason, **times})
        # AWS's documentation makes no exception for a job that exits 0 as its instance goes.
        return first.exit_code == 0 and not stop.done(), reason

    def _start(self, job, index, container):
        """A child job shows its latest run only."""
        container = copy.deepcopy(container)
        container["logStreamName"] = f"definition/default/{uuid.uuid4().hex}"
        env = {variable["name"]: variable["value"] for variable in container.get("environment", ())}
        if container.get("executionRoleArn"):  # ECS fetches them with that role
            env |= {s["name"]: self.secrets[s["valueFrom"]] for s in container.get("secrets", ())}
        env["AWS_BATCH_JOB_ATTEMPT"] = str(len(job["attempts"]) + 1)
        node = job
        if "nodeProperties" in job:
            node = {"jobId": f"{job['jobId']}#{index}", "status": "RUNNING", "startedAt": now_ms()}
            self.nodes[node["jobId"]] = node
            container["networkInterfaces"] = [{"privateIpv4Address": f"127.0.0.{index + 1}"}]
            env["AWS_BATCH_JOB_NODE_INDEX"] = str(index)
            if index:
                env["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = "127.0.0.1"
        node["container"] = container
        options = container.get("logConfiguration", {}).get("options", {})
        group = options.get("awslogs-group", "/aws/batch/job")
        parameters = job.get("parameters", {})
        argv = [
            re.sub(r"Ref::(\w+)", lambda m: parameters.get(m[1], ""), w)
            for w in container["command"]
        ]
        running = Container(argv, env, self._logs.writer(group, container["logStreamName"]))

        def ended(_):
            if running.error:
                container["reason"] = f"CannotStartContainerError: {running.error}"
            else:
                container["exitCode"] = running.exit_code
            if node is not job:
                state = "SUCCEEDED" if running.exit_code == 0 else "FAILED"
                node.update(status=state, stoppedAt=now_ms())

        running.ended.add_done_callback(ended)
        return node, running


def _is_retried(job, status_reason):
    """The first rule that matches decides, and with none the job is retried."""
    for rule in job["retryStrategy"].get("evaluateOnExit", ()):
        if fnmatch.fnmatchcase(status_reason, rule.get("onStatusReason", "*")):
            return rule["action"].upper() == "RETRY"
    return True


def _ecs_overrides_length(job, container):
    """Batch passes these to ECS as overrides, also if they come from the job definition."""
    own = {"AWS_BATCH_JOB_ID": job["jobId"], "AWS_BATCH_JQ_NAME": QUEUE, "AWS_BATCH_CE_NAME": "ce"}
    variables = [*container["environment"], *({"name": k, "value": v} for k, v in own.items())]
    override = {"name": "default", "command": container["command"], "environment": variables}
    return len(json.dumps({"containerOverrides": [override]}, separators=(",", ":")))


def _nodes(part):
    first, last = map(int, part["targetNodes"].split(":"))
    return range(first, last + 1)


def _containers(definition, request):
    """Each node's properties, with the overrides applied."""
    if "containerProperties" in definition:
        return [
            _overridden(definition["containerProperties"], request.get("containerOverrides", {}))
        ]
    parts = request.get("nodeOverrides", {}).get("nodePropertyOverrides", ())
    overrides = {n: part["containerOverrides"] for part in parts for n in _nodes(part)}
    ranges = definition["nodeProperties"]["nodeRangeProperties"]
    return [_overridden(p["container"], overrides.get(n, {})) for p in ranges for n in _nodes(p)]


def _overridden(container, overrides):
    require(len(json.dumps(overrides)) <= 8192, "container overrides are over 8192 characters")
    require(all(overrides.get("command", ())), "a command cannot hold an empty string")
    environment = [*container.get("environment", ()), *overrides.get("environment", ())]
    require(not any(v["name"].startswith("AWS_BATCH") for v in environment), "a reserved name")
    return {**container, **overrides, "environment": environment}
