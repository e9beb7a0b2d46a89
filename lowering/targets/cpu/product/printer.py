"""Prints the calls of the routines for products, and the unrolled loops of the thin ones."""

from collections.abc import Mapping

from lowering.ir import Axis, Buffer, Dot, Load, Reduce
from lowering.loops import (
    Compute,
    Loop,
    LoopKernel,
    Move,
    Multiply,
    Var,
    Window,
)
from lowering.schedule import Sweep
from lowering.sizes import Size, ceil_div, is_static, product
from lowering.targets.cpu.lookups import LookupPrinter
from lowering.targets.cpu.product.arrangement import Interleaving, Widening
from lowering.targets.cpu.product.kinds import stepped_axes
from lowering.targets.cpu.product.plan import ProductPlan
from lowering.targets.cpu.product.thin import ThinSweep, is_multiplication
from lowering.targets.cpu.staging import CpuSweep
from lowering.targets.cpu.text import Narrowing, c_size, element_name

TURN = 4  # as in `panel.h`


class ProductPrinter(LookupPrinter):
    def __init__(
        self, loops: LoopKernel, held_as: Narrowing, plans: Mapping[Dot, ProductPlan]
    ) -> None:
        super().__init__(loops, held_as)
        self.sweep: Sweep | None = None  # that is being printed
        self.includes: list[tuple[str, dict[str, object]]] = []  # each with the macros it takes
        self._plans = plans
        self._stores = loops.kernel.stores
        names = self._buffer_names
        buffers = (x.buffer for x in loops.kernel.values if isinstance(x, Load))
        self._buffer_names = names | {
            view: f"(const {element_name(view.dtype)} *){names[view.base]}"
            for view in buffers
            if view.base
        }
        self.factors: dict[Var, tuple[Var, ...]] = {}  # of the terms of the thin sums
        self.turns: dict[Axis | None, Size] = {}  # the counters of the unrolled loops

    def move(self, move: Move) -> None:
        to, source = move.destination, move.source
        if isinstance(self.sweep, Interleaving):
            return self._interleave(to, self.sweep)
        *_, lane = to.address.spans
        if isinstance(self.sweep, Widening):
            sizes = ", ".join(map(c_size, (valid_along(to, lane), source.place.ahead or 0)))
            return self.code(f"widen_row({self.pointer(to)}, {self.pointer(source)}, {sizes});")
        sequences = source.address.access.sequences
        unit = next(a for a, each in sequences.items() if each.stride == 1 and each.size != 1)
        arguments = [self.pointer(to), c_size(to.address.stride(unit))]
        arguments += [self.pointer(source), c_size(source.address.stride(lane))]
        arguments += [c_size(valid_along(to, lane)), c_size(valid_along(to, unit))]
        self.code(f"transpose_{element_name(source.place.dtype)}({', '.join(arguments)});")

    def multiply(self, multiply: Multiply) -> None:
        scalars, panel, sums = multiply.first, multiply.second, multiply.sums
        dot, mapping = multiply.state.stage, multiply.state.mapping
        assert isinstance(scalars, Window) and isinstance(panel, Window)
        assert isinstance(dot, Dot) and sums and mapping
        (row,), (column,), (depth,) = mapping.rows, mapping.columns, mapping.depth
        plan = self._plans[dot]
        height, width = (sequence.size for sequence in mapping.accumulator.values())
        fields = {
            "sums": self.pointer(sums),
            "sums_stride": c_size(sums.address.stride(row)),
            "scalars": self.pointer(scalars),
            "row_stride": c_size(scalars.address.stride(row)),
            "depth_stride": c_size(scalars.address.stride(depth)),
            "panel": self.pointer(panel),
            "panel_stride": c_size(panel.address.stride(depth) * plan.term.step),
            "column_stride": c_size(panel.address.stride(column)),
            "depth": c_size(product(valid_along(panel, axis) for axis in stepped_axes(dot))),
        }
        if plan.row_filter and self.sweep:
            condition = self.sweep.reads[plan.row_filter.condition].memory
            assert not isinstance(condition, Buffer)
            kept = str(plan.row_filter.kept).lower()
            fields |= {"flags": condition.name, "is_filtered": "true", "kept": kept}
        if plan.stretch:
            fields["stretch"] = str(plan.stretch)
        if multiply.resumes:
            fields["resumes"] = f"{c_size(sum(multiply.resumes))} > 0"
        if dot.groups:  # tiles start at whole vectors
            start = sums.address.spans[column].sequence.start
            fields |= {"is_run": "true", "skew": f"({c_size(start)}) % LANES"}
        fields |= self._result_fields(dot, sums, row, column)
        flags = {
            "fetches_scalars": plan.fetches_scalars,
            "fetches_sums": plan.fetches_sums,
            "copies_strips": plan.copies_strips and isinstance(panel.place.memory, Buffer),
        }
        fields |= {name: "true" for name, is_set in flags.items() if is_set}
        if plan.fetches_panel:  # the blocks of rows share the work of asking for the next strip
            rows = sums.address.spans[row].sequence.size
            blocks = ceil_div(rows, height) if is_static(rows) else TURN
            fields["bytes_ahead"] = c_size(ceil_div(TURN * width * dot.dtype.itemsize, blocks))
        self.include("product.h", plan.term.macros)
        shape = ", ".join(
            map(c_size, (valid_along(sums, row), valid_along(sums, column), height, width))
        )
        with self.code.indented(f"{plan.term.name}_multiply((product) {{", f"}}, {shape});"):
            for name, text in fields.items():
                self.code(f".{name} = {text},")

    def _result_fields(self, dot: Dot, sums: Window, row: Axis, column: Axis) -> dict[str, str]:
        """A large result is asked for while its sums are made, so that its writes need not wait."""
        spans = sums.address.spans
        for store in self._stores if self._plans[dot].fetches_result else ():
            index, size = store.index, store.dtype.itemsize
            strides = index.stride(row), index.stride(column)
            if set(index.terms) == set(dot.axes) and 1 in strides:
                starts = (spans[axis].sequence.start * step for axis, step in index.strides.items())
                offset = c_size(index.constant + sum(starts))
                return {
                    "result": f"(const char *)({self._buffer_names[store.buffer]} + {offset})",
                    "result_row": c_size(strides[0] * size),
                    "result_column": c_size(strides[1] * size),
                    "result_size": str(size),
                }
        return {}

    def compute(self, compute: Compute) -> None:
        sums = self.sweep.members if isinstance(self.sweep, ThinSweep) else ()
        term = compute.result.value
        if is_multiplication(term) and any(isinstance(x, Reduce) and x.value is term for x in sums):
            self.factors[compute.result] = compute.operands
        else:
            super().compute(compute)

    def prefetch(self, pointer: str) -> None:
        turn = self.turns.get(self.lane)
        self.code(f"{f'if ({turn} == 0) ' if turn else ''}__builtin_prefetch({pointer});")

    def unrolled(self, loop: Loop) -> None:
        counter, axis, span = loop.level.counter, loop.level.constraint.axis, loop.level.span
        block = self.sweep.block_along(axis) if isinstance(self.sweep, CpuSweep) else None
        most = block.size if block and not is_static(span) else span
        size = loop.level.constraint.size
        step = f"{counter}++" if size == 1 else f"{counter} += {size}"
        header = f"UNROLLED for (i64 {counter} = 0; {counter} < {most}; {step}) {{"
        with self.code.indented(header, "}"):
            if not is_static(span):
                self.code(f"if ({counter} >= {c_size(span)}) break;")
            self.turns[axis] = counter
            self.visit(loop.body)
            del self.turns[axis]

    def _interleave(self, panel: Window, sweep: Interleaving) -> None:
        term = sweep.term
        sizes = map(c_size, (sweep.rows, sweep.width, term.step, term.shift))
        self.code(f"interleave({self.pointer(panel)}, {', '.join(sizes)}, {term.flip:#x});")

    def include(self, header: str, macros: dict[str, object]) -> None:
        if (header, macros) not in self.includes:
            self.includes.append((header, macros))


def valid_along(window: Window, axis: Axis) -> Size:
    return window.address.spans[axis].sequence.valid
