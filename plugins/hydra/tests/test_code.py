"""An edit during a multirun reaches none of its trials."""

import pytest

# The first trial stands in for the user, and edits files in the launcher's folder.
TRAIN = """
import pathlib

import hydra

HERE = pathlib.Path(__file__).absolute().parent


class Scale:
    value = "script"


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    seen = [hydra.utils.instantiate(cfg.models[0]), hydra.utils.get_method(cfg.loss)()]
    seen.append(hydra.utils.instantiate(cfg.scale).value)
    with open(f"{cfg.shared}/starts", "a") as starts:
        print("-".join(seen), file=starts)
    for name in ("models/sizes.py", "losses.py"):
        (HERE / name).write_text((HERE / name).read_text().replace("first", "edited"))


main()
"""
CONFIG = """
x: 0
kind: net
models: [{_target_: "models.${kind}.make"}]
loss: losses.mean
scale: {_target_: __main__.Scale}
no_code: [data.txt, a.in.b, "${not_set}", {_target_: "${not_set}"}]
"""


@pytest.mark.parametrize(
    "overrides",
    [
        ["hydra.launcher.limit=1"],
        ["hydra.sweeper.max_batch_size=1"],
        ["hydra.sweeper.max_batch_size=1", "hydra.launcher.workspace=."],
    ],
)
def test_every_trial_has_the_code_that_the_config_named(project, overrides):
    (project.folder / "models").mkdir()
    (project.folder / "models/net.py").write_text("from .sizes import S\ndef make(): return S\n")
    (project.folder / "models/sizes.py").write_text("S = 'first'\n")
    (project.folder / "losses.py").write_text("def mean(): return 'first'\n")
    (project.folder / "train.py").write_text(TRAIN)
    (project.folder / "conf/config.yaml").write_text(f"shared: {project.shared}{CONFIG}")
    project.run("x=0,1", *overrides)
    assert project.starts() == ["first-first-script"] * 2
    assert "edited" in (project.folder / "losses.py").read_text()
