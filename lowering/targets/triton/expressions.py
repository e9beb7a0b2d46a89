"""How constants, casts and elementwise operators are spelled in Triton."""

import math
from collections.abc import Sequence

import torch

from lowering.ir.dtypes import HALVES, SMALL_INTEGERS, Number

TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
# Triton's own exp is an approximation, as are `/` and libdevice's sqrt in float32.
_LIBDEVICE = ("sqrt", "rsqrt", "exp", "log", "tanh", "erf", "sin", "cos", "trunc", "floor", "ceil")
SPELLINGS = {
    **{op: f"{{}} {sign} {{}}" for op, sign in _INFIX.items()},
    **{op: f"libdevice.{op}({{}})" for op in _LIBDEVICE},
    **{op: f"libdevice.{op}({{}}, {{}})" for op in ("pow", "fmod")},
    "atan": "libdevice.atan({})",
    "round": "libdevice.nearbyint({})",
    "neg": "-{}",
    "not": "~{}",
    "abs": "tl.abs({})",
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "where": "tl.where({}, {}, {})",
    "floordiv": "floor_divide({}, {})",
    "mod": "remainder({}, {})",
    "popcount": "popcount({})",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
}
_FOR_FLOATS = {
    "neg": "{} * -1.0",  # Triton 3.6 subtracts from zero, which loses the sign of a zero
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
}
_FOR_FLOAT32 = {
    "sqrt": "tl.sqrt_rn({})",
    "div": "tl.div_rn({}, {})",
    "sigmoid": "tl.div_rn(1.0, 1 + libdevice.exp(-{}))",
}


def operation(op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    spellings = SPELLINGS | (_FOR_FLOATS if dtype.is_floating_point else {})
    spellings |= _FOR_FLOAT32 if dtype == torch.float32 else {}
    return spellings[op].format(*operands)


def takes_literals(op: str) -> bool:
    return op in _INFIX or op in ("where", "maximum", "minimum", "floordiv", "mod")


def literal(number: Number, dtype: torch.dtype) -> str | None:
    """A bare number, if Triton would give it the type of the operand beside it without loss."""
    if dtype in (torch.int32, torch.int64):
        return str(number) if abs(number) < 1 << 31 else None
    is_subnormal = 0 < abs(number) < torch.finfo(torch.float32).smallest_normal
    is_plain = dtype == torch.float32 and not is_subnormal and repr(number) != "-0.0"
    return as_number(number) if is_plain else None


def filled(shape: Sequence[int], number: Number, dtype: torch.dtype) -> str:
    if dtype in HALVES:
        return cast(filled(shape, number, torch.float32), torch.float32, dtype)
    if repr(number) == "-0.0":  # `tl.full` takes it for 0.0
        return f"({filled(shape, 0.0, dtype)} * -1.0)"
    return f"tl.full({list(shape)}, {as_number(number)}, {TYPES[dtype]})"


def cast(text: str, source: torch.dtype, wanted: torch.dtype) -> str:
    """The steps that eager takes: half types go by float32, and small integers wrap."""
    if source == wanted:
        return text
    if torch.float32 not in (source, wanted) and (source in HALVES or wanted in HALVES):
        return cast(cast(text, source, torch.float32), torch.float32, wanted)
    if wanted == torch.bool:
        return f"({text} != 0)"
    if source.is_floating_point and wanted in SMALL_INTEGERS:
        text = cast(text, source, torch.int64 if wanted == torch.uint8 else torch.int32)
    return f"{text}.to({TYPES[wanted]})"


def as_number(number: Number) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
