"""The operators of scans, each defined by the torch function that it equals."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lowering.ir.dtypes import Number
from lowering.ir.ops import MAX, MIN, SUM, Reducer


@dataclass(frozen=True)
class ScanOp:
    reference: Callable[[torch.Tensor, int], torch.Tensor]
    identity: Callable[[torch.dtype], Number]
    reducer: Reducer | None = None  # that finds the last result alone, so that it can be split


SCAN_OPS = {
    "add": ScanOp(torch.cumsum, SUM.identity, SUM),
    "mul": ScanOp(torch.cumprod, lambda dtype: 1.0 if dtype.is_floating_point else 1),
    "maximum": ScanOp(lambda x, dim: x.cummax(dim).values, MAX.identity, MAX),  # NaN wins
    "minimum": ScanOp(lambda x, dim: x.cummin(dim).values, MIN.identity, MIN),
    "logaddexp": ScanOp(torch.logcumsumexp, lambda _: -math.inf),  # floats only
}
