import asyncio
import contextlib
import json
import os

import pytest
from asyncjobx_docker.api.daemon import Daemon

from asyncjobx.testing import SchedulerConformance, Subject, WorkspaceConformance


@pytest.mark.service("podman")
class TestDocker(SchedulerConformance):
    @pytest.fixture
    def subject(self, busybox, control):
        @contextlib.asynccontextmanager
        async def outage():
            await asyncio.to_thread(control, "stop", "podman")
            try:
                yield
            finally:
                await asyncio.to_thread(control, "start", "podman")

        async def dump():
            """Only the inspection of a container, which is left out, shows its environment."""
            daemon, replies = Daemon(os.environ["DOCKER_HOST"]), []
            try:
                for path in "volumes", "networks", "containers/json":
                    async with daemon.request("GET", path, all=True) as response:
                        replies.append(await response.json())
                return json.dumps(replies)
            finally:
                await daemon.close()

        return Subject(
            "docker",
            image=busybox,
            dump=dump,
            outage=outage,
            cut_streams=lambda: asyncio.to_thread(control, "restart", "podman"),
        )


@pytest.mark.service("podman")
class TestBuilder(WorkspaceConformance):
    @pytest.fixture
    def subject(self, busybox):
        return Subject("docker", image=busybox)
