"""Checkpoints, progress reports, mixed precision and sizing for a plain PyTorch loop."""

from gpuledger_torch._errors import CheckpointError
from gpuledger_torch._manager import CheckpointManager
from gpuledger_torch._stepper import Stepper
from gpuledger_torch._trace import trace
from gpuledger_torch._tracing.errors import TraceError
from gpuledger_torch._tracing.profile import Profile

__all__ = ["CheckpointError", "CheckpointManager", "Profile", "Stepper", "TraceError", "trace"]
