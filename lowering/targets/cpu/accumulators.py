"""Prints the state of a stage: how it starts, takes a vector, and finishes."""

from abc import ABC, abstractmethod

import torch

from lowering.ir import SUM, Piece, Reduce, Stage, walk
from lowering.ir.dtypes import NAMES
from lowering.loops import State, Update, Var, Window
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.expressions import ExpressionPrinter
from lowering.targets.cpu.staging import CpuSweep
from lowering.targets.cpu.text import literal

LONG_SUM = 512  # additions in each lane
LONG_CHAIN = 32  # additions, beyond which the processor cannot start on other work meanwhile


class Accumulator(ABC):
    """`name` is the C expression for the state that is in use."""

    is_small = True  # enough to be copied into registers

    def __init__(self, state: State, printer: ExpressionPrinter, costs: Costs) -> None:
        assert isinstance(state.sweep, CpuSweep)
        self.stage, self.lane = state.stage, state.sweep.lane
        self.printer, self.code, self.costs = printer, printer.code, costs
        self.folds = self.lane is None or self.lane in state.stage.over  # the lanes, at the end
        self.name = ""

    @property
    @abstractmethod
    def type(self) -> str: ...

    def start(self, state: State) -> None:
        self.declare(f"{self.type}_start()")

    def declare(self, first: str) -> None:
        self.name = self.code.name("state")
        self.code(f"{self.type} {self.name} = {first};")

    @abstractmethod
    def update(self, update: Update) -> None: ...

    @abstractmethod
    def finish(self, *results: Window) -> None: ...

    def vector(self, operand: Var | Window) -> str:
        assert isinstance(operand, Var)
        return self.printer.get(operand)


class Reduction(Accumulator):
    stage: Reduce

    def __init__(self, state: State, printer: ExpressionPrinter, costs: Costs) -> None:
        super().__init__(state, printer, costs)
        stage = self.stage
        is_chain = not state.slots and costs.vectors(stage.over, None, self.lane) >= LONG_CHAIN
        self._takes_turns = is_chain and stage.reducer is SUM and stage.dtype.is_floating_point

    @property
    def type(self) -> str:
        stage = self.stage
        is_long = self.costs.vectors(stage.over, None, self.lane) > LONG_SUM
        is_long |= not all(isinstance(axis.size, int) for axis in stage.over)
        # An online fold cascades by itself: it adds up the sums of its pieces.
        is_long &= not any(
            isinstance(x, Piece) for x in walk(stage.operands, lambda x: isinstance(x, Stage))
        )
        cascades = is_long and stage.reducer is SUM and stage.dtype == torch.float32
        kind = "two_" * self._takes_turns + "long_" * cascades + stage.reducer.name
        return f"{kind}_{NAMES[stage.dtype]}"

    def update(self, update: Update) -> None:
        dtype, vector = self.stage.dtype, self.vector(update.operands[0])
        if (count := self.printer.lanes_in_use(update.padding)) != "LANES":
            identity = f"splat_{NAMES[dtype]}({literal(self.stage.reducer.identity(dtype), dtype)})"
            vector = f"where_{NAMES[dtype]}(first_lanes({count}), {vector}, {identity})"
        self.code(f"{self.type}_add(&{self.name}, {vector});")

    def finish(self, *results: Window) -> None:
        lanes = f"{self.type}_lanes(&{self.name})"
        combine = f"{self.stage.reducer.combine}_{NAMES[self.stage.dtype]}"
        self.printer.store(results[0], f"across({combine}, {lanes})" if self.folds else lanes)
