"""The values of a kernel after instruction selection, each about one instruction of the chip.

The engines compute in float32 whatever they read, so a value's type only says how its tile stores
it. Any of them can be an operand without a cast.
"""

from dataclasses import dataclass

import torch

from lowering.cached import cached_property
from lowering.ir import Dot, Iota, Map, Piece, Positions, Previous, Reduce, Scan, Scatter, Value

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGICAL = ("logical_and", "logical_or", "logical_xor")
ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum", *COMPARISONS, *LOGICAL)
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "right_shift")
ROUNDINGS = ("round", "floor", "ceil", "trunc")
ACTIVATIONS = ("abs", "relu", "exp", "tanh", "sigmoid", "erf", "log", "sqrt", "rsqrt", "arctan")


@dataclass(frozen=True, eq=False, repr=False)
class Instruction(Map):
    """An operator of `nki.language`, or one of these:

    - `copy` converts, rounding to even, and `bits` reads a tile as another type of its size.
    - `where`, `reciprocal` and `power` are what they say.
    - `pack` makes an integer of its 16-bit limbs, lowest first.
    - `check` is its first argument, and fails the launch unless the second is true throughout.
    """

    type: torch.dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Limb(Value):
    """The bytes of an integer, read as narrower ones of type `read_as`. Number 0 is the lowest."""

    value: Value
    read_as: torch.dtype
    number: int

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32


class Numbering(Iota):
    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.int32


class Columns(Positions):
    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.uint32


class Accumulate(Reduce):
    """A reduction of values of any type. NaN is undefined in a maximum or a minimum."""

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32


class Recalled(Previous):
    """A fold's state is float32, whatever the type of the tiles that it takes."""

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32


@dataclass(frozen=True, eq=False, repr=False)
class IntegerDot(Dot):
    """A product of whole numbers, whose sums float32 holds exactly only for so many matmuls."""

    steps: int = 1

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.int32


@dataclass(frozen=True, eq=False, repr=False)
class Running(Scan):
    """A scan of values of any type into float32, or an exact sum of 32- or 64-bit integers."""

    type: torch.dtype
    is_whole: bool = False  # it stays among the whole numbers that float32 holds

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.type


class Placing(Scatter):
    """A store of a whole buffer, in which each partition looks up its place."""


def is_alias(value: Value) -> bool:
    """Whether it is only another name for the tile of its first operand."""
    is_view = isinstance(value, Instruction) and value.op in ("bits", "check")
    return is_view or isinstance(value, Piece)


def stored_as(dtype: torch.dtype) -> torch.dtype:
    """The type of a tile. That of an int64 value holds two words for each element."""
    return {torch.bool: torch.uint8, torch.int64: torch.int32}.get(dtype, dtype)


def words(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.int64 else 1
