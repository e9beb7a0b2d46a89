"""The tensors of a launch, as torch has them and as the kernel does: dense, and never int64."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lowering.ir import Buffer
from lowering.sizes import contiguous_strides
from lowering.targets.nki.instructions import words
from lowering.targets.nki.launches import Launch
from lowering.targets.nki.regular import extent
from lowering.targets.nki.text import nki_type


@dataclass(frozen=True)
class Parameter:
    name: str
    outside: Buffer
    inside: Buffer  # a result has no gaps, and int64 is int32 where the values are known to fit
    is_in_place: bool = False  # a result that is also an input

    @property
    def returned(self) -> str:
        """The launcher's name for what the kernel returns."""
        return f"{self.name}_changed" if self.is_in_place else self.name

    @property
    def dtype(self) -> torch.dtype:
        return torch.int32 if self.inside.dtype == torch.int64 else self.inside.dtype

    @property
    def nki_type(self) -> str:
        return nki_type(self.dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """In the order of memory. An int64 element is a last dimension of two words."""
        shape = self._dense_shape or (extent(self.inside),)
        return (*shape, 2) if words(self.inside.dtype) == 2 else shape

    @property
    def description(self) -> str:
        text = f"{self.nki_type.removeprefix('nl.')} {list(self.stored_shape)}"
        if self._is_contiguous:
            return text
        buffer = self.outside
        return f"{text}, the memory of a {list(buffer.shape)} with strides {list(buffer.strides)}"

    @property
    def as_argument(self) -> str:
        text = self.name
        if self._dense_shape is None:
            text += f".as_strided(({extent(self.outside)},), (1,))"
        elif not self._is_contiguous:
            text += f".permute({self._order})"
        if self.inside.dtype == torch.int64:
            # torch-xla would take a view to the host, and its shift rounds towards zero.
            return f"torch.stack(({text}.int(), (({text} & -(2**32)) >> 32).int()), -1)"
        text += "" if self.outside.shape else ".reshape(1)"
        return text + (".int()" if self.outside.dtype == torch.int64 else "")

    @property
    def as_result(self) -> str:
        """A view is detached, or autograd would not let the user write to it.

        A change in place is copied back, which does nothing where the kernel had the tensor itself.
        """
        text, shape = self.returned, self.outside.shape
        if words(self.inside.dtype) == 2:
            text = f"({text}[..., 1].long() << 32 | {text}[..., 0].long() & 0xFFFFFFFF)"
        elif self.outside.dtype == torch.int64:
            text += ".long()"
        if self._dense_shape is None:
            return f"{self.name}.copy_({text}.as_strided({shape}, {self.outside.strides}))"
        if not self._is_contiguous:
            text += f".permute({tuple(map(self._order.index, range(len(shape))))})"
        text += "" if shape else ".reshape(())"
        if self.is_in_place:
            return f"{self.name}.copy_({text})"
        if self.inside.strides != self.outside.strides:
            layout = f"{shape}, {self.outside.strides}, dtype={self.outside.dtype}"
            return f"{self.name}.new_empty_strided({layout}).copy_({text})"
        return text if text in (self.name, f"{self.name}.long()") else f"{text}.detach()"

    @property
    def _order(self) -> tuple[int, ...]:
        dims, strides = range(len(self.inside.shape)), self.inside.strides
        return tuple(dims if self._is_contiguous else sorted(dims, key=lambda d: -strides[d]))

    @property
    def _is_contiguous(self) -> bool:
        return _fills_memory(self.inside.shape, self.inside.strides)

    @property
    def _dense_shape(self) -> tuple[int, ...] | None:
        buffer = self.inside
        shape, strides = (tuple(n[d] for d in self._order) for n in (buffer.shape, buffer.strides))
        return shape if _fills_memory(shape, strides) else None


def parameters(launch: Launch, buffers: Iterable[Buffer]) -> list[Parameter]:
    changed = set(launch.kernel.inputs).intersection(launch.kernel.outputs)
    return [Parameter(launch.names[x], x, launch.inside[x], x in changed) for x in buffers]


def _fills_memory(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dims = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)
