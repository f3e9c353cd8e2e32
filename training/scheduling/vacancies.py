"""Which few hosts of a large fleet could have room, so that a search need not try them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from training.scheduling.choosing import Holder, Machine, Need


class Vacancies:
    """It may name a host that turns out to be full, and never leaves out one that has room."""

    def __init__(self, machines: Sequence[Machine]) -> None:
        self._machines = {machine.host_id: machine for machine in machines}
        self._hosts_of: dict[int, set[int]] = defaultdict(set)
        self._loose: set[int] = set()
        for machine in machines:
            for card in machine.cards:
                if card.holder:
                    self._hosts_of[card.holder.run_id].add(machine.host_id)
                if card.free or not card.holder or card.holder.leaving:
                    self._loose.add(machine.host_id)

    def note_leaving(self, holder: Holder) -> None:
        self._loose |= self._hosts_of[holder.run_id]

    def for_need(self, need: Need, gone: Iterable[Holder] = ()) -> list[Machine]:
        """Once these runs have gone. The host with its checkpoints matters even when full."""
        if not need.gpus:
            return list(self._machines.values())
        ids = self._loose.union(*(self._hosts_of[holder.run_id] for holder in gone))
        ids.add(need.checkpoint_host_id or 0)
        return [self._machines[host_id] for host_id in ids if host_id in self._machines]
