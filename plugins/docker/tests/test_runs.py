"""A call that is meant for one run never touches the next run of the same id."""

import os

import pytest
from asyncjobx_docker.apps import store
from asyncjobx_docker.options import DockerOptions
from asyncjobx_docker.scheduler.scheduler import DockerScheduler

from asyncjobx import AppState, UnknownAppError, WorkspaceError
from asyncjobx.plugins import LogRequest, SchedulerContext

pytestmark = pytest.mark.service("podman")
CFG = {"network": "host"}


@pytest.fixture
async def scheduler():
    options = DockerOptions()
    context = SchedulerContext(
        location=DockerScheduler.locate(options), options=options, directory=None
    )
    scheduler = DockerScheduler(context)
    yield scheduler
    await scheduler.close()


@pytest.mark.parametrize(
    ("method", "before"),
    [("cancel", "containers/json"), ("cancel", "volumes/create"), ("delete", "volumes/create")],
)
async def test_the_id_changes_hands_during_a_call(lab, scheduler, intercept, method, before):
    handle = await lab.submit(lab.app("exec sleep 900"))
    old, pending = await lab.runner.status(handle), [before]

    async def overtaken(daemon, line, send):
        if daemon is scheduler._daemon and line.split()[1] in pending:
            pending.clear()
            await lab.runner.delete(handle)
            await lab.submit(lab.app("exec sleep 901"))
        return await send()

    intercept(overtaken)
    await getattr(scheduler, method)(lab.id, old.uid)
    new = await lab.runner.status(handle)
    assert (pending, new.state, new.msg, new.uid != old.uid) == ([], AppState.RUNNING, "", True)
    assert (await scheduler.final_status(lab.id, old.uid)).state is AppState.CANCELLED


async def test_a_deleted_run_shows_no_other_logs_and_its_tombstone_expires(
    lab, scheduler, monkeypatch
):
    old, _ = await lab.run(lab.app("exit 3"))
    await lab.runner.delete(old.handle)
    new, _ = await lab.run(lab.app("echo new"))
    [source, _] = await scheduler.log_sources(lab.id, old)
    with pytest.raises(UnknownAppError):
        await anext(scheduler.logs(LogRequest(app_id=lab.id, source=source, uid=old.uid)))
    await scheduler.delete(lab.id, None)
    assert await lab.texts(new.handle) == ["new"]

    final = await scheduler.final_status(lab.id, old.uid)
    assert (final.state, final.msg, final.roles) == (old.state, old.msg, old.roles)
    monkeypatch.setattr(store, "_TOMBSTONES_KEPT", 1)
    await scheduler.delete(lab.id, new.uid)
    assert await scheduler.final_status(lab.id, old.uid) is None
    assert (await scheduler.final_status(lab.id, new.uid)).state is AppState.SUCCEEDED


@pytest.mark.filterwarnings("error:.*may have changed")
async def test_a_rerun_refuses_a_tag_that_has_moved(lab, podman, busybox):
    lab.image = f"localhost/{lab.id}:moving"
    podman("tag", busybox, lab.image)
    handles = [await lab.submit(lab.app("true"))]
    try:
        handles.append(await lab.runner.rerun(handles[0]))
        podman("tag", os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"], lab.image)
        with pytest.raises(WorkspaceError, match=f"{lab.image} has changed"):
            await lab.runner.rerun(handles[0])
        handles.append(await lab.runner.rerun(handles[0], current_code=True))
    finally:
        for handle in handles:
            await lab.runner.delete(handle, outputs=True)
        podman("untag", lab.image, lab.image)


async def test_a_rerun_keeps_its_workspace_image_when_the_name_is_built_again(lab, podman, busybox):
    (folder := lab.folder / "code").mkdir()
    (folder / "code.txt").write_text(lab.id)
    plan = await lab.runner.dryrun(lab.app("cat code.txt"), "docker", workspace=folder)
    first = await lab.runner.schedule(plan)
    podman("tag", busybox, plan.app.roles[0].image)  # as when two processes build it at once
    await lab.wait(again := await lab.runner.rerun(first))
    assert await lab.texts(again) == [lab.id]
