"""Prints a schedule as NKI: its passes, with their stages and stores."""

from dataclasses import replace
from functools import partial

import torch

from lowering.ir import SUM, Axes, Positions, Reduce, Stage, Store, TopK, Value, without
from lowering.passes.broadcast import insert_broadcasts
from lowering.schedule import Phase, phases
from lowering.schedule.indexing import Indexing
from lowering.sizes import as_python, symbol
from lowering.targets.nki import transfers
from lowering.targets.nki.elementwise import Elementwise, narrow
from lowering.targets.nki.instructions import Instruction
from lowering.targets.nki.nest import Block, Module, Nest, Tile, literal
from lowering.targets.nki.planning import NkiSchedule
from lowering.targets.nki.product import Product

_REDUCERS = {"sum": "nl.add", "max": "nl.maximum", "min": "nl.minimum"}


class Emitter:
    def __init__(self, schedule: NkiSchedule, tf32: bool) -> None:
        self.kernel = insert_broadcasts(schedule.layout.kernel)
        self.layout = replace(schedule.layout, kernel=self.kernel)
        names = schedule.kernel.buffer_names.values()
        self.names = dict(zip((*schedule.inputs, *self.kernel.outputs), names, strict=True))
        indexing = Indexing(self.kernel.stores, schedule.constraints)
        self.nest = Nest(self.layout, indexing, [Block()], Module())
        product = Product(schedule.matrix_unit, self.names, tf32) if schedule.matrix_unit else None
        self.values = Elementwise(self.nest, self.kernel.stores, self.names, product)

    def body(self) -> list[str]:
        def passes() -> None:
            for phase in phases(self.kernel):
                self._pass(phase)

        self.nest.loops(self.layout.row_loops, passes, shared_out=True)
        return self.nest.blocks[0].lines

    def _pass(self, phase: Phase) -> None:
        nest, loops = self.nest, self.layout.column_loops(phase)
        nest.write(f"# {'; '.join(dict.fromkeys(map(self._purpose, phase.members)))}")
        steps = []
        # An activation can sum its results, but only if the sum is the first to ask for it.
        for member in sorted(phase.members, key=lambda m: getattr(m, "reducer", None) is not SUM):
            match member:
                case Store():
                    steps.append(partial(self._store, member))
                case Reduce():
                    steps.append(self._start_reduction(member, is_streamed=bool(loops)))
                case TopK():
                    steps.append(self._start_search(member, is_streamed=bool(loops)))

        def body() -> None:
            for step in steps:
                step()

        nest.loops(loops, body)

    def _purpose(self, member: Stage | Store) -> str:
        if isinstance(member, Store):
            return f"write {self.names[member.buffer]}"
        over = ", ".join(axis.name for axis in member.over)
        if isinstance(member, TopK):
            return f"the {'largest' if member.largest else 'smallest'} {member.k} over {over}"
        assert isinstance(member, Reduce)
        return f"{member.reducer.name} over {over}"

    def _store(self, store: Store) -> None:
        nest, value = self.nest, narrow(store.value)
        axes = nest.free(store.axes)
        if isinstance(value, Instruction) and value.op == "pack":
            tile = self.values.pack(nest, value, axes)
        else:
            tile = self.values.tile(value)
            if set(tile.axes) != set(axes):
                tile = nest.converted(tile, tile.dtype, axes)
        transfers.store(nest, store, self.names[store.buffer], tile)

    def _start_reduction(self, stage: Reduce, is_streamed: bool) -> partial[None]:
        result = self._result(stage, f"row_{stage.reducer.name}", self.nest.free(stage.axes))
        if is_streamed:
            self.nest.issue("memset", result.name, literal(stage.reducer.identity(torch.float32)))
        return partial(self._reduce, stage, result, is_streamed)

    def _reduce(self, stage: Reduce, result: Tile, is_streamed: bool) -> None:
        nest, op = self.nest, _REDUCERS[stage.reducer.name]
        found = nest.allocate("partial", result.dtype, result.axes) if is_streamed else result
        is_row_sum = stage.reducer is SUM and not result.axes
        if is_row_sum:
            self.values.row_sums[stage.value] = found
        source = self.values.tile(stage.value)
        unserved = self.values.row_sums.pop(stage.value, None)
        if unserved or not is_row_sum:
            over = nest.free(stage.over)
            groups = (result.axes, over) if result.axes else (over,)
            first = 1 + (len(nest.steps(source, result.axes)) if result.axes else 0)
            count = len(nest.steps(source, over))
            axis = str(first if count == 1 else tuple(range(first, first + count)))
            nest.issue("tensor_reduce", found.name, op, nest.view(source, *groups), axis=axis)
        if is_streamed:
            nest.issue("tensor_tensor", result.name, result.name, found.name, op)

    def _start_search(self, stage: TopK, is_streamed: bool) -> partial[None]:
        nest = self.nest
        kept = nest.free(without(stage.axes, filter(None, [stage.rank])))
        axes = (*kept, *nest.free(tuple(filter(None, [stage.rank]))))
        best = self._result(stage, "best", axes)
        state = [(best, stage.k), (nest.allocate("columns", torch.uint32, axes), stage.k)]
        for value in self.kernel.values:
            if isinstance(value, Positions) and value.topk is stage:
                self.values.tiles[value] = state[1][0]
        if is_streamed:
            state.append((nest.allocate("seen", torch.int32, kept), 1))
            tiles = (tile.name for tile, _ in state)
            nest.write(nest.routine("topk", "start_topk", *tiles, str(stage.largest)))
        return partial(self._search, stage, kept, state)

    def _search(self, stage: TopK, kept: Axes, state: list[tuple[Tile, int]]) -> None:
        """`state` has the results, and for a streamed row how much of it was seen."""
        nest = self.nest
        over = tuple(axis for axis in stage.over if axis in nest.free(stage.over))
        data = nest.converted(self.values.tile(stage.value), stage.dtype, (*kept, *over))
        routine = "merge_topk" if len(state) > 2 else "topk_into"
        operands = [(nest.view(tile), width) for tile, width in (*state, (data, nest.width(over)))]
        if not kept:
            names = (name for name, _ in operands)
            return nest.write(nest.routine("topk", routine, *names, str(stage.largest)))
        with nest.block(f"for group in range({as_python(nest.width(kept))}):", Block()):
            pieces = (
                f"{name}[:, nl.ds({as_python(symbol('group') * n)}, {as_python(n)})]"
                for name, n in operands
            )
            nest.write(nest.routine("topk", routine, *pieces, str(stage.largest)))

    def _result(self, stage: Value, stem: str, axes: Axes) -> Tile:
        self.values.tiles[stage] = self.nest.allocate(stem, stage.dtype, axes)
        return self.values.tiles[stage]
