import subprocess

import pytest

from asyncjobx.gang.source import Sources, scripts_of


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-u", "app/train.py"],
        ["python", "-m", "app.train"],
        ["bash", "-c", "X=1 torchrun ${img_root}/app/train.py; echo done"],
        ["./go"],
    ],
)
def test_without_git_the_code_is_what_the_command_reaches(tmp_path, command):
    files = {
        "go": "#!/bin/sh\nexec python app/train.py\n",
        "app/train.py": "\ufeffimport os, net.layers as layers\r\n",
        "net/layers.py": "def f():\n    from . import (\n        a,\n        b,\n    )\n",
        "net/b.py": "x = 1",
    }
    write(tmp_path, files)
    sources = Sources()
    first = sources.read(str(tmp_path), scripts_of(command))
    write(tmp_path, {"out.json": "{}", "plot.py": "", "runs/1/train.py": ""})
    assert sources.read(str(tmp_path), scripts_of(command)) == first
    write(tmp_path, {"net/b.py": "x = 2"})
    assert sources.read(str(tmp_path), scripts_of(command))["digest"] != first["digest"]
    assert (first["commit"], first["dirty"]) == (None, None)


def test_states_of_a_checkout_are_told_apart_and_git_is_asked_once(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        subprocess.run(["git", "-C", tmp_path, *who, *words], check=True, capture_output=True)

    def state(**files):
        write(tmp_path, {name.replace("_", "."): text for name, text in files.items()})
        found = sources.read(str(tmp_path / "sub"), ["new.py"])
        return found["dirty"], found["digest"]

    write(tmp_path, {"lr.yaml": "1", "metrics.json": "", "loss.csv": "", "sub/é a.py": ""})
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    sources = Sources()
    clean = state()
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert state(metrics_json="{}", loss_csv="1", out_yaml="1") == clean
        two, three = state(lr_yaml="2"), state(lr_yaml="3")
    assert (clean[0], two[0], three[0]) == (False, True, True)
    assert len({clean[1], two[1], three[1]}) == 3
    git("add", "lr.yaml")
    assert state() == three
    git("commit", "-m", "second")
    assert state() == (False, three[1])
    assert state(**{"sub/new_py": ""})[0] is True
