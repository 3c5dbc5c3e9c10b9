"""Works out what an app must queue for on this machine, and refuses what can never fit."""

from __future__ import annotations

from asyncjobx.builtin.local.records.owners import MARKER
from asyncjobx.builtin.local.records.state import Record, Replica, State
from asyncjobx.builtin.local.supervisor.gpus import VISIBLE, Gpus


class NeverFitsError(Exception):
    """The app would wait for ever."""


def find_needs(state: State, environment: dict[str, str], gpus: Gpus) -> tuple[Record, str | None]:
    """The claim's `needs`, which are empty if the app does not queue, and perhaps a warning."""
    needs: Record = {}
    if counts := _counts(state.request):
        needs["counts"] = counts
    if not any(role.get("gpus") for role in state.roles):
        return needs, None
    program = gpus.find_program(environment)
    if VISIBLE in environment:
        pool, where = gpus.named(program, environment[VISIBLE]), f"the submitter's {VISIBLE}"
    else:
        pool, where = {key: i for i, key in gpus.installed(program).items()}, "this machine"
    wanted = 0
    pinned: dict[str, str] = {}
    for replica in state.replicas:
        role = state.roles[replica.role]
        wanted += _gpus_to_assign(role)
        if role.get("gpus") and VISIBLE in role["env"]:
            names = role["env"][VISIBLE].replace("${replica_id}", str(replica.number))
            pinned |= gpus.named(program, names)
    if pinned:
        needs["pinned"] = list(pinned)
    if not wanted:
        return needs, None
    asks = f"{state.app['name']} asks for {wanted} GPU{'s' * (wanted > 1)}, and {where} shows"
    if not pool:
        return needs, f"{asks} none; it starts without waiting for any"
    pool = {key: name for key, name in pool.items() if key not in pinned}
    if wanted > len(pool):
        raise NeverFitsError(
            f"{asks} {len(pool)}{' beside those that its roles name' * bool(pinned)}; to let "
            f"replicas share GPUs, set {VISIBLE} in the role's env"
        )
    needs |= {"gpus": wanted, "pool": pool, "nvidia_smi": program}
    if MARKER in environment:
        needs["parent"] = environment[MARKER].partition(".")[0]
    return needs, None


def devices_of(state: State, replica: Replica) -> str:
    """A replica's share of the devices that its app was given, as `CUDA_VISIBLE_DEVICES`."""
    if not (state.devices and "pool" in state.needs):
        return ""
    each = _gpus_to_assign(state.roles[replica.role])
    first = sum(_gpus_to_assign(role) * role["replicas"] for role in state.roles[: replica.role])
    first += each * replica.number
    return ",".join(state.needs["pool"][key] for key in state.devices[first : first + each])


def _gpus_to_assign(role: Record) -> int:
    return 0 if VISIBLE in role["env"] else _whole(role.get("gpus", 0))


def _counts(request: Record) -> dict[str, list[int]]:
    """For each thing that is only counted: how much the app takes, and the limit that it obeys."""
    counts = {}
    if limit := _whole(request.get("cpus") or 0):
        cpus = sum(_whole(role.get("cpus", 1)) * role["replicas"] for role in request["roles"])
        if cpus > limit:
            raise NeverFitsError(f"the app asks for {cpus} CPUs, and the option cpus is {limit}")
        counts["cpus"] = [cpus, limit]
    if limit := _whole(request.get("max_running") or 0):
        counts["apps"] = [1, limit]
    if (group := request.get("group")) and (limit := _whole(group["limit"] or 0)):
        counts[f"sweep {group['name']}"] = [1, limit]
    return counts


def _whole(number: object) -> int:
    """A request may have been edited, and every supervisor in the queue computes with these."""
    if not isinstance(number, int) or number < 0:
        raise ValueError(f"{number!r} is not a count")
    return number
