"""Runs a kernel with torch operators: the oracle that tells a pass's bug from an emitter's."""

import math
from collections.abc import Iterable, Mapping, Sequence

import sympy
import torch

from lowering.ir.dtypes import extremes
from lowering.ir.index import Axes, Axis, Index, without
from lowering.ir.kernel import Kernel
from lowering.ir.ops import OPS
from lowering.ir.scans import SCAN_OPS
from lowering.ir.values import (
    Broadcast,
    Buffer,
    Carry,
    Cast,
    Component,
    Const,
    Cutoff,
    Dot,
    Gather,
    InRange,
    Iota,
    Load,
    Map,
    Piece,
    Positions,
    Previous,
    Reduce,
    Scan,
    Scatter,
    Stage,
    Store,
    TopK,
    Value,
    walk,
)
from lowering.sizes import Sizes


def interpret(
    kernel: Kernel,
    inputs: Sequence[torch.Tensor],
    symbols: Mapping[sympy.Symbol, int] | None = None,
) -> list[torch.Tensor]:
    """The kernel's outputs, from CPU tensors for `kernel.inputs`. Its folds must be lowered."""
    run = _Run(kernel, inputs, Sizes(symbols))
    for value in sorted(kernel.values, key=lambda value: isinstance(value, Store)):
        run.results[value] = run.evaluate(value)
    return [run.tensors[buffer] for buffer in kernel.outputs]


def write_in_order(
    memory: torch.Tensor, offsets: torch.Tensor, values: torch.Tensor, combine: str | None = None
) -> None:
    """As if one after another, where offsets repeat."""
    offsets, order = offsets.sort(stable=True)
    turns = torch.arange(len(offsets)) - torch.searchsorted(offsets, offsets)
    for turn in turns.unique():
        at, new = offsets[turns == turn], values[order[turns == turn]]
        memory[at] = OPS[combine].reference(memory[at], new) if combine else new


def flat_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that a tensor spans, as one row."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,))


class AxisTensors:
    """Tensors that have one dimension for each axis of a kernel, of size 1 if they lack it."""

    def __init__(self, axes: Axes, sizes: Sizes) -> None:
        self.axes = axes
        self.sizes = sizes

    def bind(self, kernel: Kernel, inputs: Sequence[torch.Tensor]) -> dict[Buffer, torch.Tensor]:
        """The inputs, and new tensors for the other buffers."""
        tensors = dict(zip(kernel.inputs, inputs, strict=True))
        for buffer in kernel.allocated:
            layout = ([*map(self.sizes.value, part)] for part in (buffer.shape, buffer.strides))
            tensors[buffer] = torch.empty_strided(*layout, dtype=buffer.dtype)
        for buffer, number in kernel.fills.items():
            tensors[buffer].fill_(number)
        return tensors

    def dims(self, axes: Iterable[Axis]) -> list[int]:
        return [self.axes.index(axis) for axis in axes]

    def flatten(self, x: torch.Tensor, over: Axes) -> torch.Tensor:
        """Move the axes to one new last dimension."""
        kept = [1 if axis in over else n for axis, n in zip(self.axes, x.shape, strict=True)]
        return x.permute(self.dims((*without(self.axes, over), *over))).reshape(*kept, -1)

    def cut_off(
        self, cutoff: Cutoff, row: torch.Tensor, weights: torch.Tensor, budget: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The value and the position that a cutoff finds in flattened rows."""
        ranked, order = row.sort(dim=-1, descending=cutoff.largest, stable=True)
        sums = weights.gather(-1, order).double().cumsum(-1).to(budget.dtype)
        rank = (~(sums > budget[..., None])).sum(-1, keepdim=True)
        lowest, highest = extremes(row.dtype)
        last = lowest if cutoff.largest else math.nan if row.is_floating_point() else highest
        value, position = (
            torch.cat((each, torch.full_like(each[..., :1], past)), -1).gather(-1, rank)[..., 0]
            for each, past in ((ranked, last), (order, row.shape[-1]))
        )
        return value, position

    def ranking(self, topk: TopK, row: torch.Tensor, exists: torch.Tensor, k: int) -> torch.Tensor:
        """Where the best k of flattened rows are, along the rank axis."""
        order = row.argsort(dim=-1, descending=topk.largest, stable=True)
        later = ~exists * 2 + (row.isnan() != topk.nan_first)
        order = order.gather(-1, later.gather(-1, order).argsort(dim=-1, stable=True))
        order = order[..., torch.arange(k).clamp(max=row.shape[-1] - 1)]
        return order.transpose(-1, self.dims([topk.rank])[0] if topk.rank else -1)[..., 0]


class _Run(AxisTensors):
    def __init__(self, kernel: Kernel, inputs: Sequence[torch.Tensor], sizes: Sizes) -> None:
        super().__init__(kernel.axes, sizes)
        self.tensors = self.bind(kernel, inputs)
        self.memory = {buffer: flat_memory(x) for buffer, x in self.tensors.items()}
        self.initial = {
            previous: stage.initial[previous.number]
            for stage in kernel.stages
            if isinstance(stage, Carry)
            for previous in walk(stage.updated, stop=lambda value: isinstance(value, Stage))
            if isinstance(previous, Previous)
        }
        self.results: dict[Value, torch.Tensor] = {}
        self.positions: dict[TopK | Cutoff, torch.Tensor] = {}

    def evaluate(self, value: Value) -> torch.Tensor:
        results = self.results
        match value:
            case Const(number, dtype):
                return torch.full(self.shape(()), number, dtype=dtype)
            case Iota(index):
                return self.index(index)
            case Load(buffer, index):
                return self.memory[buffer][self.index(index) * self.inside(value.axes)]
            case Map(op, args):
                return OPS[op].reference(*(results[arg] for arg in args))
            case Cast(source, dtype):
                return results[source].to(dtype)
            case Broadcast(source):
                return results[source].expand(self.shape(value.axes))
            case InRange(source, size):
                valid = (results[source] >= 0) & (results[source] < self.sizes.value(size))
                if (~valid & self.inside(value.axes)).any():
                    raise IndexError("index out of range")
                return results[source] * valid
            case Reduce(over, source, reducer):
                padded = self.whole(source, over).masked_fill(
                    ~self.inside(over), reducer.identity(value.dtype)
                )
                return reducer.reference(padded, self.dims(over), keepdim=True).to(value.dtype)
            case TopK():
                return self.topk(value)
            case Cutoff():
                return self.cutoff(value)
            case Scan(over, source, op):
                running = SCAN_OPS[op].reference(self.whole(source, over), *self.dims(over))
                return running.to(value.dtype)
            case Positions(topk):
                return self.positions[topk]
            case Dot():
                return self.dot(value)
            case Piece(source) | Carry(_, (source, *_)):  # the whole row is one tile here
                return results[source]
            case Previous():
                return torch.full(self.shape(value.axes), self.initial[value], dtype=value.dtype)
            case Component(Carry(_, updated), number):
                return results[updated[number]]
            case Gather(source, over, index):
                row = self.flatten(self.whole(source, over), over)
                return torch.take_along_dim(row, self.index(index)[..., None], -1)[..., 0]
            case Scatter(buffer, index, stored, _, combine, when):
                new = self.whole(stored, value.axes)
                chosen = (results[when] if when else torch.tensor(True)).expand(new.shape)
                offsets = self.index(index).expand(new.shape)
                write_in_order(self.memory[buffer], offsets[chosen], new[chosen], combine)
                return self.tensors[buffer]
            case Store(buffer, index, stored):
                parts = self.index(index), self.whole(stored, value.axes), self.inside(value.axes)
                offsets, new, exists = torch.broadcast_tensors(*parts)
                self.memory[buffer][offsets[exists]] = new[exists]
                return self.tensors[buffer]
        raise TypeError(f"{type(value).__name__} is not a value of a kernel")

    def topk(self, topk: TopK) -> torch.Tensor:
        values = self.whole(topk.value, topk.over)
        row = self.flatten(values, topk.over)
        exists = self.flatten(self.inside(topk.over).expand(values.shape), topk.over)
        self.positions[topk] = self.ranking(topk, row, exists, self.sizes.value(topk.k))
        return torch.take_along_dim(row, self.positions[topk][..., None], -1)[..., 0]

    def cutoff(self, cutoff: Cutoff) -> torch.Tensor:
        axes = (*cutoff.axes, *cutoff.over)
        row = self.flatten(self.whole(cutoff.value, axes), cutoff.over)
        weights = torch.ones_like(row)
        if cutoff.weight:
            weights = self.flatten(self.whole(cutoff.weight, axes), cutoff.over)
        budget = self.results[cutoff.budget]
        value, self.positions[cutoff] = self.cut_off(cutoff, row, weights, budget)
        return value

    def dot(self, dot: Dot) -> torch.Tensor:
        left, right = (
            self.whole(x, dot.over).to(dot.dtype).masked_fill(~self.inside(dot.over), 0)
            for x in dot.factors
        )
        if dot.groups and dot.choice:
            (dim,) = self.dims([dot.groups])
            right = torch.take_along_dim(right, self.results[dot.choice], dim)
        every, kept = self.dims(self.axes), self.dims(without(self.axes, dot.over))
        return torch.einsum(left, every, right, every, kept).reshape(self.shape(dot.axes))

    def shape(self, axes: Axes) -> list[int]:
        return [self.sizes.value(axis.size) if axis in axes else 1 for axis in self.axes]

    def whole(self, value: Value, axes: Axes) -> torch.Tensor:
        return self.results[value].expand(self.shape((*value.axes, *axes)))

    def count(self, axis: Axis) -> torch.Tensor:
        return torch.arange(self.sizes.value(axis.size)).view(self.shape((axis,)))

    def index(self, index: Index) -> torch.Tensor:
        total = torch.full(self.shape(()), self.sizes.value(index.constant))
        for variable, stride in index.terms.items():
            position = self.count(variable) if variable in index.strides else self.results[variable]
            total = total + position * self.sizes.value(stride)
        return total

    def inside(self, axes: Axes) -> torch.Tensor:
        """Which positions lie within the limit of a split axis."""
        mask = torch.ones(self.shape(()), dtype=torch.bool)
        for axis in axes:
            if axis.limit is not None:
                (part,) = (a for a in self.axes if a.symbol in axis.limit.free_symbols)
                limits = [axis.limit.subs(part.symbol, p) for p in range(part.size)]
                lengths = torch.tensor([self.sizes.value(limit) for limit in limits])
                mask = mask & (self.count(axis) < lengths.view(self.shape((part,))))
        return mask
