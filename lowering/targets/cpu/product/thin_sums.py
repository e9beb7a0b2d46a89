"""Prints the state of a thin product, in each of its two layouts."""

from lowering.ir.dtypes import NAMES
from lowering.loops import State, Update, Var, Window
from lowering.targets.cpu.accumulators import Accumulator
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.product.printer import ProductPrinter, valid_along
from lowering.targets.cpu.product.thin import ThinSweep
from lowering.targets.cpu.text import c_size


class ThinSums(Accumulator):
    printer: ProductPrinter

    def __init__(self, state: State, printer: ProductPrinter, costs: Costs) -> None:
        super().__init__(state, printer, costs)
        assert isinstance(state.sweep, ThinSweep)
        self.sweep, self.layout, self.element = (
            state.sweep,
            state.sweep.layout,
            NAMES[self.stage.dtype],
        )
        self.held = ""

    @property
    def type(self) -> str:
        return f"v{self.element}"

    def update(self, update: Update) -> None:
        (term,) = update.operands
        assert isinstance(term, Var)
        self.add(self.printer.factors.get(term, (term,)))

    def add(self, factors: tuple[Var, ...]) -> None:
        op, held = "fma" if factors[1:] else "add", self.current()
        self.code(f"{held} = {op}_{self.element}({', '.join(map(self._zeroed, factors))}, {held});")

    def current(self) -> str:
        """The vector of sums that this step adds to."""
        return self.held

    def _zeroed(self, factor: Var) -> str:
        """Past the depth."""
        vector = self.printer.get(factor, self.stage.dtype)
        if self.layout.is_across or not (lanes := factor.sequences[self.layout.lane]).is_ragged:
            return vector
        count = "n" if self.printer.counts_lanes else c_size(lanes.valid)
        return f"where_{self.element}(first_lanes({count}), {vector}, splat_{self.element}(0))"


class SumsAcross(ThinSums):
    """A few steps are summed from zero, and then added to a slot."""

    def start(self, state: State) -> None:
        self.declare(f"splat_{self.element}(0)")

    def declare(self, first: str) -> None:
        self.held = self.code.name("held")
        self.code(f"{self.type} {self.held} = {{0}};")
        self.name = f"{first} + {self.held}"

    def finish(self, *results: Window) -> None:
        self.printer.store(results[0], self.name)


class SumsAlong(ThinSums):
    """A block of vectors, whose lanes are added up at the end."""

    @property
    def count(self) -> int:
        return self.layout.height * self.layout.width

    def start(self, state: State) -> None:
        self.printer.include("thin_product.h", {})
        self.held = self.code.name("held")
        self.name = self.code.name("earlier") if self.sweep.stretches else self.held
        for name in dict.fromkeys((self.held, self.name)):
            self.code(f"{self.type} {name}[{self.count}] = {{{{0}}}};")

    def current(self) -> str:
        layout = self.layout
        row, column = (self.printer.turns.get(axis, 0) for axis in (layout.rows, layout.columns))
        return f"{self.held}[{c_size(column * layout.height + row)}]"

    def end_stretch(self) -> None:
        self.code(f"set_aside_{self.element}({self.name}, {self.held}, {self.count});")

    def finish(self, *results: Window) -> None:
        (to,), layout = results, self.layout
        columns = valid_along(to, layout.columns) if layout.columns else 1
        sizes = (valid_along(to, layout.rows), columns, layout.height, layout.width)
        strides = map(to.address.stride, (layout.rows, layout.columns))
        arguments = [self.printer.pointer(to), *map(c_size, strides), self.name]
        self.code(f"store_block_{self.element}({', '.join([*arguments, *map(c_size, sizes)])});")
