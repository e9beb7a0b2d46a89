"""Norms of a half-precision tensor with float32 parameters, as under autocast on the CPU.

Eager keeps their statistics in float32 and gives the gradient in the tensor's own type, while
tracing predicts the opposite. Said with explicit casts, they trace to eager's types.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_backend.torch_compat import aten


def _in_float32(op: Any, activations: int, parameters: slice, *args: Any) -> Any:
    """The first `activations` arguments have the narrow type, and so has the first result."""
    x = args[activations - 1]
    types = {each.dtype for each in args[parameters] if isinstance(each, Tensor)}
    is_narrow = x.dtype in (torch.float16, torch.bfloat16)
    if x.device.type != "cpu" or not is_narrow or types != {torch.float32}:
        return NotImplemented
    first, *others = op(*(each.float() for each in args[:activations]), *args[activations:])
    return None if first is None else first.to(x.dtype), *others


MIXED_NORMS: dict[Any, Callable[..., Any]] = {
    op: partial(_in_float32, op, activations, parameters)
    for op, activations, parameters in (
        (aten.native_layer_norm.default, 1, slice(2, 4)),
        (aten.native_group_norm.default, 1, slice(1, 3)),
        (aten.native_group_norm_backward.default, 2, slice(2, 5)),
    )
}
