"""What a nest carries through its reduced axes: how it starts, takes a vector, and finishes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from lowering.ir import SUM, Axis, Index, Reduce, Stage, TopK
from lowering.ir.dtypes import NAMES
from lowering.sizes import Size
from lowering.targets.cpu.code import c_size, literal
from lowering.targets.cpu.expressions import Expressions
from lowering.targets.cpu.places import Place


@dataclass(frozen=True)
class Order:
    """One inclusion of `select.h`."""

    dtype: torch.dtype
    largest: bool
    nan_first: bool | None

    @staticmethod
    def of(topk: TopK) -> "Order":
        nan_first = topk.nan_first if topk.dtype.is_floating_point else None
        return Order(topk.dtype, topk.largest, nan_first)

    @property
    def element(self) -> str:
        return NAMES[self.dtype]

    @property
    def key(self) -> str:
        return f"i{8 * self.dtype.itemsize}"

    @property
    def name(self) -> str:
        is_usual = self.nan_first in (None, self.largest)
        nan = "" if is_usual else "_nan_first" if self.nan_first else "_nan_last"
        return f"{'largest' if self.largest else 'smallest'}_{self.element}{nan}"


def pool_size(k: Size, lanes: int) -> Size:
    """In keys, as `POOL` in `select.h`."""
    return 2 * (3 * k + 4 * lanes)


@dataclass(eq=False)
class Accumulator(ABC):
    stage: Stage
    lane: Axis | None
    values: Place
    positions: Place | None = None
    is_small = True  # enough to be copied into registers

    @property
    def folds(self) -> bool:
        """Whether the lanes hold parts of one result."""
        return self.lane is None or self.lane in self.stage.over

    @property
    @abstractmethod
    def type(self) -> str: ...

    def start(self, slot: str) -> str:
        return f"{self.type}_start()"

    def declare(self, state: str) -> str:
        return f"{self.type} {state} = {self.start('0')};"

    @abstractmethod
    def add(self, nest: Expressions, state: str) -> None: ...

    @abstractmethod
    def finish(self, nest: Expressions, state: str) -> None: ...


@dataclass(eq=False)
class Reduction(Accumulator):
    stage: Reduce
    is_long: bool = False

    @property
    def type(self) -> str:
        stage = self.stage
        cascades = self.is_long and stage.reducer is SUM and stage.dtype == torch.float32
        return f"{'long_' * cascades}{stage.reducer.name}_{NAMES[stage.dtype]}"

    def add(self, nest: Expressions, state: str) -> None:
        dtype, vector = self.stage.dtype, nest.get(self.stage.value)
        if self.folds and nest.count != "LANES":
            identity = f"splat_{NAMES[dtype]}({literal(self.stage.reducer.identity(dtype), dtype)})"
            vector = f"where_{NAMES[dtype]}(first_lanes({nest.count}), {vector}, {identity})"
        nest.code(f"{self.type}_add(&{state}, {vector});")

    def finish(self, nest: Expressions, state: str) -> None:
        result = f"{self.type}_lanes(&{state})"
        combine = f"{self.stage.reducer.combine}_{NAMES[self.stage.dtype]}"
        nest.write(self.values, f"across({combine}, {result})" if self.folds else result)


@dataclass(eq=False)
class Selection(Accumulator):
    stage: TopK

    @property
    def order(self) -> str:
        return Order.of(self.stage).name

    def position(self, nest: Expressions) -> str:
        return nest.start(Index.flat(self.stage.over))

    def write(self, nest: Expressions, best: str) -> None:
        assert self.positions
        nest.write(self.values, f"{self.order}_values({best}.key, {best}.tag)")
        nest.write(self.positions, f"{self.order}_positions({best}.tag)")


class Best(Selection):
    @property
    def type(self) -> str:
        return f"{self.order}_best"

    def add(self, nest: Expressions, state: str) -> None:
        positions = nest.iota(Index.flat(self.stage.over), torch.int32)
        count = nest.count if self.folds else "LANES"
        nest.code(f"{self.type}_add(&{state}, {nest.get(self.stage.value)}, {positions}, {count});")

    def finish(self, nest: Expressions, state: str) -> None:
        if self.folds:
            nest.code(f"{self.type}_fold(&{state});")
        self.write(nest, state)


class Network(Best):
    def declare(self, state: str) -> str:
        k = self.stage.k
        return f"{self.type} {state}[{k}]; {self.order}_clear({state}, {k});"

    def add(self, nest: Expressions, state: str) -> None:
        vector = nest.get(self.stage.value)
        nest.code(f"{self.order}_insert({state}, {self.stage.k}, {vector}, {self.position(nest)});")

    def finish(self, nest: Expressions, state: str) -> None:
        rank = self.stage.rank
        assert rank
        with nest.stepping(rank) as (ranked, counter):
            self.write(ranked, f"{state}[{counter}]")


@dataclass(eq=False)
class Pool(Selection):
    memory: str = ""
    slot_size: Size = 0
    is_small = False

    @property
    def type(self) -> str:
        return f"{self.order}_{'pool' if self.folds else 'pools'}"

    def start(self, slot: str) -> str:
        offset = "" if slot == "0" else f" + {slot} * ({c_size(self.slot_size)})"
        return f"{self.type}_start({self.memory}{offset}, {c_size(self.stage.k)})"

    def add(self, nest: Expressions, state: str) -> None:
        arguments = f"{nest.get(self.stage.value)}, {self.position(nest)}, {nest.count}"
        nest.code(f"{self.type}_add(&{state}, {arguments});")

    def finish(self, nest: Expressions, state: str) -> None:
        assert self.positions
        results = ", ".join(place.address(nest.tile) for place in (self.values, self.positions))
        if self.lane and not self.folds:
            results += f", {c_size(self.values.index.stride(self.lane))}, {nest.count}"
        nest.code(f"{self.type}_finish(&{state}, {results});")
