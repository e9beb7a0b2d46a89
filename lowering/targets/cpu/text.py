"""C text: sizes, types and numbers."""

import math

import torch

from lowering.ir import Kernel, Value
from lowering.ir.dtypes import NAMES, Number, arithmetic_type
from lowering.passes.bounds import narrow_values
from lowering.sizes import Size, SizePrinter, Sizes, normal


class _CSizePrinter(SizePrinter):
    division = "/"
    minimum = "least"


_print_size = _CSizePrinter()


def c_size(size: Size) -> str:
    return _print_size(normal(size))


def element_name(dtype: torch.dtype) -> str:
    """The C type of an element in memory, which also ends the names of its loads and stores."""
    return "flag" if dtype == torch.bool else NAMES[dtype]


def lane_type(dtype: torch.dtype) -> torch.dtype:
    """The type that a vector holds `dtype` in."""
    return torch.int32 if dtype == torch.bool else arithmetic_type(dtype)


class Narrowing:
    """The type that the lanes hold a value in: int64 that fits goes in a register with floats."""

    def __init__(self, kernel: Kernel, sizes: Sizes) -> None:
        self._narrow = narrow_values(kernel, sizes)

    def __call__(self, value: Value) -> torch.dtype:
        return torch.int32 if value in self._narrow else lane_type(value.dtype)


def literal(number: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        lowest = torch.iinfo(dtype).min
        return f"INT{8 * dtype.itemsize}_MIN" if number == lowest else str(int(number))
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "__builtin_inf()" if number > 0 else "-__builtin_inf()"
    return repr(float(number))
