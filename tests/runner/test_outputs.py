import itertools
import os
from pathlib import Path

import fsspec
import pytest

from asyncjobx import (
    AppState,
    AppStatus,
    BackendUnavailableError,
    InvalidOptionError,
    OutputError,
    Runner,
    UnknownAppError,
    UnsupportedError,
)
from asyncjobx.home import deleted
from asyncjobx.plugins import FolderOutputs, OutputFile, place_outputs
from asyncjobx.runner.outputs.destination import Destination


def files(folder):
    found = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path.relative_to(folder)): path.read_text() for path in found}


@pytest.fixture
def cfg(tmp_path):
    return {"output_root": "/mnt/results", "output_url": str(tmp_path / "storage")}


@pytest.fixture
def job(runner, fake, app, cfg, tmp_path):
    """Submits `a`, writes these files as its job would, and gives the folder."""

    async def run(content):
        await runner.submit(app, cfg=cfg, app_id="a")
        seen_by_job = fake["a"].submission.app.roles[0].env["ASYNCJOBX_OUTPUT_DIR"]
        folder = tmp_path / "storage" / Path(seen_by_job).relative_to("/mnt/results")
        for name, text in content.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return folder

    return run


A = "fake:///a"


async def test_a_pull_copies_only_what_is_new(new_runner, job, tmp_path):
    source = await job({"a.pt": "1", "logs/é \n*": "2", "big": "x" * 3_000_000})
    async with new_runner() as runner:
        pulled = await runner.pull(A, tmp_path / "to")
        assert (pulled, files(pulled)) == (tmp_path / "to/a", files(source))
        inode = (pulled / "big").stat().st_ino
        (source / "a.pt").write_text("3")
        os.utime(source / "a.pt", (1, 1))
        assert files(await runner.pull(A, tmp_path / "to")) == files(source)
    assert (pulled / "big").stat().st_ino == inode


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ("*.pt", {"last.pt", "ckpt/1.pt"}),
        (["ckpt/"], {"ckpt/1.pt", "ckpt/log"}),
        (["log", "./last.pt"], {"ckpt/log", "last.pt"}),
        (["nothing"], set()),
    ],
)
async def test_include(runner, job, tmp_path, include, expected):
    await job({"last.pt": "", "ckpt/1.pt": "", "ckpt/log": ""})
    assert files(await runner.pull(A, tmp_path / "to", include=include)).keys() == expected


async def test_a_pull_shows_progress(fake, job, tmp_path):
    await job({"big": "x" * 3_000_000})
    heard = []
    async with Runner({}, tmp_path / "home", [fake], progress=lambda *a: heard.append(a)) as runner:
        await runner.pull(A, tmp_path / "to")
    assert heard[0][1] < heard[-1][1] == heard[-1][2] == 3_000_000


async def test_a_pull_writes_only_inside_its_folder(runner, job, tmp_path, caplog):
    source, outside = await job({"sub/real": "mine"}), tmp_path / "outside"
    outside.mkdir()
    output_dir = (await runner.status(A)).output_dir
    (source / "last").symlink_to(f"{output_dir}/sub/real")
    (source / "away").symlink_to(outside)
    (source / "sub/up").symlink_to("../../..")
    os.mkfifo(source / "pipe")
    pulled = await runner.pull(A, tmp_path / "to")
    assert sorted(str(p.relative_to(pulled)) for p in pulled.rglob("*")) == [
        "last",
        "sub",
        "sub/real",
    ]
    assert ((pulled / "last").read_text(), os.listdir(outside)) == ("mine", [])
    assert "away is not pulled" in caplog.text
    await runner.pull(A, tmp_path / "to")

    (tmp_path / "linked/a").mkdir(parents=True)
    (tmp_path / "linked/a/sub").symlink_to(outside)
    with pytest.raises(OutputError, match=r"^sub in"):
        await runner.pull(A, tmp_path / "linked")
    assert ((tmp_path / "linked/a/sub").readlink(), os.listdir(outside)) == (outside, [])


@pytest.mark.parametrize("path", ["../up", "/etc/x", "a//b"])
async def test_a_path_from_the_backend_is_checked(runner, job, tmp_path, monkeypatch, path):
    await job({})
    monkeypatch.setattr(FolderOutputs, "files", lambda self: [OutputFile(path)])
    with pytest.raises(OutputError, match="no output's path"):
        await runner.pull(A, tmp_path / "to")
    assert not (tmp_path / "to").exists()


async def test_a_broken_pull_leaves_no_half_file_and_goes_on(runner, job, tmp_path, monkeypatch):
    source, read, reads = (
        await job({"1": "x" * 2_500_000, "2": "y" * 2_500_000}),
        FolderOutputs.read,
        [],
    )

    async def breaking(self, wanted):
        reads.append([file.path for file in wanted])
        async for file, data in read(self, wanted):
            yield file, data
            if len(reads) == 1 and file.path == "2":
                raise BackendUnavailableError("cut")

    monkeypatch.setattr(FolderOutputs, "read", breaking)
    assert files(await runner.pull(A, tmp_path / "to")) == files(source)
    assert reads == [["1", "2"], ["2"]]


@pytest.mark.parametrize("failing", [0, 1, 2, 3])
async def test_a_full_disk_stops_a_pull_at_any_batch(runner, job, tmp_path, monkeypatch, failing):
    source = await job({"1": "x" * 1_500_000, "2": "y" * 2_500_000})
    real, batches = Destination.write, itertools.count()

    def write(self, pieces, **more):
        if next(batches) == failing:
            raise OSError(28, "No space left on device")
        real(self, pieces, **more)

    monkeypatch.setattr(Destination, "write", write)
    with pytest.raises(OutputError, match="No space"):
        await runner.pull(A, tmp_path / "to")
    assert next(batches) == failing + 1
    assert files(tmp_path / "to/a").items() < files(source).items()


def test_a_write_that_a_cancel_has_overtaken_leaves_no_draft(tmp_path):
    destination, file = Destination(tmp_path, "a", AppStatus(AppState.RUNNING)), OutputFile("1", 9)
    destination.prepare([file])
    destination.discard()
    destination.write([(file, b"half")])
    assert files(tmp_path / "a") == {}


async def test_two_runs_are_never_mixed(runner, job, tmp_path):
    await job({"last.pt": "first", "only": "first"})
    await runner.pull(A, tmp_path)
    await runner.delete(A)
    await job({"last.pt": "second"})
    assert files(await runner.pull(A, tmp_path)) == {"last.pt": "second"}
    assert files(tmp_path / "a~1") == {"last.pt": "first", "only": "first"}


async def test_a_pull_into_a_folder_of_the_users_touches_none_of_its_files(runner, job, tmp_path):
    mine = {"config": "by hand", "model.py": "by hand"}
    (tmp_path / "a").mkdir()
    for name, text in mine.items():
        (tmp_path / "a" / name).write_text(text)
    await job({"score": "1", "config": "job's", "log": "2"})
    await runner.pull(A, tmp_path, include="score")
    with pytest.raises(OutputError, match=r"^config in .* stayed as you had it"):
        await runner.pull(A, tmp_path)
    assert files(tmp_path / "a") == {**mine, "score": "1", "log": "2"}
    await runner.delete(A)
    await job({"score": "3"})
    assert files(await runner.pull(A, tmp_path)) == {**mine, "score": "3"}
    assert files(tmp_path / "a~1") == {"score": "1", "log": "2"}


async def test_an_edit_is_kept_and_a_file_may_become_a_folder(runner, job, tmp_path):
    source = await job({"notes": "job's", "ckpt": "file"})
    pulled = await runner.pull(A, tmp_path)
    (pulled / "notes").write_text("edited here")
    (source / "ckpt").unlink()
    (source / "ckpt").mkdir()
    (source / "ckpt/1").write_text("inside")
    with pytest.raises(OutputError, match=r"^notes in"):
        await runner.pull(A, tmp_path)
    assert files(pulled) == {"notes": "edited here", "ckpt/1": "inside"}


async def test_delete_keeps_outputs_until_it_is_asked(runner, new_runner, job, tmp_path):
    first = await job({"last.pt": "first"})
    uid = (await runner.status(A)).uid
    assert await runner.delete(A) == f"/mnt/results/{first.name}"
    second = await job({"last.pt": "second"})
    assert await runner.delete(A, outputs=True) is None
    assert (first.exists(), second.exists()) == (True, False)
    async with new_runner() as later:
        assert files(await later.pull(A, tmp_path / "to", uid=uid)) == {"last.pt": "first"}
        await later.delete(A, outputs=True)
        assert not first.exists()
        with pytest.raises(UnknownAppError):
            await later.pull(A, tmp_path / "to")


async def test_deleting_an_earlier_run_again_does_not_make_it_the_last(runner, job, tmp_path):
    first = await job({"last.pt": "first"})
    uid = (await runner.status(A)).uid
    await runner.delete(A)
    await job({"last.pt": "second"})
    await runner.delete(A)
    assert await runner.delete(A, uid=uid) == f"/mnt/results/{first.name}"
    assert files(await runner.pull(A, tmp_path / "to")) == {"last.pt": "second"}


@pytest.mark.parametrize("days_later", [0, 30])  # the home keeps a run's outcome for a week
async def test_a_uid_pulls_a_deleted_run_of_a_reused_id(
    runner, new_runner, job, tmp_path, monkeypatch, days_later
):
    await job({"last.pt": "first"})
    uid = (await runner.status(A)).uid
    await runner.delete(A)
    await job({"last.pt": "second"})
    day = deleted._today() + days_later
    monkeypatch.setattr(deleted, "_today", lambda: day)
    async with new_runner() as later:
        assert files(await later.pull(A, tmp_path / "old", uid=uid)) == {"last.pt": "first"}
        assert files(await later.pull(A, tmp_path / "new")) == {"last.pt": "second"}
        with pytest.raises(UnknownAppError):
            await later.pull(A, tmp_path / "none", uid="mistyped")


async def test_a_url_is_read_through_fsspec(runner, fake, app, tmp_path):
    url = f"memory://{tmp_path.name}"
    await runner.submit(app, cfg={"output_root": "/out", "output_url": url}, app_id="a")
    folder = f"{url}/{Path(fake['a'].submission.output_dir).name}"
    fsspec.filesystem("memory").pipe_file(f"{folder}/x/y", b"z")
    assert files(await runner.pull(A, tmp_path)) == {"x/y": "z"}
    await runner.delete(A, outputs=True)
    assert not fsspec.filesystem("memory").exists(folder)


async def test_pull_says_what_to_set(runner, new_runner, fake, app, job, cfg, tmp_path):
    handle = await runner.submit(app)
    assert "ASYNCJOBX_OUTPUT_DIR" not in fake[handle].submission.app.roles[0].env
    with pytest.raises(UnsupportedError, match=r"output_root.*output_url"):
        await runner.pull(handle, tmp_path)
    await job({"x": "1"})
    async with new_runner(home=False) as stranger:
        for call in (lambda: stranger.pull(A, tmp_path), lambda: stranger.delete(A, outputs=True)):
            with pytest.raises(OutputError, match=r"output_url.*\[schedulers.fake\]"):
                await call()
    async with new_runner(home=False, schedulers={"fake": cfg}) as stranger:
        assert files(await stranger.pull(A, tmp_path)) == {"x": "1"}


@pytest.mark.parametrize(
    ("cfg", "problem"),
    [
        ({"output_url": "/x"}, "needs output_root"),
        ({"output_root": "/x/${replica_id}"}, "without macros"),
        ({"output_root": "results"}, "absolute"),
        ({"output_root": "/x", "output_url": "sftp://me:hunter2@host/x"}, "password"),
    ],
)
async def test_wrong_options_are_refused(runner, app, cfg, problem):
    with pytest.raises(InvalidOptionError, match=problem) as refusal:
        await runner.dryrun(app, cfg=cfg)
    assert "hunter2" not in str(refusal.value)


async def test_the_backend_cannot_aim_a_removal_elsewhere(runner, fake, job):
    folder = await job({"x": "1"})
    fake["a"]._fields["output_dir"] = "/mnt/results/."
    with pytest.raises(OutputError, match="not a run's output folder"):
        await runner.delete(A, outputs=True)
    assert files(folder) == {"x": "1"}


def test_names_that_collide_are_numbered():
    paths = ["a", "d/x", "a", "d/x", "d/y", "a/b", "a/c", "d"]
    placed = [file.path for file in place_outputs(map(OutputFile, paths))]
    assert placed == ["a", "d/x", "a~2", "d/x~2", "d/y", "a~3/b", "a~3/c", "d~2"]


async def test_pulled_outputs_do_not_travel_with_the_next_job(runner, job, app, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").touch()
    before = await runner.dryrun(app, workspace=project)
    for _ in range(2):
        await job({"last.pt": "1"})
        await runner.pull(A, project)
        await runner.delete(A)
    after = await runner.dryrun(app, workspace=project)
    assert after.app.roles[0].workspace == before.app.roles[0].workspace


@pytest.mark.parametrize("size", [0, 9, 10, 11, 5000])
async def test_a_small_file_is_read_whole_though_its_size_has_changed(tmp_path, size):
    (folder := tmp_path / "outputs").mkdir()
    (folder / "log").write_bytes(b"o" * 10)
    files = await (outputs := FolderOutputs(folder)).list()
    (folder / "log").write_bytes(b"n" * size)
    assert [data async for _, data in outputs.read(files)] == [b"n" * size]
