"""Acts on a Runner's messages: claims the ids of new apps, and adopts abandoned ones."""

from __future__ import annotations

import json
import os
import signal
import time

from asyncjobx.builtin.local.records import journal, layout
from asyncjobx.builtin.local.records.state import Record, State
from asyncjobx.builtin.local.supervisor import spawning
from asyncjobx.builtin.local.supervisor.app import App
from asyncjobx.builtin.local.supervisor.engine import Engine
from asyncjobx.builtin.local.supervisor.needs import NeverFitsError, find_needs

_CLAIMS = 5


class Intake:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._environments = engine.environments
        self._environment: dict[str, str] = {}
        self._environment_key: list[int] | None = None
        self._secrets: Record = {}

    def handle(self, line: bytes) -> Record | None:
        """The answer has `problem` and `detail`, an earlier submit's `uid`, a `warning` or nothing.

        Secrets and environments are for the apps that follow them, and get no answer.
        """
        try:
            message = json.loads(line)
            if message["event"] == "app":
                secrets, self._secrets = self._secrets, {}
                return self._submit(message, line, secrets)
            if message["event"] == "secrets":  # apart from the app's line, which is journalled
                self._secrets = message["values"]
            elif message["event"] == "environment":
                self._environment = message["values"]
                self._environment_key = self._environments.store(self._environment)
            else:
                for app_id in message["ids"]:
                    self._engine.adopt(app_id)
                # The Runner reads the journals next, and must find those ended that are over.
                self._engine.sweep()
                self._engine.relays.wait_until_drained()
                self._engine.advance()
                return {}
        except OSError as error:
            return {"problem": "disk", "detail": str(error)}
        except journal.MALFORMED as error:
            return {"problem": "usage", "detail": f"the request is malformed ({error!r})"}
        return None

    def _submit(self, message: Record, line: bytes, secrets: Record) -> Record:
        folder = f"{self._engine.directory}/{message['id']}"
        # The app that had the id may be deleted before we can read it, which frees the id.
        for _ in range(_CLAIMS):
            if (answer := self._try(folder, message, line, secrets)).get("problem") != "taken":
                return answer
        return {"problem": "disk", "detail": f"{folder} is in the way"}

    def _try(self, folder: str, message: Record, line: bytes, secrets: Record) -> Record:
        try:
            answer = self._claim(folder, message, line, secrets)
        except NeverFitsError as error:
            answer = {"problem": "unsupported", "detail": str(error)}
        except TimeoutError as error:
            answer = {"problem": "refused", "detail": str(error)}
        except OSError as error:
            answer = {"problem": "disk", "detail": str(error)}
        if "problem" not in answer:
            return answer
        # A repeat of an earlier submit succeeds, whatever made this claim fail.
        try:
            earlier = journal.load(folder)
        except journal.DamagedError:
            return {"problem": "exists"}
        if earlier is None:
            return answer
        same = earlier.app["fingerprint"] == message["fingerprint"]
        return {"uid": earlier.token} if same else {"problem": "exists"}

    def _claim(self, folder: str, message: Record, line: bytes, secrets: Record) -> Record:
        """Returns the answer to give, unless it is a problem and an earlier app has the id."""
        engine, request = self._engine, message["request"]
        _check(request)
        claim: Record = {
            "event": "claim",
            "format": journal.FORMAT,
            "token": message["uid"],
            "time": time.time(),
            "owner": engine.owner,
            "environment": self._environment_key,
            "outputs": layout.output_folder(engine.directory, message["id"], message["uid"]),
        }
        for other in request["after"]:
            try:
                dependency = journal.load(f"{engine.directory}/{os.path.basename(other)}")
            except journal.DamagedError as error:
                return {"problem": "usage", "detail": f"cannot wait for {other}: {error}"}
            if dependency is None:
                return {"problem": "dependency", "detail": other}
            if not (dependency.end and dependency.end["state"] == "SUCCEEDED"):
                claim.setdefault("after", {})[other] = dependency.token
        state = State(claim, message)
        needs, warning = find_needs(state, self._environment, engine.queue.gpus)
        if needs:
            state.needs = claim["needs"] = needs
        taken = {"problem": "taken"}
        if request["log_dir"]:
            if journal.names(folder):
                return taken
            claim["logs"] = _make_log_folder(request["log_dir"], message["id"])
        app, claimed = App(folder, state, self._environment), False
        if secrets:
            app.secrets, in_memory = secrets, self._environments.in_memory
            claim["secrets"] = self._environments.store(secrets) if in_memory else None
        places = {
            "draft": layout.workspace_folder(engine.directory, state.token),
            "inputs": claim["outputs"],
        }
        placed = {}
        try:
            for kind in places.keys() & message.keys():
                draft = layout.workspace_folder(engine.directory, message[kind])
                if _place(draft, places[kind]):
                    placed[draft] = places[kind]
            spawning.launch_if_ready(app)
            claimed = app.writer.claim(journal.encode(claim) + line + b"\n", engine.owner["id"])
        finally:
            if not claimed and claim.get("secrets"):
                self._environments.erase(claim["secrets"])
            for draft in [] if claimed else placed:
                os.rename(placed[draft], draft)  # for the Runner to remove, which may take long
            if not claimed and "logs" in claim:
                os.rmdir(claim["logs"])
        if not claimed:
            return taken
        engine.add(app)
        return {"warning": warning} if warning else {}


def _make_log_folder(log_dir: str, app_id: str) -> str:
    """The folder is always new, so the logs of an earlier app with this id stay as they are."""
    os.makedirs(log_dir, exist_ok=True)
    folder, count = os.path.join(log_dir, app_id), 1
    while True:
        try:
            os.mkdir(folder)
            return folder
        except FileExistsError:
            count += 1
            folder = os.path.join(log_dir, f"{app_id}~{count}")


def _place(draft: str, folder: str) -> bool:
    """Move a folder that the Runner has filled into place, unless an earlier try's is there."""
    if os.path.isdir(folder):
        return False
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    os.rename(draft, folder)
    return True


def _check(request: Record) -> None:
    """A request may have been edited, and one bad app must not bring down the others."""
    numbers = [request["grace_period"], request["time_limit"] or 0]
    if checkpoint := request.get("checkpoint"):
        numbers += [checkpoint["before"], checkpoint["max_continuations"]]
        numbers.append(signal.Signals[f"SIG{checkpoint['signal']}"])
    for role in request["roles"]:
        numbers += [role["max_retries"], role["min_replicas"], role["replicas"] - 1]
        if "/" in role["name"] or role["retry_policy"] not in ("REPLICA", "ROLE", "APPLICATION"):
            raise ValueError(f"role {role['name']}")
        if not (isinstance(role["command"], list) and isinstance(role["env"], dict)):
            raise TypeError("command is a list, and env a mapping")
    if not (request["roles"] and all(number >= 0 for number in numbers)):
        raise ValueError("a count or a time is out of range")
