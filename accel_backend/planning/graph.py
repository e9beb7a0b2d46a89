"""An ATen graph as plain data: it holds no FX node and no fake tensor, so it can be stored."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

from accel_backend.torch_compat import is_view_operator, operator_name
from lowering.cached import cached_property
from lowering.patterns.bit_tables import counts_bits

TracedSize: TypeAlias = Any  # an int, or one of torch's sympy expressions


@dataclass(frozen=True)
class TensorType:
    """What tracing predicts of a tensor."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[TracedSize, ...] = ()
    strides: tuple[TracedSize, ...] = ()
    offset: TracedSize = 0
    is_plain: bool = True  # strided, and with its values in memory as they are

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> TracedSize:
        return math.prod(self.shape)

    def size(self, dim: int) -> TracedSize:
        return self.shape[dim]

    def stride(self, dim: int) -> TracedSize:
        return self.strides[dim]


@dataclass(frozen=True)
class OtherType:
    """Of a value that is neither a tensor nor an integer."""

    name: str


@dataclass(frozen=True)
class Ref:
    """An argument that is the result of an earlier operation."""

    name: str


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    kind: str  # input, constant, call or output. A constant or a subgraph is the one argument.
    target: Any  # the operator of a call
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    type: Any  # a TensorType, a TracedSize, an OtherType, or a tuple of them
    location: str = ""  # the user's file:line
    code: str = ""
    finds_sizes: bool = False  # from the data, as `nonzero` and `item` do
    is_frozen: bool = False  # an input that the user has promised not to change
    copied_to: str = ""  # the input whose new value it is, if the caller has no other use for it
    is_byte_table: bool = False  # an input of which each call finds out whether it counts bits

    @cached_property
    def sources(self) -> tuple[str, ...]:
        found: dict[str, None] = {}
        substituted((self.args, self.kwargs), found.setdefault)
        return tuple(found)

    @property
    def op(self) -> str:
        return operator_name(self.target)

    @property
    def described(self) -> str:
        return f"{self.op} at {self.location}" if self.location else self.op

    @property
    def tensors(self) -> list[TensorType]:
        results = self.type if isinstance(self.type, tuple) else [self.type]
        return [each for each in results if isinstance(each, TensorType)]


@dataclass(frozen=True, eq=False)
class Graph:
    operations: tuple[Operation, ...]  # in order, with the output last

    def __getitem__(self, name: str) -> Operation:
        return self.operations[self.places[name]]

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    @cached_property
    def places(self) -> dict[str, int]:
        return {operation.name: place for place, operation in enumerate(self)}

    @cached_property
    def inputs(self) -> list[Operation]:
        return [operation for operation in self if operation.kind == "input"]

    @cached_property
    def subgraphs(self) -> list["Graph"]:
        """The last inputs are functions that run these."""
        return [each.args[0] for each in self.inputs if each.args]

    @cached_property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(x.device for operation in self for x in operation.tensors))

    @cached_property
    def size_arguments(self) -> dict[sympy.Expr, str]:
        """The dynamic sizes that a call brings, each with the Python that reads it from `args`."""
        readers: dict[sympy.Expr, str] = {}
        for number, given in enumerate(self.inputs):
            argument = f"args[{number}]"
            found = [(given.type, argument)]
            if isinstance(x := given.type, TensorType):
                found = [(n, f"{argument}.size({d})") for d, n in enumerate(x.shape)]
                found += [(n, f"{argument}.stride({d})") for d, n in enumerate(x.strides)]
            for size, reader in found:
                if isinstance(size, sympy.Expr) and not size.free_symbols <= readers.keys():
                    readers.setdefault(size, reader)
            if given.is_byte_table:
                readers[counting(given)] = f"counts_bits({argument})"
        return readers

    def size_reader(self) -> Callable[[Sequence[Any]], tuple[int, ...]]:
        """A function from a call's arguments to the values of `size_arguments`."""
        readers = "".join(f"{reader}, " for reader in self.size_arguments.values())
        return eval(f"lambda args: ({readers})", {"counts_bits": counts_bits})

    def evaluate(self, size: TracedSize, sizes: Sequence[int]) -> int | None:
        """A size in the call that brings these `sizes`, or None if it depends on the data."""
        if isinstance(size, int):
            return size
        value = size.xreplace(
            dict(zip(self.size_arguments, map(sympy.Integer, sizes), strict=True))
        )
        return int(value) if value.is_Integer else None

    def is_view(self, operation: Operation) -> bool:
        if operation.target is operator.getitem and operation.sources:
            return self.is_view(self[operation.sources[0]])
        return is_view_operator(operation.target)

    def base(self, name: str) -> str:
        """The operation whose memory the result of this one shares."""
        while self.is_view(self[name]):
            name = self[name].sources[0]
        return name


def counting(table: Operation) -> sympy.Symbol:
    """1 if the table holds bit counts, and otherwise 0. As a size, it gets guards and plans."""
    return sympy.Symbol(f"counting_{table.name}", integer=True, nonnegative=True)


def is_size(predicted: Any) -> bool:
    return isinstance(predicted, int | sympy.Expr)


def substituted(argument: Any, value_of: Callable[[str], Any]) -> Any:
    """The argument, with each `Ref` in it replaced."""
    if isinstance(argument, Ref):
        return value_of(argument.name)
    if isinstance(argument, list):
        return [substituted(each, value_of) for each in argument]
    if isinstance(argument, tuple):
        return tuple(substituted(each, value_of) for each in argument)
    if isinstance(argument, dict):
        return {key: substituted(each, value_of) for key, each in argument.items()}
    if isinstance(argument, slice):
        return slice(*substituted((argument.start, argument.stop, argument.step), value_of))
    return argument
