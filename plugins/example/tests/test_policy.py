"""The example policy, as an object and through the installed command."""

import json
import subprocess

import pytest
from asyncjobx_example.rules import Rules

from asyncjobx import AdmissionError, AppDef, Resource, Role, Runner
from asyncjobx.testing import FakeScheduler

RULES = Rules(images=["acme/*"], max_gpus=8, max_time_limit=60)
KUBECONFIG = """
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:9"}}]
"""


def app(time_limit=None, **role):
    return AppDef("a", [Role("r", entrypoint="x", **role)], time_limit=time_limit)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (app(image="other/x"), "other/x is not one of acme/"),
        (app(num_replicas=3, resource=Resource(1, 4, 1)), "12 GPUs"),
        (app(resource=Resource(1, 0, 1, devices={"nvidia.com/gpu": 9})), "9 GPUs"),
        (app(time_limit=61), "at most 60 seconds"),
        (app(metadata={"fake": {"Job": {"gpus": 64}}}), "overlay in metadata.fake"),
    ],
)
async def test_limits(refused, message):
    async with Runner({}, plugins=[FakeScheduler(), RULES]) as runner:
        plan = await runner.dryrun(app(image="acme/x", resource=Resource(1, 8, 1)), "fake")
        assert plan.app.time_limit == 60
        with pytest.raises(AdmissionError, match=message):
            await runner.submit(refused, "fake")


@pytest.mark.asyncio
@pytest.mark.parametrize("cfg", [{"sbatch_flags": ["--gpus=64"]}, {"time": "9-00:00:00"}])
async def test_slurms_own_flags_do_not_undo_the_limits(cfg):
    pytest.importorskip("asyncjobx_hpc")
    async with Runner({}, plugins=[RULES]) as runner:
        with pytest.raises(AdmissionError, match=f"the option {min(cfg)} could undo"):
            await runner.dryrun(app(), "slurm", cfg)


def test_the_command_obeys_the_file_beside_the_sites(tmp_path, monkeypatch):
    pytest.importorskip("asyncjobx_kubernetes")
    monkeypatch.setenv("ASYNCJOBX_SITE_CONFIG", str(tmp_path / "config.toml"))
    (tmp_path / "config.toml").touch()
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    (tmp_path / "kubeconfig").write_text(KUBECONFIG)
    rules = tmp_path / "example-policy.toml"
    words = ["asyncjobx", "run", "--dryrun", "--json", "-s", "kubernetes", "--image", "x"]
    words += ["--workspace", "", "-cfg", "labels=mine:1;tenant:b", "--", "true"]

    def run():
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert json.loads(run().stdout)["cfg"]["labels"] == {"mine": "1", "tenant": "b"}
    rules.write_text('[schedulers.kubernetes]\nlabels = {tenant = "a", site = "x"}')
    assert json.loads(run().stdout)["cfg"]["labels"] == {"mine": "1", "tenant": "a", "site": "x"}
    rules.write_text('max_gpus = "8"')
    broken = run()
    assert (broken.returncode, broken.stdout) == (2, "")
    assert f"{rules}: max_gpus cannot be '8'" in broken.stderr
