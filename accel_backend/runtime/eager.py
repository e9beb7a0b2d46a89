"""What runs in place of an operator that is left to eager."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel_backend.torch_compat import aten, unwrapped
from accel_backend.torch_compat.control_flow import control_flow

_NEURON = ("xla", "neuron")


def eager_function(operator: Any) -> Callable[..., Any]:
    if operator is aten.topk.default:
        return ordered_topk
    if operator is torch.ops.prims.convert_element_type.default:  # which is written in Python
        return lambda x, dtype: x.to(dtype, copy=True)
    return control_flow(operator) or unwrapped(operator)


def ordered_topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[torch.Tensor]:
    """A topk that keeps the order that kernels promise, which eager's does not."""
    if x.device.type in _NEURON:  # whose compiler has a topk, and no sort
        return torch.topk(x, k, dim, largest, True)
    if x.ndim == 0 or x.dtype == torch.bool or x.is_complex() or not 0 < k <= x.shape[dim]:
        return torch.topk(x, k, dim, largest, sorted)  # nothing to order, or eager's error
    found: Sequence[torch.Tensor] | None = None
    if x.is_cpu and type(x) is torch.Tensor and k < x.shape[dim]:  # looking costs no wait here
        found = torch.topk(x, k + 1, dim, largest)
        better, worse = found[0].narrow(dim, 0, k), found[0].narrow(dim, 1, k)
        if not (better > worse if largest else better < worse).all():
            found = None
    found = found or x.sort(dim=dim, descending=largest, stable=True)
    return [each.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for each in found]
