"""How a simulated job behaves, and what it prints. Nothing here depends on its command."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from simulator.readings import noise

_WARM_UP = 0.03
_PEAK_RATE = 3e-4

SIMULATED = "This run is simulated: its code is not fetched, and its command is not executed."


class Mishap(NamedTuple):
    """What befalls an attempt's last node, some seconds after it gets its job."""

    kind: Literal["reclaimed", "reclaimed_unwarned", "gpu_lost"]
    after_s: int


@dataclass(frozen=True)
class Script:
    """The defaults are a visitor's run, which is over in about two minutes."""

    steps: int = 400
    step_s: float = 0.25
    log_every: int = 10
    save_every: int = 100
    boot_s: int = 0
    """From a launched machine's start to its agent's."""
    setup_s: int = 5
    save_s: int = 4
    first_loss: float = 4.2
    last_loss: float = 1.3
    memory: float = 0.78
    hangs_at: int | None = None
    out_of_memory_at: int | None = None
    mishaps: tuple[Mishap, ...] = ()
    """One for each of its first attempts."""
    serves: bool = False
    """It is a replica of the company's service, and does not train."""

    def metrics(self, seed: int, step: int, total: int) -> dict[str, float | None]:
        done = step / total
        falling = 0.75 / (1 + 40 * done) ** 0.9 + 0.25 * (1 - done) ** 2
        loss = self.last_loss + (self.first_loss - self.last_loss) * falling
        cosine = 0.55 + 0.45 * math.cos(math.pi * done)
        return {
            "loss": round(loss * (0.975 + 0.05 * noise(seed, step)), 4),
            "grad_norm": round(0.4 + 1.5 * falling + 0.3 * noise(seed + 1, step) ** 6, 3),
            "lr": round(_PEAK_RATE * min(done / _WARM_UP, cosine), 9),
        }

    def pace(self, seed: int, step: int) -> float:
        return round(self.step_s * (0.98 + 0.04 * noise(seed + 2, step)), 4)

    def line(self, seed: int, step: int, total: int) -> str:
        now = self.metrics(seed, step, total)
        return (
            f"step {step}/{total}  loss {now['loss']:.4f}  grad_norm {now['grad_norm']:.2f}  "
            f"lr {now['lr']:.2e}  {self.pace(seed, step):.2f} s/step"
        )


def out_of_memory(total_mib: int) -> str:
    return (
        "Traceback (most recent call last):\n"
        '  File "train.py", line 142, in <module>\n'
        "    loss = model(batch).loss\n"
        '  File "model.py", line 88, in forward\n'
        "    scores = (query @ key.transpose(-2, -1)).softmax(dim=-1)\n"
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.25 GiB. GPU 0 has a total "
        f"capacity of {total_mib / 1024:.2f} GiB of which 1.12 GiB is free."
    )
