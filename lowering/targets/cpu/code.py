"""C text: nested blocks, sizes, and the loops that a schedule's levels become."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

import torch

from lowering.ir.dtypes import NAMES, Number, arithmetic_type
from lowering.schedule.indexing import Level
from lowering.sizes import Size, SizePrinter, normal


class _CSizePrinter(SizePrinter):
    division = "/"
    minimum = "least"


def c_size(size: Size) -> str:
    return _CSizePrinter()(normal(size))


def element_name(dtype: torch.dtype) -> str:
    """The C type of an element in memory, which also ends the names of its loads and stores."""
    return "flag" if dtype == torch.bool else NAMES[dtype]


def lane_type(dtype: torch.dtype) -> torch.dtype:
    """The type that a vector holds `dtype` in."""
    return torch.int32 if dtype == torch.bool else arithmetic_type(dtype)


def literal(number: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        lowest = torch.iinfo(dtype).min
        return f"INT{8 * dtype.itemsize}_MIN" if number == lowest else str(int(number))
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "__builtin_inf()" if number > 0 else "-__builtin_inf()"
    return repr(float(number))


class Code:
    """The lines of one function body."""

    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth
        self._names: Counter[str] = Counter()

    def __call__(self, line: str) -> None:
        self.lines.append("    " * self._depth + line if line else "")

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    @contextlib.contextmanager
    def block(self, opening: str = "", closing: str = "}") -> Iterator[None]:
        self(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self(closing)

    def loop(self, level: Level, unrolled: bool = False) -> contextlib.AbstractContextManager[None]:
        """Visits the pieces of a level. One piece needs no loop."""
        if level.counter == 0:
            return contextlib.nullcontext()
        counter, size = level.counter, level.constraint.size
        step = f"{counter}++" if size == 1 else f"{counter} += {c_size(size)}"
        header = f"for (i64 {counter} = 0; {counter} < {c_size(level.span)}; {step})"
        return self.block("UNROLLED " * unrolled + header)

    def lanes_loop(self, level: Level) -> contextlib.AbstractContextManager[None]:
        """Visits the vectors of a level. If the last may be partial, `n` counts the lanes used."""
        if level.counter == 0 or level.valid == level.constraint.size:
            return self.loop(level)
        return self.block(f"FOR_LANES({level.counter}, {c_size(level.span)},", "});")
