"""The `docker` workspace builder: an image named by its content, pushed where jobs need that."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import socket
import time
from typing import Any

from asyncjobx import (
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
    InvalidOptionError,
    Role,
    Workspace,
    WorkspaceError,
)
from asyncjobx.plugins import (
    Progress,
    WorkspaceBuilder,
    WorkspaceContext,
    WorkspacePlan,
    digest_files,
    list_workspace,
    retrying,
    text_at,
)
from asyncjobx_docker.api import archive, images
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.endpoint import find_host
from asyncjobx_docker.builder.context import BuildContext
from asyncjobx_docker.builder.dockerignore import DOCKERFILE, DockerIgnoreRules
from asyncjobx_docker.builder.placement import place
from asyncjobx_docker.options import BuilderOptions

_LOCAL_REPOSITORY = "localhost/asyncjobx/workspace"
_BASES_LABEL = "asyncjobx.workspace.bases"
_NAME_LABEL = "asyncjobx.workspace.name"
_PUSH_LASTS = 60  # seconds for which an image is not pushed again, as in a burst of submits
_TURN_OFF = "to run the image as it is, turn the workspace off: --workspace ''"


class DockerBuilder(WorkspaceBuilder[BuilderOptions]):
    Options = BuilderOptions

    def __init__(self, context: WorkspaceContext[BuilderOptions]) -> None:
        super().__init__(context)
        self._daemon = Daemon(find_host(context.options.docker_host))
        self._digests: dict[str, Any] = {}
        self._pushed: dict[str, float] = {}

    async def plan(self, role: Role) -> WorkspacePlan:
        workspace = role.workspace or Workspace({})
        return await asyncio.to_thread(self._plan, workspace, role.image, self._repository())

    async def build(self, plan: WorkspacePlan, progress: Progress) -> None:
        image = str(plan.image)
        progress = images.no_progress if self.context.options.quiet else progress
        step = "build"
        try:
            if await retrying(lambda: self._make(image, plan.ref, progress)):
                self._pushed.pop(image, None)
            step, now = "push", time.monotonic()
            self._pushed = {name: at for name, at in self._pushed.items() if now < at + _PUSH_LASTS}
            if self.context.remote and image not in self._pushed:
                await self._push(image, plan.ref, progress)
                self._pushed[image] = time.monotonic()
        except BackendRefusedError as error:
            raise WorkspaceError(f"cannot {step} {image}: {error}") from error
        except BackendError as error:
            raise BackendUnavailableError(f"cannot {step} {image}: {error}; {_TURN_OFF}") from error

    async def remove(self, plan: WorkspacePlan) -> None:
        """Removes the image from the daemon, which refuses while a container uses it."""
        image = str(plan.image)
        # Jobs of other homes on this daemon may wait for an image with an `image_repo` name. One
        # that was built for a push is only a copy of what the registry has.
        if self.context.remote or image.startswith(f"{_LOCAL_REPOSITORY}/"):
            self._pushed.pop(image, None)
            # A later build takes the name, as when two run at once or the base has changed.
            filters = {"label": [f"{_NAME_LABEL}={image}"], "dangling": ["true"]}
            nameless = await self._daemon.call(lambda api: api.images.list(filters=filters))
            for image_id in (text_at(each, "Id") for each in nameless):
                if await self._is_our_build(image_id):
                    await self._delete(image_id)
            await self._delete(image)

    async def close(self) -> None:
        await self._daemon.close()

    async def _is_our_build(self, image: str) -> bool:
        """A user's commit or build on top of ours inherits the label, but not as its last step."""
        history = await self._daemon.find(lambda api: api.images.history(image))
        last = text_at(history[0], "CreatedBy") if history else ""
        return _NAME_LABEL in last or _BASES_LABEL in last  # Podman sets them in any order

    async def _delete(self, image: str) -> None:
        await self._daemon.find(lambda api: api.images.delete(image))

    def _repository(self) -> str:
        repository = self.context.options.image_repo
        if not repository and self.context.remote:
            raise InvalidOptionError(
                "image_repo",
                "the workspace becomes an image that has to be pushed: set image_repo to a "
                f"repository that the jobs can pull from (-cfg image_repo=HOST/NAME); {_TURN_OFF}",
            )
        if repository and not images.REPOSITORY.fullmatch(repository):
            raise InvalidOptionError(
                "image_repo",
                f"image_repo is [HOST[:PORT]/]NAME, in lower case and with no tag, "
                f"not {repository!r}",
            )
        if repository or self.context.home is None:
            return repository or _LOCAL_REPOSITORY
        # Several homes may share a daemon, and each removes only the images with its own name.
        owner = json.dumps([socket.gethostname(), str(self.context.home)])
        return f"{_LOCAL_REPOSITORY}/{hashlib.sha256(owner.encode()).hexdigest()[:12]}"

    def _plan(self, workspace: Workspace, image: str | None, repository: str) -> WorkspacePlan:
        files = list_workspace(workspace, home=self.context.home, rules=DockerIgnoreRules)
        content, dockerfile = digest_files(files, self._digests), None
        if own := next((file for file in files if file.path == DOCKERFILE), None):
            with own.open() as text:
                dockerfile = text.read().decode("utf-8-sig", "replace")
        elif not image:
            raise WorkspaceError(f"a workspace with no {DOCKERFILE} needs the role's image")
        if image and not images.REFERENCE.fullmatch(image):
            raise WorkspaceError(f"{image!r} is not the name of an image")
        arguments = {"WORKSPACE": str(workspace), **({"IMAGE": image} if image else {})}
        digest = hashlib.sha256(json.dumps([1, image, content]).encode()).hexdigest()[:32]
        return WorkspacePlan(
            digest=digest,
            image=f"{repository}:{digest}",
            files=[file.path for file in files if file.kind != "folder"],
            warnings=files.warnings,
            ref=BuildContext(files, arguments, dockerfile),
            size=sum(file.size for file in files),
            left_out=files.left_out,
        )

    async def _push(self, image: str, source: BuildContext, progress: Progress) -> None:
        try:
            await retrying(lambda: images.push(self._daemon, image, progress))
        except BackendRefusedError:
            # Another home on this daemon may have removed the image since it was built.
            if not await retrying(lambda: self._make(image, source, progress)):
                raise
            await retrying(lambda: images.push(self._daemon, image, progress))

    async def _make(self, image: str, source: BuildContext, progress: Progress) -> bool:
        """Returns whether it had to be built."""
        bases = source.bases()
        ids = [await self._base_id(base, source, progress) for base in bases]
        stamp = ",".join(ids)
        if self.context.remote:
            await self._check_pushed_bases(image, bases, ids)
        built = await self._daemon.image(image)
        # A tag such as `latest` may have moved since, and the old result is then wrong.
        if built and text_at(built, "Config", "Labels", _BASES_LABEL) == stamp:
            return False
        params = {
            "buildargs": source.arguments,
            "labels": {_BASES_LABEL: stamp, _NAME_LABEL: image},
        }
        placement = None
        if source.dockerfile is None:
            placement = await place(self._daemon, bases[0], source.files)
        now = self._daemon.now()
        async with archive.packed(lambda file: file.writelines(source.tar(now, placement))) as tar:
            await images.build(
                self._daemon, image, tar, bases, progress, dockerfile=DOCKERFILE, **params
            )
        return True

    async def _check_pushed_bases(self, image: str, bases: list[str], ids: list[str]) -> None:
        """Refuse to give a pushed name another base, because nodes keep what they have pulled.

        The name cannot include the bases' ids, as it is chosen without asking the daemon.
        """
        if image not in self._pushed:
            try:
                await images.download(self._daemon, image)
            except BackendRefusedError:
                return  # it was never pushed, or the push will report the problem
        stamp = text_at(await self._daemon.image(image), "Config", "Labels", _BASES_LABEL)
        for base, old, new in zip(bases, stamp.split(","), ids, strict=False):
            # A digest cannot move, but daemons of different kinds give it different ids.
            if old and new and old != new and "@" not in base:
                raise WorkspaceError(
                    f"{image} was already pushed with another version of {base}, which nodes may "
                    "go on running; name the base by its digest (NAME@sha256:...) or by a new tag"
                )

    async def _base_id(self, base: str, source: BuildContext, progress: Progress) -> str:
        # For a user's Dockerfile, the build itself gives the better error about its FROM.
        with contextlib.suppress(*([BackendRefusedError] if source.dockerfile else [])):
            await images.pull(self._daemon, base, "missing", progress)
        return text_at(await self._daemon.image(base), "Id")
