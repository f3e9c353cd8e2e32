"""Remembers which GPU was where, so that one that stops answering can still be named."""

from __future__ import annotations

from pathlib import Path

from gpuledger_agent import files, limits
from gpuledger_agent.clock import boot_id
from gpuledger_agent.limits import Json

_IDENTITY = ("uuid", "index", "name", "pci_bus_id", "memory_total_mib", "mig_enabled")
_UNLISTED = limits.problem("lost", "The driver no longer lists this GPU.")


class Inventory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._boot_id = boot_id()
        self._known: dict[str, Json] = {}
        saved = files.load_note(path)
        # A reboot can renumber the GPUs, and so can a change in how many there are.
        same_boot = self._boot_id is not None and saved.get("boot_id") == self._boot_id
        self._saved: list[Json] = saved.get("gpus", []) if same_boot else []

    def complete(self, gpus: list[Json], count: int) -> list[Json]:
        """Fill in the identity of these of the `count` GPUs. Returns those that have vanished."""
        if len(self._saved) == count:
            self._known = {gpu["uuid"]: gpu for gpu in self._saved}
        self._saved = []
        before = dict(self._known)
        named = {gpu.get("uuid") for gpu in gpus}
        missing = {uuid: gpu for uuid, gpu in before.items() if uuid not in named}
        for gpu in gpus:
            if gpu.get("uuid") is None:
                here = (uuid for uuid, was in missing.items() if was["index"] == gpu["index"])
                gpu["uuid"] = next(here, None)
                missing.pop(gpu["uuid"], None)
            was = before.get(gpu["uuid"], {})
            gpu.update({key: was[key] for key in was if gpu.get(key) is None})
            gpu["mig_enabled"] = bool(gpu.get("mig_enabled"))
            if gpu["uuid"]:
                self._known[gpu["uuid"]] = {key: gpu.get(key) for key in _IDENTITY}
        if self._known != before:
            note = {"boot_id": self._boot_id, "gpus": list(self._known.values())}
            files.save_note(self._path, note)
        if len(gpus) < count:  # a GPU that has yet to answer could be any of the missing
            return []
        return [{**gpu, "problem": _UNLISTED} for gpu in missing.values()]
