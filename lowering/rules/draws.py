"""Two operators of our own, which the frontend says random draws in. Both are pure.

Each is defined twice: on torch's tensors, for eager, and as a rule.
"""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowering.ir import MAX, Index, Iota
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import rule

T = TypeVar("T", Tensor, Operand)
BITS = 31  # in each result of `random_bits`, which is never negative

_library = torch.library.Library("accel", "DEF")
# Of `like`, only the layout matters. The key is two int32.
_library.define("random_bits(Tensor like, Tensor key) -> Tensor")
# The `count` places in each row where weight / noise is largest, and whether the row is valid.
_library.define("multinomial(Tensor weights, Tensor noise, int count) -> (Tensor, Tensor)")
accel: Any = torch.ops.accel


def _hashed(counter: T, first_key: T, second_key: T) -> T:
    """Wellons's hash triple32, of a counter that has been spread out between two keys.

    It needs only the low half of a 32-bit product, which every target has or can build.
    """

    def folded(x: T, places: int) -> T:
        return x ^ ((x >> places) & (2 ** (32 - places) - 1))

    x = (counter ^ first_key) * (0x9E3779B9 - 2**32)
    x = folded(x ^ second_key, 17) * (0xED5AD4BB - 2**32)
    x = folded(x, 11) * (0xAC4C1B51 - 2**32)
    x = folded(x, 15) * 0x31848BAB
    return folded(x, 14) & (2**BITS - 1)


def _random_bits(like: Tensor, key: Tensor) -> Tensor:
    result = torch.empty_like(like, dtype=torch.int32)
    counter = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
    return result.copy_(_hashed(counter, key[0], key[1]).as_strided(result.shape, result.stride()))


@rule(accel.random_bits.default)
def random_bits(b: Builder, like: Operand, key: Operand) -> Operand:
    """An element's counter is its place in memory, so it is the same in any kernel."""
    counter = b.define(like.shape, lambda position: Iota(Index.offset(position, b.result.strides)))
    first, second = (b.reshape(b.narrow(key, 0, number, 1), ()) for number in range(2))
    return _hashed(counter.to(torch.int32), first, second)


def _multinomial(weights: Tensor, noise: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ratios = weights / noise
    places = ratios.argmax(-1, keepdim=True) if count == 1 else ratios.topk(count).indices
    peak = torch.where(weights >= 0, weights, math.inf).amax(-1)
    return places.contiguous(), ((peak > 0) & (peak < math.inf)).contiguous()


@rule(accel.multinomial.default)
def multinomial(b: Builder, weights: Operand, noise: Operand, count: int) -> list[Operand]:
    weights, last = weights.widened(), weights.ndim - 1
    ratios = (weights / noise.widened()).to(noise.dtype)
    peak = b.reduce(MAX, b.where(weights.apply("ge", 0), weights, math.inf), [last])
    return [b.topk(ratios, count, last, True, True)[1], (peak > 0) & (peak < math.inf)]


def _types_of_multinomial(weights: Tensor, noise: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows = weights.shape[:-1]
    places = weights.new_empty((*rows, count), dtype=torch.int64)
    return places, weights.new_empty(rows, dtype=torch.bool)


_library.impl("random_bits", _random_bits, "CompositeExplicitAutograd")
_library.impl("multinomial", _multinomial, "CompositeExplicitAutograd")
_library.impl("random_bits", lambda like, _: torch.empty_like(like, dtype=torch.int32), "Meta")
_library.impl("multinomial", _types_of_multinomial, "Meta")
