"""Small results that a job leaves for whoever launched it, such as a trial's score."""

from __future__ import annotations

import abc
import json
import os
import uuid
from typing import Any

Key = int | str


class ResultTracker(abc.ABC):
    """Results by key, also as `tracker[key]`. The keys 1 and "1" are the same."""

    @abc.abstractmethod
    def put(self, key: Key, /, **results: Any) -> None:
        """Replace the key's results."""

    @abc.abstractmethod
    def get(self, key: Key) -> dict[str, Any]:
        """The key's results, or `{}` if it has none."""

    def __getitem__(self, key: Key) -> dict[str, Any]:
        return self.get(key)

    def __setitem__(self, key: Key, results: dict[str, Any]) -> None:
        self.put(key, **results)


class FsspecResultTracker(ResultTracker):
    """One JSON file for each key, under a folder or an fsspec URL, as TorchX keeps them."""

    def __init__(self, tracker_base: str | os.PathLike[str]) -> None:
        import fsspec

        self._fs, self._root = fsspec.url_to_fs(os.fspath(tracker_base))

    def put(self, key: Key, /, **results: Any) -> None:
        """Replace the key's results. A reader sees all of the old ones or all of the new.

        Args:
            key: The file's path below the folder. It may contain `/`.
            **results: Values that JSON can hold, or arrays, tensors and their scalars.

        Raises:
            ValueError: A part of the key is empty, `.` or `..`.
            TypeError: JSON cannot hold a value. The earlier results stay.
            OSError: The file cannot be written.
        """
        path, data = self._path(key), json.dumps(results, default=_listed).encode()
        if "file" not in self._fs.protocol:  # an object store's writes are whole or absent
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(path, data)
            return
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{uuid.uuid4().hex}")
        self._fs.pipe_file(draft, data)
        os.replace(draft, path)

    def get(self, key: Key) -> dict[str, Any]:
        """Return the key's results, or `{}` if it has none.

        Raises:
            ValueError: The key is one that `put` refuses, or its file is not JSON.
            OSError: The file cannot be read.
        """
        try:
            return dict(json.loads(self._fs.cat_file(self._path(key))))
        except FileNotFoundError:
            return {}

    def _path(self, key: Key) -> str:
        if {"", ".", ".."} & set(str(key).split("/")):
            raise ValueError(f"{key!r} cannot be a result's key")
        return f"{self._root.rstrip('/')}/{key}"


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a result of type {type(value).__name__}")
    return value.tolist()  # NumPy, PyTorch
