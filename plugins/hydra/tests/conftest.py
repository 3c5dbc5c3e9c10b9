import os
import subprocess
import sys
import time

import pytest
from hydra.extra.pytest_plugin import hydra_restore_singletons, hydra_sweep_runner  # noqa: F401

TRAIN = """
import logging, os, pathlib, signal, time

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import helper

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background test run ignores it
OmegaConf.register_new_resolver("twice", helper.twice)
STARTED = time.time()  # makes the pickled call differ between launchers


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    with open(f"{cfg.shared}/starts", "a") as starts:
        starts.write(f"{cfg.x}\\n")
    logging.getLogger("train").info("twice %s since %s", cfg.twice, STARTED)
    folder = pathlib.Path(HydraConfig.get().runtime.output_dir)
    (folder / "seen").write_text(f"{os.getcwd()}\\n{cfg.when}\\n{os.environ.get('TOKEN')}")
    (folder / "data").write_text(open(hydra.utils.to_absolute_path("data.txt")).read())
    open(hydra.utils.to_absolute_path("beside-the-code"), "w").close()
    while os.path.exists(f"{cfg.shared}/hold-{cfg.x}"):
        time.sleep(0.02)
    if cfg.x == "raises":
        raise ValueError("diverged")
    if cfg.x == "dies":
        os.kill(os.getpid(), 9)
    return cfg.twice


if __name__ == "__main__":
    main()
"""


class Project:
    """A Hydra app whose trials note their starts, and wait while they are held."""

    def __init__(self, root):
        self.folder, self.shared = root / "project", root / "shared"
        (self.folder / "conf").mkdir(parents=True)
        self.shared.mkdir()
        (self.shared / "starts").touch()
        (self.folder / "train.py").write_text(TRAIN)
        (self.folder / "helper.py").write_text("def twice(x):\n    return x * 2\n")
        (self.folder / "data.txt").write_text("rows")
        (self.folder / "conf/config.yaml").write_text(
            f"x: 0\nshared: {self.shared}\ntwice: ${{twice:${{x}}}}\nwhen: ${{now:%H-%M-%S}}\n"
        )
        self.launchers = []

    def start(self, *overrides, prefix=()):
        command = [*prefix, sys.executable, "train.py", "-m", "hydra/launcher=asyncjobx"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.launchers.append(subprocess.Popen([*command, *overrides], cwd=self.folder, **pipes))
        return self.launchers[-1]

    def run(self, *overrides, code=0, prefix=()):
        return self.finish(self.start(*overrides, prefix=prefix), code)

    def finish(self, launcher, code=0):
        out, err = launcher.communicate()
        assert (launcher.returncode, out) == (code, ""), err
        return err

    def starts(self):
        return sorted((self.shared / "starts").read_text().split())

    def wait_for_starts(self, *values):
        while not set(values) <= set(self.starts()):
            assert self.launchers[-1].poll() is None, self.launchers[-1].stderr.read()
            time.sleep(0.02)

    def hold(self, value):
        (self.shared / f"hold-{value}").touch()

    def release(self):
        for path in self.shared.glob("hold-*"):
            path.unlink()

    def sweep_dirs(self):
        return sorted(path for path in self.folder.glob("multirun/*/*") if not path.is_symlink())


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.release()
    for launcher in project.launchers:
        launcher.kill()
        launcher.communicate()


@pytest.fixture
def over_ssh(tmp_path):
    cfg = {
        "host": "lab",
        "ssh_config": os.environ["ASYNCJOBX_TEST_SSH_CONFIG"],
        "job_dir": tmp_path / "jobs",
    }
    return [f"+hydra.launcher.cfg.{name}={value}" for name, value in cfg.items()]
