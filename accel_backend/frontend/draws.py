"""Draws that keep eager's random numbers, traced so that the work around them fuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_backend.torch_compat import aten, depends_on_data
from lowering.rules.draws import accel

MOST_CATEGORIES = 2**24  # beyond which eager raises
_INVALID = (
    "probability tensor contains either `inf`, `nan` or element < 0, "
    "or is an invalid multinomial distribution (sum of probabilities <= 0)"
)
# They read nothing of their first argument but its layout.
_LIKE_A_TENSOR = (
    *(aten.rand_like.default, aten.randn_like.default, aten.bernoulli.p, aten.uniform.default),
    *(aten.randint_like.default, aten.randint_like.low_dtype, aten.exponential.default),
    aten.normal_functional.default,
)


def _blank(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """New memory with the layout of `empty_like`, which no kernel has to compute or to fill."""
    like = torch.empty_like(x, dtype=dtype)
    blank: Any = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=x.device)
    blank.is_blank = True
    return blank


def _into_a_blank(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    if hasattr(x, "is_blank") or x.layout != torch.strided or x.is_nested:
        return NotImplemented
    return op(_blank(x), *args, **options)


def dropout(mask_for: Callable[[Tensor, float], Any], x: Tensor, p: float, train: Any) -> Any:
    """`mask_for` takes the chance that an element is kept, and may return `NotImplemented`."""
    if train is False or not (x.is_floating_point() and 0 < p < 1):
        return NotImplemented
    if (kept := mask_for(x, 1 - p)) is NotImplemented:
        return NotImplemented
    return x * kept * (1 / (1 - p)), kept


def _eagers_mask(x: Tensor, chance: float) -> Any:
    """A GPU has a kernel of its own for dropout, whose numbers nothing else draws."""
    if not x.is_cpu or depends_on_data(x.numel()):
        return NotImplemented
    order = torch.empty_like(x).dim_order()  # dropout fills memory in order, `bernoulli` its rows
    mask = aten.bernoulli.p(_blank(x.permute(order), torch.bool), chance)
    return mask.permute([order.index(dim) for dim in range(x.ndim)])


def multinomial(
    noise_for: Callable[[Tensor], Any],
    weights: Tensor,
    count: int,
    replacement: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    """As eager draws without replacement: the largest weights, after a division by noise."""
    is_plain = weights.is_floating_point() and weights.ndim in (1, 2) and generator is None
    if not (is_plain and isinstance(count, int) and (count == 1 or not replacement)):
        return NotImplemented
    if depends_on_data(weights.shape[-1]) or not 1 <= count <= weights.shape[-1] <= MOST_CATEGORIES:
        return NotImplemented
    if (noise := noise_for(weights)) is NotImplemented:
        return NotImplemented
    places, is_valid = accel.multinomial(weights, noise, count)
    aten._assert_async.msg(is_valid.all(), _INVALID)
    return places


def _eagers_noise(weights: Tensor) -> Any:
    is_known = weights.device.type in ("cpu", "cuda")
    return aten.exponential.default(_blank(weights)) if is_known else NotImplemented


EAGER_DRAWS: dict[Any, Callable[..., Any]] = {
    **{op: partial(_into_a_blank, op) for op in _LIKE_A_TENSOR},
    aten.native_dropout.default: partial(dropout, _eagers_mask),
    aten.multinomial.default: partial(multinomial, _eagers_noise),
}
