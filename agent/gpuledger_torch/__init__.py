"""Checkpoints, progress reports and mixed precision for a plain PyTorch loop."""

from gpuledger_torch._errors import CheckpointError
from gpuledger_torch._manager import CheckpointManager
from gpuledger_torch._stepper import Stepper

__all__ = ["CheckpointError", "CheckpointManager", "Stepper"]
