"""Puts the factors of products in the types and the order that suit the routines."""

from dataclasses import replace

import torch

from lowering.ir import Cast, Dot, Kernel, Value
from lowering.ir.dtypes import SMALL_INTEGERS
from lowering.ir.rewrite import Rewriter
from lowering.sizes import is_static
from lowering.targets.cpu.product.thin import MOST_FIELDS


def settle_factors(kernel: Kernel) -> Kernel:
    def change(_: Value, value: Value) -> Value:
        return _with_long_axis_last(_narrowed(value)) if type(value) is Dot else value

    if not any(len(dot.over) > 1 or dot.dtype == torch.int32 for dot in kernel.dots):
        return kernel
    return replace(kernel, stores=tuple(map(Rewriter(change=change), kernel.stores)))


def _narrowed(dot: Dot) -> Dot:
    """`a.int() @ b.int()` is how a product of bytes is spelled so as not to wrap."""
    sources = [x.value if isinstance(x, Cast) else x for x in dot.factors]
    if dot.left.dtype != torch.int32 or any(x.dtype not in SMALL_INTEGERS for x in sources):
        return dot
    dtype = torch.promote_types(*(x.dtype for x in sources))
    left, right = (x if x.dtype == dtype else Cast(x, dtype) for x in sources)
    return replace(dot, left=left, right=right)


def _with_long_axis_last(dot: Dot) -> Dot:
    """The fields of a packed weight are too few to fill the lanes that unpack it."""
    *outer, last = dot.over
    if not outer or not is_static(last.size) or last.size > MOST_FIELDS:
        return dot
    return replace(dot, over=(*outer[:-1], last, outer[-1]))
