"""Prints the state of each kind of stage: how it starts, takes a tile, and finishes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from lowering.ir import SUM, Carry, Cutoff, Dot, Positions, Reduce, TopK, volume
from lowering.ir.dtypes import arithmetic_type, extremes
from lowering.ir.values import result_number
from lowering.loops import Finish, Multiply, State, Update, Var
from lowering.sizes import as_python
from lowering.targets.triton import expressions
from lowering.targets.triton.elementwise import ElementwisePrinter
from lowering.targets.triton.schedule import CUTOFF_SLOTS, WARP, key_type
from lowering.targets.triton.text import Block, Dims, from_matrix, macros


class StagePrinter(ABC):
    """Made where the state starts."""

    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        self.printer, self.code = printer, printer.code
        self.dims = printer.dims(state.piece)
        self.is_streamed = state.is_carried
        # Each lane keeps a result of its own, so that threads meet only at the end. The tiles of a
        # product are reduced at once instead, as its accumulator fills the registers.
        self.by_lane = state.is_carried and not printer.schedule.kernel.dots

    @abstractmethod
    def update(self, update: Any) -> None: ...

    @abstractmethod
    def finish(self, finish: Finish) -> None: ...

    def block(self, operand: object) -> Block:
        assert isinstance(operand, Var)
        return self.printer.blocks[operand]


class Reduction(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, Reduce)
        self.stage = stage = state.stage
        self.name, kept = self.code.name(stage.reducer.name), self.dims.apart_from(stage.over)
        self.by_lane &= kept != self.dims
        self.running = f"{self.name}_lanes" if self.by_lane else self.name
        self.identity = stage.reducer.identity(stage.dtype)
        if self.is_streamed:
            shape = (self.dims if self.by_lane else kept).shape
            self.code(f"{self.running} = {expressions.filled(shape, self.identity, stage.dtype)}")

    def update(self, update: Update) -> None:
        stage, block = self.stage, self.block(update.operands[0])
        tile = self.printer.masked(block, update.padding, self.identity, stage.dtype).full
        if not update.padding and self._resembles_product():
            tile = f"({tile} + 0.0)"  # or Triton 3.6 may take a sum of products for a TF32 `tl.dot`
        tile = tile if self.by_lane else self._reduced(tile)
        if self.is_streamed:
            tile = expressions.operation(stage.reducer.combine, stage.dtype, (self.running, tile))
        self.code(f"{self.running} = {tile}")

    def finish(self, finish: Finish) -> None:
        if self.by_lane:
            self.code(f"{self.name} = {self._reduced(self.running)}")
        self.printer.assign(finish.results[0], self.name)

    def _resembles_product(self) -> bool:
        is_sum = self.stage.reducer is SUM and self.stage.dtype.is_floating_point
        return is_sum and len(self.dims.shape) == 3 and min(self.dims.shape) >= 16

    def _reduced(self, text: str) -> str:
        """The last dimension is the one that threads share, so it waits until little is left."""
        left = list(self.dims.axes)
        for axis in self.dims.among(self.stage.over).axes:
            text = macros("reduce").along(self.stage, text, left.index(axis))
            left.remove(axis)
        return text


class Search(StagePrinter):
    """A topk works on matrices of keys and tags, by the template of its method."""

    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, TopK | Cutoff)
        self.topk = topk = state.stage
        schedule = printer.schedule
        self.template = macros(schedule.methods[topk].value)
        self.down = self.dims.among(topk.value.axes).apart_from(topk.over)
        self.across, self.ranks = self.dims.among(topk.over), self.dims.apart_from(topk.value.axes)
        # For the templates.
        self.name = self.code.name("best")
        self.keys, self.tags = f"{self.name}_keys", f"{self.name}_tags"
        self.rows, self.width, self.slots = self.down.count, self.across.count, self.ranks.count
        self.k, self.length = as_python(topk.k), as_python(volume(topk.over))
        self.key_type = expressions.TYPES[key_type(topk)]
        self.tag_type = "tl.int64" if schedule.wide_tags else "tl.int32"
        self.threads = WARP * schedule.warps
        self.scratch = schedule.scratch.get(topk)
        self.code(self.template.begin(self))

    def update(self, update: Update) -> None:
        printer, tile = self.printer, self.block(update.operands[0])
        assert update.positions
        position = printer.offset(update.positions, self.across)
        if printer.schedule.wide_offsets or not self.across.axes:
            position = f"tl.cast({position}, {self.tag_type})"
        if not position.isidentifier():
            self.code(f"{(name := self.code.name('position'))} = {position}")
            position = name
        names = self.code.name("keys"), self.code.name("tags")
        positions = tile.dims.placed(position, self.down.axes)
        mask = printer.mask(update.padding, tile.dims)
        self.code(macros("pairs").make(self.topk, *names, tile.full, positions, mask))
        pairs = (Block(name, tile.dims).as_matrix(self.down, self.across) for name in names)
        self.code((self.template.count if update.is_survey else self.template.update)(self, *pairs))

    def finish(self, finish: Finish) -> None:
        self.code(self.template.finish(self))
        self.set_results(finish)

    def set_results(self, finish: Finish) -> None:
        for result in finish.results:
            if isinstance(result.value, Positions):
                text = macros("pairs").positions(self.topk, self.tags)
            else:
                text = macros("pairs").values(self.topk, self.keys, self.tags)
            wanted = self.printer.dims(result.sequences)
            self.printer.assign(result, from_matrix(text, self.down, self.ranks, wanted))


class Weighing(Search):
    """A cutoff is a search whose pairs have weights."""

    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        assert isinstance(state.stage, Cutoff)
        self.cutoff = cutoff = state.stage
        self.mass_dtype = arithmetic_type(cutoff.budget.dtype)
        self.mass_type = expressions.TYPES[self.mass_dtype]
        self.digit_bits = 4 if cutoff.weight else 8  # Triton's histogram takes no weights
        super().__init__(state, printer)
        self.slots = CUTOFF_SLOTS

    def update(self, update: Update) -> None:
        tile, budget, *weights = map(self.block, update.operands)
        self.budget = budget.as_matrix(self.down, Dims({})) if self.down.axes else budget.text
        if self.cutoff.weight:
            text = expressions.cast(weights[0].full, self.cutoff.weight.dtype, self.mass_dtype)
        else:
            text = expressions.filled(tile.dims.shape, 1, self.mass_dtype)
        masked = self.printer.masked(Block(text, tile.dims), update.padding, 0, self.mass_dtype)
        self.weights = self.code.name("weights")
        self.code(f"{self.weights} = {masked.as_matrix(self.down, self.across)}")
        super().update(update)

    def finish(self, finish: Finish) -> None:
        cutoff, (lowest, highest) = self.cutoff, extremes(self.cutoff.dtype)
        last = lowest if cutoff.largest else math.nan if cutoff.dtype.is_floating_point else highest
        names = self.code.name("keys"), self.code.name("tags")
        end = expressions.filled((), last, cutoff.dtype), f"tl.cast({self.length}, {self.tag_type})"
        self.code(self.template.finish(self))
        self.code(macros("pairs").make(cutoff, *names, *end, ""))
        for found, past in zip((self.keys, self.tags), names, strict=True):
            self.code(f"{found} = tl.where({self.name}_exists, {found}, {past})")
        self.set_results(finish)


class Product(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, Dot) and state.mapping
        self.dot, self.name, mapping = state.stage, self.code.name("dot"), state.mapping
        accumulator = printer.dims(mapping.accumulator)
        self.down, self.across = accumulator.among(mapping.rows), accumulator.among(mapping.columns)
        self.depth = printer.dims(mapping.first).among(mapping.depth)
        shape = [self.down.count, self.across.count]
        self.code(f"{self.name} = {expressions.filled(shape, 0, self.dot.dtype)}")

    def update(self, update: Multiply) -> None:
        dtype, factors = self.dot.left.dtype, []
        for operand, mask in zip((update.first, update.second), update.masks, strict=True):
            block = self.printer.masked(self.block(operand), mask, 0, dtype)
            if mask:
                self.code(f"{(name := self.code.name('factor'))} = {block.text}")
                block = Block(name, block.dims)
            factors.append(block)
        first = factors[0].as_matrix(self.down, self.depth)
        second = factors[1].as_matrix(self.depth, self.across)
        precision = self.printer.schedule.precision if dtype == torch.float32 else None
        has_instruction = dtype.is_floating_point or dtype == torch.int8
        step = macros("product").step
        self.code(step(self.name, first, second, self.dot.dtype, precision, has_instruction))

    def finish(self, finish: Finish) -> None:
        wanted = self.printer.dims(finish.results[0].sequences)
        self.printer.assign(
            finish.results[0], from_matrix(self.name, self.down, self.across, wanted)
        )


class OnlineFold(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, Carry)
        carry = state.stage
        self.names = [self.code.name("state") for _ in carry.initial]
        for number, name in enumerate(self.names):
            shape = self.dims.among(carry.axes_of(number)).shape
            self.code(f"{name} = {expressions.filled(shape, carry.initial[number], carry.dtype)}")

    def update(self, update: Update) -> None:
        updated = (self.block(operand).full for operand in update.operands)
        self.code(f"{', '.join(self.names)} = {', '.join(updated)}")

    def finish(self, finish: Finish) -> None:
        for result in finish.results:
            self.printer.assign(result, self.names[result_number(result.value)])


STAGE_PRINTERS: dict[type, Callable[[State, ElementwisePrinter], StagePrinter]] = {
    Reduce: Reduction,
    TopK: Search,
    Cutoff: Weighing,
    Dot: Product,
    Carry: OnlineFold,
}
