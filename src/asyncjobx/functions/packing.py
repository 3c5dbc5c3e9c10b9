"""Turns a call into an ordinary app, whose inputs are the pickled call and code to run it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import marshal
import os
import pickle
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from asyncjobx.functions import job
from asyncjobx.functions.digest import Digest
from asyncjobx.functions.modules import is_importable, own_file, own_folders
from asyncjobx.functions.sources import source_files
from asyncjobx.functions.submitted import pack_modules
from asyncjobx.model.app import AppDef, Input, Role
from asyncjobx.model.errors import InvalidAppError
from asyncjobx.plugins.contracts.outputs import INPUTS_FOLDER

CALL = "call"
sent_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
"""The classes that went by value, so that a result is an instance of the caller's own class."""

_RUNTIME = "runtime.zip"
_FORMAT = "1"
_WHOLE = "whole-"  # begins the digest of a call that names none of the user's own modules
# The shell resets the outcome, so an earlier attempt's never counts even if Python does not start.
_SCRIPT = f"""\
set -- "$ASYNCJOBX_OUTPUT_DIR/{INPUTS_FOLDER}"
set -- "$1" "$1/outcome.$ASYNCJOBX_ROLE.$ASYNCJOBX_REPLICA_ID"
echo "begun $ASYNCJOBX_ATTEMPT" >"$2" || exit
case $ASYNCJOBX_HANDLE in
local[:@]*) IFS= read -r _python <"$1/{CALL}" ;;
*) _python=python3; command -v python3 >/dev/null || _python=python ;;
esac
exec "${{ASYNCJOBX_PYTHON:-$_python}}" -u -c 'import sys; sys.path.insert(0, sys.argv.pop(1))
import {job.MODULE} as job; job.main()' "$1/{_RUNTIME}" "$1/{CALL}" "$2"
"""
_CACHED = type(functools.cache(print))
# By type name, the objects of which the job must use its own. With a copy, every job would get the
# same numbers after `from random import randint`, and `from os import environ` would store secrets.
_PROCESS_STATE = {
    "_Environ": [("os", "environ"), ("os", "environb")],
    "Random": [("random", "_inst")],
    "RandomState": [("numpy.random.mtrand", "_rand")],
    "Generator": [("torch", "default_generator")],
}
_registering = threading.RLock()


def function_app(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AppDef:
    """Make an app, with one role named `main`, that calls `function(*args, **kwargs)`.

    `Runner.result` gives the value. The call is pickled now. The job needs this minor version of
    Python, and the modules that the call uses.

    Raises:
        InvalidAppError: The function or an argument cannot be pickled. The message names it.
    """
    if not callable(function):
        raise InvalidAppError("function", f"expected a callable, not {function!r:.80}")
    try:
        inputs = _pack(function, args, kwargs)
    except Exception as error:
        problem = f"it cannot be pickled: {type(error).__name__}: {error}"
        raise InvalidAppError(_at_fault(function, args, kwargs), problem) from error
    role = Role("main", entrypoint="sh", args=["-c", _SCRIPT, "function"])
    inputs[_RUNTIME] = Input(_FORMAT, _runtime())
    return AppDef(_name(function), [role], inputs=inputs)


def holds_its_code(app: AppDef, role: Role) -> bool:
    """Whether the role runs a function, and all of the user's code for that is in the pickle."""
    call = app.inputs.get(CALL)
    return bool(call and call.digest.startswith(_WHOLE) and role.args[2:] == ["function"])


def _pack(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Input]:
    out = io.BytesIO()
    out.write(os.fsencode(f"{sys.executable}\n{job.PYTHON}\n"))
    pickle.dump((os.getcwd(), *own_folders()), out, job.PROTOCOL)
    pickler = _Pickler(out, job.PROTOCOL)
    with _by_value() as register:

        def reduce(item: Any) -> Any:
            register(item)
            return _reduce(pickler, item)

        walk = Digest(reduce)
        pickled = walk.of((function, args, sorted(kwargs.items())))
        files = source_files(walk.modules)
        sources = {name: file.digest for name, file in files.items()}
        digest = Digest(reduce).of((pickled, sources))[:32]
        definitions = {f"{digest}-{n}": item for n, item in enumerate(walk.definitions)}
        prefix = "" if sources else _WHOLE
        del walk  # it holds on to what it has seen, copies of large arguments too
        pickler.dump(definitions)
        pickler.dump((function, args, kwargs))
    sent_classes.update({key: item for key, item in definitions.items() if isinstance(item, type)})
    inputs = {CALL: Input(prefix + digest, out.getvalue())}
    if readable := [(name, file) for name, file in files.items() if file.digest]:
        inputs[job.MODULES] = Input(_FORMAT, pack_modules(*readable))  # the call's digest covers it
    return inputs


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        for module, name in _PROCESS_STATE.get(type(item).__name__, ()):
            if getattr(sys.modules.get(module), name, None) is item:
                return getattr, (sys.modules[module], name)
        if type(item) is _CACHED and item.__module__ == "__main__":  # else it goes by name
            return functools.lru_cache(**item.cache_parameters()), (item.__wrapped__,)
        if type(item) is not CodeType:
            return super().reducer_override(item)
        # Some versions of cloudpickle drop the file name, which the job's tracebacks need.
        make, args = self.dispatch_table[CodeType](item)
        is_name = [type(arg) is str and arg == "<dynamic-code>" for arg in args]
        return make, tuple(item.co_filename if y else a for a, y in zip(args, is_name, strict=True))


def _reduce(pickler: Any, item: Any) -> Any:
    """What the pickler would make of the object, or None if it would store its name."""
    if (reduced := pickler.reducer_override(item)) is not NotImplemented:
        return reduced
    if isinstance(item, type | FunctionType):
        return None
    reducer = pickler.dispatch_table.get(type(item))
    return reducer(item) if reducer else item.__reduce_ex__(job.PROTOCOL)


@contextlib.contextmanager
def _by_value() -> Iterator[Callable[[Any], None]]:
    """Gives a function that has an object's module pickled by value, if no job could import it."""

    def register(item: Any) -> None:
        module = sys.modules.get(item.__module__) if isinstance(item, type | FunctionType) else item
        if (
            isinstance(module, ModuleType)
            and module.__name__ != "__main__"
            and sys.modules.get(module.__name__) is module
            and own_file(module)
            and not is_importable(module)
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)

    with _registering, contextlib.ExitStack() as undo:
        yield register


def _at_fault(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    parts = {f"args[{index}]": value for index, value in enumerate(args)}
    for name, value in (parts | {f"kwargs.{key}": value for key, value in kwargs.items()}).items():
        try:
            _pack(None, (value,), {})
        except Exception:
            return name
    return "function"


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>") or "function"


@functools.cache
def _runtime() -> bytes:
    """The job's module and the installed cloudpickle, compiled: that saves each job 20 ms."""
    modules = {
        f"{job.MODULE}.pyc": job.__name__,
        "cloudpickle/__init__.pyc": "cloudpickle",
        "cloudpickle/cloudpickle.pyc": "cloudpickle.cloudpickle",
        "cloudpickle/cloudpickle_fast.pyc": "cloudpickle.cloudpickle_fast",
    }
    # The flag says that the bytecode is not to be compared with its source.
    head = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for path, name in modules.items():
            if spec := importlib.util.find_spec(name):
                loader: Any = spec.loader
                archive.writestr(path, head + marshal.dumps(loader.get_code(name)))
                if name == job.__name__:  # for another version of Python, to report the mismatch
                    archive.writestr(path.removesuffix("c"), loader.get_source(name))
    return out.getvalue()
