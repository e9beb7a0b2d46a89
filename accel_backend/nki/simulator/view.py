"""A strided window on a storage, and reading and writing through it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from accel_backend.nki.simulator.dtypes import PACKED, STORED_AS, convert
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.layout import Shape, contiguous_strides
from accel_backend.nki.simulator.memory import UNWRITTEN, WRITTEN, Buffer, Memory, Storage
from accel_backend.nki.simulator.registers import Register


@dataclass(frozen=True)
class Indirection:
    """An offset of `index * stride` elements, with an index that is read at run time."""

    index: View | Register
    stride: int
    limit: int  # the largest index that is in bounds
    per_row: bool = False  # one index for each position on axis 0


class View:
    """Strides and the offset count elements of the view's type. On chip, axis 0 is partitions."""

    __slots__ = ("dtype", "indirection", "itemsize", "offset", "shape", "storage", "strides")

    def __init__(
        self,
        storage: Storage,
        dtype: str,
        shape: Shape,
        strides: Shape | None = None,
        offset: int = 0,
        indirection: Indirection | None = None,
    ) -> None:
        self.storage = storage
        self.dtype = dtype
        self.itemsize = STORED_AS[dtype].itemsize
        self.shape = shape
        self.strides = contiguous_strides(shape) if strides is None else strides
        self.offset = offset
        self.indirection = indirection

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.buffer.name}"

    @property
    def buffer(self) -> Buffer:
        return self.storage.buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Elements per partition."""
        return math.prod(self.shape[1:])

    @property
    def row_length(self) -> int:
        """The storage's elements per partition; in HBM, all its elements."""
        return self.storage.row_bytes // self.itemsize

    @property
    def first_partition(self) -> int:
        return self.storage.first_partition + self.offset // self.row_length

    @property
    def memory(self) -> Memory:
        assert self.storage.memory is not None
        return self.storage.memory

    def indices(self) -> np.ndarray:
        """The current values of the run-time index."""
        assert self.indirection is not None
        index = self.indirection.index
        if isinstance(index, View):
            return index.read().astype(np.int64).ravel()
        if index.value is None:
            raise refusal("the register that holds the offset was never written")
        return np.array([index.value])

    def check_index(self, index: int) -> None:
        assert self.indirection is not None
        if not 0 <= index <= self.indirection.limit:
            raise refusal(
                f"the run-time index {index} is out of bounds, which are 0 to "
                f"{self.indirection.limit}"
            )

    def at_index(self, index: int) -> View:
        """The plain view that one value of the run-time index selects."""
        assert self.indirection is not None
        self.check_index(index)
        shape = (1, *self.shape[1:]) if self.indirection.per_row else self.shape
        offset = self.offset + index * self.indirection.stride
        return View(self.storage, self.dtype, shape, self.strides, offset)

    def resolved(self) -> View:
        return self if self.indirection is None else self.at_index(int(self.indices()[0]))

    def elements(self) -> np.ndarray:
        """The memory itself, whether or not it has been written."""
        return self._window(self.memory.data, STORED_AS[self.dtype])

    def states(self) -> np.ndarray:
        """For each element, the states of its bytes as one integer."""
        return self._window(self.memory.byte_states(), np.dtype(f"u{self.itemsize}"))

    def state(self, byte_state: int) -> int:
        """What `states` holds for an element whose bytes are all in one state."""
        return byte_state * ((1 << 8 * self.itemsize) // 0xFF)

    def own_writes(self) -> np.ndarray:
        """For each element of placed PSUM, nonzero if it was written through this allocation."""
        strides = [stride * self.itemsize for stride in self.strides]
        flags, offset = self.storage.own_writes, self.offset * self.itemsize
        return np.ndarray(self.shape, f"u{self.itemsize}", flags, offset, strides)

    def unwritten(self) -> np.ndarray | None:
        """Which elements were never written, if any."""
        view = self.resolved()
        if view.memory.fully_written or view.states().min() >= view.state(WRITTEN):
            return None
        return view.states() < view.state(WRITTEN)

    def forget(self, where: np.ndarray) -> None:
        """Count some elements as never written."""
        if where.any():
            np.copyto(self.resolved().states(), UNWRITTEN, where=where.reshape(self.shape))
            self.memory.fully_written = False

    def read(self) -> np.ndarray:
        if (unwritten := self.unwritten()) is not None:
            raise refusal(
                f"element {np.argwhere(unwritten)[0].tolist()} of {self}, allocated at line "
                f"{self.storage.site.line}, is read but was never written, or was made from one "
                "that was not"
            )
        return self.resolved().elements()

    def rows(self) -> np.ndarray:
        """The contents, with the free axes flattened."""
        return self.read().reshape(self.shape[0] if self.shape else 1, -1)

    def floats(self) -> np.ndarray:
        """The rows as the engines see them, in float32."""
        return self.as_floats(self.rows())

    def as_floats(self, values: np.ndarray) -> np.ndarray:
        if self.dtype in PACKED:
            raise refusal(f"the packed type {self.dtype} has no arithmetic")
        return values.astype(np.float32, copy=False)

    def write(
        self, values: np.ndarray, where: np.ndarray | None = None, byte_state: int = WRITTEN
    ) -> None:
        """Store `values`, converted to the view's type: one for each element, or one for all."""
        view, memory = self.resolved(), self.memory
        values = convert(values, self.dtype)
        values = values.reshape(self.shape) if values.ndim else values
        where = None if where is None else where.reshape(self.shape)
        if self.storage.own_writes is not None:
            np.copyto(
                view.own_writes(), view.state(WRITTEN), where=True if where is None else where
            )
        if where is not None:
            np.copyto(view.elements(), values, where=where)
            if not memory.fully_written:
                np.copyto(view.states(), view.state(byte_state), where=where)
            return
        view.elements()[...] = values
        if self.buffer is Buffer.psum:  # never counts as fully written: matmuls need its states
            view.states()[...] = view.state(byte_state)
        elif not memory.fully_written:
            view._mark_written()

    def _mark_written(self) -> None:
        memory, size_bytes = self.memory, self.size * self.itemsize
        if size_bytes == memory.data.size and self.strides == contiguous_strides(self.shape):
            memory.fully_written, memory.states = True, None
        else:
            self.states()[...] = self.state(WRITTEN)
            memory.count_written(size_bytes)

    def _window(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray:
        storage = self.storage
        offset = self.offset * self.itemsize
        strides = [stride * self.itemsize for stride in self.strides]
        if storage.placed:
            partition, column = divmod(offset, storage.row_bytes)
            offset = storage.base + partition * storage.pitch + column
            strides[0] = strides[0] // storage.row_bytes * storage.pitch
        return np.ndarray(self.shape, dtype, memory, offset, strides)
