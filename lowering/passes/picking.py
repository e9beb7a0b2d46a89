"""Picks single scores out of a wide product as its tiles go by, so that no row of it is kept."""

from dataclasses import replace

from lowering.ir import SUM, Const, Dot, Gather, Index, Iota, Kernel, Map, Reduce, Value, volume
from lowering.ir.kernel import stages_used
from lowering.ir.rewrite import Rewriter
from lowering.sizes import Sizes

WIDE = 4096  # columns


def is_wide(dot: Dot, kernel: Kernel, sizes: Sizes) -> bool:
    return sizes.hint(volume(axis for axis in dot.axes if axis not in kernel.rows)) > WIDE


def pick_in_passing(kernel: Kernel, sizes: Sizes) -> Kernel:
    """A gather of one score from each row, as for a label, is a sum in which only that counts."""

    def change(_: Value, value: Value) -> Value:
        if not (isinstance(value, Gather) and isinstance(dot := value.value, Dot)):
            return value
        lookups = value.index.lookups
        if not is_wide(dot, kernel, sizes) or value.index != Index(dict.fromkeys(lookups, 1)):
            return value
        if len(lookups) != 1 or stages_used(lookups) or not set(value.axes) <= set(kernel.rows):
            return value
        is_chosen = Map("eq", (Iota(Index.flat(value.over)), *lookups))
        zero = Const(0.0 if dot.dtype.is_floating_point else 0, dot.dtype)
        return Reduce(value.over, Map("where", (is_chosen, dot, zero)), SUM)

    if not kernel.dots:
        return kernel
    return replace(kernel, stores=tuple(map(Rewriter(change=change), kernel.stores)))
