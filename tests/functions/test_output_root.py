"""Inputs on a scheduler whose outputs lie under `output_root`."""

import os
import stat

import fsspec
import pytest

from asyncjobx import AppExistsError, OutputError, Runner, UnsupportedError, function_app
from asyncjobx.testing import FakeScheduler


@pytest.fixture
async def runner():
    async with Runner({"scheduler": "fake"}, plugins=[FakeScheduler()]) as runner:
        yield runner


@pytest.mark.parametrize("cfg", [{}, {"output_root": "/mnt"}])
async def test_the_refusal_says_what_to_set(runner, cfg):
    with pytest.raises(UnsupportedError, match=r"Set the options output_root.* and output_url"):
        await runner.dryrun(function_app(print), cfg=cfg)


@pytest.mark.parametrize("protocol", ["", "memory://"])
async def test_only_the_submit_that_starts_the_run_leaves_its_inputs(runner, tmp_path, protocol):
    url = f"{protocol}{tmp_path}/root"
    cfg, (storage, root) = {"output_root": "/mnt", "output_url": url}, fsspec.url_to_fs(url)
    for _ in range(2):
        handle = await runner.submit(function_app(print, 1), cfg=cfg, app_id="a")
    with pytest.raises(AppExistsError):
        await runner.submit(function_app(print, 2), cfg=cfg, app_id="a")
    folder = f"{root}/a-{(await runner.status(handle)).uid}/.asyncjobx"
    assert storage.find(root) == [f"{folder}/call", f"{folder}/runtime.zip"]
    assert await runner.delete(handle) is None
    assert storage.find(root) == []


@pytest.mark.parametrize(("mode", "of_files"), [(0o700, 0o600), (0o2770, 0o640), (0o1777, 0o644)])
async def test_a_runs_folder_is_as_open_as_its_root(runner, tmp_path, mode, of_files):
    (root := tmp_path / "root").mkdir()
    if os.geteuid() == 0:
        os.chown(root, 1234, 5678)
    root.chmod(mode)
    await runner.submit(function_app(print), cfg={"output_root": "/mnt", "output_url": str(root)})
    found = [(path.is_dir(), path.stat()) for path in root.rglob("*")]
    modes = {(is_folder, stat.S_IMODE(info.st_mode)) for is_folder, info in found}
    assert modes == {(True, mode), (False, of_files)}
    assert {(i.st_uid, i.st_gid) for _, i in found} == {(root.stat().st_uid, root.stat().st_gid)}


async def test_nothing_is_submitted_if_the_inputs_cannot_be_written(runner, tmp_path):
    (tmp_path / "file").touch()
    cfg = {"output_root": "/mnt", "output_url": str(tmp_path / "file")}
    with pytest.raises(OutputError, match="cannot write the app's inputs under output_url"):
        await runner.submit(function_app(print), cfg=cfg)
    assert await runner.list("fake") == []
