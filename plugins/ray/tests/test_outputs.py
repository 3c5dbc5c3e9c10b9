"""What becomes of the files that a job writes in its working directory."""

import os
import re
import shutil
from pathlib import Path

import pytest
from asyncjobx_ray.driver import outputs

from asyncjobx import AppDef, AppState, Role


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    return {
        str(path.relative_to(folder)): f"-> {os.readlink(path)}"
        if path.is_symlink()
        else path.read_text()
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_only_changes_are_kept(tmp_path):
    work = write(tmp_path / "work", {"same": "1", "edited": "1", "moved": "1", "gone": "1"})
    os.utime(work / "edited", (1, 1))
    before = outputs.stamps(str(work))
    write(work, {"edited": "2", "a/b/new": "", "__pycache__/m.pyc": ""})
    (work / "moved").rename(work / "here")
    (work / "gone").unlink()
    (work / "link").symlink_to("a")
    os.mkfifo(work / "pipe")
    outputs.keep_changes(str(work), before, str(tmp_path / "out"), {})
    assert read(tmp_path / "out") == {"edited": "2", "a/b/new": "", "here": "1", "link": "-> a"}


def test_nothing_is_overwritten_and_no_link_is_followed(tmp_path):
    out = write(tmp_path / "out", {"a": "direct", "b/c": "direct", "d": "direct", "equal": "="})
    (out / "e").symlink_to(elsewhere := write(tmp_path / "elsewhere", {"f": "other"}))
    work = write(tmp_path / "work", dict.fromkeys(["a", "b", "d/f", "e/f"], "new") | {"equal": "="})
    before = read(out)
    outputs.keep_changes(str(work), {}, str(out), {})
    assert read(out) == before | dict.fromkeys(["a~2", "b~2", "d~2/f", "e~2/f"], "new")
    assert read(elsewhere) == {"f": "other"}


def test_a_copy_that_fails_leaves_no_part(tmp_path, monkeypatch):
    def fill_disk(source, target):
        Path(target).write_text("ha")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_disk)
    work = write(tmp_path / "work", {"last.pt": "half"})
    with pytest.raises(OSError, match="No space"):
        outputs.keep_changes(str(work), {}, str(tmp_path / "out"), {})
    assert read(tmp_path / "out") == {}


def sh(name, script, **fields):
    return Role(name, entrypoint="sh", args=["-c", script], **fields)


@pytest.fixture
def cfg(tmp_path):
    return dict.fromkeys(["output_root", "output_url"], str(tmp_path / "root"))


@pytest.mark.service("ray")
async def test_failed_retried_and_cancelled_attempts_keep_their_files(runner, cfg, tmp_path):
    code = write(tmp_path / "code", {"edited": "v1\n", "untouched": ""})
    script = """echo v2 >>edited; mkdir ckpt; echo $ASYNCJOBX_ATTEMPT >ckpt/last.pt
        [ $ASYNCJOBX_ATTEMPT = 1 ] || exit 3
        trap 'echo bye >at-exit; exit' TERM
        echo direct >$ASYNCJOBX_OUTPUT_DIR/direct; echo ready; sleep 900 & wait"""
    app = AppDef("keep", [sh("main", script, max_retries=1)])
    handle = await runner.submit(app, "ray", cfg, workspace=code)
    async with runner.logs(handle, follow=True) as lines:
        assert (await anext(lines)).text == "ready"
    await runner.cancel(handle)
    status = await runner.wait(handle)
    assert status.state is AppState.CANCELLED
    expected = {"ckpt/last.pt": "1\n", "ckpt/last.pt~2": "0\n", "edited": "v1\nv2\n"}
    expected |= {"direct": "direct\n", "at-exit": "bye\n"}
    assert read(status.output_dir) == expected
    await runner.delete(handle)
    assert read(await runner.pull(handle, tmp_path / "pulled")) == expected


@pytest.mark.service("ray")
async def test_files_that_cannot_be_kept_fail_the_app_and_stay_on_the_node(runner, cfg):
    script = "echo model >last.pt; rmdir $ASYNCJOBX_OUTPUT_DIR; touch $ASYNCJOBX_OUTPUT_DIR"
    status = await runner.wait(await runner.submit(AppDef("a", [sh("main", script)]), "ray", cfg))
    assert status.state is AppState.FAILED
    left = Path(status.msg.partition("so they stay in ")[2].split(":")[1])
    assert read(left) == {"last.pt": "model\n"}
    shutil.rmtree(left.parent)


@pytest.mark.service("ray")
async def test_a_run_that_writes_nothing_leaves_no_folder(runner, cfg):
    app = AppDef("a", [sh("main", "test -d $ASYNCJOBX_OUTPUT_DIR")])
    (await runner.wait(await runner.submit(app, "ray", cfg))).raise_for_status()
    assert os.listdir(cfg["output_root"]) == []


@pytest.mark.service("ray")
async def test_without_a_root_files_stay_on_the_node_and_msg_says_where(runner, tmp_path):
    code = write(tmp_path / "code", {"lib/untouched": ""})
    script = "echo $ASYNCJOBX_ATTEMPT >last.pt; [ $ASYNCJOBX_ATTEMPT = 1 ]"
    roles = [sh("main", script, max_retries=1, workspace=str(code)), sh("idle", "true")]
    status = await runner.wait(await runner.submit(AppDef("a", roles), "ray"))
    assert status.state is AppState.SUCCEEDED, status.msg
    left = [Path(path) for path in re.findall(r":(/\S+/work)\b", status.msg)]
    assert [read(folder) for folder in left] == [{"last.pt": "0\n"}, {"last.pt": "1\n"}]
    for folder in left:
        shutil.rmtree(folder.parent)
