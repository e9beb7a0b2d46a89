"""Finds the divisions whose last bit matters. The chip multiplies by the reciprocal otherwise."""

import math
from dataclasses import replace

import torch

from lowering.ir import Cast, Const, Kernel, Map, Stage, Value, walk
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import unbroadcast
from lowering.targets.nki.instructions import ROUNDINGS


class ExactQuotient(Map):
    pass


def with_exact_quotients(kernel: Kernel) -> Kernel:
    """Those that are rounded to whole numbers or compared.

    This comes before any split, so that all the steps that compute a quotient agree on it.
    """
    decisive = {x for value in filter(_decides, kernel.values) for x in _quotients_behind(value)}
    if not decisive:
        return kernel
    rewrite = Rewriter(change=lambda old, x: ExactQuotient(**x.parts) if old in decisive else x)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def _decides(value: Value) -> bool:
    if isinstance(value, Cast):
        return not value.dtype.is_floating_point and value.dtype != torch.bool
    if not isinstance(value, Map) or any(map(_is_infinite, value.args)):
        return False
    return value.op in ROUNDINGS or value.dtype == torch.bool


def _quotients_behind(decision: Value) -> set[Value]:
    """One that is compared with the k-th largest of its own kind only has to equal itself."""
    reached = walk(decision.operands, stop=lambda value: isinstance(value, Stage))
    stages = [value for value in reached if isinstance(value, Stage)]
    ranked = walk(stages) if decision.dtype == torch.bool else []
    return {x for x in set(reached).difference(ranked) if isinstance(x, Map) and x.op == "div"}


def _is_infinite(value: Value) -> bool:
    constant = unbroadcast(value)
    return isinstance(constant, Const) and math.isinf(constant.number)
