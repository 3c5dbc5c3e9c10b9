"""Batch systems of third parties. The manual's PBS runs on stand-ins that start jobs at once."""

import dataclasses
import os
import re
from pathlib import Path

import pytest
from asyncjobx_hpc.lsf import Lsf

from asyncjobx import AppState, Runner
from asyncjobx.plugins import Capabilities, Provider, hookimpl

MANUAL = Path(__file__).parents[3] / "docs/schedulers/lsf.md"
QSUB = """
printf 'here\\nthere\\n' >"$here/nodes"; cat >"$here/script"; echo "$*" >"$here/flags"
echo "7.server"
(log=$PWD/batch.log; cd /; PBS_JOBID=7.server PBS_NODEFILE=$here/nodes bash "$here/script" &>"$log"
 touch "$here/ended") &>/dev/null &
"""
QSTAT = """
[ -e "$here/ended" ] && state=F || state=R
echo '{"Jobs": {"7.server": {"Job_Name": "one", "job_state": "'$state'"}}}'
"""


class Plugin:
    @hookimpl
    def asyncjobx_schedulers(self):
        [source] = re.findall(r"```python\n(# acme_pbs.py\n.*?)```", MANUAL.read_text(), re.DOTALL)
        exec(source, module := {"__name__": __name__})
        return [Provider("pbs", module["Pbs"])]


@pytest.mark.parametrize(("code", "state"), [(0, AppState.SUCCEEDED), (3, AppState.FAILED)])
async def test_another_system_is_one_short_file(sh, shims, local_cfg, code, state):
    shims.add("qsub", QSUB)
    shims.add("qstat", QSTAT)
    shims.add("pbs_tmrsh", 'HOST=$1 exec sh -c "exec ${*:2}"')
    app = sh(f'echo "$HOST"; [ "$HOST" = here ] || exit {code}', num_replicas=2)
    async with Runner({}, plugins=[Plugin()]) as runner:
        handle = await runner.submit(app, "pbs", local_cfg, app_id="one")
        status = await runner.wait(handle, 180)
        async with runner.logs(handle, replica=1) as lines:
            assert [line.text async for line in lines] == ["there"]
    assert status.state is state, status.msg
    assert "select=2:ncpus=1" in (shims.folder / "flags").read_text()


class OlderLsf(Lsf):
    """As one written for the first release: its container sees only the job's folder."""

    capabilities = Capabilities(workspace="dir")

    def launch(self, submission):
        volume = '--volume="$dir:$dir"'
        words = ["podman", "run", "--rm", volume, submission.app.roles[0].image, "/bin/sh"]
        return dataclasses.replace(super().launch(submission), containers={"main": words})

    @staticmethod
    @hookimpl
    def asyncjobx_schedulers():
        return [Provider("older", OlderLsf)]


@pytest.mark.service("podman")
async def test_a_container_without_the_output_folder_loses_no_output(
    sh, lsf, local_cfg, tmp_path, files_in
):
    script = 'cd "$ASYNCJOBX_OUTPUT_DIR" && mkdir state && echo weights >state/last.pt'
    app = sh(script, image=os.environ["ASYNCJOBX_TEST_BUSYBOX_IMAGE"])
    async with Runner({}, plugins=[OlderLsf]) as runner:
        handle = await runner.submit(app, "older", local_cfg)
        status = await runner.wait(handle, 180)
        assert status.state is AppState.SUCCEEDED, status.msg
        pulled = files_in(await runner.pull(handle, tmp_path / "pulled"))
        assert pulled["state/last.pt"] == b"weights\n"
        assert await runner.delete(handle) == status.output_dir
    assert files_in(status.output_dir) == {"state/last.pt": b"weights\n"}
