import pytest

from asyncjobx import AppDef, AppState, Role, Runner, WorkspaceError


@pytest.mark.parametrize("name", [pytest.param("slurm", marks=pytest.mark.service("slurm")), "lsf"])
async def test_a_job_in_place_records_its_code_when_it_starts(
    name, local_cfg, lsf, tmp_path, monkeypatch
):
    def shell(*args):
        return AppDef("a", [Role("main", entrypoint="sh", args=[*args])])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.sh").write_text("exit 1")
    async with Runner({"scheduler": name}) as runner:
        gate = shell("-c", "until [ -e open ]; do sleep 0.1; done")
        first = await runner.submit(gate, cfg=local_cfg)
        handle = await runner.submit(shell("train.sh"), cfg=local_cfg, after=first)
        (tmp_path / "train.sh").write_text("exit 0")
        (tmp_path / "open").touch()
        status = await runner.wait(handle, 180)
        assert (status.state, status.source.directory) == (AppState.SUCCEEDED, str(tmp_path))
        again = await runner.wait(await runner.rerun(handle), 180)
        assert (again.source, again.options) == (status.source, local_cfg)
        # `setup` runs between the submit and the start, as an edit in the queue does.
        edited = await runner.rerun(handle, {"setup": [f"echo true >{tmp_path}/train.sh"]})
        status = await runner.wait(edited, 180)
        assert status.state is AppState.FAILED and "code has changed" in status.msg
        with pytest.raises(WorkspaceError, match="has changed since"):
            await runner.rerun(handle)
