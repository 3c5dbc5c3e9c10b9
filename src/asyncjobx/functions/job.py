"""What a function's job runs. It travels with the call, and imports as little as it can.

The syntax is that of Python 3.6, so that an old interpreter can still report the mismatch.

The file `call` has a line with the submitter's interpreter, a line with its version, and three
pickles: where its modules are, the definitions that travel by value, and the call. The last two
share a memo. Each replica has one outcome file, which starts with the line `KIND ATTEMPT VERSION`.
A `value` goes on with a pickle, an `error` with a line of JSON and maybe a pickle, and a `problem`
with a line of text. Each attempt first resets the file to `begun`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import IO, Any

PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
PROTOCOL = 5
MODULE = "_asyncjobx_job"
"""This module's name in the job."""
MODULES = "function-modules"
"""The file beside the call that has the user's modules, if it uses any. See `submitted`."""

# Read now, as the function may change its environment.
_ATTEMPT = os.environ.get("ASYNCJOBX_ATTEMPT", "0")
_IS_FIRST_REPLICA = os.environ.get("ASYNCJOBX_REPLICA_ID") == "0"
_class_keys: "dict[int, str]" = {}


def main() -> None:
    call, outcome = sys.argv[1:]
    del sys.argv[1:]
    if "" in sys.path:  # a file in the working directory must not hide a module
        sys.path.remove("")
    if "ASYNCJOBX_ODD_VARIABLES" in os.environ:  # those that the shell before us has dropped
        import json

        os.environ.update(json.loads(os.environ.pop("ASYNCJOBX_ODD_VARIABLES")))
    with open(call, "rb") as file:
        file.readline()
        wanted = file.readline().decode().strip()
        if wanted != PYTHON:
            problem = (
                f"the function was pickled by {wanted}, and the job runs {PYTHON} "
                f"({sys.executable}); use the same version, or name one in ASYNCJOBX_PYTHON"
            )
            _write(outcome, "problem", problem)
            sys.exit("error: " + problem)
        sys.exit(_run(file, outcome))


def _run(file: "IO[bytes]", outcome: str) -> int:
    from types import CoroutineType

    pid = os.getpid()
    note = "The job could not load the function or its arguments."
    try:
        function, args, kwargs = _load(file)
        note = ""
        value = function(*args, **kwargs)
        if isinstance(value, CoroutineType):
            import asyncio

            value = asyncio.run(value)
        if os.getpid() == pid and _IS_FIRST_REPLICA:
            note = "The function returned, but its value could not be saved."
            _write(outcome, "value", None, lambda out: _dump(value, out))
    except SystemExit as stop:
        if os.getpid() == pid and not stop.code:
            _write(outcome, "problem", "the function called sys.exit and returned no value")
        raise
    except BaseException as error:
        if os.getpid() != pid:  # the function forked, and this is the child
            raise
        _report(error, note, outcome)
        return 1
    return 0


def _load(file: "IO[bytes]") -> "Any":
    import pickle

    _find_modules(*pickle.load(file))
    _keep_modules_as_submitted(os.path.dirname(file.name))
    unpickler = pickle.Unpickler(file)
    definitions = unpickler.load()
    call = unpickler.load()
    file.close()
    _class_keys.update(
        {id(item): key for key, item in definitions.items() if isinstance(item, type)}
    )
    # The definitions are kept, so that their ids stay theirs. A process that `multiprocessing`
    # spawns runs the module that `__spec__` names as its main module.
    vars(sys.modules["__main__"]).update(
        _of_main(definitions), _definitions=definitions, __spec__=__spec__
    )
    return call


def _of_main(definitions: "dict[str, Any]") -> "dict[str, Any]":
    """Plain pickle, as in `torch.save` or a process pool, looks these up by name."""
    return {
        item.__qualname__: item
        for item in definitions.values()
        if item.__module__ == "__main__" and item.__qualname__.isidentifier()
    }


def _load_in_spawned_process() -> "dict[str, Any]":
    """Without the script's definitions, a pool would replace its failing workers for ever."""
    import pickle

    inputs = os.path.dirname(os.path.dirname(__file__))
    _keep_modules_as_submitted(inputs)
    with open(os.path.join(inputs, "call"), "rb") as file:
        file.readline()
        file.readline()
        pickle.load(file)  # `sys.path` is inherited
        return _of_main(pickle.load(file))


def _find_modules(cwd: str, folders: "dict[str, list[str]]", early: "list[str]") -> None:
    """Put the submitter's own folders on the path, and before them their copies in a workspace.

    `folders` has a few of the names in each. The `early` ones came before the standard library.
    """
    here = os.getcwd()
    copies = [] if here == cwd else [*(_copy_of(*item) for item in folders.items()), here]
    sys.path[1:1] = [path for path in dict.fromkeys(copies + early) if path]
    sys.path += [folder for folder in folders if folder not in sys.path]


def _copy_of(folder: str, names: "list[str]") -> str:
    """The place that has most of the names, if any. The workspace may begin above the folder."""
    parts, best, most = folder.split("/"), "", 0
    for start in range(len(parts), 0, -1):
        if os.path.isdir(os.path.join(".", *parts[start:])):
            place = os.path.join(os.getcwd(), *parts[start:])
            count = sum(os.path.exists(os.path.join(place, name)) for name in names)
            if count > most:
                best, most = place, count
    return best


def _keep_modules_as_submitted(inputs: str) -> None:
    path = os.path.join(inputs, MODULES)
    if os.path.exists(path):
        with open(path, "rb") as file:
            sys.meta_path.insert(0, _SubmittedModules(file.readline(), file.read()))


class _SubmittedModules:
    """Imports a module that was edited after the submit from its text at that time, or fails."""

    def __init__(self, listing: bytes, texts: bytes) -> None:
        import hashlib
        import json
        import marshal
        import zlib

        self._hash = hashlib.sha256
        self._files = json.loads(listing)
        self._texts = marshal.loads(zlib.decompress(texts)) if texts else {}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._files:
            return None
        file, digest = self._files[name]
        if self._is_unchanged(file, digest):
            _remove_stale_bytecode(file)
            return None
        if name in self._texts and os.path.isdir(os.path.dirname(file)):
            from importlib.util import spec_from_file_location

            loader = _loader(name, file, self._texts[name])
            return spec_from_file_location(name, file, loader=loader)
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.origin and os.path.abspath(spec.origin) == file:  # and not a copy of it
            # Not an ImportError, which `try: import` would take for a missing optional module.
            raise RuntimeError(
                f"{file} has changed since the function was submitted; submit it again, or with "
                "a workspace that holds this file"
            )
        return spec

    def _is_unchanged(self, path: str, digest: str) -> bool:
        try:
            with open(path, "rb") as file:
                return self._hash(file.read()).hexdigest() == digest
        except OSError:
            return False


def _remove_stale_bytecode(file: str) -> None:
    """Python would miss an edit that keeps the file's size, and the second of its mtime."""
    import contextlib
    from importlib.util import cache_from_source

    with contextlib.suppress(OSError):
        cached = cache_from_source(file)
        if 0 <= os.path.getmtime(file) - os.path.getmtime(cached) < 1:
            os.unlink(cached)


def _loader(name: str, file: str, text: bytes) -> "Any":
    import linecache
    from importlib.machinery import SourceFileLoader
    from importlib.util import decode_source

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> "Any":  # the cached bytecode is the edited file's
            return self.source_to_code(text, file)

    # Tracebacks and JIT compilers read the source there. Without a time, it is never read anew.
    lines = [line + "\n" for line in decode_source(text).split("\n")]
    linecache.cache[file] = len(text), None, lines, file
    return Loader(name, file)


def _report(error: BaseException, note: str, outcome: str) -> None:
    import json
    import time
    import traceback

    if note and isinstance(error, ModuleNotFoundError):
        note += " Give it a workspace that holds the module, or install that for " + sys.executable
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    report = {
        "time": time.time(),
        "summary": traceback.format_exception_only(type(error), error),
        "traceback": text,
        "note": note,
    }
    try:
        pickled = _pickled_error(error)
        _write(outcome, "error", json.dumps(report), lambda out: out.write(pickled))
    finally:
        print(note + "\n" + text if note else text, end="", file=sys.__stderr__)


def _pickled_error(error: BaseException) -> bytes:
    """Empty if it cannot be rebuilt. Pickle calls its class with `args`, which often goes wrong."""
    import io
    import pickle

    class WithoutInit:
        def __reduce__(self) -> "Any":
            return new_error, (type(error), error.args), vars(error)

    for form in (error, WithoutInit()):
        try:
            out = io.BytesIO()
            _dump(form, out)
            if str(pickle.loads(out.getvalue())) == str(error):
                return out.getvalue()
        except Exception:
            continue
    return b""


def new_error(kind: "type[BaseException]", args: "tuple[Any, ...]") -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def known_class(key: str, pickled: bytes) -> "Any":
    """A class that came with the call. A reader that has the original uses that instead."""
    import pickle

    return pickle.loads(pickled)


def _dump(value: object, out: "IO[bytes]") -> None:
    if value is None or type(value) in (bool, int, float, str, bytes):
        import pickle

        return pickle.dump(value, out, PROTOCOL)
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> "Any":
            if id(item) in _class_keys:
                return known_class, (_class_keys[id(item)], cloudpickle.dumps(item))
            return super().reducer_override(item)

    Pickler(out, PROTOCOL).dump(value)


def _write(
    outcome: str, kind: str, line: "str | None", rest: "Callable[[IO[bytes]], object] | None" = None
) -> None:
    draft = f"{outcome}.{os.urandom(4).hex()}-draft"
    try:
        with open(draft, "wb") as out:
            out.write(f"{kind} {_ATTEMPT} {PYTHON}\n".encode())
            if line is not None:
                out.write(line.encode(errors="replace") + b"\n")
            if rest:
                rest(out)
        # On a node that was given up for lost, an attempt may outlive the start of the next.
        with open(outcome, "rb") as current:
            words = current.readline(100).split()
        if words[1:2] == [_ATTEMPT.encode()]:
            os.replace(draft, outcome)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


if __name__ == "__mp_main__":
    globals().update(_load_in_spawned_process())
