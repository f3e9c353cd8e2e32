"""Simulated hosts, whose reports are as large and as noisy as a real agent's on eight H100s."""

import json
import random
from dataclasses import dataclass

GPUS = 8
SAMPLES = 10
"""Of each GPU, in a report."""
GPU_SAMPLES = GPUS * SAMPLES
VALUES = SAMPLES * (GPUS * 11 + 2)

Series = dict[str, list[float]]


def _gpu_series(dice: random.Random, busy_share: float) -> Series:
    """Power and energy waver to the milliwatt, as NVML's do."""
    busy = dice.random() < busy_share

    def around(middle: float, spread: float) -> list[int]:
        return [round(middle + dice.uniform(-spread, spread)) for _ in range(SAMPLES)]

    milliwatts, swing = (dice.randint(450_000, 650_000), 40_000) if busy else (72_000, 1_500)
    return {
        "utilization": around(96, 4) if busy else [0] * SAMPLES,
        "memory_utilization": around(dice.randint(30, 60), 6) if busy else [0] * SAMPLES,
        "memory_used_mib": [dice.randint(30_000, 80_000) if busy else 0] * SAMPLES,
        "power_w": [value / 1000 for value in around(milliwatts, swing)],
        "energy_mj": around(milliwatts, swing),
        "temperature_c": around(dice.randint(58, 74) if busy else 33, 1),
        "sm_clock_mhz": [15 * step for step in around(130, 2)] if busy else [345] * SAMPLES,
        "memory_clock_mhz": [2619] * SAMPLES,
        "throttle_reasons": [dice.choice((0, 0, 4)) if busy else 1 for _ in range(SAMPLES)],
        "ecc_corrected": [0] * SAMPLES,
        "ecc_uncorrected": [0] * SAMPLES,
    }


def _host_series(dice: random.Random) -> Series:
    return {
        "cpu_percent": [round(dice.uniform(30, 50), 1) for _ in range(SAMPLES)],
        "memory_used_mib": [dice.randint(400_000, 400_500) for _ in range(SAMPLES)],
    }


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Readings:
    """Ten samples of a host and its GPUs."""

    host: Series
    gpus: list[Series]

    def as_template(self) -> bytes:
        """A request body with gaps for the times, the interval and the host's number."""
        host = {"agent_version": "0.1.0", "driver_version": "580.95.05", "cuda_version": "13.0"}
        host |= {"problem": None, "cpu_count": 192, "memory_total_mib": 2_097_152, **self.host}
        gpus = [
            {
                "uuid": f"GPU-@HOST@-51a0-4000-8000-{index:012x}",
                "index": index,
                "name": "NVIDIA H100 80GB HBM3",
                "pci_bus_id": f"00000000:{0x53 + 17 * index:02X}:00.0",
                "memory_total_mib": 81_559,
                "memory_reserved_mib": 480,
                "power_limit_w": 700.0,
                "remapped_rows": {"corrected": 0, "uncorrected": 0}
                | {"pending": False, "failed": False},
                "recovery_action": 0,
                "mig_enabled": False,
                "mig_devices": [],
                "processes": [{"pid": 4100 + index, "name": "python", "memory_used_mib": used}]
                if (used := series["memory_used_mib"][0])
                else [],
                "series": series,
            }
            for index, series in enumerate(self.gpus)
        ]
        return b'{"reports":[{@WHEN@,"host":%b,"gpus":%b}]}' % (_encode(host), _encode(gpus))


def readings(count: int = 211, busy_share: float = 0.8) -> list[Readings]:
    """Hosts take these in turn, since making each report afresh would starve the server."""
    dice = random.Random(1)
    return [
        Readings(_host_series(dice), [_gpu_series(dice, busy_share) for _ in range(GPUS)])
        for _ in range(count)
    ]


def report(template: bytes, host: int, times: list[int], interval: float) -> bytes:
    when = b'"times":%b,"interval":%b' % (_encode(times), _encode(interval))
    return template.replace(b"@WHEN@", when).replace(b"@HOST@", b"%08x" % host)
