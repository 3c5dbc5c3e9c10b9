import asyncio
import shutil
from pathlib import Path

import pytest

from asyncjobx import AppState, LogLine, Notice, Runner


@pytest.fixture(params=["inotify", "polling"])
def mechanism(request, monkeypatch):
    from asyncjobx.builtin.local import disk

    if request.param == "polling":  # as on NFS
        monkeypatch.setenv("ASYNCJOBX_LOCAL_POLL", "1")
        monkeypatch.setattr(disk, "is_on_local_disk", lambda path: False)


async def test_lines_and_the_end_are_pushed_while_the_job_runs(mechanism, lab):
    handle = await lab.start(
        r"printf 'a\nb \303'; hold one; printf '\251\n1%%\r2%%\r\377'; hold two; printf end"
    )
    seen = []
    # Sooner than the first poll that would repair a missed change.
    async with asyncio.timeout(25), lab.runner.watch(handle, logs=True) as events:
        async for event in events:
            if isinstance(event, LogLine):
                seen.append(event.text + event.end)
                if gate := {"a": "one", "2%": "two"}.get(event.text):
                    Path(gate).touch()
    assert seen == ["a\n", "b \xe9\n", "1%\r", "2%\r", "\ufffdend"]
    assert event.status.state is AppState.SUCCEEDED
    async with lab.runner.logs(handle) as lines:
        assert [line.text + line.end async for line in lines] == seen


async def test_a_follower_sees_an_app_start_and_restart(mechanism, lab):
    gate = await lab.start("hold go")
    handle = await lab.start("echo try $ASYNCJOBX_ATTEMPT >&2; exit 1", after=gate, max_retries=2)
    async with lab.runner.logs(handle, follow=True) as lines:
        Path("go").touch()
        seen = [(line.attempt, line.stream, line.text) async for line in lines]
    assert seen == [(n, "stderr", f"try {n}") for n in range(3)]


async def test_the_tail_of_a_huge_log_is_read_from_its_end(lab):
    handle = await lab.start("true")
    await lab.wait(handle)
    with open(lab.folder(handle) / "w.0.0.stdout", "wb") as log:
        log.seek(2**40)  # a hole, too long to be read through
        log.write(b"\na\nb\nc\n")
    try:
        assert await lab.lines(handle, last=2) == ["b", "c"]
    finally:
        await lab.runner.delete(handle)


async def test_a_line_without_end_comes_in_pieces(lab):
    lines = await lab.output("head -c 2500000 /dev/zero")
    assert [len(line) for line in lines] == [2**20, 2**20, 2_500_000 - 2**21]


async def test_a_truncated_log_is_a_notice(lab):
    handle = await lab.start("echo a long first line; hold go; echo new")
    async with lab.runner.logs(handle, follow=True) as lines:
        assert (await anext(lines)).text == "a long first line"
        (lab.folder(handle) / "w.0.0.stdout").write_text("")
        Path("go").touch()
        notice, line = [item async for item in lines]
    assert isinstance(notice, Notice)
    assert (notice.kind, line.text) == ("gap", "new")


async def test_log_dir_is_never_deleted_or_overwritten(lab):
    for text in ("first", "second"):
        handle = await lab.start(f"echo {text}", {"log_dir": "logs"}, app_id="a")
        async with Runner() as reader, reader.logs(handle, follow=True) as lines:
            assert [line.text async for line in lines] == [text]
        await lab.runner.delete(handle)
    kept = {str(path): path.read_text() for path in Path("logs").glob("*/*.stdout")}
    assert kept == {"logs/a/w.0.0.stdout": "first\n", "logs/a~2/w.0.0.stdout": "second\n"}


async def test_a_cursor_does_not_skip_the_lines_of_a_later_app_with_its_id(lab):
    await lab.wait(handle := await lab.start("seq 3", app_id="again"))
    async with lab.runner.logs(handle) as lines:
        assert len([line async for line in lines]) == 3
    await lab.runner.delete(handle)
    await lab.wait(await lab.start("seq 11 13", app_id="again"))
    async with lab.runner.logs(handle, cursor=lines.cursor) as later:
        notice, *rest = [item async for item in later]
    assert (notice.kind, [line.text for line in rest]) == ("gap", ["11", "12", "13"])
    async with lab.runner.logs(handle, cursor=later.cursor) as lines:
        assert [item async for item in lines] == []


async def test_a_log_folder_that_was_removed_is_a_gap(lab):
    await lab.wait(handle := await lab.start("echo a", {"log_dir": "logs"}))
    shutil.rmtree("logs")
    async with lab.runner.logs(handle) as lines:
        [notice] = [item async for item in lines]
    assert notice.kind == "gap"
    assert "has been removed" in notice.message
