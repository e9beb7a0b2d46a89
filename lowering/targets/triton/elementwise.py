"""Prints the statements that carry no state: positions, loads, arithmetic and stores."""

import torch

from lowering.ir import Axis, Buffer, Cast, Const, InRange, Map, Piece
from lowering.loops import (
    Address,
    Compute,
    Count,
    Fetch,
    Mask,
    Pick,
    Put,
    Span,
    Spread,
    Var,
    Visitor,
    Window,
    Write,
)
from lowering.passes.broadcast import unbroadcast
from lowering.printing.lines import Lines
from lowering.schedule.indexing import Sequences
from lowering.sizes import Size, as_python, contiguous_strides
from lowering.targets.triton import expressions
from lowering.targets.triton.schedule import TritonSchedule
from lowering.targets.triton.text import Block, Dims, from_matrix, macros


class ElementwisePrinter(Visitor):
    def __init__(self, schedule: TritonSchedule) -> None:
        self.schedule = schedule
        self.code = Lines()
        self.blocks: dict[Var, Block] = {}
        self.masks: dict[Span, str] = {}

    def span(self, span: Span) -> None:
        name, sequence = span.axis.name, span.sequence
        terms = [as_python(sequence.start)] if sequence.start != 0 else []
        terms += [f"tl.arange(0, {sequence.size})"] if sequence.size > 1 else []
        self.code(f"{name} = {self.wide(' + '.join(terms) or '0')}")
        if sequence.is_ragged:
            # Against the axis's length, whose alignment Triton knows, so that loads stay vectors.
            self.code(f"{name}_mask = {name} < {as_python(span.length)}")
            self.masks[span] = f"{name}_mask"

    def spread(self, spread: Spread) -> None:
        dims = self.dims(spread.result.sequences)
        text = dims.placed(self.blocks[spread.source].text, spread.along)
        self.blocks[spread.result] = Block(text, dims, bool(dims.among(spread.along).axes))

    def count(self, count: Count) -> None:
        offset = self.offset(count.address, self.dims(count.result.sequences))
        self.assign(count.result, f"tl.cast({offset}, tl.int64)")

    def fetch(self, fetch: Fetch) -> None:
        if isinstance(buffer := fetch.window.place.memory, Buffer) and buffer.is_on_host:
            name = self.schedule.kernel.buffer_names[buffer]
            return self.assign(fetch.result, expressions.cast(name, torch.float64, buffer.dtype))
        dims = self.dims(fetch.result.sequences)
        mask = self.mask(fetch.window.mask, dims)
        arguments = [
            self._pointers(fetch.window, dims),
            mask,
            "other=0" if mask and fetch.zeroed else "",
        ]
        self.assign(fetch.result, f"tl.load({', '.join(filter(None, arguments))})")

    def write(self, write: Write) -> None:
        block = self.blocks[write.source]
        masks = [self.mask(write.window.mask, block.dims), *(f"({x} == 0)" for x in write.repeats)]
        mask = " & ".join(filter(None, masks))
        arguments = [self._pointers(write.window, block.dims), block.text, mask]
        self.code(f"tl.store({', '.join(filter(None, arguments))})")

    def put(self, put: Put) -> None:
        scatter, block = put.scatter, self.blocks[put.source]
        when = self.blocks[put.when].text if put.when else ""
        masks = [self.mask(put.window.mask, block.dims), when]
        mask, pointers = " & ".join(filter(None, masks)) or "True", self.code.name("places")
        text = self._pointers(put.window, block.dims)
        self.code(f"{pointers} = {Block(text, block.dims, bool(block.dims.axes)).full}")
        if scatter.combine and scatter.over:
            self.code(macros("put").atomically(scatter.combine, pointers, block.full, mask))
            return
        new = block.text
        if scatter.combine:
            operands = f"tl.load({pointers}, {mask})", new
            new = expressions.operation(scatter.combine, scatter.dtype, operands)
        self.code(f"tl.store({pointers}, {new}, {mask})")

    def compute(self, compute: Compute) -> None:
        result, operands = compute.result, [self.blocks[each] for each in compute.operands]
        match result.value:
            case Const(number, dtype):
                self.blocks[result] = Block(expressions.filled((), number, dtype), Dims({}))
            case Piece():
                self.blocks[result] = Block(operands[0].full, operands[0].dims)
            case Cast(source, dtype):
                self.assign(result, expressions.cast(operands[0].text, source.dtype, dtype))
            case InRange(_, size):
                mask = self.mask(compute.mask, operands[0].dims) or None
                self.assign(result, f"in_range({operands[0].text}, {as_python(size)}, {mask})")
            case Map() as value:
                self.assign(result, _operation(value, [block.text for block in operands]))

    def pick(self, pick: Pick) -> None:
        source, dims = self.blocks[pick.source], self.dims(pick.result.sequences)
        rows = source.dims.apart_from(pick.over)
        over = Dims({a: source.dims.sizes[a] for a in pick.over if a in source.dims.sizes})
        covered = [*pick.address.spans, *(a for var in pick.address.lookups for a in var.axes)]
        place, own = self.code.name("place"), dims.among(covered)
        self.code(f"{place} = tl.cast({self.offset(pick.address, own)}, tl.int32)")
        steps = contiguous_strides(axis.size for axis in over.axes)
        if steps != (padded_steps := contiguous_strides(over.shape)):
            digits = (
                _scaled(f"{place} // ({as_python(step)}) % ({as_python(axis.size)})", padded)
                for axis, step, padded in zip(over.axes, steps, padded_steps, strict=True)
            )
            self.code(f"{place} = {' + '.join(digits)}")
        places = Block(dims.placed(place, dims.apart_from(covered).axes), dims, own != dims)
        wanted = dims.apart_from(rows.axes)
        text = f"take({source.as_matrix(rows, over)}, {places.as_matrix(rows, wanted)})"
        self.assign(pick.result, from_matrix(text, rows, wanted, dims))

    def dims(self, sequences: Sequences) -> Dims:
        return Dims.of(sequences, self.schedule.blocks)

    def assign(self, var: Var, text: str) -> None:
        if not text.isidentifier():
            value = var.value
            name = self.code.name(
                value.op if isinstance(value, Map) else type(value).__name__.lower()
            )
            self.code(f"{name} = {text}")
            text = name
        self.blocks[var] = Block(text, self.dims(var.sequences))

    def offset(self, address: Address, dims: Dims) -> str:
        """Each term stands along its own dimensions, so that their sum has them all."""
        terms = [(_along(axis.name, axis, dims), address.stride(axis)) for axis in address.spans]
        for var, stride in address.lookups.items():
            text = dims.placed(self.blocks[var].text, dims.apart_from(var.axes).axes)
            terms.append((text, stride))
        texts, constant = [_scaled(*term) for term in terms], address.access.constant
        return " + ".join(texts + ([as_python(constant)] if constant != 0 or not texts else []))

    def mask(self, mask: Mask, dims: Dims) -> str:
        return " & ".join(_along(self.masks[span], span.axis, dims) for span in mask)

    def masked(self, block: Block, mask: Mask, padding: float, dtype: torch.dtype) -> Block:
        if not mask:
            return block
        number = expressions.literal(padding, dtype) or expressions.filled((), padding, dtype)
        return Block(f"tl.where({self.mask(mask, block.dims)}, {block.full}, {number})", block.dims)

    def wide(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.schedule.wide_offsets else text

    def _pointers(self, window: Window, dims: Dims) -> str:
        assert isinstance(window.place.memory, Buffer)
        name = self.schedule.kernel.buffer_names[window.place.memory]
        offset = self.offset(window.address, dims)
        return name if offset == "0" else f"{name} + ({offset})"


def _operation(value: Map, texts: list[str]) -> str:
    """One operand stays a tensor, to give its type to the numbers beside it."""
    numbers = {i: x for i, x in enumerate(map(unbroadcast, value.args)) if isinstance(x, Const)}
    if set(range(len(texts))[-2:]) <= numbers.keys():
        del numbers[len(texts) - 2 if len(texts) > 1 else 0]
    for i, const in numbers.items() if expressions.takes_literals(value.op) else ():
        texts[i] = expressions.literal(const.number, const.dtype) or texts[i]
    return expressions.operation(value.op, value.args[-1].dtype, texts)


def _along(text: str, axis: Axis, dims: Dims) -> str:
    return dims.placed(text, dims.apart_from([axis]).axes)


def _scaled(text: str, stride: Size) -> str:
    factor = as_python(stride)
    return (
        text if stride == 1 else f"{text} * ({factor})" if " " in factor else f"{text} * {factor}"
    )
