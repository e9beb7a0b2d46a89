"""Runs loops with torch operators: the oracle that tells the builder's bug from a printer's.

Each `Var` has its padding, which holds junk, and a dimension for each axis of the kernel.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from lowering.ir import (
    OPS,
    Axis,
    Buffer,
    Carry,
    Cast,
    Const,
    Cutoff,
    Dot,
    InRange,
    Map,
    Reduce,
    Scan,
    Stage,
    TopK,
)
from lowering.ir.interpreter import AxisTensors, flat_memory, write_in_order
from lowering.ir.scans import SCAN_OPS
from lowering.ir.values import result_number
from lowering.loops.nodes import (
    Address,
    Advance,
    Compute,
    Count,
    Fetch,
    Finish,
    Loop,
    LoopKernel,
    Mask,
    Move,
    Multiply,
    Pick,
    Put,
    Recall,
    Resume,
    RunLoop,
    Section,
    Seed,
    Spread,
    Start,
    State,
    Statement,
    Suspend,
    Update,
    Var,
    When,
    Window,
    Write,
)
from lowering.loops.visitor import Visitor
from lowering.schedule import Array
from lowering.schedule.indexing import Sequences
from lowering.sizes import Sizes

JUNK = 77


def interpret_loops(
    loops: LoopKernel,
    inputs: Sequence[torch.Tensor],
    symbols: Mapping[sympy.Symbol, int] | None = None,
) -> list[torch.Tensor]:
    """The kernel's outputs, from CPU tensors for `kernel.inputs`."""
    run = _Run(loops, Sizes(symbols))
    tensors = run.bind(loops.kernel, inputs)
    run.memory |= {buffer: flat_memory(x) for buffer, x in tensors.items()}
    run.visit(loops.body)
    return [tensors[buffer] for buffer in loops.kernel.outputs]


class _Run(Visitor, AxisTensors):
    def __init__(self, loops: LoopKernel, sizes: Sizes) -> None:
        super().__init__(loops.kernel.axes, sizes)
        self.memory: dict[Buffer | Array, torch.Tensor] = {}
        self.vars: dict[Var, torch.Tensor] = {}
        self.states: dict[Stage, tuple[torch.Tensor, ...]] = {}
        self.slots: dict[object, tuple[torch.Tensor, ...]] = {}
        self.totals: dict[Seed, torch.Tensor] = {}
        self.keys: dict[Section, int] = {}

    def note(self, statement: Statement) -> None:
        """Nor is there anything to do for a span, or for a survey, which changes no result."""

    span = survey = note

    def loop(self, loop: Loop) -> None:
        level, value = loop.level, self.sizes.value
        for start in range(value(loop.start), value(loop.stop), value(level.constraint.size)):
            self.sizes.hints[level.counter] = start
            self.visit(loop.body)

    def when(self, when: When) -> None:
        if self._operand(when.condition).item():
            self.visit(when.body)

    def run_loop(self, loop: RunLoop) -> None:
        level, start = loop.level, 0
        choices = self._operand(loop.choices).flatten()[: self.sizes.value(level.span)]
        for choice, count in zip(*choices.unique_consecutive(return_counts=True), strict=True):
            counters = {level.counter: start, level.valid: int(count), loop.choice: int(choice)}
            self.sizes.hints |= counters
            self.visit(loop.body)
            start += int(count)

    def section(self, section: Section) -> None:
        if section.key is None or self.keys.get(section) != self.sizes.value(section.key):
            self.visit(section.body)
        if section.key is not None:
            self.keys[section] = self.sizes.value(section.key)

    def compute(self, compute: Compute) -> None:
        operands = [self.vars[each] for each in compute.operands]
        match compute.result.value:
            case Const(number, dtype):
                result = torch.full(self._shape({}), number, dtype=dtype)
            case Map(op):
                result = OPS[op].reference(*operands)
            case Cast(_, dtype):
                result = operands[0].to(dtype)
            case InRange(_, size):
                fits = (operands[0] >= 0) & (operands[0] < self.sizes.value(size))
                if (~fits & self._exists(compute.mask)).any():
                    raise IndexError("index out of range")
                result = operands[0] * fits
            case _:
                (result,) = operands
        self.vars[compute.result] = result

    def spread(self, spread: Spread) -> None:
        self.vars[spread.result] = self.vars[spread.source].expand(
            self._shape(spread.result.sequences)
        )

    def count(self, count: Count) -> None:
        self.vars[count.result] = self._numbers(count.address)

    def fetch(self, fetch: Fetch) -> None:
        self.vars[fetch.result] = self._load(fetch.window, 0 if fetch.zeroed else JUNK).to(
            fetch.result.dtype
        )

    def pick(self, pick: Pick) -> None:
        source = self.vars[pick.source]
        for axis in pick.over:
            source = source.narrow(self.axes.index(axis), 0, self.sizes.value(axis.size))
        row = self.flatten(source, pick.over)
        places = self._numbers(pick.address).clamp(0, row.shape[-1] - 1)
        self.vars[pick.result] = torch.take_along_dim(row, places[..., None], -1)[..., 0]

    def seed(self, seed: Seed) -> None:
        dtype = seed.scan.dtype
        identity = SCAN_OPS[seed.scan.op].identity(dtype)
        self.totals[seed] = torch.full(self._shape(seed.rows), identity, dtype=dtype)

    def advance(self, advance: Advance) -> None:
        scan, piece = advance.result.value, self.vars[advance.source]
        assert isinstance(scan, Scan)
        (dim,) = self.dims(scan.over)
        terms = torch.cat((self.totals[advance.seed], piece), dim) if advance.seed else piece
        running = SCAN_OPS[scan.op].reference(terms, dim).to(scan.dtype)
        self.vars[advance.result] = running.narrow(dim, -piece.shape[dim], piece.shape[dim])
        if advance.seed:
            self.totals[advance.seed] = running.narrow(dim, -1, 1)

    def write(self, write: Write) -> None:
        if not any(map(self.sizes.value, write.repeats)):
            self._store(write.window, self.vars[write.source])

    def put(self, put: Put) -> None:
        chosen = self._exists(put.window.mask) & (self.vars[put.when] if put.when else True)
        parts = self._numbers(put.window.address), self.vars[put.source], chosen
        offsets, new, chosen = torch.broadcast_tensors(*parts)
        memory = self.memory[put.scatter.buffer]
        write_in_order(memory, offsets[chosen], new[chosen], put.scatter.combine)

    def move(self, move: Move) -> None:
        self._store(move.destination, self._load(move.source))

    def start(self, start: Start) -> None:
        match stage := start.state.stage:
            case Carry(_, _, numbers):
                pass
            case Reduce(_, _, reducer):
                numbers = (reducer.identity(stage.dtype),)
            case _:
                numbers = (0,) if isinstance(stage, Dot) else ()
        axes = (x.axes for x in (stage.updated if isinstance(stage, Carry) else [stage]))
        shapes = (self._shape({axis: start.state.piece[axis] for axis in each}) for each in axes)
        self.states[stage] = tuple(
            torch.full(shape, number, dtype=stage.dtype) for number, shape in zip(numbers, shapes)
        )

    def resume(self, resume: Resume) -> None:
        self.states[resume.state.stage] = self.slots[self._slot(resume.state)]

    def suspend(self, suspend: Suspend) -> None:
        self.slots[self._slot(suspend.state)] = self.states[suspend.state.stage]

    def recall(self, recall: Recall) -> None:
        self.vars[recall.result] = self.states[recall.state.stage][recall.number]

    def update(self, update: Update) -> None:
        stage, operands = update.state.stage, tuple(map(self._operand, update.operands))
        exists = self._exists(update.padding)
        if isinstance(stage, Reduce):
            piece = operands[0].masked_fill(~exists, stage.reducer.identity(stage.dtype))
            reduced = stage.reducer.reference(piece, self.dims(stage.over), keepdim=True)
            combine = OPS[stage.reducer.combine].reference
            operands = (combine(self.states[stage][0], reduced.to(stage.dtype)),)
        elif update.positions:  # a selection keeps all that it is shown, and ranks it at the end
            shown = torch.broadcast_tensors(self._numbers(update.positions), exists, *operands)
            rows = [self.flatten(each, stage.over) for each in shown]
            seen = self.states[stage] or [row[..., :0] for row in rows]
            operands = tuple(torch.cat(pair, -1) for pair in zip(seen, rows, strict=True))
        self.states[stage] = operands

    def multiply(self, multiply: Multiply) -> None:
        dot = multiply.state.stage
        first, second = (
            self._operand(factor).to(dot.dtype).masked_fill(~self._exists(mask), 0)
            for factor, mask in zip((multiply.first, multiply.second), multiply.masks, strict=True)
        )
        sums = (first * second).sum(self.dims(dot.over), keepdim=True, dtype=dot.dtype)
        if not multiply.sums:
            self.states[dot] = (self.states[dot][0] + sums,)
        elif any(map(self.sizes.value, multiply.resumes)):
            self._store(multiply.sums, self._load(multiply.sums) + sums)
        else:
            self._store(multiply.sums, sums)

    def finish(self, finish: Finish) -> None:
        stage = finish.state.stage
        found = self.states[stage]
        if isinstance(stage, TopK):
            positions, exists, values = found
            if not positions[exists].view(-1, int(exists.sum(-1).max())).diff().gt(0).all():
                raise AssertionError("a topk was shown its elements out of order")
            ranks = self.sizes.value(finish.state.piece[stage.rank].size) if stage.rank else 1
            order = self.ranking(stage, values, exists, ranks)[..., None]
            found = tuple(torch.take_along_dim(x, order, -1)[..., 0] for x in (values, positions))
        if isinstance(stage, Cutoff):
            length = self.sizes.value(stage.over[0].size)
            _, exists, values, budgets, *weights = (each[..., :length] for each in found)
            found = self.cut_off(stage, values, weights[0] if weights else exists, budgets[..., 0])
        for var in finish.results:
            self.vars[var] = found[result_number(var.value)]
        for window, result in zip(finish.windows, () if isinstance(stage, Dot) else found):
            self._store(window, result)

    def _slot(self, state: State) -> object:
        assert state.slots
        if not 0 <= (slot := self.sizes.value(state.slot)) < self.sizes.value(state.slots.count):
            raise AssertionError("a slot is out of bounds")
        return state.slots, slot

    def _operand(self, operand: Var | Window) -> torch.Tensor:
        return self.vars[operand] if isinstance(operand, Var) else self._load(operand, 0)

    def _shape(self, sequences: Sequences) -> list[int]:
        return [self.sizes.value(sequences[a].size) if a in sequences else 1 for a in self.axes]

    def _steps(self, axis: Axis, sequence: Any) -> torch.Tensor:
        return torch.arange(self.sizes.value(sequence.size)).view(self._shape({axis: sequence}))

    def _exists(self, mask: Mask) -> torch.Tensor:
        exists = torch.ones(self._shape({}), dtype=torch.bool)
        for span in mask:
            exists = exists & (
                self._steps(span.axis, span.sequence) < self.sizes.value(span.sequence.valid)
            )
        return exists

    def _numbers(self, address: Address) -> torch.Tensor:
        total = torch.full(self._shape({}), self.sizes.value(address.access.offset))
        for axis, sequence in address.access.sequences.items():
            total = total + self._steps(axis, sequence) * self.sizes.value(sequence.stride)
        for var, stride in address.lookups.items():
            total = total + self.vars[var] * self.sizes.value(stride)
        return total

    def _offsets(self, window: Window) -> torch.Tensor:
        if not window.place.strips:
            return self._numbers(window.address)
        axis, width, first = window.place.strips
        sequence, value = window.address.spans[axis].sequence, self.sizes.value
        within = (self._steps(axis, sequence) + value(sequence.start - first)) % width
        return self._numbers(window.address) - within * (value(window.address.stride(axis)) - 1)

    def _touched(self, window: Window) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The memory, which positions exist, and the offsets of those."""
        memory = window.place.memory
        if isinstance(memory, Array) and memory not in self.memory:
            self.memory[memory] = torch.full([self.sizes.value(memory.count)], JUNK).to(
                memory.dtype
            )
        offsets, exists = torch.broadcast_tensors(self._offsets(window), self._exists(window.mask))
        if not ((offsets[exists] >= 0) & (offsets[exists] < len(self.memory[memory]))).all():
            raise AssertionError("an access is out of bounds")
        return self.memory[memory], exists, offsets[exists]

    def _load(self, window: Window, other: int = JUNK) -> torch.Tensor:
        memory, exists, offsets = self._touched(window)
        return (
            torch.full(exists.shape, other).to(memory.dtype).masked_scatter(exists, memory[offsets])
        )

    def _store(self, window: Window, values: torch.Tensor) -> None:
        memory, exists, offsets = self._touched(window)
        memory[offsets] = values.expand(exists.shape)[exists].to(memory.dtype)
