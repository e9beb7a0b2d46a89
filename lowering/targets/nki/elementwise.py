"""Prints the statements between stages, each as about one instruction."""

from dataclasses import replace

import torch

from lowering.ir import MAX, SUM, Const, Piece, Reducer
from lowering.loops import Compute, Count, Pick, Span, Spread, Var, Visitor
from lowering.passes.broadcast import unbroadcast
from lowering.targets.nki import transfers
from lowering.targets.nki.code import Code, Shape, Tile
from lowering.targets.nki.fusing import Activation, Arithmetic, Immediate, Overwrite, Select
from lowering.targets.nki.instructions import BITWISE, Instruction, Limb
from lowering.targets.nki.text import call, literal, nki_type, written

VALID = "valid"  # the kernel's column that stays 1 while every index is in range


class ElementwisePrinter(Visitor):
    def __init__(self, code: Code, summed: set[Var]) -> None:
        """The activations among `summed` also sum their rows, into `reduced`."""
        self.code = code
        self.tiles: dict[Var, Tile] = {}
        self.reduced: dict[tuple[Var, Reducer], Tile] = {}  # by the instruction that made them
        self._summed = summed

    def span(self, span: Span) -> None:
        """An access pattern states its own counts."""

    def spread(self, spread: Spread) -> None:
        if not _immediate(spread.source):
            self.tiles[spread.result] = self.tiles[spread.source].spread_along(spread.along)

    def count(self, count: Count) -> None:
        shape = self.code.shape(count.result.sequences)
        self.tiles[count.result] = transfers.count(self.code, "count", count.address, shape)

    def pick(self, pick: Pick) -> None:
        code, (position,) = self.code, pick.address.lookups
        shape, table = code.shape(pick.result.sequences), self.tiles[pick.source]
        columns = code.converted(self.tiles[position].spread_along(shape), torch.uint32, shape)
        # A table that was found not to vary along an axis still has places along it.
        entries: Shape = {axis: axis.size for axis in pick.over if axis.size > 1}
        table = code.converted(table.spread_along(entries), table.dtype, entries)
        tile = self.tiles[pick.result] = code.allocate("gathered", pick.result.dtype, shape)
        code.issue("nc_n_gather", tile.name, code.view(table), code.view(columns))

    def compute(self, compute: Compute) -> None:
        if not _immediate(compute.result):
            self.tiles[compute.result] = self._computed(compute.result, *compute.operands)

    def _computed(self, result: Var, *operands: Var) -> Tile:
        code, value, dtype = self.code, result.value, result.dtype
        shape = code.shape(result.sequences)
        match value:
            case Const(number):
                return code.filled("constant", dtype, shape, number)
            case Arithmetic():
                return self._arithmetic(value, shape, *operands)
            case Activation():
                return self._activation(value, shape, result, *operands)
            case Select():
                return self._select(value, shape, result, *operands)
            case Overwrite():
                return self._overwrite(value, shape, *operands)
        source = self.tiles[operands[0]]
        match value:
            case Piece():
                return source
            case Limb(_, read_as, number):
                tile = code.allocate_like("limb", dtype, source)
                code.issue("tensor_copy", tile.name, self._limb(source, read_as, number))
            case Instruction("pack"):
                tile = code.allocate("packed", dtype, shape)
                for number, limb in enumerate(operands):
                    read_as = torch.int16 if number == len(operands) - 1 else torch.uint16
                    destination = self._limb(tile, read_as, number)
                    code.issue("tensor_copy", destination, code.view(self.tiles[limb], shape))
            case Instruction("power"):
                tile = code.allocate("power", dtype, shape)
                views = (code.view(self.tiles[each], shape) for each in operands)
                code.issue("tensor_tensor", tile.name, *views, "nl.power")
            case Instruction("check"):
                valid, tests = Tile(VALID, dtype, {}, None), self.tiles[operands[1]]
                code(call("require", code.view(valid), code.view(tests)))
                return source
            case Instruction("bits"):
                tile = replace(source, name=code.name("bits"), dtype=dtype)
                code(f"{tile.name} = {source.name}.view({nki_type(dtype)})")
            case Instruction(op):
                tile = code.allocate_like(op, dtype, source)
                code.issue("tensor_copy" if op == "copy" else op, tile.name, code.view(source))
            case _:
                raise TypeError(f"{type(value).__name__} is not an instruction")
        return tile

    def _arithmetic(self, value: Arithmetic, shape: Shape, data: Var, *others: Var) -> Tile:
        code, name = self.code, "tensor_scalar"
        options: dict[str, str] = {}
        operands = [code.view(self.tiles[data], shape)]
        for number, (step, other) in enumerate(zip(value.steps, others, strict=True)):
            op = f"nl.{step.op}"
            if step.is_scalar:
                operand = self._scalar(other, torch.int32 if step.op in BITWISE else torch.float32)
            else:
                operand = code.view(self.tiles[other], shape)
                name = "scalar_tensor_tensor" if number else "tensor_tensor"
            if number:
                options |= {"op1": op, "operand1": operand}
            else:
                operands += [op, operand] if step.is_scalar else [operand, op]
            if step.is_reversed:
                options[f"reverse{number}"] = "True"
        tile = code.allocate(value.op, value.dtype, shape)
        code.issue(name, tile.name, *operands, **options)
        return tile

    def _activation(self, value: Activation, shape: Shape, result: Var, *operands: Var) -> Tile:
        code = self.code
        options = {value.option: self._scalar(operands[1])} if value.option else {}
        if value.may_sum and result in self._summed:
            total = self.reduced[result, SUM] = code.allocate("row_sum", torch.float32, {})
            command = "nisa.reduce_cmd.reset_reduce"
            options |= {"reduce_op": "nl.add", "reduce_res": total.name, "reduce_cmd": command}
        data = code.view(self.tiles[operands[0]], shape)
        tile = code.allocate(value.op, value.dtype, shape)
        code.issue("activation", tile.name, f"nl.{value.op}", data, **options)
        return tile

    def _overwrite(self, value: Overwrite, shape: Shape, test: Var, over: Var, under: Var) -> Tile:
        code, predicate = self.code, self.tiles[test]
        if predicate.dtype.is_floating_point:
            predicate = code.converted(predicate, torch.uint8)
        tile = self._writable(value, shape, under)
        if constant := _immediate(over):
            operands = written(tile.name, tile.dtype, constant.number)
        else:
            operands = tile.name, code.view(code.converted(self.tiles[over], value.dtype), shape)
        options = {"reverse_pred": "True"} if value.is_reversed else {}
        code.issue("tensor_copy_predicated", *operands, code.view(predicate, shape), **options)
        return tile

    def _select(self, value: Select, shape: Shape, result: Var, *operands: Var) -> Tile:
        code, (test, over, under) = self.code, operands
        tile = code.allocate("chosen", value.dtype, shape)
        best = self.reduced[result, MAX] = code.allocate("row_max", torch.float32, {})
        views = (code.view(self.tiles[each], shape) for each in (test, under))
        options = {"reduce_res": best.name, "reduce_cmd": "nisa.reduce_cmd.reset_reduce"}
        options |= {} if value.is_reversed else {"reverse_pred": "True"}
        code.issue("select_reduce", tile.name, *views, self._scalar(over), **options)
        return tile

    def _writable(self, value: Overwrite, shape: Shape, under: Var) -> Tile:
        """A tile of `under` that may be overwritten: its own, if nothing will read it again."""
        code = self.code
        if constant := _immediate(under):
            return code.filled("chosen", value.dtype, shape, constant.number)
        source = self.tiles[under]
        is_alike = (source.dtype, list(source.shape)) == (value.dtype, list(shape))
        if value.is_spent and is_alike and source.frame is code.frame:
            return source
        tile = code.allocate("chosen", value.dtype, shape)
        engine = call("spare_engine")
        code.issue("tensor_copy", tile.name, code.view(source, shape), engine=engine)
        return tile

    def _scalar(self, operand: Var, dtype: torch.dtype = torch.float32) -> str:
        if constant := _immediate(operand):
            return literal(constant.number, constant.dtype)
        return self.code.view(self.code.converted(self.tiles[operand], dtype))

    def _limb(self, tile: Tile, read_as: torch.dtype, number: int) -> str:
        count = tile.dtype.itemsize // read_as.itemsize
        return f"{self.code.view(tile)}.view({nki_type(read_as)})[:, {number}::{count}]"


def _immediate(operand: Var) -> Immediate | None:
    value = unbroadcast(operand.value)
    return value if isinstance(value, Immediate) else None
