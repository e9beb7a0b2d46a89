"""The per-partition registers in which the vector and scalar engines keep fused reductions."""

from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks
from accel_backend.nki.simulator.isa.enums import reduce_cmd
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import Engine

_IDENTITIES = {"add": 0.0, "multiply": 1.0, "maximum": -np.inf, "minimum": np.inf}


class FusedReduction:
    """The row reduction that an instruction performs on its results."""

    def __init__(
        self,
        engine: Engine,
        dst: View,
        operator: str,
        command: reduce_cmd,
        result: View | None,
        initial: Any = None,
    ) -> None:
        command = checks.member(command, reduce_cmd)
        self.engine, self.operator, self.command = engine, operator, command
        self.result, self.initial = result, initial
        self.outputs = [dst]
        if result is not None:
            checks.extent("reduce_res", result, dst.shape[0], 1)
            self.outputs.append(result)
        loads = command is reduce_cmd.load_reduce
        self.inputs = checks.columns(dst, reduce_init=initial) if loads else []

    def update(self, values: np.ndarray, negate: bool = False) -> None:
        registers, rows = current_core().accumulators, len(values)
        if self.command in (reduce_cmd.reset, reduce_cmd.reset_reduce):
            registers[self.engine] = np.full(rows, _IDENTITIES[self.operator], np.float32)
        elif self.command is reduce_cmd.load_reduce:
            initial = np.ravel(checks.value_of(self.initial))
            registers[self.engine] = np.broadcast_to(initial, rows).copy()
        elif self.command is reduce_cmd.idle and self.engine is Engine.vector:
            registers.pop(self.engine, None)  # an idle vector instruction may clobber them
        if self.command not in (reduce_cmd.idle, reduce_cmd.reset):
            held = self._held(rows)
            reduced = operators.reduce_rows(self.operator, values)
            held[...] = operators.arithmetic(self.operator, held, reduced)
        if self.result is not None:
            self.result.write(-self._held(rows) if negate else self._held(rows))

    def _held(self, rows: int) -> np.ndarray:
        held = current_core().accumulators.get(self.engine)
        if held is None or len(held) < rows:
            raise refusal(
                f"the {self.engine.name} engine's accumulators are undefined here; "
                "start the reduction with reduce_cmd.reset_reduce"
            )
        return held[:rows]
