"""Operators that are traced as simpler ones, which have rules: torch's, and the user's own."""

from collections.abc import Callable
from functools import cache
from typing import Any

from accel_backend.torch_compat import aten, torch_decompositions

# Only backward operators: a forward one keeps its own node, so that eager can still run it whole.
_BACKWARD = (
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


@cache
def _built_in() -> dict[Any, Callable[..., Any]]:
    return torch_decompositions(_BACKWARD)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return _built_in()
