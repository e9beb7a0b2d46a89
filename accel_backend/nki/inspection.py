"""Checks a kernel against a chip and estimates its time, from its arguments' shapes alone."""

from dataclasses import dataclass
from typing import Any

from accel_backend.nki.simulator.launch import TensorSpec, jit
from accel_backend.nki.simulator.memory import Buffer
from lowering.targets.nki import costs
from lowering.targets.nki.chips import PARTITIONS, chip_named

__all__ = ["Inspection", "TensorSpec", "inspect"]


@dataclass(frozen=True)
class Inspection:
    """What a kernel needs. SBUF and PSUM are peaks on one core, over all its 128 partitions."""

    chip: str
    sbuf_bytes: int
    psum_bytes: int
    hbm_bytes: int  # read and written, by all cores
    estimated_seconds: float  # of the whole launch, by the cost model
    instructions: int  # in one core's program, where a rolled loop's body counts once

    def __str__(self) -> str:
        return (
            f"{self.chip}: {self.sbuf_bytes:,} bytes of SBUF, {self.psum_bytes:,} of PSUM, "
            f"{self.hbm_bytes:,} moved to or from HBM, {self.instructions:,} instructions, "
            f"an estimated {self.estimated_seconds * 1e6:,.1f} us"
        )


def inspect(kernel: Any, *args: Any, chip: str = "trn2", **kwargs: Any) -> Inspection:
    """Run a simulated kernel without data. `kernel[2]` inspects it on two cores.

    Tensor arguments are `TensorSpec`s or arrays. Raises `SimulationError` if the kernel breaks a
    rule that does not depend on values.
    """
    outcomes = jit(kernel).run(chip_named(chip), args, kwargs, shapes_only=True)
    timelines = [outcome.core.timeline for outcome in outcomes]
    return Inspection(
        chip=chip,
        sbuf_bytes=PARTITIONS * max(outcome.peak_bytes[Buffer.sbuf] for outcome in outcomes),
        psum_bytes=PARTITIONS * max(outcome.peak_bytes[Buffer.psum] for outcome in outcomes),
        hbm_bytes=sum(timeline.hbm_bytes for timeline in timelines),
        estimated_seconds=costs.LAUNCH_SECONDS + max(timeline.end for timeline in timelines),
        instructions=max(outcome.core.instructions for outcome in outcomes),
    )
