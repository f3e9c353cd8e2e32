"""Starting points for cloud pools. Each lists its first choice, then its fallbacks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    key: str
    label: str
    instance_types: tuple[str, ...]


PRESETS = {
    preset.key: preset
    for preset in (
        Preset("cpu", "CPU", ("m6i.xlarge", "m5.xlarge")),
        Preset("gpu_standard", "Standard GPU", ("g4dn.xlarge", "g4dn.2xlarge", "g6.xlarge")),
        Preset("gpu_high_memory", "High-memory GPU", ("g6e.xlarge", "g6e.2xlarge")),
        Preset("gpu_ampere", "Ampere", ("p4d.24xlarge", "p4de.24xlarge")),
        Preset("gpu_hopper", "Hopper", ("p5.48xlarge", "p5en.48xlarge")),
    )
}
