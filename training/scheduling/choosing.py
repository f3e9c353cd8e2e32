"""Choosing hosts for a run, or saying why there are none. No database, no clock."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

# Jobs with no GPU still share a host's processors and memory.
MOST_JOBS_WITHOUT_GPUS = 8


@dataclass
class Card:
    uuid: str
    name: str
    healthy: bool
    free: bool


@dataclass
class Machine:
    """A host whose agent is asking for jobs."""

    host_id: int
    name: str
    team_id: int | None = None
    account_id: int | None = None
    region: str = ""
    instance_type: str = ""
    spot: bool = False
    launched_by: str = ""
    closed: bool = False
    """It is drained, or about to stop."""
    cards: list[Card] = field(default_factory=list)
    jobs_without_gpus: int = 0
    purpose: str = ""
    gpu_count: int = 0
    hourly_micros: int | None = None


@dataclass(frozen=True)
class Need:
    label: str
    team_id: int
    gpus: int = 1
    nodes: int = 1
    gpu_model: str = ""
    instance_types: Sequence[str] = ()
    allows_spot: bool = True
    account_id: int | None = None
    """Set when only this account's machines can reach its checkpoints."""
    avoid: Collection[int] = ()
    last_host_id: int | None = None
    checkpoint_host_id: int | None = None
    awaited_host: str = ""
    """The name of that host, for as long as its silence does not yet mean that it is lost."""


@dataclass(frozen=True)
class Seat:
    machine: Machine
    cards: list[Card]


@dataclass(frozen=True)
class Choice:
    seats: Sequence[Seat] = ()
    """Node 0 first. Empty if it must wait."""
    why_not: str = ""
    may_launch: bool = True


def is_model(wanted: str, name: str) -> bool:
    """By whole words, so that an L4 is not an L40S, nor an A10 an A100."""
    pattern = rf"(?<![a-z0-9]){re.escape(wanted.strip())}(?![a-z0-9])"
    return not wanted or bool(re.search(pattern, name, re.IGNORECASE))


def choose(need: Need, machines: Sequence[Machine]) -> Choice:
    if need.awaited_host and all(m.host_id != need.checkpoint_host_id for m in machines):
        return _waiting_for(need.awaited_host)
    allowed = [machine for machine in machines if _may_use(need, machine)]
    home = next((m for m in allowed if m.host_id == need.checkpoint_host_id and not m.closed), None)
    # Moving would lose its only checkpoints, so it waits for a host that is merely busy.
    if home and sum(card.healthy for card in home.cards) < need.gpus:
        home = None
    groups = defaultdict(list)
    for machine in sorted(allowed, key=lambda machine: _rank(need, machine)):
        if not machine.closed and machine.host_id not in need.avoid:
            # The nodes of a run must reach each other, and have the same GPUs.
            place = (machine.launched_by, machine.account_id, machine.region)
            for model, cards in _room(need, machine).items():
                groups[*place, model].append(Seat(machine, cards))
    for seats in groups.values():
        if len(seats) >= need.nodes and home in (None, seats[0].machine):
            return Choice(seats[: need.nodes])
    if home:
        return _waiting_for(home.name)
    return Choice((), _why_not(need, [m for m in allowed if not m.launched_by], bool(machines)))


def once_free(need: Need, machines: Sequence[Machine]) -> Sequence[Seat]:
    """Where it would go if nothing else were running."""
    emptied = [
        replace(m, jobs_without_gpus=0, cards=[replace(c, free=c.healthy) for c in m.cards])
        for m in machines
    ]
    return choose(need, emptied).seats


def _waiting_for(host: str) -> Choice:
    return Choice((), f"It waits for {host}, which has its checkpoints.", may_launch=False)


def take(seats: Sequence[Seat]) -> None:
    for seat in seats:
        seat.machine.jobs_without_gpus += not seat.cards
        for card in seat.cards:
            card.free = False


def _may_use(need: Need, machine: Machine) -> bool:
    if machine.launched_by:
        return machine.launched_by == need.label
    return (
        machine.team_id in (None, need.team_id)
        and (not need.instance_types or machine.instance_type in need.instance_types)
        and (need.allows_spot or not machine.spot)
        and need.account_id in (None, machine.account_id)
    )


def _rank(need: Need, machine: Machine) -> tuple[int, ...]:
    """The tightest fit keeps whole hosts free for the runs that need them."""
    return (
        machine.host_id != need.checkpoint_host_id,
        not machine.launched_by,
        machine.host_id != need.last_host_id,
        machine.team_id is None,
        sum(card.free for card in machine.cards) if need.gpus else machine.jobs_without_gpus,
        len(machine.cards),
        machine.host_id,
    )


def _room(need: Need, machine: Machine) -> dict[str, list[Card]]:
    """By GPU model."""
    if not need.gpus:
        return {"": []} if machine.jobs_without_gpus < MOST_JOBS_WITHOUT_GPUS else {}
    free = defaultdict(list)
    for card in machine.cards:
        if card.free and (machine.launched_by or is_model(need.gpu_model, card.name)):
            free[card.name].append(card)
    return {name: cards[: need.gpus] for name, cards in free.items() if len(cards) >= need.gpus}


def _why_not(need: Need, machines: Sequence[Machine], any_at_all: bool) -> str:
    if not machines:
        if any_at_all:
            return "None of the hosts that allow runs is open to its team and of the kind it needs."
        return "No host's agent is running with --allow-runs."
    where = "one host" if need.nodes == 1 else f"each of {need.nodes} hosts on one network"
    there = f"the {len(machines)} hosts" if len(machines) > 1 else "the one host"
    taking = [m for m in machines if not m.closed and m.host_id not in need.avoid]
    if not need.gpus:
        full = sum(m.jobs_without_gpus >= MOST_JOBS_WITHOUT_GPUS for m in taking)
        counts = {"full": full, "drained or stopping": len(machines) - len(taking)}
        return f"It needs room on {where}. It can use {there}{_listed(counts)}."

    def cards(of: Sequence[Machine]) -> list[Card]:
        return [card for m in of for card in m.cards if is_model(need.gpu_model, card.name)]

    healthy = [card for card in cards(taking) if card.healthy]
    counts = {
        "free": sum(card.free for card in healthy),
        "in use": sum(not card.free for card in healthy),
        "unhealthy, silent or split by MIG": len(cards(taking)) - len(healthy),
        "on hosts that take no work now": len(cards(machines)) - len(cards(taking)),
    }
    kind = f"{need.gpu_model} GPU".strip()
    return (
        f"It needs {need.gpus} free {kind}{'s' * (need.gpus > 1)} on {where}. Of those, {there} "
        f"that it can use {'have' if len(machines) > 1 else 'has'} "
        f"{len(cards(machines)) or 'none'}{_listed(counts)}."
    )


def _listed(counts: dict[str, int]) -> str:
    told = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f": {told}" if told else ""
