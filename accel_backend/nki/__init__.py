"""For authors of NKI kernels: a strict simulator, and a topk to call on a tile."""

from accel_backend.nki.simulator.errors import SimulationError
from accel_backend.nki.simulator.modules import simulated

__all__ = ["SimulationError", "simulated"]
