"""Elements that were never written, in a tile that is otherwise in use.

Kernels often work on a whole tile and keep only the part that they filled. So an instruction whose
results each depend on known elements passes its gaps on, and whatever else reads one is refused.
"""

import numpy as np

from accel_backend.nki.simulator.view import View


class Gaps:
    """Reads the operands of one instruction, and writes its result with their gaps."""

    def __init__(self) -> None:
        self.mask: np.ndarray | None = None  # [partitions, elements per partition], or a column

    def rows(self, tile: View) -> np.ndarray:
        """Ones stand in the gaps, since every operator takes those."""
        unwritten = tile.unwritten()
        if unwritten is None or unwritten.all():
            return tile.rows()
        mask = unwritten.reshape(tile.shape[0], -1)
        self.mask = mask if self.mask is None else self.mask | mask
        values = tile.resolved().elements().reshape(mask.shape)
        return np.where(mask, np.ones((), values.dtype), values)

    def floats(self, operand: View | float) -> np.ndarray:
        if not isinstance(operand, View):
            return np.asarray(operand, np.float32)
        return operand.as_floats(self.rows(operand))

    def patched(self, values: np.ndarray) -> np.ndarray:
        """Intermediate results, with ones in the gaps again."""
        return values if self.mask is None else np.where(self.mask, np.float32(1), values)

    def transpose(self) -> None:
        self.mask = None if self.mask is None else self.mask.T

    def write(self, dst: View, values: np.ndarray) -> None:
        dst.write(values)
        self.leave_in(dst)

    def leave_in(self, dst: View) -> None:
        if self.mask is not None:
            rows = len(self.mask)
            dst.forget(np.broadcast_to(self.mask, (rows, dst.size // rows)))
