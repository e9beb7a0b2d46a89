"""The option `frozen`: which operations give the same at every call, and which to keep."""

import operator
from collections.abc import Iterator

import torch

from accel_backend.planning.graph import Graph, Operation
from accel_backend.torch_compat import is_pure_operator, written_arguments
from lowering.ir import Tensor
from lowering.sizes import Sizes


def frozen_operations(graph: Graph) -> set[str]:
    """Those that follow from frozen inputs alone, in memory that nobody else gets or writes."""
    frozen = {each.name for each in graph.inputs if each.is_frozen and _is_static(each)}
    if not frozen:
        return frozen
    written = {graph.base(name) for each in graph for name in _written_by(each)}
    exposed = written | set(map(graph.base, graph.operations[-1].sources))
    exposed |= {graph[x].sources[0] for x in exposed if graph[x].target is operator.getitem}
    frozen -= written
    for each in graph:
        if each.name not in exposed and frozen.issuperset(each.sources) and _is_fixed(each):
            frozen.add(each.name)
    return frozen


def is_worth_keeping(tensor: Tensor, sizes: Sizes) -> bool:
    """Whether reading it costs no more than reading what it is made from.

    That is not so of quantised weights that have been widened, nor of a product of thin factors.
    """
    sources: set[Tensor] = set()
    pending = [tensor]
    while pending:
        fresh = {read.tensor for read in pending.pop().reads} - sources
        sources |= fresh
        pending += fresh

    def size(each: Tensor) -> int:
        return sizes.hint(each.numel) * each.dtype.itemsize

    return size(tensor) <= sum(size(each) for each in sources if each.body is None)


def _written_by(operation: Operation) -> Iterator[str]:
    for argument in written_arguments(operation.target, operation.args, operation.kwargs):
        for each in argument if isinstance(argument, list | tuple) else [argument]:
            if each is not None:
                yield each.name


def _is_fixed(operation: Operation) -> bool:
    if operation.kind == "constant":
        return isinstance(operation.args[0], torch.Tensor)
    is_pure = operation.target is operator.getitem or is_pure_operator(operation.target)
    return is_pure and _is_static(operation)


def _is_static(operation: Operation) -> bool:
    sizes = (size for x in operation.tensors for size in (*x.shape, *x.strides))
    is_plain = bool(operation.tensors) and all(x.is_plain for x in operation.tensors)
    return is_plain and all(isinstance(size, int) for size in sizes)
