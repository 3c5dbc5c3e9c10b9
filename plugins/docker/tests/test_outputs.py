"""What a job writes outlasts its containers."""

import os

import pytest
from asyncjobx_docker.api import archive
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.outputs.changes import changed_trees

from asyncjobx import (
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    OutputError,
    Runner,
)

needs_podman = pytest.mark.service("podman")
CFG = {"network": "host"}


@needs_podman
async def test_a_user_who_is_not_root_shares_the_folder_with_root(lab):
    lab.image_with("USER 1234")
    script = """
        cd $ASYNCJOBX_OUTPUT_DIR; mkdir -m 700 d$ASYNCJOBX_REPLICA_ID
        id -u > d$ASYNCJOBX_REPLICA_ID/id; chmod 400 d$ASYNCJOBX_REPLICA_ID/id"""
    plan = await lab.runner.dryrun(lab.app(script, num_replicas=2), "docker", app_id=lab.id)
    plan.request["containers"][0]["User"] = "0"
    handle = await lab.runner.schedule(plan)
    status = await lab.wait(handle)
    assert await lab.pull(handle) == {"d0/id": "0\n", "d1/id": "1234\n"}
    volume = f"asyncjobx.{lab.id}.outputs-{status.uid}"
    assert volume in await lab.runner.delete(handle)
    await lab.until(lambda: lab.traces() == [volume])
    await lab.runner.delete(handle, outputs=True)
    await lab.until(lambda: not lab.traces())


@needs_podman
async def test_changes_in_the_working_directory_are_the_same_before_and_after_delete(lab):
    lab.image_with(
        "WORKDIR /app",
        "RUN mkdir many old && for f in same edited many/same old/gone; do echo image > $f; done",
        "VOLUME /app/declared",
    )
    (lab.folder / "data").mkdir()
    long = "é" * 120
    script = f"""
        echo job > edited; rm old/gone; echo no > /elsewhere; echo mounted > new/data/file
        mkdir -p new/deep __pycache__; touch __pycache__/a.pyc new/empty; mkfifo new/pipe
        echo a > new/deep/a; ln new/deep/a new/deep/hard; ln -s a new/deep/soft; ln -s new/deep last
        echo long > new/deep/{long}; for n in $(seq 20); do echo $n > many/$n; done
        echo latin > $(printf 'old/caf\\351')
        echo volume > declared/file; echo own > $ASYNCJOBX_OUTPUT_DIR/edited"""
    mounts = [BindMount(str(lab.folder / "data"), "/app/new/data")]
    status, texts = await lab.run(lab.app(script, mounts=mounts))
    expected = {
        "edited": "own\n",
        "edited~2": "job\n",
        "declared/file": "volume\n",
        "old/caf\udce9": "latin\n",
        "last": "-> new/deep",
        "new/empty": "",
        "new/deep/a": "a\n",
        "new/deep/hard": "a\n",
        "new/deep/soft": "-> a",
        f"new/deep/{long}": "long\n",
        **{f"many/{n}": f"{n}\n" for n in range(1, 21)},
    }
    assert (texts, await lab.pull(status.handle)) == ([], expected)
    await lab.runner.delete(status.handle)
    assert (lab.containers(), await lab.pull(status.handle)) == ({}, expected)
    await lab.runner.delete(status.handle, outputs=True)


@needs_podman
async def test_a_delete_that_fails_or_is_cut_short_loses_and_doubles_nothing(lab, monkeypatch):
    script = "echo $ASYNCJOBX_ATTEMPT > result; echo no > /tmp/scratch; [ $ASYNCJOBX_ATTEMPT = 1 ]"
    status, _ = await lab.run(lab.app(script, max_retries=1))
    expected = {"result": "1\n", "result~2": "0\n"}

    async def lose(*arguments):
        pass

    async def refuse(*arguments):
        raise BackendRefusedError("cut short")

    for owner, name, fault, error in [
        (archive, "upload", lose, OutputError),
        (Store, "purge", refuse, BackendRefusedError),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, name, fault)
            await lab.runner.delete(status.handle)
        assert await lab.pull(status.handle) == expected
    await lab.runner.delete(status.handle)
    assert await lab.pull(status.handle) == expected
    await lab.runner.delete(status.handle, outputs=True)


@needs_podman
async def test_each_run_has_its_own_copy_of_a_dir_workspace(lab):
    (code := lab.folder / "code").mkdir()
    (code / "same").write_text("same\n")
    (code / "edited").write_text("clean\n")
    app = lab.app("cat edited; echo job > edited; echo new > new")
    cfg = {"workspace_type": "dir", "user": "1234"}
    for _ in range(2):
        handle = await lab.runner.submit(app, "docker", cfg, workspace=code, app_id=lab.id)
        assert (await lab.wait(handle)).state is AppState.SUCCEEDED
        assert await lab.texts(handle) == ["clean"]
        await lab.runner.delete(handle)
        assert await lab.pull(handle) == {"edited": "job\n", "new": "new\n"}
        await lab.runner.delete(handle, outputs=True)
        await lab.until(lambda: not lab.traces())


@needs_podman
async def test_another_home_pulls_from_a_running_job(lab):
    script = "echo a > $ASYNCJOBX_OUTPUT_DIR/a; echo b > b; echo up; exec sleep 900"
    handle = await lab.submit(lab.app(script))
    async with lab.runner.logs(handle, follow=True) as lines:
        await anext(lines)
    async with Runner(home=False) as lab.runner:
        assert await lab.pull(handle) == {"a": "a\n", "b": "b\n"}


@needs_podman
async def test_a_file_that_grows_hides_no_other(lab):
    grow = "echo z > z; head -c 5000000 /dev/zero > a; while :; do echo >> a; usleep 500; done"
    script = f"""
        mkdir new; (cd new; {grow}) & until [ -e new/a ]; do sleep 0.1; done; echo up
        until [ -e /in/go ]; do sleep 0.1; done; kill $!; rm new/a
        (cd $ASYNCJOBX_OUTPUT_DIR; {grow}) &
        until [ -e $ASYNCJOBX_OUTPUT_DIR/a ]; do sleep 0.1; done; echo again; wait"""
    handle = await lab.submit(
        lab.app(script, mounts=[BindMount(str(lab.folder), "/in")]), grace_period=0
    )
    async with lab.runner.logs(handle, follow=True, streams="stdout") as lines:
        await anext(lines)
        assert set(await lab.pull(handle)) == {"new/a", "new/z"}
        (lab.folder / "go").touch()
        await anext(lines)
    assert set(await lab.pull(handle)) == {"a", "z", "new/z"}


@needs_podman
@pytest.mark.parametrize("has_shell", [True, False])
async def test_a_file_that_grows_in_an_images_volume_hides_no_other(lab, has_shell):
    lab.image_with("WORKDIR /app", "VOLUME /app", *["RUN rm /bin/sh"] * (not has_shell))
    script = """
        echo z > z; head -c 9000000 /dev/zero > a; echo up
        while :; do echo >> a; usleep 500; done"""
    handle = await lab.submit(lab.app(script, entrypoint="ash"), grace_period=0)
    async with lab.runner.logs(handle, follow=True, streams="stdout") as lines:
        await anext(lines)
    try:
        assert set(await lab.pull(handle)) == {"a", "z"}
    except BackendUnavailableError as error:
        assert not has_shell and "stopped at a, which is being written" in str(error)


@needs_podman
@pytest.mark.parametrize("has_shell", [True, False])
async def test_a_large_file_is_listed_without_being_read(lab, monkeypatch, has_shell):
    lab.image_with("WORKDIR /app", *["RUN rm /bin/sh"] * (not has_shell))
    script = """
        for folder in $ASYNCJOBX_OUTPUT_DIR/own new; do
            mkdir $folder; truncate -s 40M $folder/large; echo small > $folder/small
        done"""
    status, _ = await lab.run(lab.app(script, entrypoint="ash"))
    read, chunks = set(), archive.Member.chunks

    def noted(member):
        read.add(member.path)
        return chunks(member)

    monkeypatch.setattr(archive.Member, "chunks", noted)
    folder = await lab.runner.pull(status.handle, lab.folder / "to", include=["small"])
    assert [path.read_text() for path in folder.glob("*/*")] == ["small\n"] * 2
    large = {path for path in read if path.endswith("large")}
    assert large == (set() if has_shell else {"/asyncjobx/outputs/own/large"})


@needs_podman
async def test_names_that_are_globs_or_not_utf8_are_pulled_and_kept(lab):
    (data := lab.folder / "data").mkdir()
    script = r"""
        echo one > $(printf 'caf\351'); echo two > $(printf 'caf\350'); echo mounted > in/data/x
        echo beside > $(printf 'in/\351'); echo a > a; ln a $(printf 'hard\351')
        echo glob > 'b[1]'; echo other > b1; echo own > $ASYNCJOBX_OUTPUT_DIR/'c[1]'"""
    status, _ = await lab.run(lab.app(script, mounts=[BindMount(str(data), "/in/data")]))
    expected = {"caf\udce9": "one\n", os.fsdecode(b"caf\xe8"): "two\n", "in/\udce9": "beside\n"}
    expected |= {"a": "a\n", "hard\udce9": "a\n", "b[1]": "glob\n", "b1": "other\n"}
    expected["c[1]"] = "own\n"
    assert await lab.pull(status.handle) == expected
    await lab.runner.delete(status.handle)
    assert await lab.pull(status.handle) == expected
    await lab.runner.delete(status.handle, outputs=True)


def test_neither_a_mount_nor_the_system_is_fetched_from_the_root():
    added = ["/.dockerenv", "/root/.netrc", "/in", "/in/data", "/in/note", "/out", "/out/a"]
    added += [f"/{n}" for n in range(20)]
    reply = [{"Path": path, "Kind": 1} for path in added] + [{"Path": "/root", "Kind": 0}]
    assert changed_trees(reply, "/", ["/in/data"]) == {
        "/in/note": {"/in/note"},
        "/out": {"/out/a"},
        **{f"/{n}": {f"/{n}"} for n in range(20)},
    }
