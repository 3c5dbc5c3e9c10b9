import asyncio
import contextlib
import json
import os

import pytest
from asyncjobx_docker.api.daemon import Daemon

from asyncjobx.testing import SchedulerConformance, Subject, WorkspaceConformance


@pytest.fixture
def subject_on(busybox, control):
    def subject(service, **hooks):
        @contextlib.asynccontextmanager
        async def outage():
            await asyncio.to_thread(control, "stop", service)
            try:
                yield
            finally:
                await asyncio.to_thread(control, "start", service)

        return Subject("docker", image=busybox, dump=dump, outage=outage, **hooks)

    return subject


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


@pytest.mark.service("dockerd")
@pytest.mark.slow_subject
class TestDockerd(SchedulerConformance):
    @pytest.fixture
    def subject(self, subject_on, dockerd, intercept):
        replies = []

        async def remember(daemon, line, send):
            replies.append(reply := await send())
            return reply

        async def cut_streams():
            """Not by a restart: dockerd itself loses the last lines of a job that ends in one."""
            for reply in replies:
                if reply.connection and reply.connection.transport:
                    reply.connection.transport.abort()

        async def interrupt(status):
            await asyncio.to_thread(dockerd, "stop", status.native_id)

        intercept(remember)
        return subject_on("dockerd", cut_streams=cut_streams, interrupt=interrupt)


@pytest.mark.service("podman")
@pytest.mark.second_subject
class TestPodman(SchedulerConformance):
    @pytest.fixture
    def subject(self, subject_on, control):
        """With no `interrupt`, as Podman 4.3 often logs no event for a stop."""
        return subject_on(
            "podman", cut_streams=lambda: asyncio.to_thread(control, "restart", "podman")
        )


@pytest.mark.service("dockerd")
class TestBuilder(WorkspaceConformance):
    """`test_builder.py` builds on Podman."""

    @pytest.fixture
    def subject(self, dockerd, busybox):
        return Subject("docker", image=busybox)
