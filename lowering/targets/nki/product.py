"""Prints a tile of a matrix product, and its operands, each outside the loops that it can be."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowering.ir import Buffer, Dot, Value
from lowering.schedule import MatrixUnit, Vector
from lowering.schedule.indexing import Indexing
from lowering.sizes import as_python
from lowering.targets.nki.elementwise import Elementwise
from lowering.targets.nki.nest import Block, Nest, Tile


class Product:
    def __init__(self, unit: MatrixUnit, buffer_names: Mapping[Buffer, str], tf32: bool) -> None:
        self._unit = unit
        self._buffer_names = buffer_names
        self._tf32 = tf32
        self._operands: dict[Value, tuple[str, Block]] = {}

    def __call__(self, nest: Nest, dot: Dot, dtype: torch.dtype) -> Tile:
        stationary, moving = nest.layout.factors(dot)
        stacked, columns = nest.layout.stacked(dot), nest.layout.of_operands(dot).free(moving.axes)
        tile = nest.allocate("dot", dtype, (*stacked, *columns))
        singly = (*nest.indexing.constraints, *(Vector(axis, 1) for axis in stacked))
        steps = replace(nest, indexing=Indexing([], singly))
        mapping = steps.indexing.of_dot(Dot(dot.over, stationary, moving), self._unit)
        result = tile.name
        if stacked:
            counters = (steps.indexing.levels(axis)[-1].counter for axis in stacked)
            start = sum(c * nest.width(tile.axes[at + 1 :]) for at, c in enumerate(counters))
            result += f"[:, nl.ds({as_python(start)}, {as_python(nest.width(columns))})]"
        pieces = nest.layout.looped(dot.over)
        if pieces:
            nest.issue("memset", tile.name, "0.0")

        def multiply() -> None:
            operands = (
                self._operand(steps, dot, "stationary", stationary, mapping.left),
                self._operand(steps, dot, "moving", moving, mapping.right),
            )
            nest.write(nest.routine("tiles", "matmul", result, *operands, add=str(bool(pieces))))

        steps.loops((*pieces, *stacked), multiply)
        return tile

    def _operand(self, nest: Nest, dot: Dot, stem: str, factor: Value, indexing: Indexing) -> str:
        """A list of tiles that have the contracted axis across their partitions."""
        if factor not in self._operands or self._operands[factor][1] not in nest.blocks:
            place = nest.at(nest.depth_of(factor.axes))
            place = replace(place, layout=nest.layout.of_operands(dot), indexing=indexing)
            name = place.name(stem)

            def step() -> None:
                tile = Elementwise(place, [factor], self._buffer_names).tile(factor)
                tile = place.converted(tile, factor.dtype, place.free(factor.axes))
                operand = tile.name
                if self._tf32 and factor.dtype == torch.float32:
                    operand += ".view(nl.tfloat32)"
                    place.issue("tensor_copy", operand, tile.name)
                place.write(f"{name}.append({operand})")

            place.write(f"{name} = []")
            place.loops((nest.layout.depth,), step)
            self._operands[factor] = name, place.blocks[-1]
        return self._operands[factor][0]
