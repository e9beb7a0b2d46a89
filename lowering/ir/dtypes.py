"""The element types that the IR knows."""

import math
from typing import Any

import numpy as np
import torch

from lowering.refusal import Refusal

NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALVES = (torch.float16, torch.bfloat16)
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def _bfloat16(number: Any) -> Any:
    import ml_dtypes  # which takes a second to load, and few programs need

    return ml_dtypes.bfloat16(number)


_ROUNDINGS = {  # the steps that torch takes from a Python float
    torch.float64: (),
    torch.float32: (np.float32,),
    torch.float16: (np.float32, np.float16),
    torch.bfloat16: (np.float32, _bfloat16),
}

Number = bool | int | float


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in. A `Cast` then rounds or wraps the result."""
    if dtype in HALVES:
        return torch.float32
    return torch.int32 if dtype in SMALL_INTEGERS else dtype


def extremes(dtype: torch.dtype) -> tuple[Number, Number]:
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def held_by(number: Number, dtype: torch.dtype) -> Number:
    """What a tensor of `dtype` holds for a Python number."""
    if dtype == torch.bool:
        return bool(number)
    if dtype in _ROUNDINGS:
        rounded: Any = float(number)
        with np.errstate(over="ignore"):
            for narrower in _ROUNDINGS[dtype]:
                rounded = narrower(rounded)
        return float(rounded)
    if dtype not in NAMES or not extremes(dtype)[0] <= number <= extremes(dtype)[1]:
        raise Refusal(f"{dtype} cannot hold {number}")
    return int(number)
