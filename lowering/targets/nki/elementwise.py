"""Prints the values between stages, each in the outermost loop that it can be computed in."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

from lowering.ir import Axes, Broadcast, Buffer, Const, Dot, Gather, Iota, Load, Value, walk
from lowering.targets.nki import transfers
from lowering.targets.nki.instructions import (
    ACTIVATIONS,
    ARITHMETIC,
    BITWISE,
    Instruction,
    Limb,
)
from lowering.targets.nki.nest import Nest, Tile, literal, nki_type, written

VALID = "valid"  # the kernel's column that stays 1 while every index is in range
_STEMS = {
    **{"add": "added", "subtract": "difference", "multiply": "product", "abs": "magnitude"},
    **{"where": "chosen", "copy": "converted", "pack": "packed"},
}


def narrow(value: Value) -> Value:
    """A broadcast is never stored. Its user reads the source with a stride of 0."""
    return value.value if isinstance(value, Broadcast) else value


class Elementwise:
    """For one choice of the partition axis. The operands of a product each have their own."""

    def __init__(
        self,
        nest: Nest,
        roots: Iterable[Value],
        buffer_names: Mapping[Buffer, str],
        product: Callable[[Nest, Dot, torch.dtype], Tile] | None = None,
    ) -> None:
        self.nest = nest
        self.buffer_names = buffer_names
        self.product = product
        self.tiles: dict[Value, Tile] = {}
        self.row_sums: dict[Value, Tile] = {}  # wanted of activations that are yet to be printed
        self._outermost = len(nest.blocks) - 1
        self._absorbed: dict[Value, Value] = {}  # by each instruction that does the work of two
        values = walk(roots, stop=lambda value: isinstance(value, Dot))
        self._uses = Counter(x for v in values if not isinstance(v, Dot) for x in v.operands)
        for value in (value for value in values if isinstance(value, Instruction)):
            once = (x for x in value.args if self._uses[x] == 1 and self._can_absorb(value, x))
            if inner := next(once, None):
                self._absorbed[value] = inner
        self._inlined = set(self._absorbed.values())

    def tile(self, value: Value) -> Tile:
        """The tile that holds a value, which is printed first if it has to be."""
        value = narrow(value)
        for each in walk([value], stop=lambda v: self._is_ready(v) or isinstance(v, Dot)):
            is_skipped = isinstance(each, Broadcast | Const) or each in self._inlined
            if not self._is_ready(each) and (each is value or not is_skipped):
                self.tiles[each] = self._print(self._place(each), each, each.dtype)
        return self.tiles[value]

    def view(self, nest: Nest, value: Value, axes: Axes) -> str:
        return nest.view(self.tile(value), axes)

    def pack(self, nest: Nest, value: Instruction, axes: Axes) -> Tile:
        limbs = [self.view(nest, limb, axes) for limb in value.args]
        tile = nest.allocate("packed", value.dtype, axes)
        for number, limb in enumerate(limbs):
            read_as = torch.int16 if number == len(limbs) - 1 else torch.uint16
            nest.issue("tensor_copy", _limb(nest, tile, read_as, number), limb)
        return tile

    def _is_ready(self, value: Value) -> bool:
        return value in self.tiles and self.tiles[value].block in self.nest.blocks

    def _place(self, value: Value) -> Nest:
        depths = [self._outermost, self.nest.depth_of(value.axes)]
        for each in walk([value], stop=lambda v: self._is_ready(v) or isinstance(v, Dot)):
            if self._is_ready(each):
                depths.append(self.nest.blocks.index(self.tiles[each].block))
        return self.nest.at(max(depths))

    def _print(self, nest: Nest, value: Value, dtype: torch.dtype) -> Tile:
        match value:
            case Const(number):
                tile = nest.allocate("constant", dtype)
                nest.issue("memset", *written(tile, number))
                return tile
            case Iota():
                return transfers.count(nest, value)
            case Load(buffer, index):
                lookups = {found: self.tile(found) for found in index.lookups}
                return transfers.load(nest, value, self.buffer_names[buffer], lookups)
            case Limb(source, read_as, number):
                whole = self.tile(source)
                tile = nest.allocate("limb", dtype, whole.axes)
                nest.issue("tensor_copy", tile.name, _limb(nest, whole, read_as, number))
                return tile
            case Gather(source, over, index):
                (position,) = index.lookups
                table, axes = self.tile(source), nest.free(value.axes)
                columns = nest.converted(self.tile(position), torch.uint32, axes)
                table = nest.converted(table, table.dtype, tuple(a for a in over if a.size > 1))
                tile = nest.allocate("gathered", dtype, axes)
                nest.issue("nc_n_gather", tile.name, nest.view(table), nest.view(columns))
                return tile
            case Dot() if self.product:
                return self.product(nest, value, dtype)
            case Instruction():
                return self._instruction(nest, value, dtype)
        raise TypeError(f"{type(value).__name__} is not an elementwise value")

    def _instruction(self, nest: Nest, value: Instruction, dtype: torch.dtype) -> Tile:
        op, args, axes = value.op, value.args, nest.free(value.axes)
        if op in (*ARITHMETIC, *BITWISE):
            return self._binary(nest, value, dtype, axes)
        if op in ACTIVATIONS:
            return self._activation(nest, value, dtype, axes)
        if op == "copy" and value in self._absorbed:
            return self._print(nest, args[0], dtype)
        if op == "where":
            return self._where(nest, value, axes)
        if op == "pack":
            return self.pack(nest, value, axes)
        source = self.tile(args[0])
        if op == "check":
            operands = nest.view(Tile(VALID, dtype, (), None, source.block)), self.tile(args[1])
            nest.write(nest.routine("tiles", "require", operands[0], nest.view(operands[1])))
            return source
        if op == "bits":
            tile = replace(source, name=nest.name("bits"), dtype=dtype, block=nest.blocks[-1])
            nest.write(f"{tile.name} = {source.name}.view({nki_type(dtype)})")
            return tile
        tile = nest.allocate(_STEMS.get(op, op), dtype, source.axes)
        nest.issue("tensor_copy" if op == "copy" else op, tile.name, nest.view(source))
        return tile

    def _binary(self, nest: Nest, value: Instruction, dtype: torch.dtype, axes: Axes) -> Tile:
        inner = self._absorbed.get(value)
        steps = [inner, value] if isinstance(inner, Instruction) else [value]
        first = self._data(steps[0])
        operands = [self.view(nest, first, axes)]
        options: dict[str, str] = {}
        name = "tensor_scalar"
        for number, step in enumerate(steps):
            is_reversed = step.args[0] is not (inner if number else first)
            other = step.args[0 if is_reversed else 1]
            if self._is_scalar(other, step):
                operand = self._scalar(nest, other)
            else:
                operand = self.view(nest, other, axes)
                name = "scalar_tensor_tensor" if number else "tensor_tensor"
            if name == "tensor_tensor":
                operands += [operand, f"nl.{step.op}"]
            elif number:
                options |= {"op1": f"nl.{step.op}", "operand1": operand}
            else:
                operands += [f"nl.{step.op}", operand]
            if is_reversed:
                options[f"reverse{number}"] = "True"
        stem = "test" if value.dtype in (torch.uint8, torch.uint16) else value.op
        tile = nest.allocate(_STEMS.get(stem, stem), dtype, axes)
        nest.issue(name, tile.name, *operands, **options)
        return tile

    def _activation(self, nest: Nest, value: Instruction, dtype: torch.dtype, axes: Axes) -> Tile:
        (source,), options = value.args, {}
        if isinstance(inner := self._absorbed.get(value), Instruction):
            source = self._data(inner)
            other = inner.args[inner.args[0] is source]
            options["scale" if inner.op == "multiply" else "bias"] = self._scalar(nest, other)
        if value in self.row_sums and nest.blocks[-1] is self.nest.blocks[-1]:
            total = self.row_sums.pop(value).name
            command = "nisa.reduce_cmd.reset_reduce"
            options |= {"reduce_op": "nl.add", "reduce_res": total, "reduce_cmd": command}
        data = self.view(nest, source, axes)
        tile = nest.allocate(_STEMS.get(value.op, value.op), dtype, axes)
        nest.issue("activation", tile.name, f"nl.{value.op}", data, **options)
        return tile

    def _where(self, nest: Nest, value: Instruction, axes: Axes) -> Tile:
        """One branch is copied, and the other written over it, which is cheaper for a constant."""
        test, over, under = value.args
        options = {}
        if not isinstance(narrow(over), Const) and (
            isinstance(narrow(under), Const) or self.tile(over).dtype != value.dtype
        ):
            over, under, options = under, over, {"reverse_pred": "True"}
        predicate = self.tile(test)
        if predicate.dtype.is_floating_point:
            predicate = nest.converted(predicate, torch.uint8, predicate.axes)
        constant = narrow(over)
        if not isinstance(constant, Const):
            branch = self.tile(over)
            source = nest.view(nest.converted(branch, value.dtype, branch.axes), axes)
        tile = self._writable(nest, under, value.dtype, axes)
        operands = (
            written(tile, constant.number) if isinstance(constant, Const) else (tile.name, source)
        )
        nest.issue("tensor_copy_predicated", *operands, nest.view(predicate, axes), **options)
        return tile

    def _writable(self, nest: Nest, value: Value, dtype: torch.dtype, axes: Axes) -> Tile:
        """A tile of the value that may be overwritten: its own, if nothing else will read it."""
        if isinstance(constant := narrow(value), Const):
            tile = nest.allocate("chosen", dtype, axes)
            nest.issue("memset", *written(tile, constant.number))
            return tile
        source = self.tile(value)
        is_alias = isinstance(value, Instruction) and value.op in ("bits", "check")
        is_spent = self._uses[value] == 1 and not is_alias and not isinstance(value, Broadcast)
        if is_spent and (source.block, source.dtype, source.axes) == (nest.blocks[-1], dtype, axes):
            return source
        tile = nest.allocate("chosen", dtype, axes)
        engine = nest.routine("topk", "spare_engine")
        nest.issue("tensor_copy", tile.name, nest.view(source, axes), engine=engine)
        return tile

    def _can_absorb(self, value: Instruction, inner: Value) -> bool:
        if value.op == "copy":  # any instruction can round its result as it writes it
            if isinstance(inner, Dot):
                return not self.nest.layout.looped(inner.over) and value.dtype.is_floating_point
            computes = isinstance(inner, Instruction) and inner.op in (*ARITHMETIC, *ACTIVATIONS)
            return computes and inner.dtype == torch.float32
        if not isinstance(inner, Instruction) or inner.op not in ARITHMETIC:
            return False
        if inner in self._absorbed or not any(self._is_scalar(x, inner) for x in inner.args):
            return False
        if value.op in ACTIVATIONS:  # a constant bias needs trn2
            has_constant = any(isinstance(narrow(x), Const) for x in inner.args)
            return inner.op == "multiply" or (inner.op == "add" and not has_constant)
        return value.op in ARITHMETIC

    def _is_scalar(self, operand: Value, user: Value) -> bool:
        """Whether it is a constant, or one number in each partition beside a wider tile."""
        if isinstance(narrow(operand), Const):
            return True
        is_column = not self.nest.free(narrow(operand).axes)
        return is_column and bool(self.nest.free(user.axes)) and user.dtype != torch.int32

    def _data(self, step: Instruction) -> Value:
        """The operand that is read as a tile."""
        return step.args[self._is_scalar(step.args[0], step)]

    def _scalar(self, nest: Nest, value: Value) -> str:
        if isinstance(constant := narrow(value), Const) and not math.isnan(constant.number):
            return literal(constant.number, constant.dtype)
        return nest.view(nest.converted(self.tile(value), torch.float32, ()))


def _limb(nest: Nest, tile: Tile, read_as: torch.dtype, number: int) -> str:
    count = tile.dtype.itemsize // read_as.itemsize
    return f"{nest.view(tile)}.view({nki_type(read_as)})[:, {number}::{count}]"
