"""The tensor that kernels see: indexing, view methods and access patterns."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from accel_backend.nki.simulator.dtypes import STORED_AS, dtype_named, is_integer
from accel_backend.nki.simulator.errors import SimulationError, refusal
from accel_backend.nki.simulator.layout import Shape, merged_axes, reach, reshaped_strides
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.registers import Register
from accel_backend.nki.simulator.view import Indirection, View

Pattern = Sequence[str | Sequence[str]]


@dataclass(frozen=True)
class DynamicSlice:
    """`nl.ds` with a start that is known only at run time."""

    start: View | Register
    size: int


def integer(value: Any, what: str) -> int:
    if not isinstance(value, (int, np.integer)):
        raise refusal(f"{what} must be an int known at compile time, not {type(value).__name__}")
    return int(value)


class Tensor(View):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Tensor:
        items = list(key) if isinstance(key, tuple) else [key]
        for at, item in enumerate(items):
            if item is Ellipsis:
                items[at : at + 1] = [builtins.slice(None)] * (self.ndim - len(items) + 1)
                break
        if len(items) > self.ndim:
            raise refusal(f"{len(items)} indices are too many for {self}")
        result = self
        for dim in reversed(range(len(items))):
            item = items[dim]
            if isinstance(item, builtins.slice):
                if item.start is not None or item.stop is not None or item.step is not None:
                    start, stop = self._bounds(dim, item)
                    result = result.slice(dim, start, stop, 1 if item.step is None else item.step)
            elif isinstance(item, DynamicSlice):
                result = result._slice_dynamically(dim, item.start, item.size)
            else:
                result = result.select(dim, item)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refusal("a tensor cannot be assigned to; pass it as the dst of an instruction")

    def __bool__(self) -> bool:
        return True  # whatever it holds: AWS's library tests optional tensors this way

    def _refuse_arithmetic(self, other: Any) -> None:
        raise refusal("tensors have no Python operators; use an instruction")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __matmul__ = __lt__ = __gt__ = _refuse_arithmetic

    def is_contiguous(self) -> bool:
        first = int(self.storage.on_chip)
        axes = merged_axes(self.shape[first:], self.strides[first:])
        return not axes or (len(axes) == 1 and axes[0][1] == 1)

    def is_indirect(self) -> bool:
        return self.indirection is not None

    def get_pattern(self) -> list[list[int]]:
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> Tensor:
        dim = self._axis(dim)
        start, end = integer(start, "a slice's start"), integer(end, "a slice's end")
        if integer(step, "a slice's step") < 1:
            raise refusal(f"a slice's step must be positive, not {step}")
        count = (end - start + step - 1) // step
        if start < 0 or count < 1 or start + (count - 1) * step >= self.shape[dim]:
            raise refusal(f"the slice {start}:{end} is empty or outside axis {dim} of {self}")
        if dim == 0 and self.indirection and self.indirection.per_row:
            raise refusal("the gathered axis of an indirect view cannot be sliced")
        stride = self.strides[dim]
        return self._replace_axes(dim, dim + 1, (count,), (stride * step,), start * stride)

    def select(self, dim: int, index: int | View | Register) -> Tensor:
        dim = self._axis(dim)
        if isinstance(index, (View, Register)):
            selected = self._slice_dynamically(dim, index, 1)
        else:
            index = integer(index, "an index")
            index += self.shape[dim] if index < 0 else 0
            selected = self.slice(dim, index, index + 1)
        if self.storage.on_chip and (dim == 0 or self.ndim == 2):
            return selected
        return selected._replace_axes(dim, dim + 1, (), ())

    def vector_select(self, dim: int, vector_offset: View) -> Tensor:
        if dim != 0 or self.storage.on_chip:
            raise refusal("it applies to axis 0 of a tensor in HBM")
        rows = self._replace_axes(0, 1, vector_offset.shape[:1], self.strides[:1])
        return rows._offset_by(vector_offset, self.strides[0], self.shape[0] - 1, per_row=True)

    def permute(self, dims: Sequence[int]) -> Tensor:
        if sorted(dims) != list(range(self.ndim)):
            raise refusal(f"{tuple(dims)} is not a permutation of the axes of {self}")
        if dims[0] != 0:
            self._free_axis(0)
        shape, strides = (tuple(old[d] for d in dims) for old in (self.shape, self.strides))
        return self._replace_axes(0, self.ndim, shape, strides)

    def broadcast(self, dim: int, size: int) -> Tensor:
        dim = self._free_axis(dim)
        if self.shape[dim] != 1:
            raise refusal(f"axis {dim} of {self} does not have size 1")
        return self._replace_axes(dim, dim + 1, (integer(size, "a size"),), (0,))

    def expand_dim(self, dim: int) -> Tensor:
        dim = dim if dim == self.ndim else self._free_axis(dim)
        return self._replace_axes(dim, dim, (1,), (1,))

    def squeeze_dim(self, dim: int) -> Tensor:
        dim = self._free_axis(dim)
        if self.shape[dim] != 1:
            raise refusal(f"axis {dim} of {self} does not have size 1")
        return self.select(dim, 0)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        if not self.storage.on_chip:
            return self._reshape_axes(0, self.ndim, shape)
        if len(shape) < 2 or shape[0] != self.shape[0]:
            raise refusal(f"{self} cannot become {tuple(shape)}: the partition axis is fixed")
        return self._reshape_axes(1, self.ndim, shape[1:])

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> Tensor:
        dim = self._free_axis(dim)
        return self._reshape_axes(dim, dim + 1, shape)

    def flatten_dims(self, start_dim: int, end_dim: int) -> Tensor:
        return self._reshape_axes(self._free_axis(start_dim), self._axis(end_dim) + 1, (-1,))

    def rearrange(
        self, src_pattern: Pattern, dst_pattern: Pattern, fixed_sizes: dict[str, int] | None = None
    ) -> Tensor:
        source, target = (
            [(group,) if isinstance(group, str) else tuple(group) for group in pattern]
            for pattern in (src_pattern, dst_pattern)
        )
        names, order = sum(source, ()), sum(target, ())
        if len(source) != self.ndim or sorted(names) != sorted(order):
            raise refusal(f"the patterns do not name the axes of {self}")
        split = self
        for dim in reversed(range(self.ndim)):
            if len(source[dim]) > 1:
                sizes = [(fixed_sizes or {}).get(name, -1) for name in source[dim]]
                split = split.reshape_dim(dim, sizes)
        size_of = dict(zip(names, split.shape, strict=True))
        moved = split.permute([names.index(name) for name in order])
        return moved.reshape([math.prod(size_of[name] for name in group) for group in target])

    def view(self, dtype: Any) -> Tensor:
        dtype = dtype_named(dtype)
        old, new = self.itemsize, STORED_AS[dtype].itemsize
        if self.indirection:
            raise refusal("an indirect view cannot change its type")
        if old == new:
            return Tensor(self.storage, dtype, self.shape, self.strides, self.offset)
        counts = (self.shape[-1], self.offset, *self.strides[:-1])
        if (self.strides[-1] != 1 and self.shape[-1] > 1) or any(n * old % new for n in counts):
            raise refusal(f"the last axis of {self} is not a contiguous run of whole {dtype}")
        last, offset, *strides = (n * old // new for n in counts)
        return Tensor(self.storage, dtype, (*self.shape[:-1], last), (*strides, 1), offset)

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: View | Register | None = None,
        vector_offset: View | None = None,
        indirect_dim: int = 0,
        dtype: Any = None,
    ) -> Tensor:
        dtype = self.dtype if dtype is None else dtype_named(dtype)
        itemsize = STORED_AS[dtype].itemsize
        strides = tuple(integer(stride, "a stride") for stride, _ in pattern)
        shape = tuple(integer(count, "a count") for _, count in pattern)
        start = self.offset * self.itemsize // itemsize
        start += 0 if offset is None else integer(offset, "an offset")
        result = Tensor(self.storage, dtype, shape, strides, start, self.indirection)
        low, high = result._reach_in_storage(per_row=vector_offset is not None)
        if low < 0 or high >= result.row_length:
            reason = f"elements {low} to {high}, outside the {result.row_length} that there are"
            return _Unusable(refusal(f"the pattern reaches {reason}"))
        room = result.row_length - 1 - high
        index = scalar_offset if vector_offset is None else vector_offset
        if index is None:
            return result
        if vector_offset is not None and (indirect_dim != 0 or scalar_offset is not None):
            raise refusal("vector_offset needs indirect_dim=0, and excludes scalar_offset")
        dim = self._free_axis(indirect_dim) if vector_offset is None else 0
        stride = self.strides[dim] * self.itemsize // itemsize
        return result._offset_by(index, stride, room // stride, vector_offset is not None)

    def _reach_in_storage(self, per_row: bool) -> tuple[int, int]:
        """Check an access pattern's form, and return the first and last elements it touches."""
        first, start = int(per_row), self.offset
        if not self.shape or min(self.shape) < 1:
            raise refusal(f"every count of a pattern must be positive, unlike {self.shape}")
        if self.storage.on_chip:
            if self.ndim < 2 or self.strides[0] != self.row_length:
                raise refusal(
                    f"on chip a pattern starts with the partition stride, {self.row_length}, "
                    f"and goes on with a free axis; got {self.get_pattern()}"
                )
            partition, start = divmod(start, self.row_length)
            if partition < 0 or partition + self.shape[0] > self.storage.rows:
                raise refusal(f"the pattern leaves the tile's {self.storage.rows} partitions")
            first = 1
        low, high = reach(self.shape[first:], self.strides[first:])
        return start + low, start + high

    def _bounds(self, dim: int, item: builtins.slice) -> tuple[int, int]:
        size = self.shape[dim]
        start = 0 if item.start is None else item.start
        stop = size if item.stop is None else item.stop
        return start + size if start < 0 else start, stop + size if stop < 0 else stop

    def _axis(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise refusal(f"{self} has no axis {dim}")
        return dim % len(self.shape)

    def _free_axis(self, dim: int) -> int:
        dim = self._axis(dim)
        if dim == 0 and self.storage.on_chip:
            raise refusal("a view cannot move, reshape, broadcast or offset the partition axis")
        return dim

    def _slice_dynamically(self, dim: int, start: View | Register, size: int) -> Tensor:
        window = self.slice(self._free_axis(dim), 0, size)
        return window._offset_by(start, self.strides[dim], self.shape[dim] - size)

    def _offset_by(self, index: Any, stride: int, limit: int, per_row: bool = False) -> Tensor:
        if self.indirection:
            raise refusal("a view can have only one run-time offset")
        count = self.shape[0] if per_row else 1
        if isinstance(index, View):
            if index.buffer is not Buffer.sbuf or not is_integer(index.dtype):
                raise refusal(f"a run-time offset must be an integer tile in SBUF, not {index}")
            if index.shape[0] != count or index.width != 1:
                raise refusal(f"the offsets must have shape [{count}, 1], unlike {index}")
        elif per_row or not isinstance(index, Register):
            raise refusal(f"a run-time offset cannot be of type {type(index).__name__}")
        indirection = Indirection(index, stride, limit, per_row)
        return Tensor(self.storage, self.dtype, self.shape, self.strides, self.offset, indirection)

    def _reshape_axes(self, start: int, stop: int, sizes: Sequence[int]) -> Tensor:
        old = self.shape[start:stop]
        missing = math.prod(old) // max(1, abs(math.prod(sizes)))
        shape = tuple(missing if size == -1 else integer(size, "a size") for size in sizes)
        strides = reshaped_strides(old, self.strides[start:stop], shape)
        if strides is None:
            raise refusal(f"the axes {old} of {self} cannot be viewed as {tuple(sizes)}")
        return self._replace_axes(start, stop, shape, strides)

    def _replace_axes(
        self, start: int, stop: int, shape: Shape, strides: Shape, shift: int = 0
    ) -> Tensor:
        return Tensor(
            self.storage,
            self.dtype,
            self.shape[:start] + shape + self.shape[stop:],
            self.strides[:start] + strides + self.strides[stop:],
            self.offset + shift,
            self.indirection,
        )


class _Unusable(Tensor):
    """A pattern out of bounds. AWS's library makes some and drops them, so only a use fails."""

    __slots__ = ("_error",)

    def __init__(self, error: SimulationError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error
