"""Prints the loop IR as the body of a Triton kernel."""

import math
from typing import Any

from lowering.ir import Scan, Stage, without
from lowering.ir.scans import SCAN_OPS
from lowering.loops import (
    Advance,
    Finish,
    Loop,
    LoopKernel,
    Multiply,
    Note,
    Recall,
    RunLoop,
    Seed,
    Span,
    Start,
    Survey,
    Update,
    Var,
    When,
)
from lowering.schedule import Grid
from lowering.sizes import Size, as_python, ceil_div, is_static, symbols_in
from lowering.targets.triton.elementwise import ElementwisePrinter
from lowering.targets.triton.expressions import filled
from lowering.targets.triton.schedule import TritonSchedule
from lowering.targets.triton.stages import STAGE_PRINTERS
from lowering.targets.triton.text import macros

GROUP = 8  # rows of a product's tiles that run together, and so share their operands in L2


class Printer(ElementwisePrinter):
    def __init__(self, schedule: TritonSchedule) -> None:
        super().__init__(schedule)
        self._stages: dict[Stage, Any] = {}
        self._totals: dict[Seed, str] = {}
        self._chosen: dict[Size, str] = {}  # the mask of the rows that each loop over runs is at

    def locate_program(self, loops: LoopKernel) -> Size:
        """Writes where the program's blocks start, and returns the number of programs.

        The grid has one dimension, because only the first may pass 65,535.
        """
        levels = {level.constraint.axis: level for level in loops.grid}
        counts = {axis: ceil_div(x.span, x.constraint.size) for axis, x in levels.items()}
        sides = {axis for dot in loops.kernel.dots for axis in dot.axes if axis in levels}
        tiled = [axis for axis, size in self.schedule.blocks.items() if size > 1 and axis in sides]
        order = (*without(counts, tiled), *tiled)
        if order:
            self.code(f"program = {self.wide('tl.program_id(0)')}")
        numbers = {}
        for i, axis in enumerate(order):
            inner = math.prod(counts[each] for each in order[i + 1 :])
            numbers[axis] = "program" + (f" // {_operand(inner)}" if inner != 1 else "")
            numbers[axis] += f" % {_operand(counts[axis])}" if i else ""
        if len(tiled) == 2 and not all(is_static(counts[a]) and counts[a] <= GROUP for a in tiled):
            arguments = [*map(numbers.get, tiled), *(as_python(counts[a]) for a in tiled), GROUP]
            self.code(f"down, across = tl.swizzle2d({', '.join(map(str, arguments))})")
            numbers |= zip(tiled, ("down", "across"), strict=True)
        for axis, number in numbers.items():
            size = levels[axis].constraint.size
            self.code(f"{levels[axis].counter} = {number}" + (f" * {size}" if size > 1 else ""))
        return math.prod(counts.values())

    def loop(self, loop: Loop) -> None:
        level = loop.level
        if isinstance(level.constraint, Grid):
            return self.visit(loop.body)
        bounds = (
            f"{as_python(loop.start)}, {self.wide(as_python(loop.stop))}, {level.constraint.size}"
        )
        with self.code.indented(f"for {level.counter} in range({bounds}):"):
            self.visit(loop.body)

    def when(self, when: When) -> None:
        assert isinstance(when.condition, Var)
        with self.code.indented(f"if {self.blocks[when.condition].text} != 0:"):
            self.visit(when.body)

    def run_loop(self, loop: RunLoop) -> None:
        """All the runs of one choice share a turn: the block stays, and other rows are masked."""
        assert isinstance(loop.choices, Var)
        axis, template = loop.level.constraint.axis, macros("choices")
        exists = f"{axis.name}_mask" if loop.choices.sequences[axis].is_ragged else ""
        names = self.code.name("waiting"), str(loop.choice)
        self.code(template.begin(*names, self.blocks[loop.choices].full, exists))
        with self.code.indented(template.while_any_waits(*names)):
            self._chosen[loop.level.counter] = chosen = self.code.name("chosen")
            self.code(template.take(*names, chosen))
            self.visit(loop.body)
            self.code(template.advance(*names, chosen))

    def span(self, span: Span) -> None:
        if runs := symbols_in([span.sequence.start]) & self._chosen.keys():
            self.masks[span] = self._chosen[runs.pop()]
        else:
            super().span(span)

    def survey(self, survey: Survey) -> None:
        search = self._stages[survey.state.stage]
        with self.code.indented(search.template.while_too_many(search)):
            self.code(search.template.begin_counting(search))
            self.visit(survey.body)
            self.code(search.template.narrow(search))

    def seed(self, seed: Seed) -> None:
        scan, name = seed.scan, self.code.name("total")
        identity = SCAN_OPS[scan.op].identity(scan.dtype)
        self.code(f"{name} = {filled(self.dims(seed.rows).shape, identity, scan.dtype)}")
        self._totals[seed] = name

    def advance(self, advance: Advance) -> None:
        scan, block = advance.result.value, self.blocks[advance.source]
        assert isinstance(scan, Scan)
        (axis,), dims, name = scan.over, block.dims, self.code.name("scan")
        dim = dims.axes.index(axis) if axis in dims.axes else None
        scanned = f"tl.associative_scan({block.full}, {dim}, {scan.op})"
        self.code(f"{name} = {block.full if dim is None else scanned}")
        if advance.seed:
            total = self._totals[advance.seed]
            self.code(f"{name} = {scan.op}({dims.placed(total, [axis])}, {name})")
            if dim is None:
                self.code(f"{total} = {name}")
            else:
                places = dims.placed(
                    f"tl.arange(0, {dims.sizes[axis]})", without(dims.axes, [axis])
                )
                last = f"tl.where({places} == {dims.sizes[axis] - 1}, {name}, 0)"
                self.code(f"{total} = tl.sum({last}, {dim})")
        self.assign(advance.result, name)

    def note(self, note: Note) -> None:
        self.code(f"# {note.text}")

    def start(self, start: Start) -> None:
        stage = start.state.stage
        self._stages[stage] = STAGE_PRINTERS[type(stage)](start.state, self)

    def recall(self, recall: Recall) -> None:
        self.assign(recall.result, self._stages[recall.state.stage].names[recall.number])

    def update(self, update: Update | Multiply) -> None:
        self._stages[update.state.stage].update(update)

    multiply = update

    def finish(self, finish: Finish) -> None:
        self._stages[finish.state.stage].finish(finish)


def _operand(size: Size) -> str:
    return as_python(size) if is_static(size) else f"({as_python(size)})"
