"""Writes the values that need no pass of their own: loads, arithmetic, lookups and the product."""

import torch

from lowering.ir import (
    Broadcast,
    Cast,
    Const,
    Dot,
    Gather,
    Index,
    InRange,
    Iota,
    Load,
    Map,
    Positions,
    Stage,
    Store,
    TopK,
    Value,
    walk,
    without,
)
from lowering.sizes import Size, as_python, contiguous_strides
from lowering.targets.triton import expressions
from lowering.targets.triton.templates import macros
from lowering.targets.triton.writer import Block, Writer


class Values:
    """A value is written where it is first needed, and outside the loops that it does not need."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.kernel = writer.schedule.kernel
        self.reduced: dict[Value, Block] = {}
        self.selected: dict[TopK, tuple[str, str]] = {}  # the keys and tags, as [rows, slots]

    def __getitem__(self, value: Value) -> Block:
        for each in walk([value], stop=lambda v: isinstance(v, Stage | Positions)):
            if not isinstance(each, Const | Broadcast):
                self._written(each)
        return self._written(value)

    def store(self, store: Store) -> None:
        writer, dims = self.writer, self.writer.dims(store.axes)
        value = self[store.value].within(dims)
        masks = [writer.mask(store.axes, dims)]
        # Programs that differ only along axes that this store lacks would all write the same.
        repeats = map(writer.indexing.sequence, without(writer.schedule.grid_axes, store.axes))
        masks += [f"({sequence.start} == 0)" for sequence in repeats if sequence.start != 0]
        arguments = [self._address(store).text, value, " & ".join(filter(None, masks))]
        writer.write(f"tl.store({', '.join(filter(None, arguments))})")

    def index(self, index: Index) -> Block:
        """An index as a sum, from the strides of its sequences."""
        access = self.writer.indexing.access(index)
        terms = [(self.writer.position(a), each.stride) for a, each in access.sequences.items()]
        terms += [(self._written(value), stride) for value, stride in access.lookups.items()]
        dims = self.writer.joint(block for block, _ in terms)
        texts = [_scaled(block.within(dims), stride) for block, stride in terms]
        texts += [as_python(index.constant)] if index.constant != 0 or not texts else []
        return Block(" + ".join(texts), dims)

    def _written(self, value: Value) -> Block:
        if isinstance(value, Broadcast):
            return self._written(value.value)
        if isinstance(value, Const):
            return Block(expressions.filled((), value.number, value.dtype))
        if value in self.reduced:
            return self.reduced[value]
        return self.writer.once(value, value.axes, lambda: self._write(value))

    def _write(self, value: Value) -> Block:
        if isinstance(value, Dot):
            return self._product(value)
        block = self._expression(value)
        stem = value.op if isinstance(value, Map) else type(value).__name__.lower()
        return self.writer.assign(self.writer.name(stem), block.text, block.dims)

    def _expression(self, value: Value) -> Block:
        match value:
            case Iota(index):
                position = self.index(index)
                return Block(f"tl.cast({position.text}, tl.int64)", position.dims)
            case Load():
                return self._load(value)
            case Map():
                return self._map(value)
            case Cast(source, dtype):
                block = self._written(source)
                return Block(expressions.cast(block.text, source.dtype, dtype), block.dims)
            case InRange(source, size):
                block = self._written(source)
                mask = self.writer.mask(block.dims, block.dims)
                return Block(f"in_range({block.text}, {as_python(size)}, {mask})", block.dims)
            case TopK():
                return self._found(value, macros("pairs").values(value, *self.selected[value]))
            case Positions(topk):
                return self._found(topk, macros("pairs").positions(topk, self.selected[topk][1]))
            case Gather():
                return self._gather(value)
        raise TypeError(f"{type(value).__name__} is not a value of a kernel")

    def _address(self, access: Load | Store) -> Block:
        offset, name = self.index(access.index), self.kernel.buffer_names[access.buffer]
        return Block(name if offset.text == "0" else f"{name} + ({offset.text})", offset.dims)

    def _load(self, load: Load) -> Block:
        address = self._address(load)
        mask = self.writer.mask(address.dims, address.dims)
        is_factor = self.kernel.dot and load in self.kernel.dot.operands
        arguments = [address.text, mask, "other=0" if mask and is_factor else None]
        return Block(f"tl.load({', '.join(filter(None, arguments))})", address.dims)

    def _map(self, value: Map) -> Block:
        blocks = list(map(self._written, value.args))
        dims = self.writer.joint(blocks)
        texts = [block.within(dims) for block in blocks]
        # One operand stays a tensor, to give its type to the numbers beside it.
        sources = [arg.value if isinstance(arg, Broadcast) else arg for arg in value.args]
        numbers = {i: x for i, x in enumerate(sources) if isinstance(x, Const)}
        if set(range(len(sources))[-2:]) <= numbers.keys():
            del numbers[len(sources) - 2 if len(sources) > 1 else 0]
        for i, const in numbers.items() if expressions.takes_literals(value.op) else ():
            texts[i] = expressions.literal(const.number, const.dtype) or texts[i]
        return Block(expressions.operation(value.op, value.args[-1].dtype, texts), dims)

    def _found(self, topk: TopK, text: str) -> Block:
        rows = self.writer.dims(without(topk.value.axes, topk.over))
        return self.writer.from_matrix(text, rows, (topk.rank,) if topk.rank else ())

    def _gather(self, gather: Gather) -> Block:
        writer, place = self.writer, self.index(gather.index)
        rows = writer.dims(without(gather.value.axes, gather.over))
        over = tuple(axis for axis in gather.over if writer.dims([axis]))
        wanted = without(place.dims, rows)
        place = writer.assign(writer.name("place"), f"tl.cast({place.text}, tl.int32)", place.dims)
        steps = contiguous_strides(axis.size for axis in over)
        padded_steps = contiguous_strides(writer.shape(over))
        if steps != padded_steps:
            digits = (
                _scaled(f"{place.text} // ({as_python(step)}) % ({as_python(axis.size)})", padded)
                for axis, step, padded in zip(over, steps, padded_steps, strict=True)
            )
            writer.assign(place.text, " + ".join(digits))
        source = writer.as_matrix(self._written(gather.value), rows, over)
        text = f"take({source}, {writer.as_matrix(place, rows, wanted)})"
        return writer.from_matrix(text, rows, wanted)

    def _product(self, dot: Dot) -> Block:
        writer, dims = self.writer, self.writer.dims(dot.axes)
        left, right = dot.operands if dims[0] in dot.left.axes else reversed(dot.operands)
        down, across = (writer.dims(without(x.axes, dot.over)) for x in (left, right))
        depth, name = writer.dims(dot.over), writer.name("dot")
        shape = [writer.count(down), writer.count(across)]
        writer.assign(name, expressions.filled(shape, 0, dot.dtype))
        with writer.loops(dot.over):
            first = writer.as_matrix(self._factor(left, dot), down, depth)
            second = writer.as_matrix(self._factor(right, dot), depth, across)
            precision = writer.schedule.precision if left.dtype == torch.float32 else None
            writer.write(macros("product").step(name, first, second, dot.dtype, precision))
        result = writer.from_matrix(name, down, across)
        return (
            result if result.text == name else writer.assign(writer.name("tile"), result.text, dims)
        )

    def _factor(self, operand: Value, dot: Dot) -> Block:
        """Zero beyond the depth, where even a NaN would otherwise be summed."""
        block, dims = self[operand], self.writer.dims(operand.axes)
        mask = self.writer.mask(dot.over, dims)
        if not mask or isinstance(operand, Load):
            return block
        zero = expressions.filled((), 0, operand.dtype)
        text = f"tl.where({mask}, {self.writer.spread(block, dims)}, {zero})"
        return self.writer.assign(self.writer.name("factor"), text, dims)


def _scaled(text: str, stride: Size) -> str:
    factor = as_python(stride)
    return (
        text if stride == 1 else f"{text} * ({factor})" if " " in factor else f"{text} * {factor}"
    )
