"""A product with a vector has no matrix to tile, and is better off as a sum."""

from dataclasses import replace

from lowering.ir import SUM, Cast, Dot, Kernel, Map, Reduce, Value
from lowering.ir.rewrite import Rewriter


def demote_vector_products(kernel: Kernel) -> Kernel:
    def change(_: Value, dot: Value) -> Value:
        if not isinstance(dot, Dot) or (dot.left_axes and dot.right_axes):
            return dot
        factors = (x if x.dtype == dot.dtype else Cast(x, dot.dtype) for x in dot.operands)
        return Reduce(dot.over, Map("mul", tuple(factors)), SUM)

    if not kernel.dot:
        return kernel
    return replace(kernel, stores=tuple(map(Rewriter(change=change), kernel.stores)))
