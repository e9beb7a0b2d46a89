"""The option `fuse_random`: each distribution as a formula of random bits, which kernels make.

Only the key of each draw comes from torch's generator. Whatever is unusual, and whatever eager
would reject, is left to eager.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_backend.frontend import draws
from accel_backend.torch_compat import aten, depends_on_data
from lowering.rules.draws import BITS, accel

WIDEST_RANGE = 2**20  # of integers, in which none is likelier than another by over 1 in 2,048
_DIGITS = {torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}


class _LeftToEager(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _LeftToEager


def _bits(like: Tensor) -> Tensor:
    _require(like.layout == torch.strided and not like.is_nested)
    _require(not depends_on_data(like.numel()) and 0 < like.numel() < 2**31)
    key = aten.randint.low(-(2**31), 2**31, [2], dtype=torch.int32, device=like.device)
    return accel.random_bits(like, key)


def _fraction(like: Tensor, digits: int = 24) -> Tensor:
    """In float32, a multiple of 2**-digits from 0 up to but not including 1."""
    return (_bits(like) >> (BITS - digits)).float() * 2.0**-digits


def _standard_exponential(like: Tensor) -> Tensor:
    """In float32, and positive. Small values win a race, so they get all of the bits."""
    u = ((_bits(like).float() + 0.5) * 2.0**-BITS).clamp_max(1 - 2.0**-24)
    series = ((u * (1 / 3) + 0.5) * u + 1) * u
    return torch.where(u < 2.0**-7, series, -(1 - u).log())


def _standard_normal(like: Tensor) -> Tensor:
    """Box and Muller's. Half a turn gives the sine its whole distribution, by a short series."""
    radius = (_standard_exponential(like) * 2).sqrt()
    angle = (_fraction(like) + (2.0**-25 - 0.5)) * math.pi
    square = angle * angle
    ratio: Any = 1 / math.factorial(13)
    for power in range(11, 0, -2):
        ratio = 1 / math.factorial(power) - square * ratio
    return radius * angle * ratio


def _uniform(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    _require(like.dtype in _DIGITS and low <= high)
    _require(max(-low, high, high - low) <= torch.finfo(like.dtype).max)
    u = _fraction(like, _DIGITS[like.dtype])
    if (low, high) == (0, 1):
        return u.to(like.dtype)
    x = (u * (high - low) + low).to(like.dtype)
    return torch.where(x == high, low, x)  # which rounding may have reached


def _exponential(like: Tensor, lambd: float = 1) -> Tensor:
    _require(like.dtype in _DIGITS and lambd > 0)
    limits, x = torch.finfo(like.dtype), _standard_exponential(like)
    least = limits.tiny * (limits.eps if like.dtype == torch.float16 else 1)
    return (x if lambd == 1 else x / lambd).clamp_min(least).to(like.dtype)


def _normal(like: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    _require(like.dtype in _DIGITS and std >= 0)
    x = _standard_normal(like)
    return (x if (mean, std) == (0, 1) else x * std + mean).to(like.dtype)


def _normal_of_tensors(mean: Any = 0, std: Any = 1) -> Tensor:
    _require(isinstance(std, Tensor) or std >= 0)
    like = mean + std
    _require(like.dtype in _DIGITS)
    x = _standard_normal(torch.empty_like(like, memory_format=torch.contiguous_format))
    if isinstance(std, Tensor):
        aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    return (x * std + mean).to(like.dtype).contiguous()


def _succeeds(like: Tensor, p: Any) -> Tensor:
    if not isinstance(p, Tensor):
        _require(0 <= p <= 1)
        return _bits(like) <= round(p * 2**BITS) - 1
    _require(p.dtype in _DIGITS and p.device == like.device)
    successes = _fraction(like) < p.float()
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "Expected p_in >= 0 && p_in <= 1")
    return successes


def _bernoulli(like: Tensor, p: Any = None) -> Tensor:
    """With no `p`, the chances are the tensor itself."""
    _require(not like.is_complex())
    if p is None:
        like, p = torch.empty_like(like, memory_format=torch.contiguous_format), like
    return _succeeds(like, p).to(like.dtype)


def _integers(like: Tensor, *ends: Any) -> Tensor:
    low, high = (0, *ends)[-2:]
    _require(isinstance(low, int) and isinstance(high, int) and 0 < high - low <= WIDEST_RANGE)
    _require(like.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
    _require(torch.iinfo(like.dtype).min <= low and high - 1 <= torch.iinfo(like.dtype).max)
    return ((_bits(like).long() * (high - low) >> BITS) + low).to(like.dtype)


def _noise(weights: Tensor) -> Tensor:
    _require(weights.dtype in _DIGITS)
    return _standard_exponential(weights)


def _like(draw: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
    _require(not options.get("pin_memory"))
    return draw(torch.empty_like(x, **options), *args)


def _sized(draw: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """The size comes after the distribution's parameters."""
    _require(not options.get("pin_memory"))
    return draw(torch.empty(args[-1], **options), *args[:-1])


def _sized_integers(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _sized(_integers, *args, dtype=dtype or torch.int64, **options)


def _attempted(
    formula: Callable[..., Any], *args: Any, generator: Any = None, **options: Any
) -> Any:
    try:
        _require(generator is None)
        return formula(*args, **options)
    except _LeftToEager:
        return NotImplemented


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.rand.default: partial(_sized, _uniform),
    aten.rand_like.default: partial(_like, _uniform),
    aten.uniform.default: _uniform,
    aten.exponential.default: _exponential,
    aten.randn.default: partial(_sized, _normal),
    aten.randn_like.default: partial(_like, _normal),
    aten.normal_functional.default: _normal,
    aten.normal.float_float: partial(_sized, _normal),
    aten.normal.Tensor_float: _normal_of_tensors,
    aten.normal.float_Tensor: _normal_of_tensors,
    aten.normal.Tensor_Tensor: _normal_of_tensors,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.randint.default: _sized_integers,
    aten.randint.low: _sized_integers,
    aten.randint_like.default: partial(_like, _integers),
    aten.randint_like.low_dtype: partial(_like, _integers),
    aten.native_dropout.default: partial(draws.dropout, _succeeds),
    aten.multinomial.default: partial(draws.multinomial, _noise),
}
FUSED_DRAWS = {op: partial(_attempted, formula) for op, formula in _FORMULAS.items()}
