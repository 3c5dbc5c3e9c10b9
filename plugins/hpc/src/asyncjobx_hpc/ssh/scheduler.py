"""The `ssh` scheduler. The host runs `local`'s own code, and this relays the calls to it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from asyncjobx import (
    AppDef,
    AppStatus,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    PlanWarning,
    SubmitUnknownError,
    UsageError,
    Workspace,
)
from asyncjobx.local import LocalScheduler, check_submission
from asyncjobx.plugins import (
    ExecRequest,
    LogChunk,
    LogItem,
    LogRequest,
    LogSource,
    OutputFile,
    Outputs,
    Scheduler,
    SchedulerContext,
    SharedConnection,
    Submission,
)
from asyncjobx_hpc.ssh.bootstrap import agent_code, start_agent
from asyncjobx_hpc.ssh.connection import Connection
from asyncjobx_hpc.ssh.inputs import Inputs
from asyncjobx_hpc.ssh.options import SshOptions
from asyncjobx_hpc.ssh.workspaces import Workspaces
from asyncjobx_hpc.transport import choose_transport
from asyncjobx_hpc.transport.location import Location, locate
from asyncjobx_hpc.transport.shells import ReplyLostError, terminal_type

_PAUSE_AFTER_REFUSAL = 300  # sites lock an account after a few failed logins
_PULL_WINDOW = 8 << 20


class Ssh(Scheduler[SshOptions]):
    Options = SshOptions
    capabilities = replace(
        LocalScheduler.capabilities,
        in_place=False,
        remote=True,
        single_host=True,
        keeps_records=False,
    )

    def __init__(self, context: SchedulerContext[SshOptions]) -> None:
        super().__init__(context)
        self._location = Location.parse(context.location)
        self._transport = choose_transport(self._location, context.options.for_login())
        self._workspaces = Workspaces(self._transport, self._location)
        self._inputs = Inputs()
        self._code = agent_code()
        self._agent = SharedConnection(self._connect, Connection.is_open)
        self._unfinished: set[str] = set()

    @classmethod
    def locate(cls, options: SshOptions) -> str:
        return locate(options.for_login())

    def plan(self, submission: Submission[SshOptions]) -> dict[str, Any]:
        """What depends on the host's hardware is checked there, at the submit."""
        check_submission(submission)
        roles = {
            role.name: {"command": [role.entrypoint, *role.args], "env": dict(role.env)}
            for role in submission.app.roles
        }
        return {"setup": [*submission.options.setup], "roles": roles}

    async def submit(self, submission: Submission[SshOptions], request: Any) -> str:
        agent = await self._agent.get()
        has_workspace = any(role.workspace for role in submission.app.roles)
        try:
            on_host = await self._on_host(submission, request)
            async with self._inputs.sent(agent, submission.inputs) as inputs:
                try:
                    uid, said = await agent.call("submit", on_host, request["setup"], inputs)
                except ReplyLostError as error:
                    raise SubmitUnknownError(submission.handle, str(error)) from error
        except (SubmitUnknownError, BackendUnavailableError):
            raise
        except AsyncJobXError:
            if has_workspace:
                await self._workspaces.release(submission.uid)
            raise
        if has_workspace and uid != submission.uid:
            await self._workspaces.release(submission.uid)
        for message in said:
            warnings.warn(f"{self._location.host}: {message}", PlanWarning, stacklevel=1)
        return str(uid)

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        self._unfinished.update(app_ids)
        replies: dict[str, AppStatus | AsyncJobXError] = await self._call("poll", app_ids)
        for app_id in app_ids:
            reply = replies.get(app_id)
            if reply is None or (isinstance(reply, AppStatus) and reply.is_terminal()):
                self._unfinished.discard(app_id)
        return replies

    async def changes(self) -> AsyncGenerator[Collection[str], None]:
        try:
            agent = await self._agent.get()
        except BackendRefusedError as error:
            raise BackendUnavailableError(str(error), retry_after=_PAUSE_AFTER_REFUSAL) from error
        try:
            async with contextlib.aclosing(agent.stream("changes")) as changes:
                await anext(changes)
                yield {*self._unfinished}  # they may have changed while nobody listened
                async for _, _, changed, _ in changes:
                    self._unfinished.difference_update(i for i, end in changed.items() if end)
                    yield changed
        except BackendUnavailableError:
            yield {*self._unfinished}  # so that they read as stale at once
            raise

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        await self._call("cancel", app_id, uid)

    async def list(self) -> Mapping[str, AppStatus]:
        return dict(await self._call("list"))

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        self._unfinished.discard(app_id)
        kept: str | None = await self._call("delete", app_id, uid)
        if uid:
            await self._workspaces.release(uid)
        return kept

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        status: AppStatus | None = await self._call("final_status", app_id, uid)
        return status

    def outputs(self, app_id: str, status: AppStatus) -> Outputs:
        return _Outputs(self._agent.get, app_id, status)

    async def describe(self, app_id: str) -> AppDef | None:
        app: AppDef | None = await self._call("describe", app_id)
        return app

    async def provenance(self, app_id: str, uid: str | None) -> dict[str, Any] | None:
        """With this launcher's way to the host, as the submitter's files may not be here."""
        stored: dict[str, Any] | None = await self._call("provenance", app_id, uid)
        if not stored:
            return None
        own = self.context.options
        login = {"transport": own.transport, "ssh_config": own.ssh_config}
        return {**stored, "options": {**stored["options"], **login}, "host": self._location.host}

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        return [*await self._call("log_sources", app_id, status.uid)]

    async def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        agent, handle = await self._agent.get(), f"ssh://{self.context.location}/{request.app_id}"
        async with contextlib.aclosing(agent.stream("logs", request, handle)) as items:
            async for _, _, value, data in items:
                yield LogChunk(data, value) if isinstance(value, int) else value

    async def exec(self, request: ExecRequest) -> int:
        agent, key, console = await self._agent.get(), os.urandom(8).hex(), request.console
        fields = {name: value for name, value in vars(request).items() if name != "console"}
        items = agent.stream("exec", key, fields, terminal_type(console), console.size)
        async with contextlib.aclosing(items):
            await anext(items)
            async with console.relaying(
                lambda data: agent.call("exec_write", key, data=data),
                lambda size: agent.call("exec_resize", key, size),
            ):
                while isinstance((item := await anext(items)).value, str):
                    await console.write(item.data, stderr=item.value == "stderr")
        return int(item.value)

    async def close(self) -> None:
        if agent := await self._agent.release():
            await agent.close()
        await self._workspaces.close()

    async def _call(self, method: str, *arguments: object) -> Any:
        return await (await self._agent.get()).call(method, *arguments)

    async def _connect(self) -> Connection:
        if lost := self._agent.current:
            await lost.close()
        pipe = await self._transport.spawn()
        try:
            python = self.context.options.python
            output = await start_agent(pipe, self._code, self._location, python)
        except BaseException:
            await pipe.aclose()
            raise
        return Connection(self._location.host, pipe, output)

    async def _on_host(self, submission: Submission[SshOptions], request: Any) -> Submission[Any]:
        """The submission for `local`: with the request's edits, and its workspaces uploaded."""
        roles = []
        for role in submission.app.roles:
            try:
                planned = request["roles"][role.name]
                program, *args = planned["command"]
                role = replace(role, entrypoint=program, args=args, env=dict(planned["env"]))
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"the request is malformed ({error!r})") from None
            if (workspace := role.workspace) and workspace.digest and workspace.directory:
                digest = workspace.digest
                folder = await self._workspaces.lease(digest, workspace.directory, submission.uid)
                role.workspace = Workspace({folder: ""}, digest)
            roles.append(role)
        options: Any = submission.options.for_host()
        digests = {name: replace(i, content=None) for name, i in submission.app.inputs.items()}
        app = replace(submission.app, roles=roles, inputs=digests)
        return replace(submission, app=app, options=options, inputs={}, environment=None)


class _Outputs(Outputs):
    def __init__(
        self, connect: Callable[[], Awaitable[Connection]], app_id: str, status: AppStatus
    ) -> None:
        self._connect = connect
        self._run = (app_id, status)

    async def list(self) -> Sequence[OutputFile]:
        return [*await (await self._connect()).call("list_outputs", *self._run)]

    async def read(
        self, files: Sequence[OutputFile]
    ) -> AsyncGenerator[tuple[OutputFile, bytes], None]:
        agent = await self._connect()
        pieces = agent.stream("read_outputs", *self._run, files, window=_PULL_WINDOW)
        async with contextlib.aclosing(pieces):
            async for _, _, places, data in pieces:
                start = 0
                for index, length in places:
                    yield files[index], data[start : start + length]
                    start += length

    async def remove(self) -> None:
        await (await self._connect()).call("remove_outputs", *self._run)
