"""Runs as small files in a folder or a bucket, laid out as TorchX's tracker does it.

    RUN/run.json                    the format's version and the run's id; TorchX writes none
    RUN/metadata/TIME               {"metadata": {...}}; TIME-runs if it lists the handle's runs
    RUN/artifacts/TIME              {"name": ..., "path": ..., "metadata": ...}
    RUN/sources/RUN[.HASH]          a line with the artifact's name, which may be empty

RUN is the id in base 32. For an id too long for a file name it is `~` and a hash; a source then
holds JSON. No file is ever changed, so writers need no lock.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from asyncjobx.model.errors import ConfigError
from asyncjobx.plugins import Tracker, TrackerArtifact, TrackerContext, TrackerSource, option

_FORMAT = 1
_INDEX = "-runs"
_SECRET = re.compile(r"^key$|secret|password|token|credential|_key(_id)?$|auth$|cookie", re.I)
_LOCAL = re.compile(r"(?:file|local):(?://)?")


@dataclass(frozen=True)
class FsspecOptions:
    root: str | None = option(None, help="A folder or an fsspec URL. By default one in the home.")
    storage_options: dict[str, Any] = option(
        {}, help="Arguments of the file system. Keys and tokens among them do not reach jobs."
    )
    config: str | None = option(None, help="TorchX's file of `protocol=` and `root_path=` lines.")


class FsspecTracker(Tracker[FsspecOptions]):
    Options = FsspecOptions

    def __init__(self, context: TrackerContext[FsspecOptions]) -> None:
        import fsspec

        super().__init__(context)
        root, arguments = context.options.root, context.options.storage_options
        if not root and context.options.config:
            root, arguments = _read_torchx_config(context.options.config)
        if not (root or context.directory):
            raise ConfigError("tracker fsspec needs a root, as there is no home")
        # Others write here too, so a cached listing would be stale.
        arguments = {"use_listings_cache": False, **arguments}
        self._fs, self._root = fsspec.url_to_fs(root or str(context.directory), **arguments)
        self._is_local = "file" in self._fs.protocol
        self._last_run: str | None = None
        self._last_time = 0

    @classmethod
    def options_for_jobs(cls, values: dict[str, Any], directory: Path | None) -> dict[str, Any]:
        values = _without_secrets(values)
        if directory and not values.keys() & {"root", "config"}:
            values["root"] = str(directory)
        for key in values.keys() & {"root", "config"}:
            values[key] = _absolute(values[key])
        if "root" not in values and os.path.isfile(values.get("config", "")):
            with contextlib.suppress(ConfigError, OSError, ValueError):  # reported on first use
                root, _ = _read_torchx_config(values["config"])
                if _LOCAL.match(root) and not os.path.isabs(_LOCAL.sub("", root, count=1)):
                    values["root"] = _absolute(root)
        return values

    def add_metadata(self, run_id: str, metadata: Mapping[str, Any]) -> None:
        suffix = _INDEX if any(key.startswith("asyncjobx._") for key in metadata) else ""
        self._write(run_id, f"metadata/{self._stamp()}{suffix}", json.dumps({"metadata": metadata}))

    def metadata(self, run_id: str) -> Mapping[str, Any]:
        return self._merged(run_id, "")

    def _run_index(self, run_id: str) -> Mapping[str, Any]:
        # Every process of a job reads this, and a run can have a file for each training step.
        return self._merged(run_id, _INDEX)

    def _merged(self, run_id: str, suffix: str) -> dict[str, Any]:
        records = self._records(run_id, "metadata", suffix)
        return {key: v for record in records for key, v in record.get("metadata", {}).items()}

    def add_artifact(self, run_id: str, artifact: TrackerArtifact) -> None:
        self._write(run_id, f"artifacts/{self._stamp()}", json.dumps(asdict(artifact)))

    def artifacts(self, run_id: str) -> Mapping[str, TrackerArtifact]:
        return {
            record["name"]: TrackerArtifact(record["name"], record["path"], record.get("metadata"))
            for record in self._records(run_id, "artifacts")
            if record.keys() >= {"name", "path"}
        }

    def add_source(self, run_id: str, source: TrackerSource) -> None:
        name, artifact = _file_name(source.source_run_id), source.artifact_name or ""
        text = json.dumps(asdict(source)) if name.startswith("~") else f"{artifact}\n"
        suffix = f".{_hash(artifact)[:8]}" if artifact else ""
        self._write(run_id, f"sources/{name}{suffix}", text)

    def sources(self, run_id: str) -> list[TrackerSource]:
        found = []
        for name, data in self._files(run_id, "sources"):
            with contextlib.suppress(ValueError, TypeError):
                if name.startswith("~"):
                    found.append(TrackerSource(**json.loads(data)))
                else:
                    artifact = data.decode().removesuffix("\n") or None
                    found.append(TrackerSource(_run_id(name.partition(".")[0]), artifact))
        return list(dict.fromkeys(found))

    def run_ids(self) -> list[str]:
        ids = []
        for name in self._names(self._root):
            with contextlib.suppress(ValueError, KeyError, FileNotFoundError):  # not a run
                ids.append(self._header(name)["run_id"] if name.startswith("~") else _run_id(name))
        return sorted(ids)

    def descendants(self, run_id: str) -> list[str]:
        def has_source(other: str) -> bool:
            names = self._names(f"{self._root}/{_file_name(other)}/sources")
            return _file_name(run_id) in (name.partition(".")[0] for name in names)

        return list(filter(has_source, self.run_ids()))

    def _stamp(self) -> str:
        self._last_time = max(time.time_ns(), self._last_time + 1)
        return f"{self._last_time}-{os.urandom(4).hex()}"

    def _write(self, run_id: str, name: str, text: str) -> None:
        folder = f"{self._root}/{_file_name(run_id)}"
        if run_id != self._last_run and not self._header(_file_name(run_id)):
            self._put(f"{folder}/run.json", json.dumps({"format": _FORMAT, "run_id": run_id}))
        self._last_run = run_id
        self._put(f"{folder}/{name}", text)

    def _put(self, path: str, text: str) -> None:
        folder = path.rpartition("/")[0]
        if self._is_local:  # an object store's writes are whole or absent by themselves
            os.makedirs(folder, exist_ok=True)
            draft = Path(folder, f".{os.urandom(8).hex()}")
            draft.write_bytes(text.encode())
            draft.rename(path)
            return
        if not self._fs.async_impl:  # SFTP and its like have real folders
            self._fs.makedirs(folder, exist_ok=True)
        self._fs.pipe_file(path, text.encode())

    def _header(self, folder: str) -> dict[str, Any]:
        try:
            header = dict(json.loads(self._fs.cat_file(f"{self._root}/{folder}/run.json")))
        except FileNotFoundError:
            return {}
        if header.get("format", 0) > _FORMAT:
            raise ConfigError(f"a newer asyncjobx wrote {self._root}/{folder}; upgrade to read it")
        return header

    def _names(self, folder: str) -> list[str]:
        try:
            paths = self._fs.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def _files(self, run_id: str, kind: str, suffix: str = "") -> Iterator[tuple[str, bytes]]:
        self._header(_file_name(run_id))
        folder = f"{self._root}/{_file_name(run_id)}/{kind}"
        for name in self._names(folder):
            if name.endswith(suffix):
                yield name, self._fs.cat_file(f"{folder}/{name}")

    def _records(self, run_id: str, kind: str, suffix: str = "") -> Iterator[dict[str, Any]]:
        for _, data in self._files(run_id, kind, suffix):
            with contextlib.suppress(ValueError, TypeError):  # TorchX's writes can be torn
                yield dict(json.loads(data))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _file_name(run_id: str) -> str:
    name = base64.b32encode(run_id.encode()).decode()
    return name if 0 < len(name) <= 240 else f"~{_hash(run_id)}"


def _run_id(file_name: str) -> str:
    return base64.b32decode(file_name).decode()


def _absolute(url: str) -> str:
    """In a chain such as `simplecache::runs`, the last part says where the files are."""
    chain, colons, last = url.rpartition("::")
    if local := _LOCAL.match(last):
        last = last[local.end() :]
    elif "://" in last or "[" in chain:  # an IPv6 address has two colons too
        return url
    path = os.path.abspath(os.path.expanduser(last))
    return f"{chain}::file://{path}" if colons else path


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_secrets(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _SECRET.search(key)
    }


def _read_torchx_config(url: str) -> tuple[str, dict[str, Any]]:
    """The root, and the file system's arguments, in which dots nest."""
    import fsspec

    arguments: dict[str, Any] = {}
    with fsspec.open(url, "rt", encoding="utf-8-sig") as lines:
        for line in lines:
            key, equals, value = (part.strip() for part in line.partition("="))
            if equals and not key.startswith("#"):
                *parents, leaf = key.split(".")
                table = arguments
                for parent in parents:
                    table = table.setdefault(parent, {})
                table[leaf] = value
    if not arguments.keys() >= {"protocol", "root_path"}:
        raise ConfigError(f"{url} needs the lines protocol=... and root_path=...")
    protocol, root = arguments.pop("protocol"), arguments.pop("root_path")
    return root if "://" in root else f"{protocol}://{root}", arguments
