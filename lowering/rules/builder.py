"""The vocabulary of rules. Each method defines one new tensor from others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowering.ir import (
    Axes,
    Axis,
    Cast,
    Component,
    Const,
    Cutoff,
    Dot,
    Fold,
    Index,
    InRange,
    Iota,
    Map,
    Origin,
    Patch,
    Positions,
    Read,
    Reduce,
    Reducer,
    Scan,
    Tensor,
    TopK,
    Value,
    volume,
    walk,
)
from lowering.ir.dtypes import NAMES, Number, extremes, held_by
from lowering.ir.folds import Folder
from lowering.refusal import Refusal
from lowering.rules.operand import Operand
from lowering.sizes import Size, Sizes
from lowering.targets.base import Target

Position = tuple[Index, ...]
MOST_DIMENSIONS = 16


@dataclass(frozen=True)
class Layout:
    """What eager gives for a result."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(eq=False)
class Builder:
    origin: Origin
    result: Layout  # the first, if the operator has several
    device: torch.device
    sizes: Sizes
    target: Target
    destination: Tensor | None = None  # of an operator that writes in place
    spare: Tensor | None = None  # an argument in memory that nothing else reads

    def define(self, shape: Sequence[Size], element: Callable[[Position], Value]) -> Operand:
        axes = tuple(Axis(size) for size in shape)
        return self._tensor(axes, element(tuple(map(Index.of, axes))))

    def at(self, x: Operand, position: Sequence[Index]) -> Value:
        """An element of `x`, which is broadcast as torch would to the position's dimensions."""
        own = zip(x.shape, position[len(position) - x.ndim :], strict=True)
        return Read(x.tensor, tuple(Index() if size == 1 else i for size, i in own), x.shape)

    def view(
        self, x: Operand, shape: Sequence[Size], source: Callable[[Position], Sequence[Index]]
    ) -> Operand:
        return self.define(shape, lambda position: self.at(x, source(position)))

    def reshape(self, x: Operand, shape: Sequence[Size]) -> Operand:
        return self.define(shape, lambda position: Read(x.tensor, position, tuple(shape)))

    def expand(self, x: Operand, shape: Sequence[Size]) -> Operand:
        return self.view(x, shape, lambda position: position)

    def permute(self, x: Operand, order: Sequence[int]) -> Operand:
        shape = [x.shape[dim] for dim in order]
        return self.view(x, shape, lambda p: [p[order.index(dim)] for dim in range(x.ndim)])

    def narrow(self, x: Operand, dim: int, start: Size, length: Size, step: Size = 1) -> Operand:
        shape = replaced(x.shape, dim, length)
        return self.view(x, shape, lambda p: replaced(p, dim, p[dim] * step + start))

    def unsqueeze(self, x: Operand, dim: int) -> Operand:
        shape = (*x.shape[:dim], 1, *x.shape[dim:])
        return self.view(x, shape, lambda position: replaced(position, dim))

    def scalar(self, number: Number | Size, dtype: torch.dtype) -> Operand:
        if isinstance(number, Number):
            return self.define((), lambda _: Const(held_by(number, dtype), dtype))
        if not getattr(number, "is_integer", False):
            raise Refusal(f"a scalar of type {type(number).__name__} is not supported")
        carrier = torch.int64 if dtype.is_floating_point or dtype == torch.bool else dtype
        lowest, highest = extremes(carrier)
        if not (self.sizes.at_most(lowest, number) and self.sizes.at_most(number, highest)):
            raise Refusal(f"{carrier} cannot hold {self.sizes.value(number)}")
        return self.define((), lambda _: Iota(Index(constant=number))).to(dtype)

    def iota(self, length: Size, trailing_dims: int = 0) -> Operand:
        return self.define((length, *[1] * trailing_dims), lambda position: Iota(position[0]))

    def places(self, length: Size, trailing_dims: int = 0) -> Operand:
        """An iota to compare with, in int32 if that holds it: int64 takes twice the lanes."""
        fits = self.sizes.at_most(length, torch.iinfo(torch.int32).max)
        return self.iota(length, trailing_dims).to(torch.int32 if fits else torch.int64)

    def cast(self, x: Operand | Number | Size, dtype: torch.dtype) -> Operand:
        if not isinstance(x, Operand):
            return self.scalar(x, dtype)
        if x.dtype == dtype:
            return x
        return self.define(x.shape, lambda position: Cast(self.at(x, position), dtype))

    def map(self, op: str, *args: Any) -> Operand:
        """An elementwise operator. Numbers take the type of the last tensor among `args`."""
        dtype = next(arg.dtype for arg in reversed(args) if isinstance(arg, Operand))
        operands = [arg if isinstance(arg, Operand) else self.scalar(arg, dtype) for arg in args]
        shape = self.broadcast_shape(*(x.shape for x in operands))
        return self.define(shape, lambda p: Map(op, tuple(self.at(x, p) for x in operands)))

    def where(self, condition: Operand, chosen: Any, otherwise: Any) -> Operand:
        return self.map("where", condition, chosen, otherwise)

    def is_below(self, index: Operand, size: Size) -> bool:
        """Whether the indices are known to lie in [0, size), as a topk's and an arange's do."""
        match index.tensor.element:
            case Positions(topk):
                return self.sizes.at_most(volume(topk.over), size)
            case Iota(position) if (digits := position.digits()) is not None:
                return self.sizes.at_most(volume(digits), size)
        return False

    def bound(self, x: Operand) -> int | None:
        """A small number that integers are known to stay below, if none is negative either."""
        match x.tensor.element:
            case Positions(TopK(over)) if isinstance(count := volume(over), int):
                return count if count <= torch.iinfo(torch.int32).max else None
            case Cast(Read(tensor)) if x.dtype in (torch.int32, torch.int64):
                return self.bound(Operand(self, tensor))
        return {torch.bool: 2, torch.uint8: 256}.get(x.dtype)

    def in_range(self, index: Operand, size: Size) -> Operand:
        """A user's indices, as int64, checked when the kernel runs."""
        if self.is_below(index, size):
            return index
        index = index.to(torch.int64)
        return self.define(index.shape, lambda position: InRange(self.at(index, position), size))

    def reduce(
        self, reducer: Reducer, x: Operand, dims: Sequence[int], keepdim: bool = False
    ) -> Operand:
        """The result has the type of `x.widened()`."""
        kept, over, element = self._along(x.widened(), dims, keepdim)
        return self._tensor(kept, Reduce(over, element, reducer) if over else element)

    def fold(
        self, folder: Folder, x: Operand, dims: Sequence[int], keepdim: bool = True
    ) -> Sequence[Operand]:
        """The finished state of a fold over floats."""
        return folder.finish(*self.state_of_fold(folder, x, dims, keepdim))

    def state_of_fold(
        self, folder: Folder, x: Operand, dims: Sequence[int], keepdim: bool = True
    ) -> list[Operand]:
        kept, over, element = self._along(x.widened(), dims, keepdim)
        fold, numbers = Fold(over, element, folder), range(len(folder.init(element.dtype)))
        return [self._tensor(kept, Component(fold, number)) for number in numbers]

    def _along(self, x: Operand, dims: Sequence[int], keepdim: bool) -> tuple[Axes, Axes, Value]:
        """The axes of a reduction's result, those that it runs over, and its element."""
        axes = [Axis(size) for size in x.shape]
        over = tuple(axes[dim] for dim in dims if x.shape[dim] != 1)
        kept = [Axis(1) if dim in dims else axis for dim, axis in enumerate(axes)]
        kept = [axis for dim, axis in enumerate(kept) if keepdim or dim not in dims]
        return tuple(kept), over, self.at(x, [*map(Index.of, axes)])

    def topk(
        self, x: Operand, k: Size, dim: int, largest: bool, nan_first: bool
    ) -> tuple[Operand, Operand]:
        if x.ndim == 0 or x.shape[dim] == 1:
            return x, self.expand(self.scalar(0, torch.int64), x.shape)
        bound = self.bound(x)
        wide = x.to(torch.int32) if bound else x.widened()
        axes, rank = [Axis(size) for size in x.shape], Axis(k)
        element = self.at(wide, [*map(Index.of, axes)])
        found = TopK((axes[dim],), element, None if k == 1 else rank, largest, nan_first, bound)
        kept = replaced(axes, dim, rank)
        return self._tensor(kept, found).to(x.dtype), self._tensor(kept, Positions(found))

    def cutoff(
        self, x: Operand, dim: int, largest: bool, budget: Operand, weights: Operand | None = None
    ) -> tuple[Operand, Operand]:
        """The value and the position of a `Cutoff`. They and the budget have size 1 along `dim`."""
        axes = [Axis(size) for size in x.shape]
        here = [*map(Index.of, axes)]
        operands = self.at(x.widened(), here), self.at(budget, here)
        found = Cutoff(
            (axes[dim],), *operands, self.at(weights, here) if weights else None, largest
        )
        kept = replaced(axes, dim, Axis(1))
        return self._tensor(kept, found).to(x.dtype), self._tensor(kept, Positions(found))

    def scan(self, op: str, x: Operand, dim: int) -> Operand:
        """The result has the type of `x.widened()`."""
        if x.ndim == 0 or x.shape[dim] == 1:
            return x.widened()
        axes = tuple(Axis(size) for size in x.shape)
        element = self.at(x.widened(), [*map(Index.of, axes)])
        return self._tensor(axes, Scan((axes[dim],), element, op))

    def values_at(self, positions: Operand) -> Operand:
        """The values that a topk found, given its positions."""
        assert positions.tensor.stage
        return self._tensor(positions.tensor.axes, positions.tensor.stage)

    def grouped_matmul(self, left: Operand, matrices: Operand, choice: Operand) -> Operand:
        """`[m, k] x [groups, k, n]`, where row `i` meets the matrix `choice[i]`."""
        axes, depth = (Axis(left.shape[0]), Axis(matrices.shape[2])), Axis(left.shape[1])
        m, n, k = map(Index.of, (*axes, depth))
        chosen = self.at(matrices, (Index.of(self.at(choice, [m])), k, n))
        return self._tensor(axes, Dot((depth,), self.at(left, (m, k)), chosen))

    def matmul(self, left: Operand, right: Operand) -> Operand:
        """`[..., m, k] x [..., k, n]`, in the operands' arithmetic type."""
        if left.dtype != right.dtype or left.dtype == torch.bool:
            raise Refusal(f"eager has no product of {left.dtype} and {right.dtype}")
        if left.shape[-1] == 1:
            return left.widened() * right.widened()
        shape = self.broadcast_shape(left.shape[:-2], right.shape[:-2])
        axes = tuple(map(Axis, (*shape, left.shape[-2], right.shape[-1])))
        depth = Axis(left.shape[-1])
        *batch, m, n, k = map(Index.of, (*axes, depth))
        factors = self.at(left, (*batch, m, k)), self.at(right, (*batch, k, n))
        return self._tensor(axes, Dot((depth,), *factors))

    def scatter(
        self,
        x: Operand,
        shape: Sequence[Size],
        places: Sequence[Operand | int],
        values: Operand,
        combine: str | None = None,
        when: Operand | None = None,
        is_distinct: bool = False,
    ) -> Operand:
        """`x`, with a value written at each position in `shape`, to which operands are broadcast.

        For each dimension of `x`, `places` has indices that are in range, or the dimension of
        `shape` that runs along it. `x` is copied first, unless it may be overwritten.
        """
        along = tuple(map(Axis, shape))
        at = [*map(Index.of, along)]
        position = (at[p] if isinstance(p, int) else Index.of(self.at(p, at)) for p in places)
        looked_up = (axis for dim, axis in enumerate(along) if dim not in places and axis.size != 1)
        written = self.at(values, at), combine, self.at(when, at) if when else None
        over = () if is_distinct else tuple(looked_up)
        patch = Patch(self._to_overwrite(x), along, over, tuple(position), *written)
        result = self._tensor(tuple(map(Axis, x.shape)), patch)
        base = result.tensor.overwrites
        result.tensor.strides = base.strides if base else self._strides_for(x)
        return result

    def _to_overwrite(self, x: Operand) -> Const | Read:
        if isinstance(constant := x.tensor.element, Const):
            return constant
        if x.tensor not in (self.destination, self.spare):
            x = self.expand(x, x.shape)
            x.tensor.strides = self._strides_for(x)
        return Read(x.tensor, (), ())

    def _strides_for(self, x: Operand) -> tuple[Size, ...] | None:
        """The result's, if `x` may become that."""
        return self.result.strides if x.shape == self.result.shape else None

    def broadcast_shape(self, *shapes: Sequence[Size]) -> tuple[Size, ...]:
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for dim, size in enumerate(shape, len(result) - len(shape)):
                if result[dim] == 1:
                    result[dim] = size
                elif size != 1 and not self.sizes.equal(size, result[dim]):
                    raise Refusal("the shapes do not broadcast")
        return tuple(result)

    def _tensor(self, axes: tuple[Axis, ...], body: Value) -> Operand:
        if len(axes) > MOST_DIMENSIONS:
            raise Refusal(f"tensors have at most {MOST_DIMENSIONS} dimensions")
        for value in walk([body]):
            if value.dtype not in NAMES:
                raise Refusal(f"{value.dtype} is not supported")
            self.target.check(value)
        return Operand(self, Tensor(axes, body.dtype, body, self.origin))


def replaced(items: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    """The items with that at `dim` replaced by any number of others."""
    return (*items[:dim], *new, *items[dim + 1 :])
