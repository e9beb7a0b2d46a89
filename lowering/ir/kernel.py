"""A kernel: the stores of one launch, and everything that they need."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import sympy

from lowering.cached import cached_property
from lowering.ir.dtypes import Number
from lowering.ir.index import Axes, ordered
from lowering.ir.tensors import Origin
from lowering.ir.values import (
    UNSET,
    Buffer,
    Carry,
    Dot,
    Fold,
    Gather,
    InRange,
    Load,
    Result,
    Scan,
    Scatter,
    Stage,
    Store,
    Value,
    walk,
)
from lowering.sizes import symbols_in


@dataclass(frozen=True, eq=False)
class Kernel:
    stores: tuple[Store, ...]
    # The axes along which the work is independent, so that programs can share them out. Every
    # store has them, and nothing reduces, ranks or gathers along them.
    rows: Axes
    origins: tuple[Origin, ...] = ()

    @cached_property
    def values(self) -> list[Value]:
        return walk(self.stores)

    @cached_property
    def axes(self) -> Axes:
        reduced = [axis for stage in self.stages for axis in stage.over]  # an operand may lack one
        return ordered([*reduced, *(axis for value in self.values for axis in value.axes)])

    @cached_property
    def stages(self) -> list[Stage]:
        return [value for value in self.values if isinstance(value, Stage)]

    @cached_property
    def scans(self) -> list[Scan]:
        return [value for value in self.values if isinstance(value, Scan)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [stage for stage in self.stages if isinstance(stage, Dot)]

    @property
    def scatters(self) -> list[Scatter]:
        return [store for store in self.stores if isinstance(store, Scatter)]

    @cached_property
    def weighings(self) -> list[Fold]:
        """The folds that weigh other values. Lowered, each may hold a product of its own."""
        return [stage for stage in self.stages if isinstance(stage, Fold) and stage.others]

    @cached_property
    def tile_tests(self) -> list[Stage]:
        return [stage.test for stage in self.stages if isinstance(stage, Carry) and stage.test]

    @property
    def is_partial(self) -> bool:
        """Whether it computes the parts of a split, for a later kernel to merge."""
        return any(row.is_part for row in self.rows)

    def results_of(self, stage: Stage) -> list[Value]:
        """Those that are in use: the stage itself, its positions, or its components."""
        return self._results[stage]

    @cached_property
    def _results(self) -> dict[Stage, list[Value]]:
        used = {x for value in self.values if not isinstance(value, Result) for x in value.operands}
        results: dict[Stage, list[Value]] = {s: [s] if s in used else [] for s in self.stages}
        for value in self.values:
            if isinstance(value, Result):
                results[value.stage].append(value)
        return results

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        loaded = (x.buffer.base or x.buffer for x in self.values if isinstance(x, Load))
        changed = (each.buffer for each in self.scatters if each.start is None)
        return tuple(dict.fromkeys((*loaded, *changed)))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(store.buffer for store in self.stores)

    @property
    def allocated(self) -> tuple[Buffer, ...]:
        """The outputs that are not inputs too."""
        return tuple(buffer for buffer in self.outputs if buffer not in self.inputs)

    @property
    def fills(self) -> dict[Buffer, Number]:
        """What some of those hold before the first store."""
        starts = {each.buffer: each.start for each in self.scatters}
        return {buffer: x for buffer, x in starts.items() if x is not None and x is not UNSET}

    @cached_property
    def buffer_names(self) -> dict[Buffer, str]:
        """The buffers, in the order in which a launch takes them."""
        inputs = {buffer: f"in{i}" for i, buffer in enumerate(self.inputs)}
        return inputs | {buffer: f"out{i}" for i, buffer in enumerate(self.allocated)}

    @cached_property
    def symbols(self) -> tuple[sympy.Symbol, ...]:
        """The dynamic sizes, which a launch takes after the buffers."""
        sizes = [size for axis in self.axes for size in (axis.size, axis.length)]
        sizes += [size for buffer in self.outputs for size in (*buffer.shape, *buffer.strides)]
        sizes += [value.size for value in self.values if isinstance(value, InRange)]
        for index in (index for value in self.values for index in value.indices):
            sizes += [index.constant, *index.terms.values()]
        return tuple(sorted(symbols_in(sizes) - {axis.symbol for axis in self.axes}, key=str))

    @cached_property
    def ops(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin.op for origin in self.origins if not origin.is_view))


def scans_used(values: Iterable[Value]) -> list[Scan]:
    """The scans that a pass has to carry along to compute the values."""
    reached = walk(values, stop=lambda value: isinstance(value, Stage | Gather))
    return [value for value in reached if isinstance(value, Scan)]


def stages_used(values: Iterable[Value]) -> list[Stage]:
    """The stages that the values read directly, not through another stage."""
    reached = walk(values, stop=lambda value: isinstance(value, Stage))
    return [value for value in reached if isinstance(value, Stage)]
