"""Show what a tracker has recorded: runs, their metadata and artifacts, and their lineage."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from asyncjobx.cli import output
from asyncjobx.cli.selection import Selection, is_glob, matcher
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import AsyncJobXError, BackendUnavailableError, UsageError, suggestion
from asyncjobx.plugins.loading.discovery import describe_failure
from asyncjobx.plugins.tracking.runs import RunReader
from asyncjobx.plugins.tracking.urls import without_credentials
from asyncjobx.plugins.tracking.writers import DEFAULT_TRACKER, TrackerSetup

_Rows = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing = parser.add_subparsers(required=True, metavar="list").add_parser(
        "list", help="list what is recorded"
    )
    topics = listing.add_subparsers(required=True, metavar="WHAT")

    def topic(name: str, query: Callable[..., object], help: str) -> argparse.ArgumentParser:
        sub = topics.add_parser(name, help=help, description=help)
        sub.set_defaults(query=query)
        sub.add_argument("--tracker", help="which tracker to ask (default: the first configured)")
        output.add_json_flag(sub)
        if name != "jobs":
            about = "a handle, an app id or a glob of ids; add #UID for an earlier run"
            sub.add_argument("runs", nargs="+", metavar="RUN", help=about)
        if name in ("artifacts", "lineage"):
            sub.add_argument("--artifact", help="only this artifact")
        return sub

    jobs = topic("jobs", _jobs, "the recorded runs")
    jobs.add_argument(
        "--parent-run-id",
        "--parent_run_id",
        dest="runs",
        action="append",
        metavar="RUN",
        help="only runs that have this one as a source",
    )
    topic("metadata", _metadata, "a run's metadata")
    topic("artifacts", _artifacts, "a run's artifacts")
    lineage = topic("lineage", _lineage, "the runs that a run came from, and those that came of it")
    direction = lineage.add_mutually_exclusive_group()
    direction.add_argument("--sources-only", action="store_true")
    direction.add_argument("--descendants-only", action="store_true")


async def _prepare(args: argparse.Namespace) -> tuple[str, TrackerSetup, list[str]]:
    async with open_session(args) as (runner, engine):
        trackers = engine.config.trackers
        name = args.tracker or next(iter(trackers), DEFAULT_TRACKER)
        home = engine.home.path if engine.home else None
        setup = TrackerSetup(engine.registry, name, trackers.get(name, {}), home)
        selection = Selection(runner)
        known = await selection.read_home() if args.runs else {}
        if args.runs and args.query is not _jobs:  # a parent's name may be anything
            args.runs = [f"{word}-*" if selection.is_sweep(word) else word for word in args.runs]
        return name, setup, [handle for handles in known.values() for handle in handles]


def run(args: argparse.Namespace) -> int:
    # A tracker's calls block, and inside the event loop Ctrl-C would have to wait for them.
    name, setup, handles = asyncio.run(_prepare(args))
    try:
        tracker = RunReader(setup.make())
        data = args.query(tracker, _resolve(tracker, args.runs, handles) if args.runs else [], args)
    except AsyncJobXError:
        raise
    except Exception as error:
        cause = without_credentials(describe_failure(error))
        raise BackendUnavailableError(f"tracker {name}: {cause}") from None
    if args.json:
        output.print_json(data)
        return 0
    rows = data if isinstance(data, list) else [{"key": k, "value": v} for k, v in data.items()]
    if rows:
        headers = [key.upper().replace("_", " ") for key in rows[0]]
        output.print_table(headers, [[*map(_cell, row.values())] for row in rows])
    else:
        output.say(f"tracker {name} has recorded none")
    return 0


def _cell(value: object) -> object:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else value


def _names_one(args: argparse.Namespace) -> bool:
    """Whether one run was typed. The output's shape must not depend on what a glob found."""
    return len(args.runs) == 1 and not is_glob(args.runs[0])


def _jobs(tracker: RunReader, parents: list[str], args: argparse.Namespace) -> _Rows:
    children = (child for parent in parents for child in tracker.descendants(parent))
    return [{"run_id": i} for i in dict.fromkeys(children if parents else tracker.run_ids())]


def _metadata(
    tracker: RunReader, runs: list[str], args: argparse.Namespace
) -> _Rows | dict[str, Any]:
    if _names_one(args):
        return dict(tracker.metadata(runs[0]))
    return [
        {"run_id": run_id, "key": key, "value": value}
        for run_id in runs
        for key, value in tracker.metadata(run_id).items()
    ]


def _artifacts(tracker: RunReader, runs: list[str], args: argparse.Namespace) -> _Rows:
    return [
        ({} if _names_one(args) else {"run_id": run_id}) | dataclasses.asdict(artifact)
        for run_id in runs
        for artifact in tracker.artifacts(run_id).values()
        if args.artifact in (None, artifact.name)
    ]


def _lineage(tracker: RunReader, runs: list[str], args: argparse.Namespace) -> _Rows:
    def sources(run_id: str) -> Iterator[tuple[str, str | None]]:
        return ((source.source_run_id, source.artifact_name) for source in tracker.sources(run_id))

    def descendants(run_id: str) -> Iterator[tuple[str, str | None]]:
        for child in tracker.descendants(run_id):
            yield from (
                (child, artifact) for source, artifact in sources(child) if source == run_id
            )

    rows = []
    if not args.descendants_only:
        rows += _walk(runs, "source", sources, args.artifact)
    if not args.sources_only:
        rows += _walk(runs, "descendant", descendants, args.artifact)
    return rows


def _walk(
    starts: list[str],
    relation: str,
    neighbours: Callable[[str], Iterable[tuple[str, str | None]]],
    artifact: str | None,
) -> _Rows:
    """Breadth first. `artifact` chooses among the first steps only."""
    rows, seen, queue = [], set(starts), deque((start, 1) for start in starts)
    while queue:
        via, depth = queue.popleft()
        for run_id, name in neighbours(via):
            if depth > 1 or artifact in (None, name):
                link = {"run_id": run_id, "of": via, "artifact": name}
                rows.append({"relation": relation, "depth": depth, **link})
                if run_id not in seen:
                    seen.add(run_id)
                    queue.append((run_id, depth + 1))
    return rows


def _resolve(tracker: RunReader, words: list[str], handles: list[str]) -> list[str]:
    """The runs that handles, ids and globs mean. A parent need not have recorded anything."""
    known = list(tracker.run_ids())

    def runs_meant(word: str) -> list[str]:
        if word in known:
            return [word]
        means = matcher([word])
        # Only a word with a `#` means earlier runs.
        names = [i for i in known + handles if "#" in word or "#" not in i or "://" not in i]
        if is_glob(word) and (found := list(filter(means, dict.fromkeys(names)))):
            return found
        app, _, uid = word.partition("#")
        for handle in filter(matcher([app]), names if uid else ()):
            if uid in tracker.uids(handle):
                return [tracker.name(f"{handle}#{uid}")]
        matches = [i for i in known if i.endswith(f"/{word}")] or [
            i for i in (word, *filter(means, handles)) if list(tracker.descendants(i))
        ]
        if len(matches) > 1 and matches[0] != word:
            raise UsageError(f"{word!r} could be {' or '.join(matches)}")
        if not matches:
            raise UsageError(f"the tracker has no run {word!r}{suggestion(word, known)}")
        return matches[:1]

    return list(dict.fromkeys(run_id for word in words for run_id in runs_meant(word)))
