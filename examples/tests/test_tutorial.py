"""Runs docs/tutorial.md from top to bottom, with a real preemption on Slurm."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
# The model trains in a second, so the wide trial waits at epoch 50 until it is preempted.
HOLD = """
import builtins, os, sys, time
def hold(text, real=print):
    real(text, flush=True)
    while text.startswith("epoch 50 ") and not sys.modules["__main__"].stop_requests:
        time.sleep(0.05)
if "64" in sys.orig_argv and os.environ.get("ASYNCJOBX_ATTEMPT") == "0":
    builtins.print = hold
"""


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.service("slurm", "sshd", "torch")
def test_the_tutorial(tmp_path, tmp_path_factory, monkeypatch):
    blocks = re.findall(r"^```(?:python|sh|toml)\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    script, on_laptop, config, submit, watch, pull = blocks
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(script)
    sh(on_laptop)
    slow, quick = map(json.loads, sh("asyncjobx results try --json").splitlines())
    assert quick["metrics"]["loss"] < slow["metrics"]["loss"]

    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(HOLD)
    activate = f"source {sys.prefix}/bin/activate; export PYTHONPATH={site}"
    config = config.replace("login", "lab").replace("source ~/venv/bin/activate", activate)
    config += f'ssh_config = "{os.environ["ASYNCJOBX_TEST_SSH_CONFIG"]}"\npoll_interval = 0.3\n'
    Path("asyncjobx.toml").write_text(config)
    (wide,) = [handle for handle in sh(submit).split() if "/full-64-" in handle]
    with subprocess.Popen(["asyncjobx", "log", "-f", wide], stdout=subprocess.PIPE) as log:
        assert any(b"epoch 50 " in line for line in log.stdout)
        log.terminate()
    job = json.loads(sh(f"asyncjobx status --json {wide}"))["native_id"]
    sh(f"sbatch -p main -w $(squeue -h -j {job} -o %N) -c 32 -o /dev/null --wrap=true")
    assert "resumed after epoch 50\n" in sh(watch)

    folder = Path(sh(pull).splitlines()[-1])
    assert folder.name == wide.rpartition("/")[2]
    assert [path.name for path in folder.iterdir()] == ["best.pt"]
    best = json.loads(sh(f"asyncjobx results --json {wide}"))
    assert (best["state"], best["metrics"]["loss"] < 0.05) == ("SUCCEEDED", True)
