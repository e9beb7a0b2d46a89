"""Operators that are traced as simpler ones, which have rules: torch's own, and a few of ours."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from accel_backend.frontend.foreach import foreach_decompositions
from accel_backend.torch_compat import aten
from accel_backend.torch_compat.tracing import torch_decompositions
from lowering.ir.dtypes import HALVES

# Only backward operators: a forward one keeps its own node, so that eager can still run it whole.
_BACKWARD = (
    aten._fused_rms_norm_backward,
    aten._log_softmax_backward_data,
    aten._softmax_backward_data,
    aten.elu_backward,
    aten.gelu_backward,
    aten.hardsigmoid_backward,
    aten.hardswish_backward,
    aten.hardtanh_backward,
    aten.leaky_relu_backward,
    aten.native_dropout_backward,
    aten.native_layer_norm_backward,
    aten.nll_loss_backward,
    aten.sigmoid_backward,
    aten.silu_backward,
    aten.softplus_backward,
    aten.tanh_backward,
    aten.threshold_backward,
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    # Dynamo defines `fma` when it first needs it, so a saved graph must not name it.
    fma = getattr(torch.ops.prims, "fma", None)
    return _fixed() | ({fma.default: _multiply_add} if fma else {})


@cache
def _fixed() -> dict[Any, Callable[..., Any]]:
    ours = {aten.convolution_backward.default: _pointwise_convolution_backward}
    return torch_decompositions(_BACKWARD) | dict(foreach_decompositions()) | ours


def _multiply_add(x: Tensor, factor: Any, addend: Tensor) -> Tensor:
    """What Dynamo makes of `addcmul_` and its like. Half precision is rounded once."""
    plain = x * factor + addend
    return (x.float() * factor + addend).to(plain.dtype) if plain.dtype in HALVES else plain


def _pointwise_convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """A 1x1 convolution is a product, and so are its gradients. Others stay library calls."""
    is_pointwise = all(size == 1 for size in (groups, *stride, *weight.shape[2:]))
    # A channels-last weight, told only by the strides of its 1x1 window, makes the gradients so.
    is_row_major = x.is_contiguous() and all(stride == 1 for stride in weight.stride()[2:])
    is_plain = grad.dtype in (torch.float32, torch.float64) and is_row_major
    if transposed or any(padding) or not (is_pointwise and is_plain):
        return NotImplemented
    grads, points = grad.flatten(2), x.flatten(2)
    matrices = weight.flatten(1).T.expand(x.shape[0], -1, -1)
    return (
        torch.bmm(matrices, grads).view(x.shape) if wanted[0] else None,
        torch.bmm(grads, points.mT).sum(0).view(weight.shape) if wanted[1] else None,
        grads.sum((0, 2)) if wanted[2] else None,
    )
