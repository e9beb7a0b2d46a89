"""Products whose matrix is picked row by row, as the experts of a mixture are.

The passes leave such a product as a sum, because no matrix is shared by all its rows. But rows come
sorted by their matrix, so each run of them is an ordinary product.
"""

from dataclasses import replace

import torch

from lowering.ir import SUM, Axis, Cast, Dot, Kernel, Load, Map, Reduce, Value, walk, without
from lowering.ir.dtypes import HALVES
from lowering.ir.rewrite import Rewriter
from lowering.refusal import Refusal
from lowering.sizes import Sizes
from lowering.targets.cpu.expressions import plain

FEWEST_PER_MATRIX = 2  # rows on average, below which the sum is as fast


def promote_grouped(kernel: Kernel, sizes: Sizes) -> Kernel:
    """Makes such a sum a `Dot` again, with the picked matrix on its right."""
    found = {stage: dot for stage in kernel.stages if (dot := _as_dot(stage, sizes))}
    if not found:
        return kernel
    stage, dot = next(iter(found.items()))
    if len(kernel.stages) > 1 or not set(dot.axes) <= set(kernel.rows):
        raise Refusal("a grouped product shares its kernel only with elementwise work")
    rewrite = Rewriter(change=lambda old, new: rewrite(dot) if old is stage else new)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def picker(dot: Dot) -> Value | None:
    """What picks the matrix of a grouped product."""
    return None if dot.left_axes else _lookup(dot.right)


def _as_dot(stage: Value, sizes: Sizes) -> Dot | None:
    match stage:
        case Reduce((depth,), Map("mul", (first, second)), reducer) if reducer is SUM:
            factors = [_unwidened(plain(first)), _unwidened(plain(second))]
            for left, right in (factors, factors[::-1]):
                if _is_grouped(left, right, depth, sizes):
                    return Dot((depth,), left, right)
    return None


def _is_grouped(left: Value, right: Value, depth: Axis, sizes: Sizes) -> bool:
    lookup = _lookup(right)
    if not isinstance(right, Load) or lookup is None or left.dtype != right.dtype:
        return False
    return (
        len(lookup.axes) == 1
        and set(left.axes) == {*lookup.axes, depth}
        and right.index.stride(lookup.axes[0]) == 0
        and depth in right.index.strides
        and len(without(right.axes, left.axes)) > 0
        and not any(isinstance(value, Reduce) for value in walk([left, right]))
        and sizes.at_most(FEWEST_PER_MATRIX * right.buffer.shape[0], lookup.axes[0].size)
    )


def _lookup(factor: Value) -> Value | None:
    lookups = factor.index.lookups if isinstance(factor, Load) else {}
    return next(iter(lookups)) if len(lookups) == 1 else None


def _unwidened(factor: Value) -> Value:
    match factor:
        case Cast(narrow, torch.float32) if narrow.dtype in HALVES:
            return narrow
    return factor
