"""A task: its container's command as a local process group, with retries and a time limit."""

import contextlib
import os
import signal
import subprocess
import time

from google.cloud.batch_v1 import types


class Task:
    """`tick` moves it on. Scripts, images and mounts are ignored."""

    def __init__(self, job, index, logs, secrets):
        self.message = types.Task.pb()(name=f"{job.task_groups[0].name}/tasks/{index}")
        self._job, self._index, self._logs = job, index, logs
        self._spec = job.task_groups[0].task_spec
        self._secrets = secrets
        self._process = None
        self._attempt = 0
        self.preempted = False
        self.state = self.message.status.state = "PENDING"

    @property
    def has_ended(self):
        return self.state in ("SUCCEEDED", "FAILED", "UNEXECUTED")

    def write(self, line, time_ns=None):
        task_id = f"task/{self._job.uid}-group0-{self._index}/{self._attempt}/0"
        self._logs.write(task_id, line, time_ns)

    def tick(self):
        if self.state == "PENDING":
            self._start()
        elif process := self._process:
            self._drain()
            limit = self._spec.max_run_duration.seconds
            # Not reaping it yet keeps its id from going to another process.
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.end(self.kill())
            elif self.preempted:
                self.preempted = False
                self.end(50001)
            elif limit and time.monotonic() > self._started + limit:
                self.end(50005)

    def end(self, code, *, retry=True):
        self.kill()
        for policy in self._spec.lifecycle_policies:  # other codes get the opposite action
            listed = code in policy.action_condition.exit_codes
            retry = retry and listed == (policy.action == types.LifecyclePolicy.Action.RETRY_TASK)
        again = retry and code and self._attempt < self._spec.max_retry_count
        self.move("PENDING" if again else "FAILED" if code else "SUCCEEDED", code)
        self._attempt += bool(again)

    def kill(self):
        """As in Docker, death by signal N is exit code 128 + N."""
        if not (process := self._process):
            return None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        code = process.wait()
        self._drain()
        if self._rest:
            self.write(self._rest.decode(errors="replace"))
        process.stdout.close()
        self._process = None
        return code if code >= 0 else 128 - code

    def move(self, state, code=0):
        said = f"Task state is updated from {self.state} to {state} on zones/z/instances/1"
        event = self.message.status.status_events.add(task_state=state)
        event.description = f"{said} with exit code {code}." if code else said
        event.event_time.FromNanoseconds(time.time_ns())
        if code:
            event.task_execution.exit_code = code
        self.state = self.message.status.state = state

    def _start(self):
        container, group = self._spec.runnables[-1].container, self._job.task_groups[0]
        env = {
            "PATH": os.defpath,
            **self._spec.environment.variables,
            **{k: self._secrets[v] for k, v in self._spec.environment.secret_variables.items()},
            "BATCH_TASK_INDEX": str(self._index),
            "BATCH_TASK_RETRY_ATTEMPT": str(self._attempt),
        }
        if group.require_hosts_file:
            node = self._place(self._index, group.task_count)
            env |= {"BATCH_MAIN_NODE_HOSTNAME": "vm-0", "BATCH_NODE_INDEX": str(node)}
        self.move("ASSIGNED")
        self.move("RUNNING")
        self._started, self._rest = time.monotonic(), b""
        try:
            self._process = subprocess.Popen(
                [container.entrypoint, *container.commands],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError:
            return self.end(127)
        os.set_blocking(self._process.stdout.fileno(), False)

    @staticmethod
    def _place(index, count):
        """The node of a task. Batch promises no order, so tests replace this."""
        return index

    def _drain(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._process.stdout.fileno(), 65536):
                *lines, self._rest = (self._rest + data).split(b"\n")
                for line in lines:
                    self.write(line.decode(errors="replace"))
