"""The rest of instruction selection, which needs the layout: the form that each instruction takes.

One instruction can do the work of two, and takes a constant or a column in place of a whole tile.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lowering.cached import cached_property
from lowering.ir import MAX, SUM, Axes, Broadcast, Const, Dot, Kernel, Reduce, Store, Value
from lowering.ir.rewrite import Rewriter
from lowering.passes.broadcast import unbroadcast
from lowering.targets.nki.factors import Factor, in_own_layout, taken_on_chip
from lowering.targets.nki.instructions import (
    ACTIVATIONS,
    ARITHMETIC,
    BITWISE,
    Instruction,
    is_alias,
)
from lowering.targets.nki.layout import TileLayout


class Immediate(Const):
    """A constant that is part of its instruction, and so needs no tile."""


@dataclass(frozen=True)
class Step:
    op: str
    is_reversed: bool  # its operand is on the left
    is_scalar: bool  # its operand is one number in each partition


@dataclass(frozen=True, eq=False, repr=False)
class Arithmetic(Instruction):
    """One or two steps. The arguments are a tile, and then the operand of each step."""

    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Activation(Instruction):
    """A second argument is its `option`: the scale or the bias of the first."""

    option: str | None = None
    may_sum: bool = True  # its results as it goes, which it does before it rounds them


@dataclass(frozen=True, eq=False, repr=False)
class Overwrite(Instruction):
    """A `where`: the third argument, with the second written over it where the first says."""

    is_reversed: bool
    is_spent: bool  # nothing else reads the third


@dataclass(frozen=True, eq=False, repr=False)
class Select(Instruction):
    """An `Overwrite` with a constant, in an instruction that also finds the rows' maxima."""

    is_reversed: bool


@dataclass(frozen=True, eq=False, repr=False)
class RoundedDot(Dot):
    type: torch.dtype = torch.float32

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.type


def fuse_instructions(kernel: Kernel, layout: TileLayout) -> Kernel:
    """For a kernel with its broadcasts inserted."""
    return replace(kernel, stores=tuple(map(_Fuser(kernel.stores, layout).rewrite, kernel.stores)))


class _Fuser:
    """For one choice of the partition axis. The factors of a product have their own."""

    def __init__(self, roots: Sequence[Value], layout: TileLayout) -> None:
        self.rewrite = Rewriter(change=self._change)
        self._layout = layout
        self._uses = Counter(
            operand
            for value in in_own_layout(roots)
            for operand in (taken_on_chip(value) if isinstance(value, Dot) else value.operands)
        )
        self._factors: dict[tuple[Factor, Axes], Value] = {}

    def _change(self, old: Value, new: Value) -> Value:
        match old, new:
            case Dot(), Dot():
                fused = {x.value: self._factor(old, x) for x in self._layout.factors(old)}
                return replace(new, left=fused[old.left], right=fused[old.right])
            case _, Store(value=Broadcast(Instruction("pack") as packed, along)):
                # A view cannot repeat the pairs of words of an int64.
                return replace(new, value=packed.map_parts(lambda limb: Broadcast(limb, along)))
            case Instruction("copy", (source,)), Instruction() if self._uses[source] == 1:
                return self._rounded(source, new.type) or new
            case Reduce(_, source, reducer), Reduce() if reducer in (SUM, MAX):
                if not self._layout.free(old.axes) and self._layout.free(old.over):
                    reducing = self._summand if reducer is SUM else self._selected
                    return replace(new, value=reducing(source) or new.value)
            case Instruction("where"), Instruction():
                return self._overwrite(old, new)
            case Instruction(op), Instruction() if op in ACTIVATIONS:
                return self._activation(old, new)
            case Instruction(op), Instruction() if op in (*ARITHMETIC, *BITWISE):
                return self._arithmetic(old, new)
        return new

    def _factor(self, dot: Dot, factor: Factor) -> Value:
        """Products that have a factor in common still do afterwards."""
        if factor.is_on_chip:
            return self.rewrite(factor.value)
        if (factor, dot.over) not in self._factors:
            fuser = _Fuser([factor.value], self._layout.of_factor(dot, factor))
            self._factors[factor, dot.over] = fuser.rewrite(factor.value)
        return self._factors[factor, dot.over]

    def _rounded(self, source: Value, dtype: torch.dtype) -> Value | None:
        """Any instruction can round its result as it writes it."""
        fused = self.rewrite(source)
        if source.dtype != torch.float32:
            return None
        if isinstance(fused, Dot) and dtype.is_floating_point:
            is_summed_in_tile = self._layout.looped(fused.over)
            return None if is_summed_in_tile else RoundedDot(**fused.parts, type=dtype)
        if isinstance(fused, Activation):
            return replace(fused, type=dtype, may_sum=False)
        return replace(fused, type=dtype) if isinstance(fused, Arithmetic) else None

    def _arithmetic(self, old: Instruction, new: Instruction) -> Arithmetic:
        kind = ARITHMETIC if old.op in ARITHMETIC else BITWISE
        is_last_scalar = kind is ARITHMETIC or any(self._is_scalar(x, new) for x in new.args)
        inners = [self._absorbable(x, kind) if is_last_scalar else None for x in old.args]
        inner = inners[0] or inners[1]
        is_reversed = not inners[0] if inner else self._is_scalar(new.args[0], new)
        data, operand = new.args[::-1] if is_reversed else new.args
        step = Step(new.op, is_reversed, self._is_scalar(operand, new))
        constant = unbroadcast(operand)
        if isinstance(constant, Const) and not math.isnan(constant.number):
            operand = _immediate(operand)
        args, steps = (inner.args, inner.steps) if inner else ((data,), ())
        return Arithmetic(new.op, (*args, operand), new.type, (*steps, step))

    def _activation(self, old: Instruction, new: Instruction) -> Activation:
        inner = self._absorbable(old.args[0])
        if inner and inner.op == "multiply":
            return Activation(new.op, inner.args, new.type, "scale")
        # A constant bias needs trn2.
        if inner and inner.op == "add" and not any(map(_is_constant, inner.args)):
            return Activation(new.op, inner.args, new.type, "bias")
        if inner and inner.op == "subtract" and not inner.steps[0].is_reversed:
            data, column = inner.args
            if not _is_constant(column):
                return Activation(new.op, (data, _negated(column)), new.type, "bias")
        return Activation(new.op, new.args, new.type)

    def _summand(self, value: Value) -> Activation | None:
        """A square or a scaling that is only summed. The scalar engine does both at once."""
        fused = self.rewrite(value)
        if self._uses[value] != 1 or not isinstance(fused, Arithmetic):
            return None
        if fused.op != "multiply" or len(fused.steps) > 1 or fused.dtype != torch.float32:
            return None
        if fused.args[0] is fused.args[1]:
            return Activation("square", fused.args[:1], fused.type)
        is_scaling = fused.steps[0].is_scalar
        return Activation("copy", fused.args, fused.type, "scale") if is_scaling else None

    def _selected(self, value: Value) -> Select | None:
        fused = self.rewrite(value)
        if self._uses[value] != 1 or not isinstance(fused, Overwrite):
            return None
        test, over, under = fused.args
        fits = test.dtype in (torch.uint8, torch.uint16) and under.dtype.is_floating_point
        if not fits or not _is_constant(over) or _is_constant(under):
            return None
        return Select(fused.op, fused.args, fused.type, fused.is_reversed)

    def _overwrite(self, old: Instruction, new: Instruction) -> Overwrite:
        """Writing over the other branch is cheaper for a constant."""
        test, over, under = old.args
        is_reversed = not _is_constant(over) and (_is_constant(under) or over.dtype != old.dtype)
        if is_reversed:
            over, under = under, over
        is_spent = self._uses[under] == 1 and not (is_alias(under) or isinstance(under, Broadcast))
        branches = (_immediate(x) if _is_constant(x) else self.rewrite(x) for x in (over, under))
        return Overwrite(new.op, (self.rewrite(test), *branches), new.type, is_reversed, is_spent)

    def _absorbable(self, value: Value, kind: Sequence[str] = ARITHMETIC) -> Arithmetic | None:
        """One step with a scalar, which its only user can take first."""
        if self._uses[value] != 1 or not isinstance(value, Instruction):
            return None
        fused = self.rewrite(value)
        if not isinstance(fused, Arithmetic) or value.op not in kind:
            return None
        return fused if len(fused.steps) == 1 and fused.steps[0].is_scalar else None

    def _is_scalar(self, operand: Value, user: Instruction) -> bool:
        """Whether it is a constant, or a column that is broadcast along a wider tile."""
        if not isinstance(operand, Broadcast) or _is_constant(operand):
            return _is_constant(operand)
        free = self._layout.free
        is_column = bool(free(operand.along)) and not free(operand.value.axes)
        return is_column and (user.dtype != torch.int32 or user.op in BITWISE)


def _is_constant(value: Value) -> bool:
    return isinstance(unbroadcast(value), Const)


def _negated(column: Value) -> Value:
    """It is broadcast along a wider tile."""
    assert isinstance(column, Broadcast)
    minus_one = Broadcast(Immediate(-1.0, torch.float32), column.value.axes)
    step = Step("multiply", is_reversed=False, is_scalar=True)
    negated = Arithmetic("multiply", (column.value, minus_one), torch.float32, (step,))
    return replace(column, value=negated)


def _immediate(constant: Value) -> Value:
    if isinstance(constant, Const):
        return Immediate(constant.number, constant.type)
    return constant.map_parts(_immediate)
