"""SageMaker training."""

import asyncio
import itertools
import json
import time

from aws_standin.containers import Container
from aws_standin.protocol import AwsError, page

ROLE = "arn:aws:iam::123456789012:role/training"
_SUMMARY = (
    *("TrainingJobName", "TrainingJobArn", "TrainingJobStatus", "SecondaryStatus"),
    *("CreationTime", "LastModifiedTime"),
)


class SageMaker:
    def __init__(self, logs, folder):
        self.jobs = {}
        self.run_jobs = True  # otherwise they stay Pending
        self.finish_deletions = True  # otherwise jobs stay Deleting
        self._deleting = set()
        self.instance_quota = 10_000
        self._logs = logs
        self._folder = folder
        self._tasks = []
        self._stops = {}
        self._epochs = itertools.count(int(time.time()))  # no real job starts within a second

    def CreateTrainingJob(self, Tags=(), **request):
        name = request["TrainingJobName"]
        live = [job for job in self.jobs.values() if job["TrainingJobStatus"] == "InProgress"]
        if (
            sum(job["ResourceConfig"]["InstanceCount"] for job in [*live, request])
            > self.instance_quota
        ):
            limit = f"'{request['ResourceConfig']['InstanceType']} for training job usage'"
            message = f"The account-level service limit {limit} is {self.instance_quota} Instances"
            raise AwsError("ResourceLimitExceeded", message)
        if name in self.jobs:
            raise AwsError("ResourceInUse", "Training job names must be unique")
        arn = f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{name}"
        job = self.jobs[name] = {**request, "TrainingJobArn": arn, "CreationTime": time.time()}
        self.move(job, "InProgress", "Pending")
        if self.run_jobs:
            self._stops[name] = asyncio.get_running_loop().create_future()
            self._tasks.append(asyncio.create_task(self._run(job, self._stops[name])))
        return {"TrainingJobArn": arn}

    def DescribeTrainingJob(self, TrainingJobName):
        while self.finish_deletions and self._deleting:
            del self.jobs[self._deleting.pop()]
        if TrainingJobName not in self.jobs:
            raise AwsError("ValidationException", "Requested resource not found.")
        return self.jobs[TrainingJobName]

    def ListTrainingJobs(self, CreationTimeAfter, MaxResults, NameContains="", NextToken=None):
        # The filters apply after paging, so pages can be empty.
        jobs, token = page([*reversed(self.jobs.values())], NextToken, MaxResults)
        jobs = [
            j
            for j in jobs
            if NameContains in j["TrainingJobName"] and j["CreationTime"] > CreationTimeAfter
        ]
        return {
            "TrainingJobSummaries": [{k: j[k] for k in _SUMMARY} for j in jobs],
            "NextToken": token,
        }

    def StopTrainingJob(self, TrainingJobName):
        job = self.DescribeTrainingJob(TrainingJobName)
        if job["TrainingJobStatus"] != "InProgress":
            raise AwsError(
                "ValidationException", f"The job is in status {job['TrainingJobStatus']}"
            )
        if stop := self._stops.pop(TrainingJobName, None):
            self.move(job, "Stopping", "Stopping")
            stop.set_result(None)
        else:
            self.move(job, "Stopped", "Stopped")
        return {}

    def DeleteTrainingJob(self, TrainingJobName):
        if self.DescribeTrainingJob(TrainingJobName)["TrainingJobStatus"] in (
            "InProgress",
            "Stopping",
        ):
            raise AwsError("ResourceInUse", "The job has not ended")
        if self.finish_deletions:
            del self.jobs[TrainingJobName]
        else:
            self.jobs[TrainingJobName]["TrainingJobStatus"] = "Deleting"
            self._deleting.add(TrainingJobName)
        return {}

    def move(self, job, status, secondary):
        now = time.time()
        job.update(TrainingJobStatus=status, SecondaryStatus=secondary, LastModifiedTime=now)
        job.setdefault("SecondaryStatusTransitions", []).append(
            {"Status": secondary, "StartTime": now}
        )
        if status in ("Completed", "Failed", "Stopped"):
            job["TrainingEndTime"] = now

    async def _run(self, job, stop):
        hosts = sorted(f"algo-{n + 1}" for n in range(job["ResourceConfig"]["InstanceCount"]))
        job["TrainingStartTime"] = time.time()
        if not stop.done():
            self.move(job, "InProgress", "Training")
        runs = [self._start(job, host, hosts) for host in hosts]
        deadline = time.monotonic() + job["StoppingCondition"]["MaxRuntimeInSeconds"]
        failed, going = [], {container.ended for container, _ in runs}
        while going and not (failed or stop.done() or time.monotonic() > deadline):
            _, going = await asyncio.wait(going, timeout=0.02)
            failed = [run for run in runs if run[0].ended.done() and run[0].exit_code != 0]
        for container, _ in runs:
            container.stop()
        await asyncio.wait([container.ended for container, _ in runs])
        if stop.done():
            self.move(job, "Stopped", "Stopped")
        elif failed:
            container, folder = failed[0]
            told = (folder / "failure").read_text()[:1024] if (folder / "failure").exists() else ""
            job["FailureReason"] = f"AlgorithmError: {told}, exit code: {container.exit_code}"
            if container.error:
                job["FailureReason"] = (
                    f"AlgorithmError: CannotStartContainerError. {container.error}"
                )
            self.move(job, "Failed", "Failed")
        else:
            self.move(job, *(("Stopped", "MaxRuntimeExceeded") if going else ("Completed",) * 2))

    def _start(self, job, host, hosts):
        """/opt/ml cannot be private to a process here, so two variables name its stand-in."""
        name, spec = job["TrainingJobName"], job["AlgorithmSpecification"]
        folder = self._folder / f"{name}-{job['CreationTime']}-{host}"
        folder.mkdir()
        group = {"hosts": hosts, "instance_group_name": "homogeneousCluster"}
        config = {"instance_groups": [group], "current_host": host, "hosts": hosts}
        config["network_interface_name"] = "eth1"
        (folder / "resourceconfig.json").write_text(json.dumps(config, indent=1))
        env = {
            **job["Environment"],
            "SM_INPUT_CONFIG_DIR": str(folder),
            "SM_OUTPUT_DIR": str(folder),
        }
        write = self._logs.writer(
            "/aws/sagemaker/TrainingJobs", f"{name}/{host}-{next(self._epochs)}"
        )
        argv = [*spec["ContainerEntrypoint"], *spec.get("ContainerArguments", ())]
        return Container(argv, env, write), folder
