"""All that changes an app's containers. Any process may do any of it, or die halfway through."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from asyncjobx import (
    AppExistsError,
    AppState,
    BackendError,
    BackendRefusedError,
    OutputError,
    WorkspaceError,
)
from asyncjobx.plugins import Submission, describe_exit
from asyncjobx_docker.api import images
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps import policy
from asyncjobx_docker.apps.lock import AppLock, app_lock
from asyncjobx_docker.apps.state import (
    REPLICA_LABEL,
    ROLE_LABEL,
    App,
    Container,
    Replica,
    RoleRules,
    Rules,
    Step,
    container_name,
    environment,
    is_waiting,
    was_started,
)
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.options import DockerOptions
from asyncjobx_docker.outputs.run import RunOutputs
from asyncjobx_docker.outputs.volumes import (
    OUTPUT_DIR,
    Volume,
    Volumes,
    output_volume,
    workspace_volume,
)
from asyncjobx_docker.scheduler.request import Body, for_attempt

_AT_ONCE = 8  # containers of one app that are made or started together
_NAME_TAKEN = re.compile("already (in use|used|exists)")
_CLASH_PAUSES = (0.5, 2, 5)  # seconds
_Attempt = tuple[Body, int, Mapping[str, str]]
"""A container to make: its stored body, its attempt and its secrets."""


class Control:
    def __init__(self, daemon: Daemon, store: Store) -> None:
        self._daemon = daemon
        self._store = store
        self._volumes = Volumes(daemon)
        self._deletes = asyncio.Semaphore(_AT_ONCE)

    def outputs(self, app_id: str, uid: str) -> RunOutputs:
        return RunOutputs(self._daemon, self._store, self._volumes, app_id, uid)

    async def pull(self, submission: Submission[DockerOptions], request: dict[str, Any]) -> None:
        built = {role.image for role in submission.app.roles if role.workspace is not None}
        how = submission.options.pull
        await all_of(
            images.pull(self._daemon, name, "missing" if name in built and how != "never" else how)
            for name in {body["Image"] for body in request["containers"]}
        )

    async def create(
        self, submission: Submission[DockerOptions], request: dict[str, Any], held: AppLock
    ) -> None:
        """Make all containers, or none. Nothing starts, and the app does not exist yet."""
        # The daemon may still be at work on a dead submit's request, unseen by any list.
        for pause in () if submission.id_is_new else _CLASH_PAUSES:
            try:
                return await self._create_anew(submission, request, held)
            except BackendRefusedError as error:
                if not _NAME_TAKEN.search(str(error)):
                    raise
            await asyncio.sleep(pause)
        await self._create_anew(submission, request, held)

    async def _create_anew(
        self, submission: Submission[DockerOptions], request: dict[str, Any], held: AppLock
    ) -> None:
        if not submission.id_is_new:
            await self._clear(submission.app_id, held)  # what a dead submit or delete has left
        bodies, secrets = request["containers"], submission.secret_values
        async with self._undone_if_refused(submission):
            if request["network"]:
                await self._daemon.call("POST", "networks/create", request["network"])
            roles: dict[str, list[_Attempt]] = {}
            for body in bodies:
                role = body["Labels"][ROLE_LABEL]
                roles.setdefault(role, []).append((body, 0, secrets.get(role, {})))
            for first, *others in roles.values():
                # The first makes the role's volumes, and Podman fails two that do so at once.
                await self._create_all([first], held)
                await self._create_all(others, held)
            await held.during(self._fill_volumes(submission, bodies))

    async def _fill_volumes(
        self, submission: Submission[DockerOptions], bodies: list[Body]
    ) -> None:
        def having(volume: Volume) -> str | None:
            """A container that mounts it, unless the caller has edited that out of the request."""
            found = (b for b in bodies if volume.mount in b.get("HostConfig", {}).get("Mounts", ()))
            return next((container_name(body["Hostname"], 0) for body in found), None)

        if container := having(output_volume(submission.app_id, submission.uid)):
            await self._volumes.make_output_folder(container)
        if container := having(workspace_volume(submission.app_id, submission.uid)):
            workspaces = (role.workspace for role in submission.app.roles)
            for workspace in {w.digest: w for w in workspaces if w and w.directory}.values():
                await self._volumes.copy_workspace(container, workspace)

    def rules(self, submission: Submission[DockerOptions], request: dict[str, Any]) -> Rules:
        """The replicas are the request's, which the caller may have edited."""
        app = submission.app
        replicas = [
            Replica(
                body["Labels"][ROLE_LABEL], int(body["Labels"][REPLICA_LABEL]), body["Hostname"]
            )
            for body in request["containers"]
        ]
        roles = {}
        for role in app.roles:
            if count := sum(replica.role == role.name for replica in replicas):
                least = count if role.min_replicas is None else min(role.min_replicas, count)
                roles[role.name] = RoleRules(max(1, least), role.max_retries, role.retry_policy)
        return Rules(
            life=submission.uid,
            fingerprint=submission.fingerprint,
            name=app.name,
            metadata={key: value for key, value in app.metadata.items() if isinstance(value, str)},
            time=self._daemon.now(),
            time_limit=app.time_limit,
            grace_period=submission.options.grace_period,
            roles=roles,
            replicas=replicas,
            output_dir=OUTPUT_DIR,
            has_secrets=bool(submission.secrets),
        )

    async def begin(self, submission: Submission[DockerOptions], request: dict[str, Any]) -> None:
        """From here on the app exists, and whoever finds it will start it."""
        kept = {"definition": submission.definition, "containers": request["containers"]}
        kept["secrets"] = {role: sorted(names) for role, names in submission.secrets.items()}
        async with self._undone_if_refused(submission):
            await self._store.begin(submission.app_id, self.rules(submission, request), kept)

    async def existing(self, submission: Submission[DockerOptions]) -> App | None:
        app = None if submission.id_is_new else await self._store.read_one(submission.app_id)
        if app and app.rules.fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return app

    async def start(self, app_id: str, held: AppLock) -> App | None:
        """Start what waits, rank 0 first. One that cannot start fails the app."""
        app = await self._store.read_one(app_id)
        if not app or app.step.verdict is not None or app.superseded():
            return app
        waiting = app.waiting()
        try:
            for group in [waiting[:1], *_groups(waiting[1:])]:
                await held.keep()
                await all_of(map(self._start, group))
        except BackendRefusedError as error:
            return await self.end(app_id, app.rules.life, AppState.FAILED, str(error))
        return app

    async def restart(self, app_id: str) -> None:
        """Make the containers of the restart that is due, and record it."""
        async with app_lock(self._daemon, app_id) as held:
            app = await self._store.read_one(app_id)
            step = app and policy.next_step(app, self._daemon.now())
            if not app or not step or step.verdict is not None:
                return
            try:
                await self._create_all(await self._next_attempts(app, step), held)
            except BackendRefusedError as error:
                failure = step.msg.removeprefix(policy.RESTARTED)
                msg = f"{failure}; cannot restart: {error}"
                await self.end(app_id, app.rules.life, AppState.FAILED, msg)
            else:
                await self._store.write(app, step)

    async def end(self, app_id: str, uid: str | None, state: AppState, msg: str) -> App | None:
        """Give the run this verdict, unless it has one or has earned another."""
        app = await self._store.read_one(app_id, uid)
        while app and app.step.verdict is None:
            step = policy.next_step(app, self._daemon.now())
            if not step or step.verdict is None:
                step = policy.verdict(app, state, msg, self._daemon.now())
            app = await self._store.write(app, step)
        return app

    async def drop_waiting(self, app: App) -> App | None:
        """After a verdict: remove what never started. Returns the app with all that still runs."""
        if not app.waiting():
            return app
        async with app_lock(self._daemon, app.id):
            if not (now := await self._store.read_one(app.id, app.rules.life)):
                return None
            await self._store.remove_containers(now.waiting())
            return await self._store.read_one(app.id, app.rules.life)

    async def delete(self, app_id: str, uid: str | None) -> str | None:
        """Returns where the run's outputs are kept."""
        async with self._deletes, app_lock(self._daemon, app_id) as held:
            app = await self._store.read_one(app_id)
            if not app or app.rules.life == uid:
                if app := app and await self.end(app_id, uid, AppState.CANCELLED, ""):
                    await self._store.write_tombstone(app)
                await self._clear(app_id, held, uid)
        return await self.outputs(app_id, uid).place() if uid else None

    async def _clear(self, app_id: str, held: AppLock, uid: str | None = None) -> None:
        """Remove all that has this id, having first saved the outputs in its containers."""
        containers = await self._store.containers(app_id)
        await self.stop([container for container in containers if container.running], 0)
        runs: dict[str, list[Container]] = {uid: []} if uid else {}
        for container in containers:
            runs.setdefault(container.uid or uid or containers[0].id[:12], []).append(container)
        outputs = {self.outputs(app_id, run): own for run, own in runs.items()}
        try:
            kept = {each: await held.during(each.keep(own)) for each, own in outputs.items()}
        except BackendRefusedError as error:
            problem = f"cannot keep the outputs of {app_id}, so it was not deleted: {error}"
            raise OutputError(problem) from error
        await self._store.purge(app_id)
        for each, has_files in kept.items():
            await each.remove_volumes(keep_outputs=has_files)

    async def stop(self, containers: Iterable[Container], grace_period: int) -> None:
        """SIGTERM, then SIGKILL. Once asked, the daemon goes through with it on its own."""

        async def stop_one(container: Container) -> None:
            path = f"containers/{container.id}/stop"
            # As a stream, since it lasts. A refusal means that it was not running any more.
            with contextlib.suppress(BackendRefusedError):
                async for _ in self._daemon.stream("POST", path, t=grace_period):
                    pass

        await all_of(map(stop_one, containers))

    @contextlib.asynccontextmanager
    async def _undone_if_refused(
        self, submission: Submission[DockerOptions]
    ) -> AsyncIterator[None]:
        try:
            yield
        except (BackendRefusedError, WorkspaceError) as error:
            with contextlib.suppress(BackendError):
                await self._store.purge(submission.app_id)
                outputs = self.outputs(submission.app_id, submission.uid)
                await outputs.remove_volumes(keep_outputs=await outputs.keep([]))
            if isinstance(error, WorkspaceError):
                raise
            raise BackendRefusedError(f"Docker refused the app: {error}") from error

    async def _next_attempts(self, app: App, step: Step) -> list[_Attempt]:
        submission = await self._store.submission(app)
        attempts: list[_Attempt] = []
        with reading("the stored submission"):
            replicas = zip(submission["containers"], app.current(), step.attempts, strict=True)
            for body, last, attempt in replicas:
                if last and attempt != last.attempt:
                    secrets = await self._secrets(
                        last, submission.get("secrets", {}).get(last.role)
                    )
                    # By id, since the image's tag may have moved.
                    image = last.image_id or body["Image"]
                    attempts.append(({**body, "Image": image}, attempt, secrets))
        return attempts

    async def _secrets(self, container: Container, names: list[str] | None) -> dict[str, str]:
        """Their values are stored nowhere but in the environment of the attempt before."""
        if not names:
            return {}
        env = environment(await self._daemon.call("GET", f"containers/{container.id}/json"))
        return {name: env[name] for name in names if name in env}

    async def _create_all(self, attempts: list[_Attempt], held: AppLock) -> None:
        for group in _groups(attempts):
            await held.keep()
            await all_of(self._create(*attempt) for attempt in group)

    async def _create(self, body: Body, attempt: int, secrets: Mapping[str, str]) -> None:
        name = container_name(body["Hostname"], attempt)
        try:
            body = for_attempt(body, attempt, secrets)
            await self._daemon.call("POST", "containers/create", body, name=name)
        except BackendRefusedError:
            # It may be there from a restart that was cut short.
            if not (attempt and await self._daemon.find(f"containers/{name}/json")):
                raise

    async def _start(self, container: Container) -> None:
        path = f"containers/{container.id}"
        try:
            # After its machine's reboot, Podman lists what was running as never started.
            inspection = await self._daemon.call("GET", f"{path}/json")
            if not was_started(inspection):
                await self._daemon.call("POST", f"{path}/start")
            elif is_waiting(inspection):
                raise BackendRefusedError("it has run before, and the daemon lost the outcome")
        except BackendRefusedError as error:
            msg = describe_exit(container.role, container.replica, None, f"cannot start: {error}")
            raise BackendRefusedError(msg) from error


def _groups(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE)]
