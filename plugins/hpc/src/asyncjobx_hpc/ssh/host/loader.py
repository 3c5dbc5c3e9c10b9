"""Installs the agent's code if the host lacks it, and starts it. It runs as `python -c`.

Arguments: the mark that ends what the login printed, the code's folder, its digest, and the home
to use, which is empty for the account's own.
"""

import asyncio
import gc
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

SEND, READY = b"S", b"R"


def digest_of(files: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()[:24]


def _installed(folder: Path) -> dict[str, str]:
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (f"{parent}/{name}" for name in names):
            name = path.removeprefix(f"{folder}/")
            if name.endswith((".py", ".sh")) or name.startswith("bin/"):
                with open(path, "rb") as file:
                    files[name] = file.read().decode(errors="replace")
    return files


def _install(folder: Path) -> None:
    """A file at a time, so that it also mends a copy that is in use, and several may race."""
    size = int(sys.stdin.buffer.readline())
    files = json.loads(zlib.decompress(sys.stdin.buffer.read(size)))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, text in files.items():
        draft = folder / f".{os.urandom(8).hex()}"
        draft.write_text(text)
        draft.chmod(0o700 if name.startswith("bin/") else 0o600)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(folder / name)


def _main(mark: str, code: str, digest: str, home: str) -> None:
    folder = Path(code, digest)
    gc.set_threshold(20_000)  # imports and listings make many objects, and few cycles
    try:
        if digest_of(_installed(folder)) != digest:
            os.write(1, mark.encode() + SEND)
            _install(folder)
        sys.path.insert(0, str(folder))
        from asyncjobx_hpc.ssh.host import agent

        methods = agent.Methods(home)
    except Exception as error:
        sys.exit(f"asyncjobx cannot start there: {type(error).__name__}: {error}")
    os.write(1, mark.encode() + READY)
    asyncio.run(agent.main(methods))


if __name__ == "__main__":
    _main(*sys.argv[1:])
