"""What the queue's records add up to, and which apps may start. It does no I/O.

Apps are served in the order in which they joined. A later one may fill a gap while the app before
it would have to wait anyway, for apps older than itself. Once only later apps are in its way, what
it needs is reserved. So it is delayed by one round of those at most.
"""

from __future__ import annotations

from collections import Counter, OrderedDict

from asyncjobx.builtin.local.records import owners
from asyncjobx.builtin.local.records.state import Record

_FILLED = 50  # percent of a GPU's memory


class Ticket:
    """One app's place in the queue."""

    def __init__(self, record: Record, number: int) -> None:
        _check(record)
        self.record = record
        self.number = number
        self.token: str = record["token"]
        self.owner: Record = record["owner"]
        self.needs: Record = record["needs"]
        self.gpus: int = self.needs.get("gpus", 0)
        self.counts: dict[str, list[int]] = self.needs.get("counts", {})
        self.lane = repr(self.needs)
        self.ancestors: set[str] = set()
        """The apps from inside which it was submitted. They lend it their GPUs."""


Shares = dict[Ticket, list[str]]
"""The devices of each of some apps."""


class Ledger:
    def __init__(self) -> None:
        self.tickets: dict[str, Ticket] = {}
        self.holders: Shares = {}
        self.lanes: dict[str, OrderedDict[Ticket, None]] = {}
        """Waiting apps with equal needs. Only the first of each lane has to be looked at."""
        self.owners: Counter[str] = Counter()
        self.usage: dict[str, int] = {}
        """The percentage of each GPU's memory that processes outside the queue have taken."""
        self.measured = self.asked = float("-inf")
        self.records = 0

    def apply(self, record: Record) -> None:
        self.records += 1
        event = record["event"]
        if event == "join" and record["token"] not in self.tickets:
            ticket = Ticket(record, self.records)
            if parent := self.tickets.get(ticket.needs.get("parent", "")):
                ticket.ancestors = {parent.token, *parent.ancestors}
            self.owners[ticket.owner["id"]] += 1
            self.tickets[ticket.token] = ticket
            self.lanes.setdefault(ticket.lane, OrderedDict())[ticket] = None
        elif event == "grant":
            self.holders[ticket := self.tickets[record["token"]]] = _texts(record["devices"])
            self._leave_lane(ticket)
        elif event == "leave":
            ticket = self.tickets.pop(record["token"])
            if self.holders.pop(ticket, None) is None:
                self._leave_lane(ticket)
            self.owners[owner := ticket.owner["id"]] -= 1
            if not self.owners[owner]:
                del self.owners[owner]
        elif event == "ask":
            self.asked = float(record["clock"])
        elif event == "usage":
            self.usage = {device: int(percent) for device, percent in record["percent"].items()}
            self.measured = self.asked = float(record["clock"])

    def snapshot(self) -> list[Record]:
        """The fewest records that give the same queue."""
        return [ticket.record for ticket in self.tickets.values()] + grant_records(self.holders)

    def held(self) -> set[str]:
        return _devices(self.holders)

    def filled(self) -> set[str]:
        return {device for device, percent in self.usage.items() if percent > _FILLED}

    def allocate(self) -> Shares:
        """The waiting apps that may start now."""
        holders, granted, reserved = dict(self.holders), Shares(), Shares()
        heads = [(next(rest), rest) for rest in map(iter, self.lanes.values())]
        while heads:
            heads.sort(key=lambda head: -head[0].number)
            ticket, rest = heads.pop()
            if (free := self._fit(ticket, holders, reserved)) is not None:
                # The emptiest first, in steps so coarse that idle GPUs stay in their order.
                free.sort(key=lambda device: self.usage.get(device, 0) // 10)
                devices = free[: ticket.gpus] + ticket.needs.get("pinned", [])
                holders[ticket] = granted[ticket] = devices
                if following := next(rest, None):
                    heads.append((following, rest))
                continue
            older = {other: held for other, held in holders.items() if other.number < ticket.number}
            if (free := self._fit(ticket, older, reserved)) is not None:
                reserved[ticket] = sorted(free, key=_devices(holders).__contains__)[: ticket.gpus]
        return granted

    def _fit(self, ticket: Ticket, holders: Shares, reserved: Shares) -> list[str] | None:
        """The devices that the app could choose from, or None if it does not fit."""
        for name, (amount, limit) in ticket.counts.items():
            used = sum(t.counts[name][0] for t in (*holders, *reserved) if name in t.counts)
            limits = [t.counts[name][1] for t in reserved if name in t.counts]
            if used + amount > min([limit, *limits]):
                return None
        if not ticket.gpus:
            return []
        lent = _devices({t: held for t, held in holders.items() if t.token in ticket.ancestors})
        taken = _devices(
            {t: held for t, held in holders.items() if t.token not in ticket.ancestors}
        )
        taken |= (_devices(reserved) | self.filled()) - lent
        free = [device for device in ticket.needs["pool"] if device not in taken]
        return free if len(free) >= ticket.gpus else None

    def _leave_lane(self, ticket: Ticket) -> None:
        del self.lanes[ticket.lane][ticket]
        if not self.lanes[ticket.lane]:
            del self.lanes[ticket.lane]


def grant_records(shares: Shares) -> list[Record]:
    return [{"event": "grant", "token": t.token, "devices": held} for t, held in shares.items()]


def _check(join: Record) -> None:
    """Every supervisor of the host computes with a ticket, so a damaged one would end them all."""
    needs = join["needs"]
    owners.check(join["owner"])
    _texts([join["id"], join["token"], needs.get("nvidia_smi") or ""])
    _texts(needs.get("pinned", []))
    numbers = [needs.get("gpus", 0)]
    for amount, limit in needs.get("counts", {}).values():
        numbers += amount, limit
    if not all(isinstance(number, int) for number in numbers):
        raise TypeError("a count is not a whole number")
    if needs.get("gpus") and not isinstance(needs["pool"], dict):
        raise TypeError("the pool is not a mapping")


def _texts(values: object) -> list[str]:
    if not isinstance(values, list) or "\0" in "".join(values):
        raise TypeError("expected a list of names")
    return values


def _devices(shares: Shares) -> set[str]:
    return {device for devices in shares.values() for device in devices}
