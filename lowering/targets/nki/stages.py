"""Prints the state of each kind of stage: how it starts, takes a tile, and finishes."""

from abc import ABC, abstractmethod

import torch

from lowering.ir import SUM, Carry, Component, Positions, Reduce, TopK, Value
from lowering.loops import State, Update, Var
from lowering.sizes import product
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.elementwise import ElementwisePrinter
from lowering.targets.nki.text import call

_REDUCERS = {"sum": "nl.add", "max": "nl.maximum", "min": "nl.minimum"}


class StagePrinter(ABC):
    """Made where the state starts."""

    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        self.printer, self.code, self.state = printer, printer.code, state
        self.kept = self.code.shape({axis: state.piece[axis] for axis in state.stage.axes})

    @abstractmethod
    def update(self, *operands: Var) -> None: ...

    @abstractmethod
    def result(self, value: Value) -> Tile: ...


class Reduction(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, Reduce)
        self.reducer = state.stage.reducer
        self.stem = f"row_{self.reducer.name}"
        if state.is_carried:
            identity = self.reducer.identity(torch.float32)
            self.total = self.code.filled(self.stem, torch.float32, self.kept, identity)

    def update(self, *operands: Var) -> None:
        code, op, (operand,) = self.code, _REDUCERS[self.reducer.name], operands
        found = None if self.kept else self.printer.reduced.get((operand, self.reducer))
        if not found:
            stem = "partial" if self.state.is_carried else self.stem
            source = self.printer.tiles[operand]
            found = code.allocate(stem, torch.float32, self.kept)
            over = code.shape({axis: operand.sequences[axis] for axis in self.state.stage.over})
            first = 1 + (len(source.steps(self.kept)) if self.kept else 0)
            dims = tuple(range(first, first + len(source.steps(over))))
            view = code.view(source, self.kept, over) if self.kept else code.view(source, over)
            axis = str(dims if len(dims) > 1 else first)
            code.issue("tensor_reduce", found.name, op, view, axis=axis)
        if self.state.is_carried:
            code.issue("tensor_tensor", self.total.name, self.total.name, code.view(found), op)
        else:
            self.total = found

    def result(self, value: Value) -> Tile:
        return self.total


class Search(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, TopK)
        code, topk = self.code, state.stage
        ranks = {axis: n for axis, n in self.kept.items() if axis is topk.rank}
        self.topk, self.kept = topk, {a: n for a, n in self.kept.items() if a not in ranks}
        self.best = code.allocate("best", topk.dtype, self.kept | ranks)
        self.columns = code.allocate("columns", torch.uint32, self.kept | ranks)
        self.widths = [(self.best, topk.k), (self.columns, topk.k)]  # that each search takes
        if state.is_carried:
            self.widths.append((code.allocate("seen", torch.int32, self.kept), 1))
            names = (tile.name for tile, _ in self.widths)
            code(call("start_topk", *names, str(topk.largest)))

    def update(self, *operands: Var) -> None:
        code, topk, (operand,) = self.code, self.topk, operands
        over = code.shape(operand.sequences, topk.over)
        data = code.converted(self.printer.tiles[operand], topk.dtype, self.kept | over)
        views = [(code.view(x), n) for x, n in (*self.widths, (data, product(over.values())))]
        routine = "merge_topk" if self.state.is_carried else "topk_into"
        with code.each_group(self.kept, views) as pieces:
            code(call(routine, *pieces, str(topk.largest)))

    def result(self, value: Value) -> Tile:
        return self.columns if isinstance(value, Positions) else self.best


class OnlineFold(StagePrinter):
    def __init__(self, state: State, printer: ElementwisePrinter) -> None:
        super().__init__(state, printer)
        assert isinstance(state.stage, Carry)
        self.tiles: list[Tile] = []
        for number, initial in enumerate(state.stage.initial):
            shape = self.code.shape({a: state.piece[a] for a in state.stage.axes_of(number)})
            self.tiles.append(self.code.filled("state", torch.float32, shape, initial))

    def recall(self, number: int) -> Tile:
        """A copy, since `update` replaces the numbers one after another."""
        tile = self.code.allocate("previous", torch.float32, self.tiles[number].shape)
        self.code.issue("tensor_copy", tile.name, self.tiles[number].name)
        return tile

    def update(self, *operands: Var) -> None:
        for tile, operand in zip(self.tiles, operands, strict=True):
            view = self.code.view(self.printer.tiles[operand], tile.shape)
            self.code.issue("tensor_copy", tile.name, view)

    def result(self, value: Value) -> Tile:
        assert isinstance(value, Component)
        return self.tiles[value.number]


def start_stage(state: State, printer: ElementwisePrinter) -> StagePrinter:
    if isinstance(state.stage, Reduce):
        return Reduction(state, printer)
    return (Search if isinstance(state.stage, TopK) else OnlineFold)(state, printer)


def row_summed(updates: list[Update], code: Code) -> set[Var]:
    """The tiles that are summed along their whole rows."""
    return {
        operand
        for update in updates
        if isinstance(stage := update.state.stage, Reduce) and stage.reducer is SUM
        if not code.frame.layout.free(stage.axes)
        for operand in update.operands
        if isinstance(operand, Var)
    }
