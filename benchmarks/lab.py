"""Runs a measurement in a lab, beside real services. See docs/testing.md."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

_HERE = Path(__file__).resolve().parent
_WITH = _HERE.parent / "services/with"


def figures(report, services, script, *arguments):
    """The script's figures; None, after a row that says why, where its services cannot run."""
    command = [_WITH, "--available", *services, "--", "sh", "-c"]
    if_up = f'[ "$ASYNCJOBX_TEST_SERVICES" = "{" ".join(services)}" ] || exit 77; exec "$@"'
    done = subprocess.run(
        [*command, if_up, "-", sys.executable, _HERE / script, *arguments],
        capture_output=True,
        text=True,
    )
    if done.returncode == 77:
        needs = f"root, network namespaces and `services/install {' '.join(services)}`"
        report.leave_out(services[0], f"not run: needs {needs}")
        return None
    if done.returncode:
        raise harness.MeasurementError(f"{script}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main(measure, services, *arguments):
    """The script's side of `figures`. `measure` is async, and starts in an empty folder."""
    if not set(services) <= set(os.environ.get("ASYNCJOBX_TEST_SERVICES", "").split()):
        sys.exit(f"run this under `services/with {' '.join(services)} --`")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.chdir(scratch)
        print(json.dumps(asyncio.run(measure(*arguments))))


def ssh():
    """The system's client, without the host."""
    return ["ssh", "-F", os.environ["ASYNCJOBX_TEST_SSH_CONFIG"]]


def runner(*, over_ssh=True):
    """A Runner for `slurm` and `ssh`, whose home and job folders are in the current folder."""
    from asyncjobx import Runner

    options = {"job_dir": os.path.abspath("jobs")}
    if over_ssh:
        options |= {"host": "lab", "ssh_config": os.environ["ASYNCJOBX_TEST_SSH_CONFIG"]}
    return Runner({"schedulers": {"slurm": options, "ssh": options}}, Path("home").resolve())
