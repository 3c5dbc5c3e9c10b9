"""Serves a `local` scheduler to one launcher, until its channel closes. Jobs do not need it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import os
import warnings
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncjobx import (
    AppState,
    AppStatus,
    AsyncJobXError,
    PluginError,
    UnknownAppError,
)
from asyncjobx.local import LocalOptions, LocalScheduler, apps_folder
from asyncjobx.plugins import (
    Console,
    ExecRequest,
    LogChunk,
    LogIdle,
    LogRequest,
    LogSource,
    OutputFile,
    SchedulerContext,
    Submission,
)
from asyncjobx_hpc.ssh.host import wire
from asyncjobx_hpc.ssh.host.commands import Command
from asyncjobx_hpc.ssh.host.environments import Environments
from asyncjobx_hpc.ssh.host.wire import Message

Items = AsyncGenerator[tuple[Any, bytes], None]
_ALIVE_INTERVAL = 20
_ITEM_SIZE = 1 << 18  # small files share a message
_ENDS_IN_A_PUSH = 100  # more would stall the launcher's event loop, so it polls the others
_BIN = Path(__file__).parents[3] / "bin"
_call: contextvars.ContextVar[int] = contextvars.ContextVar("call", default=0)


class Methods:
    """What a launcher may call. A method that is not defined here is the scheduler's own."""

    def __init__(self, home: str) -> None:
        context = SchedulerContext(location="", options=LocalOptions(), directory=apps_folder(home))
        self._home = home
        self._local = LocalScheduler(context)
        self._environments = Environments()
        self._inputs: dict[int, Any] = {}  # bytearrays, which pass for bytes without a copy
        self._commands: dict[str, Command] = {}
        self._unfinished: set[str] = set()  # at the launcher's last poll, and not reported since

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    async def submit(
        self, submission: Submission[LocalOptions], setup: Sequence[str], inputs: dict[str, Any]
    ) -> tuple[str, list[str]]:
        """The run's uid, and the warnings that only this machine can give."""
        submission.inputs = {
            name: self._inputs[given] if isinstance(given, int) else given
            for name, given in inputs.items()
        }
        apps_folder(self._home, create=True)
        known = len(submission.warnings)
        submission.environment = await self._environments.after(setup)
        request = self._local.plan(submission)
        request["extra_path"].append(str(_BIN))
        uid = await self._local.submit(submission, request)
        return uid, submission.warnings[known:]

    async def put_input(self, key: int, offset: int, data: bytes) -> None:
        self._inputs.setdefault(key, bytearray())[offset:] = data

    async def drop_input(self, key: int) -> None:
        self._inputs.pop(key, None)

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        replies = await self._local.poll(app_ids)
        self._unfinished.update(i for i, reply in replies.items() if not _has_ended(reply))
        return replies

    async def changes(self) -> Items:
        """An item maps ids to None or to a final status, which saves the launcher a round trip."""
        yield {}, b""  # a poll that comes after this is followed up
        async with contextlib.aclosing(self._local.changes()) as changes:
            async for app_ids in changes:
                wanted = self._unfinished.intersection(app_ids)
                self._unfinished -= wanted
                replies = await self._local.poll([*wanted][:_ENDS_IN_A_PUSH])
                ends = {i: reply for i, reply in replies.items() if _has_ended(reply)}
                yield dict.fromkeys(app_ids) | ends, b""

    async def log_sources(self, app_id: str, uid: str | None) -> list[LogSource]:
        return [dataclasses.replace(s, ref=uid) for s in await self._sources(app_id, uid)]

    async def logs(self, request: LogRequest, handle: str) -> Items:
        """An item is a chunk's offset or a `LogGap`."""
        uid = request.uid or request.source.ref
        sources = await self._sources(request.app_id, uid)
        if request.source not in sources:
            status = (await self._local.poll([request.app_id])).get(request.app_id)
            if isinstance(status, AppStatus) and status.uid != uid:
                raise UnknownAppError(handle)
            return
        request = dataclasses.replace(request, source=sources[sources.index(request.source)])
        while True:
            idle = None
            try:
                async with contextlib.aclosing(self._local.logs(request)) as items:
                    async for item in items:
                        if isinstance(item, LogChunk):
                            end = (item.offset or 0) + len(item.data)
                            request = dataclasses.replace(request, offset=end, last_bytes=None)
                            yield item.offset, item.data
                        elif isinstance(item, LogIdle):
                            idle = item.until
                        else:
                            yield item, b""
            except UnknownAppError:
                raise UnknownAppError(handle) from None
            if idle is None:
                return
            await idle

    async def exec(
        self, key: str, fields: dict[str, Any], term: str | None, size: list[int] | None
    ) -> Items:
        """`fields` are those of the request, but for its console. See `Command.run`."""

        async def start(console: Console) -> int:
            return await self._local.exec(ExecRequest(**fields, console=console))

        command = self._commands[key] = Command(term, size)
        try:
            async with contextlib.aclosing(command.run(start)) as items:
                async for item in items:
                    yield item
        finally:
            del self._commands[key]

    async def exec_write(self, key: str, data: bytes = b"") -> None:
        await self._commands[key].write(data)

    async def exec_resize(self, key: str, size: list[int]) -> None:
        self._commands[key].resize(size)

    async def list_outputs(self, app_id: str, status: AppStatus) -> Sequence[OutputFile]:
        return await self._local.outputs(app_id, status).list()

    async def read_outputs(self, app_id: str, status: AppStatus, files: list[OutputFile]) -> Items:
        """An item has an index into `files` and a length for each of the pieces in its data."""
        indexes = {file.ref: index for index, file in enumerate(files)}
        places: list[tuple[int, int]] = []
        batch, size = list[bytes](), 0
        async with contextlib.aclosing(self._local.outputs(app_id, status).read(files)) as pieces:
            async for file, data in pieces:
                places.append((indexes[file.ref], len(data)))
                batch.append(data)
                if (size := size + len(data) + 256) >= _ITEM_SIZE:
                    yield places, b"".join(batch)
                    places, batch, size = [], [], 0
        yield places, b"".join(batch)

    async def remove_outputs(self, app_id: str, status: AppStatus) -> None:
        await self._local.outputs(app_id, status).remove()

    async def _sources(self, app_id: str, uid: str | None) -> Sequence[LogSource]:
        return await self._local.log_sources(app_id, AppStatus(AppState.UNKNOWN, uid=uid))


def _has_ended(reply: AppStatus | AsyncJobXError) -> bool:
    return isinstance(reply, AppStatus) and reply.is_terminal()


class Server:
    """Runs each call in a task of its own, so that none waits for another."""

    def __init__(self, methods: Methods, output: asyncio.WriteTransport) -> None:
        self._methods = methods
        self._output = output
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._credits: dict[int, asyncio.Queue[int]] = {}

    async def serve(self, reader: asyncio.StreamReader) -> None:
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = self._warn
        self._say_alive()
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                call, kind, value, data = await wire.receive(reader.readexactly)
                if kind not in (wire.CREDIT, wire.STOP):
                    self._start(call, kind, [*value, data] if data else value)
                elif call in self._tasks and kind == wire.STOP:
                    self._tasks[call].cancel()
                elif call in self._tasks:
                    self._credits[call].put_nowait(value)
        # The launcher is gone, so the commands that it ran must end.
        commands = [task for task in self._tasks.values() if task.get_name() == "exec"]
        for task in commands:
            task.cancel()
        await asyncio.gather(*commands, return_exceptions=True)

    def _start(self, call: int, method: str, arguments: list[Any]) -> None:
        self._credits[call] = asyncio.Queue()
        answer = self._answer(call, method, arguments)
        self._tasks[call] = task = asyncio.create_task(answer, name=method)
        task.add_done_callback(lambda _: (self._tasks.pop(call), self._credits.pop(call)))

    async def _answer(self, call: int, method: str, arguments: list[Any]) -> None:
        _call.set(call)
        try:
            work = getattr(self._methods, method)(*arguments)
            if isinstance(work, AsyncGenerator):
                work = self._stream(call, work)
            self._send(Message(call, wire.RESULT, await work))
        except AsyncJobXError as error:
            self._send(Message(call, wire.ERROR, error))
        except Exception as error:
            failure = PluginError(f"{method} failed on the host: {type(error).__name__}: {error}")
            self._send(Message(call, wire.ERROR, failure))

    async def _stream(self, call: int, items: Items) -> None:
        credit = 0
        async with contextlib.aclosing(items):
            async for value, data in items:
                self._send(message := Message(call, wire.ITEM, value, data))
                credit -= message.cost
                while credit <= 0:
                    credit += await self._credits[call].get()

    def _send(self, message: Message) -> None:
        self._output.write(message.encode())

    def _say_alive(self) -> None:
        """Lets the launcher tell a quiet host from one that hangs."""
        self._send(Message(0, wire.ALIVE))
        asyncio.get_running_loop().call_later(_ALIVE_INTERVAL, self._say_alive)

    def _warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self._send(Message(_call.get(), wire.WARNING, str(message)))


async def main(methods: Methods) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    # The channel moves off the standard descriptors, so that nothing else can write into it.
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, sink)
    await Server(methods, output).serve(reader)
    os._exit(0)  # `local` is made to be killed at any point, and its threads could take long
