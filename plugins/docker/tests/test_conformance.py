import asyncio
import contextlib
import json
import os

import pytest
from asyncjobx_docker.api.daemon import Daemon

from asyncjobx.testing import SchedulerConformance, Subject, WorkspaceConformance

# dockerd runs these, and the named file has a test of what Podman adds to them.
COVERED_ON_PODMAN = {
    "test_faults.py": """
        a_cancelled_submit_can_be_repeated a_failed_replica_stops_the_rest
        a_job_outlives_its_launcher an_id_starts_one_job an_outage_changes_no_state
        n_retries_are_n_plus_one_attempts""",
    "test_outputs.py": "a_changed_workspace_is_an_output outputs_outlast_delete",
    "test_runs.py": """
        a_late_call_leaves_the_next_run_alone a_run_has_one_uid_for_everyone
        a_waiter_stays_with_its_run delete_stops_the_job_and_frees_its_id""",
    "test_scheduler.py": """
        a_failure_names_its_replica_and_exit_code a_listing_is_filtered_by_metadata
        an_unfinished_last_line_arrives every_replica_knows_its_place
        opening_dev_stderr_loses_no_line""",
    "test_secrets.py": "a_secret_reaches_the_job_alone",
}
# The daemon plays no part of its own in these.
THE_SAME_ON_PODMAN = """
    a_dry_run_starts_nothing a_function_gives_its_value_or_its_exception it_is_a_good_guest
    no_status_has_a_secret_that_the_job_printed"""
# A network is a third of a container's cost. On dockerd, only these checks have the default one.
WITH_A_NETWORK = """
    a_cancelled_submit_can_be_repeated a_checkpoint_is_continued_whatever_its_exit_code
    a_failed_replica_stops_the_rest a_job_outlives_its_launcher an_id_is_exact_or_refused
    an_interruption_is_no_success_and_spends_no_retry an_outage_changes_no_state
    every_replica_knows_its_place"""


@pytest.fixture
def subject_on(busybox, control):
    def subject(service, cfg=None, **hooks):
        @contextlib.asynccontextmanager
        async def outage():
            await asyncio.to_thread(control, "stop", service)
            try:
                yield
            finally:
                await asyncio.to_thread(control, "start", service)

        return Subject("docker", cfg or {}, image=busybox, dump=dump, outage=outage, **hooks)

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
    def python_image(self):
        return os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"]

    @pytest.fixture
    def subject(self, request, subject_on, dockerd, intercept):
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
        name = request.node.originalname.removeprefix("test_")
        cfg = {} if name in WITH_A_NETWORK.split() else {"network": "host"}
        return subject_on("dockerd", cfg, cut_streams=cut_streams, interrupt=interrupt)


@pytest.mark.service("podman")
@pytest.mark.second_subject
class TestPodman(SchedulerConformance):
    @pytest.fixture
    def subject(self, subject_on, control, podman):
        return subject_on(
            "podman",
            cut_streams=lambda: asyncio.to_thread(control, "restart", "podman"),
            interrupt=lambda status: asyncio.to_thread(podman, "stop", status.native_id),
        )


if os.environ.get("ASYNCJOBX_TEST_ALL_CHECKS") != "1":
    for name in " ".join([*COVERED_ON_PODMAN.values(), THE_SAME_ON_PODMAN]).split():
        setattr(TestPodman, f"test_{name}", None)


@pytest.mark.service("dockerd")
class TestBuilder(WorkspaceConformance):
    """`test_builder.py` builds on Podman."""

    @pytest.fixture
    def subject(self, dockerd, busybox):
        return Subject("docker", image=busybox)
