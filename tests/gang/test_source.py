import re
import shlex
import subprocess

import pytest

from asyncjobx.gang.source import Sources, files_of, scripts_of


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


def test_a_configuration_file_that_a_script_reads_is_code(tmp_path):
    script = "config = load(open('conf/a.yaml'))\nopen('used.yaml', 'w')\n"
    write(tmp_path, {"t.py": script, "conf/a.yaml": "lr: 1"})
    first = Sources().read(str(tmp_path), ["t.py"])
    write(tmp_path, {"used.yaml": "lr: 1"})
    assert Sources().read(str(tmp_path), ["t.py"]) == first
    write(tmp_path, {"conf/a.yaml": "lr: 2"})
    assert Sources().read(str(tmp_path), ["t.py"]) != first


@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("t.py t.ipynb log_reg/config.json Config", "t.ipynb log_reg/config.json Config"),
        ("t.py --config=a.yaml --log-config b.yaml cfg=c.yaml", "a.yaml b.yaml c.yaml"),
        ("t.py 'my cfg.yaml' --input results.json", "'my cfg.yaml' results.json"),
        ("t.py --out a.json --log_file=b.txt -o c.csv train.save_path=d.json results.json", ""),
        ("-c 'python t.py a.yaml <b.txt 2>c.txt | tee d.txt'", "a.yaml b.txt"),
    ],
)
def test_a_named_file_is_code_unless_the_job_writes_it(tmp_path, command, read):
    def digest():
        return Sources().read(str(tmp_path), files_of(["python", *shlex.split(command)]))["digest"]

    names = {*re.findall(r"[\w/]+\.\w+", command), "Config", "my cfg.yaml"}
    names -= {"t.py", "cfg.yaml", "train.save_path"}
    write(tmp_path, dict.fromkeys(names, ""))
    counted = set()
    for name in names:
        before = digest()
        write(tmp_path, {name: "edited"})
        counted |= {name} if digest() != before else set()
    assert counted == set(shlex.split(read))


def test_states_of_a_checkout_are_told_apart_and_git_is_asked_once(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        subprocess.run(["git", "-C", tmp_path, *who, *words], check=True, capture_output=True)

    def state(**files):
        write(tmp_path, {re.sub(r"_(?=[a-z]+$)", ".", name): text for name, text in files.items()})
        found = sources.read(str(tmp_path / "sub"), ["new.py"])
        return found["dirty"], found["digest"]

    write(tmp_path, {"lr.yaml": "1", "metrics.json": "", "loss.csv": "", "sub/é a.py": ""})
    inputs = ["log_reg/config.json", "output_config.json", "prompts/system.md"]
    write(tmp_path, dict.fromkeys(inputs, ""))
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    sources = Sources()
    clean = state()
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert state(out_yaml="1") == clean
        assert state(metrics_json="{}", loss_csv="1") == (True, clean[1])
        assert state(metrics_json="", loss_csv="") == clean
        for name in inputs:
            assert state(**{name: "1"})[1] != clean[1] == state(**{name: ""})[1]
        two, three = state(lr_yaml="2"), state(lr_yaml="3")
    assert (clean[0], two[0], three[0]) == (False, True, True)
    assert len({clean[1], two[1], three[1]}) == 3
    git("add", "lr.yaml")
    assert state() == three
    git("commit", "-m", "second")
    assert state() == (False, three[1])
    assert state(**{"sub/new_py": ""})[0] is True
