"""How NKI spells calls, types, numbers and access patterns."""

import math

import numpy as np
import torch

from lowering.sizes import Size, as_python, normal

Pattern = list[tuple[Size, Size]]  # (stride, count), outermost first
# Each is a whole number that float32 holds, so it survives the engines' arithmetic.
_NAN_BITS = {
    torch.float32: (torch.int32, 0x7FC00000),
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float16: (torch.int16, 0x7E00),
}


def merged(steps: Pattern) -> Pattern:
    """The fewest steps that walk the same elements."""
    result: Pattern = []
    for stride, count in steps:
        if result and result[-1][0] == normal(stride * count):
            count = normal(count * result.pop()[1])
        result.append((stride, count))
    return result or [(1, 1)]


def text(pattern: Pattern) -> str:
    return f"[{', '.join(f'[{as_python(stride)}, {as_python(n)}]' for stride, n in pattern)}]"


def call(function: str, *args: str, **options: str) -> str:
    return f"{function}({', '.join([*args, *(f'{k}={v}' for k, v in options.items())])})"


def nki_type(dtype: torch.dtype) -> str:
    return "nl.bool_" if dtype == torch.bool else f"nl.{str(dtype).removeprefix('torch.')}"


def written(name: str, dtype: torch.dtype, number: float) -> tuple[str, str]:
    """The destination and the constant of an instruction that writes `number` to a tile."""
    if not math.isnan(number):
        return name, literal(number, dtype)
    integer, bits = _NAN_BITS[dtype]
    return f"{name}.view({nki_type(integer)})", f"0x{bits:X}"


def literal(number: float, dtype: torch.dtype = torch.float32) -> str:
    if not dtype.is_floating_point:
        return str(int(number))
    assert not math.isnan(number), "NKI's parser may read NaN as 0, so it is written as bits"
    if math.isinf(number):
        return f'float("{number}")'
    return repr(float(str(np.float32(number))))  # the shortest text that gives this float32
