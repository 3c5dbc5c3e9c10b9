"""The same call has the same digest in every process, and no other call has it."""

import functools
import os
import sys
import threading

import pytest

from asyncjobx import InvalidAppError, function_app

CALL = """
import abc, dataclasses, enum, functools, pathlib, sys, typing
import helper
from asyncjobx import function_app

T = typing.TypeVar("T")
Colour = enum.Enum("Colour", "red green blue")
Point = typing.NamedTuple("Point", [("x", int)])

@dataclasses.dataclass(frozen=True)
class Config(typing.Generic[T], abc.ABC):
    name: str
    act: object = lambda x: x

class Names(set): ...

def train(*args, **kwargs):
    import helper
    return args[0] in {"a", "b", "c", "d"}, Colour, train

word = "".join(["ab", "cd"]) if sys.argv[1] == "0" else "abcd"  # equal, and maybe not the same
cycle = []
cycle.append(cycle)
sets = {Config(n) for n in "vwxyz"}, set(Colour), Names("abcdef"), {("a", frozenset("xyz")), None}
keywords = dict.fromkeys({"a", "b", "c", "d"}, pathlib.Path("p"))
app = function_app(train, word, "abcd", cycle, sets, Point(1), helper.f, **keywords)
print(app.inputs["call"].digest)
"""


def digest(*call, **kwargs):
    return function_app(*call, **kwargs).inputs["call"].digest


def test_it_is_the_same_in_every_process(script, tmp_path):
    def run(seed, helper):
        (tmp_path / seed).mkdir()
        (tmp_path / seed / "helper.py").write_text(helper)
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return script("\n" * int(seed) + CALL, seed, path=f"{seed}/main{seed}.py", env=env)

    first = run("0", "def f(): return 1")
    assert run("1", "def f(): return 1") == first
    assert run("2", "def f(): return 2") != first


def test_every_own_module_that_the_job_may_import_counts(tmp_path, monkeypatch):
    imports = {
        "own_a.py": "import os, own_b as b\ndef f(): from own_pkg.x import y",
        "own_b.py": "try: import own_a; import own_spaces.deep.c\nexcept ImportError: pass",
        "own_spaces/deep/c.py": "",
        "own_pkg/__init__.py": "",
        "own_pkg/x/__init__.py": "from .. import (  # (both)\r\n  one,\r\n  two)",
        "own_pkg/x/y.py": "from \\\n own_registry import make",
        "own_pkg/one.py": "",
        "own_pkg/two.py": "",
        "own_pkg/named.py": "",
        "own_pkg/late.py": "",
        "own_registry/__init__.py": "import importlib\nmake = importlib.import_module",
        "own_registry/models/__init__.py": "",
        "own_registry/models/net.py": "",
    }
    others = ["own_plots.py", "own_pkg/plots.py"]
    for name in [*imports, *others]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(imports.get(name, "") + "\nN = 1")
    monkeypatch.syspath_prepend(tmp_path)
    text = "import own_a, own_pkg.named\ndef f():\n from . import late\n own_a.f(own_pkg.named)"
    exec(text, main := {"__name__": "__main__", "__package__": "own_pkg"})
    try:
        for name in [*imports, *others]:  # some are loaded, and the job reads them all from disk
            before, path = digest(main["f"]), tmp_path / name
            info = path.stat()
            path.write_bytes(path.read_bytes().replace(b"N = 1", b"N = 2"))
            os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
            assert (digest(main["f"]) == before) == (name in others), name
    finally:
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]


def test_other_calls_have_other_digests():
    def closure(value):
        return lambda: value

    def defined(text):
        exec(text, namespace := {"__name__": "__main__"})
        return namespace["f"]

    shared, large = [], bytes(100_000)
    arguments = [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, frozenset({1}), {1: None}, None, 0.0, -0.0),
        *([[1], 2], [[1, 2]], {"a": 1, "b": 2}, {"a": 2, "b": 1}, [shared, shared], [[], []]),
        *([*range(100)], [*range(99), 0], large, large[1:] + b"1", bytearray(large), range(3)),
    ]
    functions = [
        *map(closure, (1, 2, [1])),
        *(functools.partial(max, key=key) for key in (abs, str)),
        *(defined(f"N = {n}\ndef g(): return N\ndef f(): return g()") for n in (1, 2)),
        *(defined(f"def f(x={n}): return x") for n in (1, 2)),
        *(defined(f"def f(*, x={n}): return x") for n in (1, 2)),
        *(defined(f"def f(x): return x {sign} 1") for sign in "+-"),
        *(defined(f"class f:\n  def m(self): return {n}") for n in (1, 2)),
        *(defined(f"class f:\n  n = {n}") for n in (1, 2)),
    ]
    digests = [digest(print, value) for value in arguments] + [*map(digest, functions)]
    digests += [digest(print, a=1), digest(print, b=1), digest(print, ("a", 1))]
    assert len(set(digests)) == len(digests)


@pytest.mark.service("torch")
def test_tensors_and_arrays_count_by_their_content():
    import torch

    def tensors():
        ones = torch.ones(4)
        kinds = ones, ones * 2, ones.view(2, 2), ones.view(torch.int32)
        return [*kinds, *(tensor.numpy() for tensor in kinds)]

    first, second = tensors(), tensors()
    digests = [digest(print, value) for value in first]
    assert digests == [digest(print, value) for value in second]
    assert len(set(digests)) == len(digests)


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    calls = {
        r"args\[1\]": lambda: function_app(print, 1, [lock]),
        "kwargs.file": lambda: function_app(print, file=(n for n in [1])),
        "function": lambda: function_app(lambda: lock),
    }
    for field, call in calls.items():
        with pytest.raises(InvalidAppError, match=f"{field}: it cannot be pickled: TypeError"):
            call()
