"""What the `op` arguments of instructions compute."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from accel_backend.nki.simulator.errors import refusal

Unary = Callable[[np.ndarray], np.ndarray]

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGICAL = ("logical_and", "logical_or", "logical_xor")
ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum", "power", *COMPARISONS, *LOGICAL)
BITWISE_REDUCTIONS = ("bitwise_and", "bitwise_or", "bitwise_xor")
BITWISE = (*BITWISE_REDUCTIONS, "left_shift", "right_shift")
BINARY = (*ARITHMETIC, *BITWISE)

_ALIASES = {"max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}


def operator_name(op: Any, allowed: Any) -> str:
    """The name of `op`, which must be a function of `nki.language` named in `allowed`."""
    if not getattr(op, "__module__", "").startswith(__package__ or ""):
        raise refusal(f"an operator must come from nki.language, not {op!r}")
    name = _ALIASES.get(op.__name__, op.__name__)
    if name not in allowed:
        raise refusal(f"nl.{op.__name__} is not among its operators: {', '.join(allowed)}")
    return name


def refuse_nan(values: Any, where: str) -> None:
    if np.isnan(values).any():
        raise refusal(f"NaN in {where} is undefined on the chip; replace it beforehand")


def arithmetic(name: str, left: Any, right: Any, reverse: bool = False) -> np.ndarray:
    """A binary operator on float32 values."""
    if name in ("maximum", "minimum"):
        refuse_nan(left, name)
        refuse_nan(right, name)
    if name == "abs":  # where it stands for a binary operator, it ignores the operand
        return np.abs(left)
    function = getattr(np, name)
    result = function(right, left) if reverse else function(left, right)
    return result.astype(np.float32, copy=False)


def bitwise(name: str, left: np.ndarray, right: Any, reverse: bool = False) -> np.ndarray:
    """A binary operator on the bits of integers. Shifts are logical."""
    unsigned = f"u{left.itemsize}"
    operands = left.view(unsigned), np.asarray(right).astype(unsigned)
    return getattr(np, name)(*(operands[::-1] if reverse else operands)).view(left.dtype)


def reduce_rows(name: str, values: np.ndarray) -> np.ndarray:
    """Reduce the last axis."""
    if name in ("maximum", "minimum"):
        refuse_nan(values, f"a reduction by {name}")
    return getattr(np, name).reduce(values, axis=-1).astype(values.dtype, copy=False)


def _erf(x: np.ndarray) -> np.ndarray:
    return np.frompyfunc(math.erf, 1, 1)(x).astype(np.float32)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)).astype(np.float32)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


ACTIVATIONS: dict[str, Unary] = {
    "copy": lambda x: x,
    "square": np.square,
    "abs": np.abs,
    "sign": np.sign,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "exp": np.exp,
    "erf": _erf,
    "erf_dx": lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_dx": lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "gelu_apprx_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "gelu_apprx_sigmoid": lambda x: x * _sigmoid(1.702 * x),
    "gelu_apprx_sigmoid_dx": lambda x: _silu_dx(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "silu_dx": _silu_dx,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
    "sin": np.sin,
    "arctan": np.arctan,
}

_VALID_RANGES = {
    "log": (2.0**-64, 2.0**64),
    "sqrt": (2.0**-116, 2.0**118),
    "rsqrt": (2.0**-87, 2.0**97),
    "reciprocal": (2.0**-42, 2.0**42),  # of the magnitude
    "sin": (-math.pi, math.pi),
    "arctan": (-math.pi / 2, math.pi / 2),
}


def activate(name: str, values: np.ndarray) -> np.ndarray:
    if name in _VALID_RANGES:
        low, high = _VALID_RANGES[name]
        tested = np.abs(values) if name == "reciprocal" else values
        outside = (tested < low) | (tested > high)
        if outside.any():
            raise refusal(
                f"{name} is valid on [{low:.3g}, {high:.3g}] only, and got {values[outside][0]}"
            )
    return ACTIVATIONS[name](values)
