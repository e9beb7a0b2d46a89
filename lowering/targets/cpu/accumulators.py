"""Prints the state of each kind of stage: how it starts, takes a vector, and finishes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lowering.ir import SUM, Carry, Reduce, TopK
from lowering.ir.dtypes import NAMES
from lowering.loops import State, Update, Var, Window
from lowering.sizes import Size, product
from lowering.targets.cpu.costs import Costs, Method
from lowering.targets.cpu.expressions import ExpressionPrinter
from lowering.targets.cpu.staging import CpuSweep
from lowering.targets.cpu.text import c_size, literal

LONG_SUM = 512  # additions in each lane


@dataclass(frozen=True)
class Order:
    """One inclusion of `select.h`."""

    dtype: torch.dtype
    largest: bool
    nan_first: bool | None

    @staticmethod
    def of(topk: TopK) -> "Order":
        nan_first = topk.nan_first if topk.dtype.is_floating_point else None
        return Order(topk.dtype, topk.largest, nan_first)

    @property
    def element(self) -> str:
        return NAMES[self.dtype]

    @property
    def key(self) -> str:
        return f"i{8 * self.dtype.itemsize}"

    @property
    def name(self) -> str:
        is_usual = self.nan_first in (None, self.largest)
        nan = "" if is_usual else "_nan_first" if self.nan_first else "_nan_last"
        return f"{'largest' if self.largest else 'smallest'}_{self.element}{nan}"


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

    @property
    def type(self) -> str:
        stage = self.stage
        is_long = self.costs.vectors(stage.over, None, self.lane) > LONG_SUM
        is_long |= not all(isinstance(axis.size, int) for axis in stage.over)
        cascades = is_long and stage.reducer is SUM and stage.dtype == torch.float32
        return f"{'long_' * cascades}{stage.reducer.name}_{NAMES[stage.dtype]}"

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


class OnlineFold(Accumulator):
    stage: Carry

    @property
    def type(self) -> str:
        name = f"carried_{len(self.stage.initial)}_{NAMES[self.stage.dtype]}"
        vectors = f"v{NAMES[self.stage.dtype]} numbers[{len(self.stage.initial)}]"
        self.printer.types[name] = f"struct {{ {vectors}; }}"
        return name

    def number(self, number: int) -> str:
        return f"{self.name}.numbers[{number}]"

    def start(self, state: State) -> None:
        dtype = self.stage.dtype
        initial = (f"splat_{NAMES[dtype]}({literal(x, dtype)})" for x in self.stage.initial)
        self.declare(f"{{{{{', '.join(initial)}}}}}")

    def update(self, update: Update) -> None:
        for number, operand in enumerate(update.operands):
            self.code(f"{self.number(number)} = {self.vector(operand)};")

    def finish(self, *results: Window) -> None:
        for number, window in enumerate(results):
            self.printer.store(window, self.number(number))


class Search(Accumulator):
    stage: TopK

    @property
    def order(self) -> str:
        return Order.of(self.stage).name

    @property
    def type(self) -> str:
        return f"{self.order}_best"

    def offered(self, update: Update) -> str:
        """The vector, and the position of its first lane."""
        assert update.positions
        return f"{self.vector(update.operands[0])}, {c_size(update.positions.access.offset)}"

    def candidates(self, pools: Size) -> str:
        return self.printer.reserve("candidates", Order.of(self.stage).key, pools * self.pool_size)

    @property
    def pool_size(self) -> Size:
        """In keys, as `POOL` in `select.h`."""
        return 2 * (3 * self.stage.k + 4 * self.costs.lanes)

    def pointers(self, results: tuple[Window, ...]) -> str:
        return ", ".join(map(self.printer.pointer, results))


class Best(Search):
    def update(self, update: Update) -> None:
        assert update.positions
        positions = self.printer.numbers(update.positions, torch.int32)
        arguments = f"{self.vector(update.operands[0])}, {positions}"
        count = self.printer.lanes_in_use(update.padding)
        self.code(f"{self.type}_add(&{self.name}, {arguments}, {count});")

    def finish(self, *results: Window) -> None:
        if self.folds:
            self.code(f"{self.type}_fold(&{self.name});")
        self.printer.store(results[0], f"{self.order}_values({self.name}.key, {self.name}.tag)")
        self.printer.store(results[1], f"{self.order}_positions({self.name}.tag)")


class Network(Search):
    def start(self, state: State) -> None:
        self.name, k = self.code.name("state"), self.stage.k
        self.code(f"{self.type} {self.name}[{k}]; {self.order}_clear({self.name}, {k});")

    def update(self, update: Update) -> None:
        self.code(f"{self.order}_insert({self.name}, {self.stage.k}, {self.offered(update)});")

    def finish(self, *results: Window) -> None:
        stride = c_size(results[0].address.stride(self.stage.rank))
        arguments = f"{self.name}, {self.stage.k}, {self.pointers(results)}, {stride}"
        self.code(f"{self.order}_write_ranks({arguments});")


class PoolSearch(Search):
    is_small = False

    @property
    def type(self) -> str:
        return f"{self.order}_{'pool' if self.folds else 'pools'}"

    def start(self, state: State) -> None:
        pools = 1 if self.folds else self.costs.lanes
        memory = self.candidates(pools * (state.slots.count if state.slots else 1))
        if state.slot != 0:
            memory += f" + ({c_size(state.slot * pools * self.pool_size)})"
        self.declare(f"{self.type}_start({memory}, {c_size(self.stage.k)})")

    def update(self, update: Update) -> None:
        count = self.printer.lanes_in_use((*update.padding, *update.rows))
        self.code(f"{self.type}_add(&{self.name}, {self.offered(update)}, {count});")

    def finish(self, *results: Window) -> None:
        arguments = self.pointers(results)
        if not self.folds:
            stride, count = (
                results[0].address.stride(self.lane),
                self.printer.lanes_in_use(results[0].mask),
            )
            arguments += f", {c_size(stride)}, {count}"
        self.code(f"{self.type}_finish(&{self.name}, {arguments});")


class RowSearch(Search):
    """One call does all, so there is no state."""

    def start(self, state: State) -> None:
        pass

    def update(self, update: Update) -> None:
        (row,) = update.operands
        assert isinstance(row, Window)
        length = product(row.address.spans[axis].sequence.valid for axis in self.stage.over)
        self._row = f"{self.printer.pointer(row)}, {c_size(length)}, {c_size(self.stage.k)}"

    def finish(self, *results: Window) -> None:
        arguments = f"{self._row}, {self.candidates(1)}, {self.pointers(results)}"
        self.code(f"{self.order}_of_row({arguments});")


_SEARCHES: dict[Method, Callable[[State, ExpressionPrinter, Costs], Search]] = {
    Method.BEST: Best,
    Method.NETWORK: Network,
    Method.POOL: PoolSearch,
    Method.ROW: RowSearch,
}


def accumulator_for(state: State, printer: ExpressionPrinter, costs: Costs) -> Accumulator:
    assert isinstance(state.sweep, CpuSweep)
    if state.sweep.method:
        return _SEARCHES[state.sweep.method](state, printer, costs)
    return (Reduction if isinstance(state.stage, Reduce) else OnlineFold)(state, printer, costs)
