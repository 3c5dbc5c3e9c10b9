"""What a plugin's author tells the scheduler suite, and the suite's way of running jobs on it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    AsyncJobXError,
    LogLine,
    Notice,
    Reason,
    Resource,
    Role,
    Runner,
    StatusChange,
    UnsupportedError,
)
from asyncjobx.model.mounts import Mount
from asyncjobx.plugins import Capabilities
from asyncjobx.runner.runner import engine_of


@dataclass
class Subject:
    """A scheduler under test, with a backend that runs POSIX `sh`.

    `config` and `plugins` go to every Runner. `timeout` bounds each wait, in seconds.
    """

    scheduler: str
    cfg: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    config: Mapping[str, Any] = field(default_factory=dict)
    plugins: Sequence[object] = ()
    image: str | None = None
    resource: Resource | None = None
    timeout: float = 120
    frees_ids: bool = True
    """False where the backend keeps a deleted job's id taken."""
    apps_at_once: int | None = None
    """How many small apps the backend can run side by side, if fewer than eight."""
    outage: Callable[[], AbstractAsyncContextManager[object]] | None = None
    """The backend cannot be reached inside the block, while its jobs go on."""
    cut_streams: Callable[[], Awaitable[object]] | None = None
    """Breaks the open connections to the backend."""
    mounts: Sequence[Mount] = ()
    """Given to every role, as for the storage that holds `output_root`."""
    dump: Callable[[], Awaitable[str]] | None = None
    """All that the backend shows of its jobs, but for where it keeps secrets private."""
    interrupt: Callable[[AppStatus], Awaitable[object]] | None = None
    """Preempts or evicts the only replica of this running app, or takes its node away."""


@dataclass
class Outcome:
    status: AppStatus
    lines: list[LogLine]
    notices: list[Notice]

    @property
    def texts(self) -> list[str]:
        return [line.text for line in self.lines]

    def said(self, word: str) -> list[str]:
        """The rest of each line that starts with `word`; backends add lines of their own."""
        return [text[len(word) + 1 :] for text in self.texts if text.startswith(f"{word} ")]

    @property
    def has_gap(self) -> bool:
        return any(notice.kind == "gap" for notice in self.notices)


class Bench:
    """One test's Runner and home. It deletes what the test submitted."""

    def __init__(self, subject: Subject, home: Path) -> None:
        self.subject = subject
        self.home = home
        self.runner = self.new_runner()
        self.capabilities = Capabilities()

    async def __aenter__(self) -> Bench:
        engine = await engine_of(self.runner)
        target = await engine.router.target(self.subject.scheduler, self.subject.cfg)
        self.capabilities = target.capabilities
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async def delete(handle: str) -> None:
            with suppress(AsyncJobXError):
                await self.runner.delete(handle, outputs=self.has_outputs)

        async with self.runner, self.deadline():
            await asyncio.gather(*map(delete, await self.runner.handles()))

    @property
    def has_outputs(self) -> bool:
        """Whether the subject's jobs have an output folder that can be read."""
        return self.capabilities.outputs == "own" or "output_url" in self.subject.cfg

    def new_runner(self) -> Runner:
        """Another Runner with the same home."""
        return Runner(self.subject.config, self.home, self.subject.plugins)

    def stranger(self) -> Runner:
        """A Runner with access to the backend, and no record of the apps where that can be."""
        name, config = self.subject.scheduler.partition("@")[0], self.subject.config
        tables = config.get("schedulers", {})
        schedulers = {**tables, name: {**tables.get(name, {}), **self.subject.cfg}}
        home = self.home if self.capabilities.keeps_records else self.home.with_name(new_id())
        return Runner({**config, "schedulers": schedulers}, home, self.subject.plugins)

    def deadline(self) -> asyncio.Timeout:
        """A timeout for one wait."""
        return asyncio.timeout(self.subject.timeout)

    def role(self, script: str, *args: str, name: str = "main", **fields: Any) -> Role:
        """A role that runs a shell script. `fields` go to `Role`."""
        defaults: dict[str, Any] = {"image": self.subject.image, "resource": self.subject.resource}
        defaults["mounts"] = [*self.subject.mounts]
        return Role(name, entrypoint="sh", args=["-c", script, "sh", *args], **defaults | fields)

    def app(self, script: str, *args: str, **fields: Any) -> AppDef:
        """An app of one such role."""
        return AppDef("conformance", [self.role(script, *args, **fields)])

    async def submit(self, app: AppDef, runner: Runner | None = None, **arguments: Any) -> str:
        """Submit to the subject. `arguments` go to `Runner.submit`."""
        subject = self.subject
        async with self.deadline():
            return await (runner or self.runner).submit(
                app, subject.scheduler, subject.cfg, **arguments
            )

    async def require(self, app: AppDef, *, warned: bool = False, **arguments: Any) -> None:
        """Skip if the scheduler refuses `app` or, unless `warned` will do, warns about it."""
        scheduler, cfg = self.subject.scheduler, self.subject.cfg
        usual = await self.runner.dryrun(self.app("true"), scheduler, cfg)
        try:
            plan = await self.runner.dryrun(app, scheduler, cfg, **arguments)
        except UnsupportedError as refusal:
            pytest.skip(f"refused: {refusal}")
        if not warned and (warnings := set(plan.warnings) - set(usual.warnings)):
            pytest.skip(f"warned: {min(warnings)}")

    def check_reason(self, status: AppStatus, *reasons: Reason) -> None:
        """The status has one of these reasons, if the scheduler claims to tell them."""
        assert not self.capabilities.reasons or status.reason in reasons, status

    async def outcome(self, handle: str, runner: Runner | None = None) -> Outcome:
        """Follow an app to its end. No line may come after its final status."""
        outcome = Outcome(AppStatus(AppState.UNKNOWN), [], [])
        async with self.deadline(), (runner or self.runner).watch([handle], logs=True) as events:
            async for event in events:
                assert not outcome.status.is_terminal(), f"{event} came after the final status"
                if isinstance(event, StatusChange):
                    outcome.status = event.status
                elif isinstance(event, LogLine):
                    outcome.lines.append(event)
                else:
                    outcome.notices.append(event)
        assert outcome.status.is_terminal(), f"the watch ended early: {outcome}"
        return outcome

    async def run(self, app: AppDef, **arguments: Any) -> Outcome:
        """Submit an app, and follow it to its end."""
        return await self.outcome(await self.submit(app, **arguments))

    async def wait(self, handle: str, runner: Runner | None = None) -> AppStatus:
        """The app's final status."""
        return await (runner or self.runner).wait(handle, self.subject.timeout)

    async def until_line(self, handle: str, text: str, runner: Runner | None = None) -> None:
        """Wait until the app has printed this line."""
        async with self.deadline(), (runner or self.runner).logs(handle, follow=True) as lines:
            async for line in lines:
                if isinstance(line, LogLine) and line.text == text:
                    return
        raise AssertionError(f"{handle} ended without printing {text!r}")

    async def until(self, handle: str, holds: Callable[[AppStatus], bool]) -> AppStatus:
        """The app's first status for which `holds` is true."""
        async with self.deadline(), self.runner.watch([handle]) as events:
            async for event in events:
                if isinstance(event, StatusChange) and holds(event.status):
                    return event.status
        raise AssertionError(f"{handle} ended as {await self.runner.status(handle)}")


def new_id() -> str:
    return f"c{os.urandom(6).hex()}"
