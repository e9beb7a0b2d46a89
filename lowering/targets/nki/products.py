"""Prints products: their factors, their steps, and the runs of a grouped one."""

import torch

from lowering.ir import Dot
from lowering.loops import Fetch, Multiply, RunLoop, Section, State, Var, Window, statements
from lowering.schedule import Array, Level, Runs
from lowering.sizes import Size, as_python, product
from lowering.targets.nki import transfers
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.elementwise import ElementwisePrinter
from lowering.targets.nki.instructions import IntegerDot
from lowering.targets.nki.schedule import FactorTiles, Rolled
from lowering.targets.nki.text import call, nki_type, written


class ProductPrinter(ElementwisePrinter):
    def __init__(self, code: Code, summed: set[Var], tf32: bool) -> None:
        super().__init__(code, summed)
        self.arrays: dict[Array, str] = {}
        self._tf32 = tf32
        self._columns: tuple[Size, Size] | None = None  # a turned piece's start, and all of them
        self._run: tuple[str, str] | None = None  # the rows' choices, and the matrix at hand

    def section(self, section: Section) -> None:
        """Computes a factor in its own layout, a piece of 128 partitions at a time."""
        if not section.sweep.writes:
            return self.visit(section.body)
        code, ((place, _),) = self.code, section.sweep.writes
        factor, partitions = place.memory, code.frame.partitions
        assert isinstance(factor, FactorTiles)
        self.arrays[factor] = code.name(factor.name)
        if factor.is_loaded_whole:
            return self._load_factor(factor, section)
        for step in section.steps:
            partitions = code.settle(step.valid) if step.counter == 0 else step.constraint.size
            self._columns = step.counter, code.settle(step.span)
        if not factor.is_turned:
            code(f"{self.arrays[factor]} = []")
        elif self._columns:
            self._declare(factor, self._columns[1])
        with code.framed(layout=factor.layout, partitions=partitions):
            self.visit(section.body)
        self._columns = None

    def write_factor(self, factor: FactorTiles, source: Var) -> None:
        code = self.code
        tile = code.view(
            code.converted(self.tiles[source], factor.dtype, code.shape(source.sequences))
        )
        if factor.is_turned:
            if not self._columns:  # the stationary one, which is written whole
                self.arrays[factor] = self.arrays.get(factor) or code.name(factor.name)
                self._declare(factor, code.frame.partitions)
            first = code.settle(self._columns[0]) if self._columns else 0
            return code(call("turn_into", self.arrays[factor], as_python(first), tile))
        operand = tile
        if self._is_tf32(factor):
            operand += ".view(nl.tfloat32)"
            code.issue("tensor_copy", operand, tile)
        code(f"{self.arrays[factor]}.append({operand})")

    def start_product(self, state: State) -> None:
        code, sums = self.code, state.sweep.results[state.stage][0].memory
        assert isinstance(sums, Array)
        self.arrays[sums] = code.declare(sums.name, sums.dtype, code.settle(sums.count))
        if state.is_carried:
            code.issue("memset", *written(self.arrays[sums], sums.dtype, 0))

    def run_loop(self, loop: RunLoop) -> None:
        """All the rows meet each matrix that any of them chose, so their order does not matter."""
        code, level, choices = self.code, loop.level, self._name_of(loop.choices)
        assert isinstance(level.constraint, Runs)
        groups = level.constraint.dot.groups
        assert groups
        matrices = Level(Rolled(groups, 1), loop.choice, groups.size, 1)
        known = {**code.frame.known, level.counter: 0, level.valid: code.frame.partitions}
        pending, function = code.name("pending"), code.name(f"{loop.choice}_body")
        code(f"{pending} = {call('all_choices', choices)}")
        with code.indented(f"def {function}(_):"):
            code(f"{loop.choice} = {call('next_choice', pending)}")
            self._run = choices, str(loop.choice)
            with code.framed(known=known, rolled=(*code.frame.rolled, matrices)):
                self.visit(loop.body)
            self._run = None
        code(call("nl.fori_loop", "0", call("distinct_choices", choices), function))

    def multiply(self, multiply: Multiply) -> None:
        code, state, sums = self.code, multiply.state, multiply.sums
        assert state.mapping and sums and isinstance(sums.place.memory, Array)
        result, start = self._name_of(sums), code.settle(sums.address.access.offset)
        width = product(state.mapping.accumulator[axis].valid for axis in state.mapping.columns)
        if width != sums.place.memory.count:
            result += f"[:, nl.ds({as_python(start)}, {as_python(code.settle(width))})]"
        if not self._run:
            return self._matmul(multiply, result, state.is_carried)
        found = code.declare("found", state.stage.dtype, code.settle(width))
        self._matmul(multiply, found, False)
        code(call("keep_chosen", result, found, *self._run, add=str(state.is_carried)))

    def array_tile(self, window: Window, result: Var) -> Tile:
        """The sums of a product, which are read where they lie."""
        shape = self.code.shape(result.sequences, tuple(window.address.spans))
        return Tile(self._name_of(window), window.place.dtype, shape, self.code.frame)

    def _matmul(self, multiply: Multiply, result: str, add: bool) -> None:
        dot, factors = multiply.state.stage, map(self._name_of, (multiply.first, multiply.second))
        assert isinstance(dot, Dot)
        if isinstance(dot, IntegerDot):
            self.code(call("integer_matmul", result, *factors, add=str(add), steps=str(dot.steps)))
        else:
            self.code(call("matmul", result, *factors, add=str(add)))

    def _load_factor(self, factor: FactorTiles, section: Section) -> None:
        (fetch,) = (each for each in statements(section.body) if isinstance(each, Fetch))
        with self.code.framed(layout=factor.layout, partitions=self.code.settle(factor.depth)):
            source, is_transposed = transfers.source(self.code, fetch)
        loaded = call("load_factor", source, str(is_transposed), self._type_of(factor))
        self.code(f"{self.arrays[factor]} = {loaded}")

    def _type_of(self, factor: FactorTiles) -> str:
        return "nl.tfloat32" if self._is_tf32(factor) else nki_type(factor.dtype)

    def _declare(self, factor: FactorTiles, width: Size) -> None:
        sizes = map(as_python, (self.code.settle(factor.depth), width))
        self.code(f"{self.arrays[factor]} = {call('empty_factor', *sizes, self._type_of(factor))}")

    def _is_tf32(self, factor: FactorTiles) -> bool:
        return self._tf32 and factor.dtype == torch.float32

    def _name_of(self, operand: object) -> str:
        assert isinstance(operand, Window) and isinstance(operand.place.memory, Array)
        return self.arrays[operand.place.memory]
