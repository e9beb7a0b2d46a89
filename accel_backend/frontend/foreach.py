"""The `_foreach` operators, traced as one operator for each tensor, so that an update fuses."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_backend.torch_compat import aten, functional_overloads

# Those whose operator has a rule. For any other, one call in eager is better than many.
_NAMED_ALIKE = (
    *("abs", "add", "atan", "ceil", "clamp_max", "clamp_min", "clone", "cos", "div", "erf", "exp"),
    *("expm1", "floor", "lerp", "log", "log1p", "max", "mul", "neg", "pow", "reciprocal", "round"),
    *("rsqrt", "sigmoid", "sign", "sin", "sqrt", "sub", "tanh", "trunc"),
)


def _scaled(op: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return op(x, a, b, value=value)


def _norm(x: Tensor, ord: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_OF_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_ALIKE},
    "addcdiv": partial(_scaled, torch.addcdiv),
    "addcmul": partial(_scaled, torch.addcmul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}


def foreach_decompositions() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for name, function in _OF_ONE_TENSOR.items():
        for overload in functional_overloads(getattr(aten, f"_foreach_{name}", None)):
            # The factors of these come as a tensor, whose values tracing cannot read.
            if not (name.startswith("addc") and str(overload).endswith(".Tensor")):
                yield overload, partial(_each, function)


def _each(function: Callable[..., Tensor], *args: Any, **options: Any) -> Any:
    lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    if len(lengths) != 1 or 0 in lengths:
        return NotImplemented  # and eager raises
    (count,) = lengths
    columns = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [function(*row, **options) for row in zip(*columns, strict=True)]
