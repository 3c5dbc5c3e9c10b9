"""Records which code an app runs in place, each time that replicas of it start.

A forked reader does the work, so that neither git nor a slow disk holds up any program's start.
Apps that start together share one reading. Only the record of an app's end waits for it, and the
start of a rerun, which must find the code of the run that it repeats.
"""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Callable

from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.supervisor.app import App
from asyncjobx.gang import source

Question = tuple[str, ...]
"""A folder, the digest that a rerun expects there or else "", and the files that commands name."""
_FOR_GIT = ("PATH", "HOME", "XDG_CONFIG_HOME")
_UNREAD = "its code could not be compared with that of the run that it repeats"
_IDLE_EXIT = 10
_TIMEOUT = 60
_LONGEST_REST = 0.02


class SourceReader:
    def __init__(self, on_recorded: Callable[[App], None]) -> None:
        self.descriptors: list[int] = []
        """The pipe of the reader's answers, while there is a reader."""
        self._questions = -1
        self._has_answered = False
        self._on_recorded = on_recorded
        self._waiting: dict[Question, list[App]] = {}
        self._asked: tuple[Question, list[App]] | None = None

    def check_if_ready(self, app: App) -> None:
        """Read a rerun's code once nothing else keeps it from starting."""
        state = app.state
        if app.must_check_code and not (
            app.sources_due or state.verdict or state.after or state.is_queued
        ):
            self.starting(app)

    def starting(self, app: App) -> None:
        if question := _question(app):
            app.sources_due += 1
            self._waiting.setdefault(question, []).append(app)
            self._ask_next()
        else:
            app.must_check_code = False  # its request is malformed, which the spawn reports

    def receive(self, descriptor: int) -> None:
        if descriptor not in self.descriptors:
            return
        answer = os.read(descriptor, 4096)
        if not answer:
            os.close(self.descriptors.pop())
            os.close(self._questions)
        if self._asked:
            (question, apps), self._asked = self._asked, None
            if answer:
                self._record(apps, {**json.loads(answer), "directory": question[0]})
            elif self._has_answered:  # it may have left, idle, just as the question came
                self._waiting.setdefault(question, []).extend(apps)
            else:
                self._record(apps, {})
        self._has_answered = bool(answer)
        self._ask_next()

    def _ask_next(self) -> None:
        while self._waiting and not self._asked:
            question = next(iter(self._waiting))
            apps = self._waiting.pop(question)
            env = {k: v for k in _FOR_GIT if (v := (apps[0].environment or {}).get(k))}
            try:
                if not self.descriptors:
                    self._fork()
                self._asked = question, apps
                os.write(self._questions, journal.encode([env, *question]))
            except OSError:
                if not self._asked:  # else the reader has died, which `receive` is about to see
                    self._record(apps, {})

    def _record(self, apps: list[App], found: dict[str, object]) -> None:
        for app in apps:
            app.sources_due -= 1
            is_check, app.must_check_code = app.must_check_code, False
            if is_check and found.get("digest") != app.same_code:
                app.stop("FAILED", "START_FAILED", source.CHANGED if found else _UNREAD)
            elif found != app.state.source:
                app.record({"event": "source", "source": found})
            self._on_recorded(app)

    def _fork(self) -> None:
        pipes: list[int] = []
        try:
            pipes += os.pipe()
            pipes += os.pipe()
            if not os.fork():
                _serve(pipes[0], pipes[3])
            self.descriptors.append(pipes.pop(2))
            self._questions = pipes.pop(1)
        finally:
            for pipe in pipes:
                os.close(pipe)


def _question(app: App) -> Question | None:
    """None if there is nothing to read: no file is named, and git does not know the folder."""
    try:
        pairs = zip(app.state.roles, app.state.app["definition"]["roles"], strict=False)
        roles = [role for role, defined in pairs if not defined.get("workspace")]
        if not roles:
            return None
        folder, digest = roles[0]["cwd"], app.same_code
        # Without the words that are no files, the trials of a sweep share one question.
        named = {path for role in roles for path in source.files_of(role["command"])}
        files = [path for path in named if os.path.isfile(os.path.join(folder, path))]
        files += [path for role in roles for path in source.scripts_of(role["command"])]
        if files or digest or source.repository_of(folder):
            return folder, digest, *sorted({*files})
    except journal.MALFORMED:
        pass  # the spawn reports it
    return None


def _serve(questions: int, answers: int) -> None:
    """Run in a fork of the supervisor. Never returns: an alarm ends it when idle or stuck."""
    try:
        signal.set_wakeup_fd(-1)
        os.dup2(questions, 0)
        os.dup2(answers, 1)
        os.closerange(3, 1024)  # the supervisor uses `select`, so it has none above that
        sources, last_line, rested_at = source.Sources(), b"", 0.0
        with open(0, "rb") as lines:
            for line in lines:
                signal.alarm(_TIMEOUT)
                if line == last_line:  # a burst of starts: leave most of the core to the jobs
                    time.sleep(max(0.0, rested_at - time.monotonic()))
                last_line, began = line, time.process_time()
                env, directory, digest, *files = json.loads(line)
                os.environ.update(env)
                found = sources.read_again(directory, files, digest)
                # Without the folder, an answer is short enough to arrive in one piece.
                os.write(1, journal.encode({**found, "directory": None}))
                cost = time.process_time() - began
                rested_at = time.monotonic() + min(4 * cost, _LONGEST_REST)
                signal.alarm(_IDLE_EXIT)
    finally:
        os._exit(0)
