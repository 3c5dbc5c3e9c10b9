"""The driver's use of Ray: the job's entry, placement groups and actors."""

from __future__ import annotations

import asyncio
import json
import os
from collections import Counter
from typing import Any

import ray  # type: ignore[import-not-found]

from .formats import REPORT_KEY
from .launcher import Launcher

Bundle = dict[str, float]
Lost = ray.exceptions.RayError
"""What a call raises once its actor or node is gone."""
OutOfMemory = ray.exceptions.OutOfMemoryError


def draining_nodes() -> set[str]:
    """The ids of the nodes that have been given notice, as before a preemption."""
    try:
        return set(ray._private.state.state.get_draining_nodes())
    except Exception:  # This is no public interface. Without it, such a node is just lost later.
        return set()


class JobEntry:
    """The job's entry in Ray's store, which the Jobs API serves.

    That API has no way to update a job, and only what is in this entry comes with its listing.
    """

    def __init__(self, app_id: str) -> None:
        from ray.experimental import internal_kv  # type: ignore[import-not-found]

        self._store = internal_kv
        self._key = f"_ray_internal_job_info_{app_id}".encode()
        self._supervisor = os.getppid()
        entry = self._read()
        if not entry:
            raise SystemExit(f"asyncjobx cannot find the job's entry in Ray {ray.__version__}")
        self.run: int = entry["start_time"]

    def write(self, report: dict[str, Any]) -> None:
        text, entry = json.dumps(report, separators=(",", ":")), self._read()
        # Ray writes the entry only before we start and after we or our supervisor have ended.
        ours = entry.get("start_time") == self.run and entry["status"] == "RUNNING"
        if ours and os.getppid() == self._supervisor:
            entry["metadata"] = {**(entry.get("metadata") or {}), REPORT_KEY: text}
            self._store._internal_kv_put(self._key, json.dumps(entry).encode(), namespace=b"job")

    def _read(self) -> dict[str, Any]:
        return dict(json.loads(self._store._internal_kv_get(self._key, namespace=b"job") or "{}"))


class Group:
    """A placement group. Ray releases it when the driver ends, however it ends."""

    def __init__(self, bundles: list[Bundle], strategy: str) -> None:
        self._bundles = bundles
        self._strategy = strategy
        self._group = ray.util.placement_group(bundles, strategy)

    def renew(self) -> None:
        """Release the bundles, which ends their actors, and ask for them again."""
        ray.util.remove_placement_group(self._group)
        self._group = ray.util.placement_group(self._bundles, self._strategy)

    async def placed(self, index: int = 0) -> str:
        """Wait until all bundles have nodes, and this one's is not draining. Returns that node."""
        pause = 0.02
        while True:
            table = self._table()
            node = table["bundles_to_node_id"].get(index)
            if table["state"] == "CREATED" and node not in draining_nodes():
                return str(node)
            await asyncio.sleep(pause)
            pause = min(1.0, pause * 1.3)

    def why_pending(self) -> str:
        kinds = Counter(map(_amounts, self._bundles))
        wanted = " and ".join(f"{count} x ({kind})" for kind, count in kinds.items())
        if self._table().get("stats", {}).get("scheduling_state") == "INFEASIBLE":
            return f"the cluster's present nodes cannot hold {wanted} ({self._strategy})"
        return f"waiting for {wanted} to be free at once"

    def launcher(self, index: int, node: str) -> Any:
        bundle = dict(self._bundles[index])
        cpus, memory = bundle.pop("CPU", 0), bundle.pop("memory", None)
        # An actor costs a process, so use one only to reach another node or to get devices.
        if not bundle and node == ray.get_runtime_context().get_node_id():
            return Launcher()
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, index)
        actor = ray.remote(Launcher).options(
            num_cpus=cpus,
            num_gpus=bundle.pop("GPU", 0),
            memory=memory,
            resources=bundle,
            scheduling_strategy=place,
        )
        return _Actor(actor.remote())

    def _table(self) -> Any:
        return ray.util.placement_group_table(self._group)


class _Actor:
    """Lets an actor be called like a local object."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name).remote


def _amounts(bundle: Bundle) -> str:
    return ", ".join(
        f"{amount / 2**20:.0f} MB" if name == "memory" else f"{amount:g} {name}"
        for name, amount in bundle.items()
    )
