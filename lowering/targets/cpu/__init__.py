"""The CPU target: vectorised and threaded C."""

from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.target import HEADERS, CpuTarget

__all__ = ["HEADERS", "CpuTarget", "Machine"]
