"""Replaces a region by a copy for each block of its rows."""

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from accel_backend.frontend.blocks.region import Region
from accel_backend.planning.alignment import SHAPE_ARGUMENTS
from accel_backend.planning.editing import Editor, bytes_of, example, shape_of
from accel_backend.torch_compat import aten, expression

BLOCK_BYTES = 16 << 20
MOST_BLOCKS = 16  # each is a copy in the graph
FEWEST_ROWS = 128  # of a block, for its products to run at full speed


def count_blocks(region: Region) -> int:
    """1 if the region cannot be cut, or is not worth it."""
    unit, scores = _unit(region), region.scores
    if unit is None or not all(node.meta["val"].is_contiguous() for node in region.results):
        return 1
    rows = example(scores.meta["val"].numel()) // example(shape_of(scores)[-1])
    wanted = -(-bytes_of(scores) // BLOCK_BYTES)
    return max(1, min(wanted, MOST_BLOCKS, rows // FEWEST_ROWS, example(unit)))


def unroll(region: Region, count: int) -> None:
    edit, members, results = Editor(region.scores), region.members, region.results
    shortest = expression(_unit(region))
    unit = edit.size(shortest)
    bounds = [edit(operator.floordiv, edit(operator.mul, unit, i), count) for i in range(count + 1)]
    pieces: dict[Node, list[Node]] = {node: [] for node in results}
    for start, stop in pairwise([0, *bounds[1:-1], unit]):
        block = _Block(edit, region, shortest, start, edit(operator.sub, stop, start))
        for node in members:
            if region.dims[node] is None:
                pieces[node] = [block.added(node, *pieces[node])]
            elif piece := block.made(node):
                pieces.get(node, []).append(piece)
    for node, each in pieces.items():
        dim, dtype = region.dims[node], node.meta["val"].dtype
        whole = each[0] if dim is None else edit(aten.cat.default, each, dim)
        if whole.meta["val"].dtype != dtype:
            whole = edit(aten._to_copy.default, whole, dtype=dtype)
        node.replace_all_uses_with(whole, lambda user: user not in region.dims)
    edit.finish(members, keeps_order=True)


def _lengths(region: Region) -> Iterator[Any]:
    for node, dim in region.dims.items():
        yield from [] if dim is None else [shape_of(node)[dim]]


def _unit(region: Region) -> Any:
    """The shortest dimension that is cut, if it divides the others."""
    unit = min(_lengths(region), key=example)
    shares = (expression(length) / expression(unit) for length in _lengths(region))
    return unit if all(share.is_integer for share in shares) else None


class _Block:
    def __init__(self, edit: Editor, region: Region, unit: Any, start: Any, units: Any) -> None:
        self._edit, self._region, self._unit = edit, region, unit
        self._start, self._units = start, units
        self._made: dict[Node, Node] = {}
        self._slices: dict[tuple[Node, int], Node] = {}

    def made(self, node: Node) -> Node:
        args, kwargs = self._arguments(node)
        place, dim = SHAPE_ARGUMENTS.get(node.target), self._region.dims[node]
        if place is not None and dim is not None:
            args[place] = list(args[place])
            args[place][dim] = self._share(shape_of(node)[dim], self._units)
        self._made[node] = self._edit.copy(node, args, kwargs)
        return self._made[node]

    def added(self, node: Node, total: Node | None = None) -> Node:
        """A running total stays in one place, and in float32 at least."""
        edit, dtype = self._edit, node.meta["val"].dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        if total and node.target is aten.mm.default and wide == dtype:
            return edit(aten.addmm_.default, total, *self._arguments(node)[0])
        piece = self.made(node)
        if total:
            return edit(aten.add_.Tensor, total, piece)
        return piece if wide == dtype else edit(aten._to_copy.default, piece, dtype=wide)

    def _arguments(self, node: Node) -> tuple[list[Any], Any]:
        def block_of(source: Node) -> Node:
            dim = self._region.operands[node].get(source)
            return self._made.get(source) or (source if dim is None else self._slice(source, dim))

        args, kwargs = map_arg((node.args, node.kwargs), block_of)
        return list(args), kwargs

    def _share(self, size: Any, units: Any) -> Any:
        """What so many units are of a dimension of this size."""
        return self._edit(operator.mul, units, self._edit.size(expression(size) / self._unit))

    def _slice(self, source: Node, dim: int) -> Node:
        """`narrow` has no rule, so no kernel knows where its block starts, and all share one."""
        if (source, dim) not in self._slices:
            span = (self._share(shape_of(source)[dim], n) for n in (self._start, self._units))
            self._slices[source, dim] = self._edit(aten.narrow.default, source, dim, *span)
        return self._slices[source, dim]
