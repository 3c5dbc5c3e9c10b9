"""Finds out when and why a container ended, which a list of containers does not tell.

The daemon's events tell a stop from outside from an exit, as the program may trap the signal and
exit 0. dockerd keeps only the last 256, and none when it shuts down. So those that were heard live
are kept too, and the last resort is dockerd's own file about the container.

Podman logs a stop only if it notices the end before the container's monitor does. Podman 5 also
says `StoppedByUser`. In Podman 4 the stop cleans up after the container, as the monitor does after
every end, so a stop shows as two `cleanup` events.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from asyncjobx import BackendError, BackendRefusedError, Reason
from asyncjobx.gang import (
    ERROR_FILE_ENV,
    MAX_ERROR_BYTES,
    STDERR_TAIL_BYTES,
    error_from_stderr,
    hide_secrets,
    shorten_error,
)
from asyncjobx.plugins import parse_json, text_at, value_at
from asyncjobx_docker.api import archive, logs
from asyncjobx_docker.api.daemon import Daemon, NotFoundError
from asyncjobx_docker.api.formats import parse_time, reading
from asyncjobx_docker.apps.containers import Container, environment, has_ended, with_details
from asyncjobx_docker.apps.state import App
from asyncjobx_docker.outputs import volumes

_CONTAINERS_KEPT = 10_000
_SETTLING = 0.25  # seconds: the daemon logs a stop just after the end that it caused
_KILL_DELAY = 5  # seconds, past the grace period, that a stop's signal may precede the end
_CLEANUP_DELAY = 5  # seconds that Podman may take to clean up after an end
_CLEANUP_PAUSES = (0.1, 0.2, 0.4, 0.8, 1, 1, 1, 1, 1)
_RECORDS_SEARCHED = 1000  # for the end of stderr
_LINUX_SIGNALS = {"HUP": 1, "INT": 2, "USR1": 10, "USR2": 12, "TERM": 15}  # macOS's differ
_ENDED_BY_DAEMON = (137, 255)  # after the grace period, and after a crash
# The whole of stderr, when Docker's or Podman's init process cannot run the program.
_NO_PROGRAM = re.compile(rb"(?:\[FATAL tini \(\d+\)\]|ERROR \(catatonit:\d+\):) (.*exec .*)\n")


class _Event(NamedTuple):
    time: float
    action: str
    signal: str
    """Of a kill. Podman does not tell it."""


class Exits:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._examined: dict[str, Container] = {}
        self._heard: dict[str, list[_Event]] = {}

    def hear(self, event: Any) -> None:
        if event.get("Action") in ("start", "kill", "stop", "die"):
            container = text_at(event, "Actor", "ID")
            _keep(self._heard, container, [*self._heard.get(container, [])[-8:], _event(event)])

    def has_died(self, container: Container) -> bool:
        """Whether its end was heard, which dockerd announces before its lists show it."""
        actions = [e.action for e in self._heard.get(container.id, ())]
        return [action for action in actions if action in ("start", "die")][-1:] == ["die"]

    async def examine(
        self,
        container: Container,
        app: App,
        secret_names: Callable[[str], Awaitable[list[str]]],
    ) -> Container | None:
        """The ended container with its details, or None if it is gone."""
        if known := self._examined.get(container.id):
            return known
        try:
            inspection = await self._daemon.inspect(container.id)
        except NotFoundError:
            return None
        if not has_ended(inspection):  # someone started it again by hand
            return replace(container, ended=False, exit_code=None)
        container = with_details(container, inspection)
        container = await self._with_interruption(container, inspection, app)
        if container.exit_code:
            with contextlib.suppress(BackendError):  # a status never waits for these
                names = await secret_names(container.role) if app.rules.has_secrets else []
                container = await self._with_error(container, environment(inspection), names)
        _keep(self._examined, container.id, container)
        return container

    async def _with_interruption(
        self, container: Container, inspection: Any, app: App
    ) -> Container:
        def without_code(reason: Reason, cause: str) -> Container:
            return replace(container, exit_code=None, reason=reason, cause=cause)

        rules = app.rules
        since = max(0, container.end_time - rules.grace_period - _KILL_DELAY)
        await self._settle(container.end_time, _SETTLING)
        events = await self._past_events(container, since)
        events += [e for e in self._heard.get(container.id, ()) if e.action != "start"]
        stop_signal = _LINUX_SIGNALS[rules.checkpoint.signal if rules.checkpoint else "TERM"]
        fatal = str(stop_signal), "9"  # other signals are messages for the program
        stopped = any(e.time >= since and (e.action == "stop" or e.signal in fatal) for e in events)
        if self._daemon.is_podman and not stopped:
            killed = any(e.time >= since and e.action == "kill" for e in events)
            stopped = killed and container.exit_code in (137, 128 + stop_signal)
            stopped = stopped or await self._podman_stopped(container, inspection)
        elif not self._daemon.is_podman and not events:
            stopped = await self._forgotten_stop(container, inspection, app)
        if stopped:
            return without_code(Reason.INTERRUPTED, "its container was stopped from outside")
        if events or not await self._daemon_restarted_after(container.end_time):
            return container
        if container.exit_code in (*_ENDED_BY_DAEMON, 128 + stop_signal) and not container.reason:
            return without_code(Reason.INTERRUPTED, "the daemon was shut down")
        if container.exit_code == 0 and rules.watched:
            lost = "it exited with code 0 unseen, perhaps because the daemon was shut down"
            return without_code(Reason.LOST, lost)
        return container

    async def _forgotten_stop(self, container: Container, inspection: Any, app: App) -> bool:
        """dockerd notes a stop for its `unless-stopped` policy, in a file that the API leaves out.

        It notes any other signal in the same way, so the events decide as long as there are any.
        """
        late = await self._past_events(container, container.end_time, until=self._daemon.now())
        if app.step.signalled is not None or any(event.action == "die" for event in late):
            return False
        if not (folder := posixpath.dirname(text_at(inspection, "HostnamePath"))):
            return False
        mount = {"Type": "bind", "Source": f"{folder}/config.v2.json", "Target": "/config"}
        host = {"NetworkMode": "none", "Mounts": [{**mount, "ReadOnly": True}]}
        owner = volumes.output_volume(app.id, app.rules.uid)
        with _unless_forbidden():
            async with volumes.mounted(self._daemon, owner, HostConfig=host) as reader:
                config = parse_json(await archive.read(self._daemon, reader, "/config"))
            return value_at(config, "HasBeenManuallyStopped") is True
        return False

    async def _podman_stopped(self, container: Container, inspection: Any) -> bool:
        if value_at(inspection, "State", "StoppedByUser"):
            # Any signal sets it too, however long ago.
            return all(e.action != "kill" for e in await self._past_events(container, 1))
        if self._daemon.major_version >= 5:
            return False
        end = container.end_time
        for pause in _CLEANUP_PAUSES:
            read_at, events = self._daemon.now(), await self._past_events(container, end - 1)
            match sorted(e.time for e in events if e.action == "cleanup"):
                case [first, second, *_]:
                    return second - first < _CLEANUP_DELAY  # a later stop found it ended
                case [first]:
                    # The second waits for the first one's lock. On a busy machine both are slow.
                    patience = min(max(_SETTLING, first - end), _CLEANUP_DELAY)
                    if read_at >= first + patience:
                        break
                    await self._settle(first, patience)
                case _ if not events or read_at >= end + _CLEANUP_DELAY:
                    break
                case _:
                    await anyio.sleep(pause)
        return False

    async def _settle(self, time: float, seconds: float) -> None:
        """Wait until `seconds` after the daemon's `time`, and no longer if its clock is ahead."""
        await anyio.sleep(min(max(0, time + seconds - self._daemon.now()), seconds))

    async def _past_events(
        self, container: Container, since: float, until: float = 0
    ) -> list[_Event]:
        until = max(until, container.end_time + _SETTLING)
        params: dict[str, Any] = {"since": f"{since:.9f}", "filters": {"container": [container.id]}}
        # Podman answers with nothing if `until` has passed.
        params |= {"stream": False} if self._daemon.is_podman else {"until": f"{until:.9f}"}

        async def read(_: object) -> list[_Event]:
            objects = self._daemon.objects("GET", "events", **params)
            return [_event(each) async for each in objects if "Action" in each]  # else an error

        with _unless_forbidden():  # Podman may also have no log of events
            return await self._daemon.call(read)
        return []

    async def _daemon_restarted_after(self, time: float) -> bool:
        """Podman's service, and a dockerd with live-restore, leave containers running."""
        daemon = self._daemon
        if daemon.is_podman:
            return False
        # dockerd makes this network anew whenever it starts.
        bridge = await daemon.find(lambda api: api.networks.get("bridge"))
        details = bridge and await daemon.find(lambda _: bridge.show())
        if not details or parse_time(text_at(details, "Created")) / 1e9 < time:
            return False
        return not (await daemon.call(lambda api: api.system.info())).get("LiveRestoreEnabled")

    async def _with_error(
        self, container: Container, env: dict[str, str], secret_names: list[str]
    ) -> Container:
        daemon, stderr = self._daemon, b""
        secrets = [env[name] for name in secret_names if name in env]
        if path := env.get(ERROR_FILE_ENV):
            with contextlib.suppress(BackendError):
                text = await archive.read(daemon, container.id, path, MAX_ERROR_BYTES)
                if error := shorten_error(text, secrets):
                    return replace(container, error=error)
        since = await logs.time_of_last(daemon, container.id, _RECORDS_SEARCHED)
        async with logs.records(daemon, container.id, since, stderr=True) as batches:
            async for batch in batches:
                stderr = (stderr + b"".join(record.data for record in batch))[-STDERR_TAIL_BYTES:]
        if found := _NO_PROGRAM.fullmatch(stderr):
            cause = f"cannot start: {hide_secrets(found[1], secrets).decode(errors='replace')}"
            return replace(container, reason=Reason.START_FAILED, cause=cause)
        return replace(container, error=error_from_stderr(stderr, secrets))


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    """A proxy or a plugin of the daemon may forbid a call, and the status must do without it."""
    try:
        yield
    except BackendError as error:
        if not isinstance(error, BackendRefusedError) and getattr(error, "status", 0) != 500:
            raise


def _event(event: Any) -> _Event:
    with reading("an event"):
        signal = text_at(event, "Actor", "Attributes", "signal")
        time = float(event.get("timeNano") or 0) / 1e9 or float(event["time"])
        return _Event(time, str(event["Action"]), signal)


def _keep(cache: dict[str, Any], key: str, value: Any) -> None:
    if len(cache) >= _CONTAINERS_KEPT:
        del cache[next(iter(cache))]
    cache[key] = value
