import asyncio
import os
from pathlib import Path

import pytest

from asyncjobx import AppDef, AppExistsError, UnknownAppError


@pytest.fixture
def start(lab):
    for name in ("kept", "edited", "moved", "restored", "removed", "pkg/module.py"):
        Path("code", name).parent.mkdir(exist_ok=True)
        Path("code", name).write_text(name[:4])
    Path("code/link").symlink_to("kept")
    Path("code/kept").chmod(0o755)

    def start(script, app_id="a", **options):
        app = AppDef("job", [lab.role(f"OUT=$ASYNCJOBX_OUTPUT_DIR; {script}")])
        return lab.runner.submit(app, app_id=app_id, workspace="code", **options)

    return start


def tree(root):
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_text()
        for path in Path(root).rglob("*")
        if not path.is_dir()
    }


def leftovers(lab):
    directory = lab.folder("/a").parent
    return [*directory.glob(".workspaces/*"), *directory.glob(".outputs/*")]


async def test_each_run_has_its_own_copy_of_the_workspace(lab, start):
    script = "test -x kept -a -L link && cat edited && ls last.pt; echo x >> edited; touch last.pt"
    for app_id in ("a", "b:c"):
        handle = await start(f"({script}) 2> /dev/null", app_id)
        await lab.wait(handle)
        assert await lab.lines(handle) == ["edit"]
    assert Path("code/edited").read_text() == "edit"


async def test_what_a_job_creates_or_changes_is_pulled_and_kept(lab, start):
    handle = await start(
        "printf EDIT > edited; mv moved pkg/module.py; rm removed; ln -s edited latest\n"
        "touch -r restored when; printf REST > restored; touch -r when restored; rm when\n"
        "mkdir -p new/deep pkg/__pycache__; printf 1 > new/deep/last.pt; chmod 500 new/deep\n"
        "touch pkg/__pycache__/module.pyc; mkfifo pipe\n"
        "printf out > $OUT/edited; mkdir $OUT/latest $OUT/empty $OUT/new\n"
        "printf out > $OUT/runs; mkdir runs runs~2; printf 2 | tee runs/a runs/b runs~2/a new/b"
    )
    status = await lab.wait(handle)
    status.raise_for_status()
    expected = {
        "edited": "out",
        "edited~2": "EDIT",
        "latest": "edited",
        "new/deep/last.pt": "1",
        "runs": "out",
        **dict.fromkeys(["new/b", "runs~2/a", "runs~2/a~2", "runs~2/b"], "2"),
        "pkg/module.py": "move",
        "restored": "REST",
    }
    assert tree(await lab.runner.pull(handle, "before")) == expected
    assert await lab.runner.delete(handle) == status.output_dir
    assert tree(status.output_dir) == tree(await lab.runner.pull(handle, "after")) == expected
    assert leftovers(lab) == [Path(status.output_dir)]
    assert Path(status.output_dir, "empty").is_dir()
    await lab.runner.delete(handle, outputs=True)
    assert leftovers(lab) == []


@pytest.mark.parametrize(("script", "outputs"), [("rm kept", False), ("touch x $OUT/y", True)])
async def test_delete_leaves_nothing_that_is_not_wanted(lab, start, script, outputs):
    await lab.wait(handle := await start(script))
    assert len(leftovers(lab)) == 2
    assert await lab.runner.delete(handle, outputs=outputs) is None
    assert leftovers(lab) == []


async def test_a_job_in_place_has_only_its_output_folder(lab):
    handle = await lab.start("touch here; printf 1 > $ASYNCJOBX_OUTPUT_DIR/result")
    await lab.wait(handle)
    assert tree(await lab.runner.delete(handle)) == {"result": "1"}
    assert Path("here").exists()


async def test_without_its_manifest_a_copy_is_kept_whole(lab, start):
    status = await lab.wait(await start("printf 1 > last.pt"))
    (lab.folder("/a").parent / ".workspaces" / status.uid / "manifest.json").write_text("")
    assert tree(await lab.runner.delete(status.handle)) == {**tree("code"), "last.pt": "1"}


async def test_repeated_and_refused_submits_leave_no_copy(lab, start):
    with pytest.raises(UnknownAppError):
        await start("true", after="local:///nobody")
    assert leftovers(lab) == []
    await asyncio.gather(*(start("true") for _ in range(4)))
    await start("true")
    with pytest.raises(AppExistsError):
        await start("false")
    status = await lab.wait("local:///a")
    assert [path.name for path in leftovers(lab)] == [status.uid, f"a-{status.uid}"]
