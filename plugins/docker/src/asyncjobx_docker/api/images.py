"""Pulls, builds and pushes. The daemon reports their failures inside a successful reply."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from asyncjobx import BackendRefusedError, ConfigError
from asyncjobx.plugins import Progress, text_at
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.credentials import auth_header, build_header
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import reading

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?"
REPOSITORY = re.compile(rf"(?:{_HOST}/)?{_PART}(?:/{_PART})*")
REFERENCE = re.compile(rf"{REPOSITORY.pattern}(?::\w[\w.-]*)?(?:@\w+:[0-9a-f]+)?", re.ASCII)
_STEP = re.compile(r"step (\d{1,9})/(\d{1,9})", re.IGNORECASE)
_LINES_KEPT = 40
_TAR = {"Content-Type": "application/x-tar"}


def no_progress(what: str, done: int, total: int | None) -> None:
    pass


class ProgressReader:
    """Turns the messages of one pull, build or push into progress, or into an error."""

    def __init__(self, what: str, progress: Progress) -> None:
        self._what = what
        self._progress = progress
        self._output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._layers: dict[str, tuple[int, int]] = {}
        self._units: tuple[int, int | None] = (0, None)

    def add(self, message: dict[str, Any]) -> None:
        with reading("progress"):
            if error := message.get("error") or text_at(message, "errorDetail", "message"):
                raise BackendRefusedError("\n".join([error.strip(), *self._output]))
            detail = message.get("progressDetail") or {}
            if total := int(detail.get("total") or 0):
                self._layers[message.get("id", "")] = int(detail.get("current") or 0), total
                done, total = map(sum, zip(*self._layers.values(), strict=True))
                self._report(min(done, total), total)
            elif text := message.get("stream") or message.get("status"):
                self._output.extend(line for line in text.splitlines() if line.strip())
                if step := _STEP.match(text):
                    self._report(int(step[1]) - 1, int(step[2]))

    async def post(self, daemon: Daemon, path: str, **params: Any) -> None:
        """Send the request, and follow its messages to the end."""
        self._report(0, None)
        async with contextlib.aclosing(daemon.objects("POST", path, **params)) as messages:
            async for message in messages:
                self.add(message)
        total = self._units[1] or 1
        self._report(total, total)

    def _report(self, done: int, total: int | None) -> None:
        self._units = done, total
        self._progress(self._what, done, total)


async def pull(daemon: Daemon, image: str, policy: str, progress: Progress = no_progress) -> None:
    """Have `image` on the daemon, or raise."""
    present = await daemon.image(image)
    if present and policy != "always":
        return
    if policy == "never":
        raise BackendRefusedError(f"the daemon has no image {image}, and pull is never")
    try:
        await download(daemon, image, progress)
    except (BackendRefusedError, ConfigError) as error:
        if not present:
            raise BackendRefusedError(f"cannot pull {image}: {error}") from error


async def download(daemon: Daemon, image: str, progress: Progress = no_progress) -> None:
    """Get the registry's copy of `image`, or raise."""
    # With no tag, the daemon would pull every one.
    name = image if ":" in image.rpartition("/")[2] else f"{image}:latest"
    reader = ProgressReader(f"pulling {image}", progress)
    await reader.post(daemon, "images/create", headers=await auth_header(image), fromImage=name)


async def build(
    daemon: Daemon,
    image: str,
    context: archive.Tar,
    bases: Iterable[str],
    progress: Progress,
    **params: Any,
) -> None:
    headers = _TAR | await build_header(bases)
    params |= {"t": image, "rm": True, "forcerm": True, "data": context, "headers": headers}
    await ProgressReader(f"building {image}", progress).post(daemon, "build", **params)
    if not await daemon.image(image):
        raise BackendRefusedError("the build ended without making an image")


async def push(daemon: Daemon, image: str, progress: Progress) -> None:
    name, _, tag = image.rpartition(":")
    reader = ProgressReader(f"pushing {image}", progress)
    await reader.post(daemon, f"images/{name}/push", headers=await auth_header(image), tag=tag)


async def import_empty(daemon: Daemon, image: str) -> None:
    async with daemon.importing:
        if not await daemon.image(image):
            params = {"fromSrc": "-", "repo": image, "data": archive.END, "headers": _TAR}
            await ProgressReader("", no_progress).post(daemon, "images/create", **params)
