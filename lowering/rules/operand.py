"""A tensor as rules see it: with arithmetic, so that formulas read as formulas."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lowering.ir import Tensor
from lowering.ir.dtypes import arithmetic_type
from lowering.ir.formulas import Formula
from lowering.refusal import Refusal
from lowering.sizes import Size

if TYPE_CHECKING:
    from lowering.rules.builder import Builder


@dataclass(frozen=True, eq=False)
class Operand(Formula):
    builder: Builder
    tensor: Tensor

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def dim(self, dim: int) -> int:
        """A dimension counted from the front. As in torch, a scalar answers to 0 and -1."""
        rank = max(self.ndim, 1)
        if not -rank <= dim < rank:
            raise Refusal(f"dimension {dim} is out of range")
        return dim % rank

    def dims(self, dims: Iterable[int] | int | None) -> list[int]:
        """The dimensions that a reduction names, where naming none means all."""
        named = [self.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims or ())]
        if len(set(named)) != len(named):
            raise Refusal("a dimension is named twice")
        return [dim for dim in range(self.ndim) if dim in named or not named]

    def to(self, dtype: torch.dtype) -> Operand:
        return self.builder.cast(self, dtype)

    def widened(self) -> Operand:
        """In the type that arithmetic on it is done in."""
        return self.to(torch.int32 if self.dtype == torch.bool else arithmetic_type(self.dtype))

    def apply(self, op: str, *others: Any) -> Operand:
        return self.builder.map(op, self, *others)

    def __rtruediv__(self, other: Any) -> Operand:
        return self.builder.map("div", other, self)
