import asyncio
import contextlib
import inspect
import os
import re
from urllib.parse import urlsplit

import pytest

from asyncjobx import BindMount, parse_handle
from asyncjobx.testing import SchedulerConformance, Subject

pytestmark = pytest.mark.service("kubernetes")


class Wire:
    """Carries the TLS bytes to the API server, and can be pulled."""

    def __init__(self, url):
        self.target, self.plugged, self.writers = urlsplit(url), True, set()

    async def serve(self, reader, writer):
        if not self.plugged:
            return writer.transport.abort()
        far_reader, far_writer = await asyncio.open_connection(
            self.target.hostname, self.target.port
        )
        await asyncio.gather(self.carry(reader, far_writer), self.carry(far_reader, writer))

    async def carry(self, reader, writer):
        self.writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while self.plugged and (data := await reader.read(65536)):
                writer.write(data)
                await writer.drain()
        self.writers.discard(writer)

    async def cut(self):
        for writer in self.writers:
            writer.transport.abort()

    @contextlib.asynccontextmanager
    async def outage(self):
        self.plugged = False
        await self.cut()
        yield
        self.plugged = True


@pytest.mark.slow_subject
class TestKubernetes(SchedulerConformance):
    @pytest.fixture
    def python_image(self):
        return os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"]

    @pytest.fixture
    async def subject(self, cluster, request):
        wire = Wire(cluster.url)
        server = await asyncio.start_server(wire.serve, "127.0.0.1", 0)
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        results = cluster.folder / "results"
        outputs = {"output_root": "/results", "output_url": str(results)}
        # With an output folder every pod has a supervisor, and no check would reach the guard.
        if not re.search("output|input", inspect.getsource(request.function), re.IGNORECASE):
            outputs = {}
        yield Subject(
            "kubernetes",
            {"grace_period": 0, "helper_image": cluster.image} | outputs,
            config={
                "schedulers": {"kubernetes": {"kubeconfig": cluster.write_kubeconfig(server=url)}}
            },
            image=cluster.image,
            mounts=[BindMount(str(results), "/results")],
            dump=cluster.dump,
            timeout=240,  # the Job controller's own pauses between retries take 30 s of it
            outage=wire.outage,
            cut_streams=wire.cut,
            interrupt=lambda status: cluster.evict(parse_handle(status.handle).app_id),
        )
        server.close()
        await wire.cut()
