"""A digest of a call that is the same in every process.

Pickled bytes are not: they depend on the order of sets, on which equal strings are one object, on
file names and on the random ids that cloudpickle gives to classes. So this walks what pickle would
store, and leaves those out. Where in doubt, two calls differ: that is an error for a reused id,
whereas the opposite mistake would give a wrong result.
"""

from __future__ import annotations

import hashlib
import marshal
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from asyncjobx.functions.sources import imported_by

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_NO_SHARING = 2  # the last version of marshal that writes equal objects alike
_LARGE = 1 << 16
_MAX_DEPTH = 100_000
_SORT_DEPTH = 6
_TRACKING_ID = re.compile("[0-9a-f]{32}")
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
_SUBMODULES = "_cloudpickle_submodules"  # such as `a.b`, where a function has only the global `a`
# Caches and positions. A dataclass's docstring has the addresses of its defaults.
_INCIDENTAL = {"__slotnames__", "__firstlineno__", "__doc__", _SUBMODULES}


class Digest:
    """`reduce` gives an object's reduce value, or None if it is pickled by name."""

    def __init__(self, reduce: Callable[[Any], Any], depth: int | None = None) -> None:
        self.definitions: list[Any] = []
        """The classes and functions that travel by value, in an order that the digest fixes."""
        self.modules: set[str] = set()
        """The names that the job may import. Their files are not part of this digest."""
        self._reduce = reduce
        self._depth = depth
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}

    def of(self, root: object) -> str:
        stack = [iter([root])]
        while stack:
            for item in stack[-1]:
                parts = self._visit(item)
                if parts and len(stack) != self._depth:
                    if len(stack) > _MAX_DEPTH:
                        raise RecursionError("it is nested too deeply")
                    stack.append(iter(parts))
                    break
            else:
                stack.pop()
        return self._hash.hexdigest()

    def _visit(self, item: Any) -> Sequence[Any]:
        """Add the object itself, and return the parts that are yet to be added."""
        kind = type(item)
        if kind is pickle.PickleBuffer or (kind is bytes and len(item) > _LARGE):
            return self._add_buffer(pickle.PickleBuffer(item).raw())
        if kind in _ATOMS:
            return self._add(item)
        if kind is tuple:
            return self._add_all("tuple", item)
        if kind is frozenset:
            return self._add_all("frozenset", self._sorted(item))
        if kind is CodeType:
            return self._add_all("code", [getattr(item, field) for field in _CODE_FIELDS])
        if seen := self._seen.get(id(item)):
            return self._add(("seen", seen[0]))
        self._seen[id(item)] = len(self._seen), item  # kept, so that its id is not used again
        if kind is list:
            return self._add_all("list", item)
        if kind is dict:
            return self._add_all("dict", [*item, *item.values()])
        if kind is set:
            return self._add_all("set", self._sorted(item))
        if kind is bytearray:
            return self._add_all("bytearray", [pickle.PickleBuffer(item)])
        if kind.__module__ == "torch.storage":  # its pickle holds its address
            return self._add_all("storage", _storage_parts(item))
        return self._add_all("object", self._parts(item))

    def _parts(self, item: Any) -> list[Any]:
        reduced = self._reduce(item)
        if reduced is None or isinstance(reduced, str):
            module = getattr(item, "__module__", None)
            self.modules.add(module or "")
            return [module, reduced or item.__qualname__]
        padded: list[Any] = [*reduced, None, None, None]
        make, args, state, values, pairs = padded[:5]
        if isinstance(item, FunctionType):
            self.definitions.append(item)
            self.modules.update(imported_by(item.__code__, item.__globals__.get("__package__")))
            self.modules.update(module.__name__ for module in state[1][_SUBMODULES])
            return [item.__code__, item.__closure__, *map(_essential, state)]
        if isinstance(item, type | TypeVar):
            args = [a for a in args if not (isinstance(a, str) and _TRACKING_ID.fullmatch(a))]
            if isinstance(item, type) and state:
                self.definitions.append(item)
                args = [_essential(a) if type(a) is dict else a for a in args]
                state = [*map(_essential, state)]
        elif isinstance(item, ModuleType):
            if len(args) == 1:
                self.modules.add(item.__name__)
                return [item.__name__]
            args = [{name: value for name, value in args[1].items() if name[:2] != "__"}]
        elif isinstance(item, set | frozenset) and args == ([*item],):
            args = self._sorted(item)
        return [make, tuple(args), state, tuple(values or ()), tuple(pairs or ())]

    def _sorted(self, items: Iterable[Any]) -> list[Any]:
        def key(item: Any) -> bytes:
            if type(item) in _ATOMS:
                return marshal.dumps(item, _NO_SHARING)
            return Digest(self._reduce, _SORT_DEPTH).of(item).encode()

        if self._depth:  # while sorting: the members of a graph would lead to each other for ever
            items = [item for item in items if type(item) in _ATOMS]
        return sorted(items, key=key)

    def _add_all(self, tag: str, items: Sequence[Any]) -> Sequence[Any]:
        self._add((tag, len(items)))
        if len(items) > 16 and (_ATOMS - {bytes}).issuperset(map(type, items)):
            for start in range(0, len(items), _LARGE):
                self._add(items[start : start + _LARGE])
            return ()
        return items

    def _add_buffer(self, data: memoryview) -> Sequence[Any]:
        self._add(("buffer", len(data)))
        self._hash.update(data)
        return ()

    def _add(self, plain: Any) -> Sequence[Any]:
        self._hash.update(marshal.dumps(plain, _NO_SHARING))
        return ()


def _essential(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(namespace) if name not in _INCIDENTAL}


def _storage_parts(storage: Any) -> list[Any]:
    import ctypes

    untyped = getattr(storage, "_untyped_storage", storage)
    copy = untyped.cpu()
    data = (ctypes.c_char * copy.nbytes()).from_address(copy.data_ptr())
    return [str(getattr(storage, "dtype", "")), str(untyped.device), hashlib.sha256(data).digest()]
