"""Kernels of small functions, at any point of the pipeline.

Expected text is kept inline by expecttest: run with `EXPECTTEST_ACCEPT=1` to rewrite it.
"""

import torch

from accel_backend.planning.fx import from_fx, to_fx
from accel_backend.planning.symbols import Symbols
from accel_backend.planning.translate import Translation
from lowering.ir.printer import format_kernel
from lowering.passes.inline import inline
from lowering.passes.tidy_axes import name_axes
from lowering.pipeline import build_kernel
from lowering.sizes import Sizes
from tests.direct import capture, planned
from tests.interpreted import InterpretedTarget


def _examples(shapes):
    return [x if isinstance(x, torch.Tensor) else torch.empty(x) for x in shapes]


def _listed(fn):
    return lambda *args: list(y) if isinstance(y := fn(*args), tuple) else [y]


def results(fn, *shapes):
    """The IR tensors that the function returns."""
    plain = from_fx(capture(_listed(fn), _examples(shapes)))
    graph = to_fx(plain)
    translation = Translation(graph, Symbols(plain, ()), lambda _: InterpretedTarget(), {})
    return [translation.lowered[node] for node in graph.output_node().args[0]]


def inlined(fn, *shapes):
    """The whole function as one kernel, before any other pass."""
    return inline(results(fn, *shapes), lambda _: False, Sizes())


def built(fn, *shapes):
    """The whole function as one kernel, as a target gets it."""
    return build_kernel(results(fn, *shapes), lambda _: False, Sizes())


def plan_of(fn, *shapes):
    tensors = _examples(shapes)
    return planned(capture(_listed(fn), tensors), tensors, "ir").plan


def named(kernel):
    return format_kernel(name_axes(kernel, Sizes()))
