"""The elementwise operators and the reducers, each defined by the torch function it equals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from lowering.ir.dtypes import Number, extremes


@dataclass(frozen=True)
class Op:
    reference: Callable[..., torch.Tensor]
    arity: int
    costly: bool = False  # worth keeping in memory rather than computing again
    compares: bool = False


def _popcount(x: torch.Tensor) -> torch.Tensor:
    places = torch.arange(8 * x.itemsize, dtype=x.dtype)
    return (x[..., None] >> places & 1).sum(-1, dtype=x.dtype)


OPS = {
    "add": Op(torch.add, 2),
    "sub": Op(torch.sub, 2),
    "mul": Op(torch.mul, 2),
    "neg": Op(torch.neg, 1),
    "abs": Op(torch.abs, 1),
    "maximum": Op(torch.maximum, 2),  # NaN wins, here and in minimum
    "minimum": Op(torch.minimum, 2),
    "where": Op(torch.where, 3),
    **{
        name: Op(getattr(torch, name), 2, compares=True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    # Integers and booleans only. Booleans take no other operator but where.
    "and": Op(torch.bitwise_and, 2),
    "or": Op(torch.bitwise_or, 2),
    "xor": Op(torch.bitwise_xor, 2),
    "not": Op(torch.bitwise_not, 1),
    # Integers only. A shift is by less than the type's width, and to the right it keeps the sign.
    "shl": Op(torch.bitwise_left_shift, 2),
    "shr": Op(torch.bitwise_right_shift, 2),
    "popcount": Op(_popcount, 1),  # the bits that are set, in two's complement
    # Integers only, with Python's signs. The divisor is positive and has no axes.
    "floordiv": Op(partial(torch.div, rounding_mode="floor"), 2, costly=True),
    "mod": Op(torch.remainder, 2, costly=True),
    # Floats only.
    **{name: Op(getattr(torch, name), 2, costly=True) for name in ("div", "pow", "fmod")},
    **{name: Op(getattr(torch, name), 1) for name in ("floor", "ceil", "trunc", "round")},
    **{
        name: Op(getattr(torch, name), 1, costly=True)
        for name in ("sqrt", "rsqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "atan")
    },
}


@dataclass(frozen=True)
class Reducer:
    name: str
    combine: str  # a key of OPS
    reference: Callable[..., torch.Tensor]

    def identity(self, dtype: torch.dtype) -> Number:
        lowest, highest = extremes(dtype)
        return {"sum": 0.0 if dtype.is_floating_point else 0, "max": lowest, "min": highest}[
            self.name
        ]


SUM = Reducer("sum", "add", torch.sum)
MAX = Reducer("max", "maximum", torch.amax)
MIN = Reducer("min", "minimum", torch.amin)
