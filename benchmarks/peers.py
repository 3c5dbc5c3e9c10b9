"""Installs the other launchers into an environment of their own."""

import functools
import subprocess
import sys
import venv
from pathlib import Path

DISTRIBUTIONS = {
    "torchx": "torchx-nightly",
    "psij": "psij-python",
    "submitit": "submitit",
    "executorlib": "executorlib",
    "hyperqueue": "hyperqueue",
}
TITLES = {
    "torchx": "TorchX",
    "psij": "PSI/J",
    "submitit": "submitit",
    "executorlib": "executorlib",
    "hyperqueue": "HyperQueue",
}
PINS = Path(__file__).with_name("peers.txt")
FOLDER = Path(__file__).resolve().parent.parent / ".venv-peers"
PYTHON = FOLDER / "bin/python"


@functools.cache
def install(peer):
    """None once the peer is there, else why it is not. None of them needs PyTorch."""
    stamp = FOLDER / f"installed-{peer}"
    if stamp.exists() and stamp.read_text() == PINS.read_text():
        return None
    print(f"Installing {DISTRIBUTIONS[peer]} into {FOLDER.name} ...", file=sys.stderr)
    if not (FOLDER / "bin/pip").exists():
        venv.create(FOLDER, with_pip=True, symlinks=True)
    command = [PYTHON, "-m", "pip", "install", "--quiet", "-c", PINS, DISTRIBUTIONS[peer]]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        return f"pip could not install {DISTRIBUTIONS[peer]}"
    stamp.write_text(PINS.read_text())
    return None


# What follows runs in the peers' environment.


def torchx_runner():
    from torchx.runner import get_runner

    return get_runner(cache_size=10_000)  # by default its local scheduler holds 100 apps


def torchx_submit(runner, command):
    from torchx.specs import AppDef, Role

    role = Role("main", image="", entrypoint=command[0], args=command[1:])
    return runner.run(AppDef("job", [role]), "local_cwd", {"log_dir": "logs"})


def psij_executor():
    import psij

    return psij.JobExecutor.get_instance("local")


def psij_submit(executor, command):
    import psij

    job = psij.Job(psij.JobSpec(executable=command[0], arguments=command[1:]))
    executor.submit(job)
    return job


def submitit_executor():
    import submitit

    return submitit.LocalExecutor("logs")


def submitit_submit(executor, command):
    return executor.submit(subprocess.check_call, command)


def executorlib_executor(workers):
    import executorlib

    return executorlib.SingleNodeExecutor(max_workers=workers)  # a new process for each call
