"""Prints the state of each kind of selection, and names the headers that those need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from lowering.ir import Cutoff, TopK, volume
from lowering.ir.dtypes import NAMES
from lowering.loops import State, Update, Window
from lowering.sizes import Size, product
from lowering.targets.cpu.accumulators import Accumulator
from lowering.targets.cpu.costs import Method
from lowering.targets.cpu.text import c_size

LARGEST_NETWORK = 128  # words, as `NETWORK` in `words.h`


@dataclass(frozen=True)
class Order:
    """One inclusion of `order.h`."""

    dtype: torch.dtype
    largest: bool
    nan_first: bool | None

    @staticmethod
    def of(topk: TopK | Cutoff) -> "Order":
        nan_first = topk.nan_first if topk.dtype.is_floating_point else None
        return Order(topk.dtype, topk.largest, nan_first)

    @property
    def key(self) -> str:
        return f"i{8 * self.dtype.itemsize}"

    @property
    def name(self) -> str:
        is_usual = self.nan_first in (None, self.largest)
        nan = "" if is_usual else "_nan_first" if self.nan_first else "_nan_last"
        return f"{'largest' if self.largest else 'smallest'}_{NAMES[self.dtype]}{nan}"

    @property
    def macros(self) -> dict[str, object]:
        types = {"ORDER": self.name, "ELEMENT": NAMES[self.dtype], "KEY": self.key}
        nan = {} if self.nan_first is None else {"NAN_FIRST": int(self.nan_first)}
        return {**types, "LARGEST": int(self.largest), **nan}


class Search(Accumulator):
    stage: TopK | Cutoff
    headers: tuple[str, ...] = ("select.h",)

    @property
    def order(self) -> str:
        return Order.of(self.stage).name

    @property
    def type(self) -> str:
        return f"{self.order}_best"

    def offered(self, update: Update) -> str:
        """The vector, and the position of its first lane."""
        assert update.positions
        return f"{self.vector(update.operands[0])}, {c_size(update.positions.access.offset)}"

    def candidates(self, pools: Size) -> str:
        return self.printer.reserve("candidates", Order.of(self.stage).key, pools * self.pool_size)

    @property
    def pool_size(self) -> Size:
        """In keys, as `POOL` in `select.h`."""
        return 2 * (3 * self.stage.k + 5 * self.costs.lanes)

    def pointers(self, results: tuple[Window, ...]) -> str:
        return ", ".join(map(self.printer.pointer, results))


class Best(Search):
    def update(self, update: Update) -> None:
        assert update.positions
        positions = self.printer.numbers(update.positions, torch.int32)
        arguments = f"{self.vector(update.operands[0])}, {positions}"
        count = self.printer.lanes_in_use(update.padding)
        self.code(f"{self.type}_add(&{self.name}, {arguments}, {count});")

    def finish(self, *results: Window) -> None:
        if self.folds:
            self.code(f"{self.type}_fold(&{self.name});")
        self.printer.store(results[0], f"{self.order}_values({self.name}.key, {self.name}.tag)")
        self.printer.store(results[1], f"{self.order}_positions({self.name}.tag)")


class Network(Search):
    def start(self, state: State) -> None:
        self.name, k = self.code.name("state"), self.stage.k
        self.code(f"{self.type} {self.name}[{k}]; {self.order}_clear({self.name}, {k});")

    def update(self, update: Update) -> None:
        self.code(f"{self.order}_insert({self.name}, {self.stage.k}, {self.offered(update)});")

    def finish(self, *results: Window) -> None:
        stride = c_size(results[0].address.stride(self.stage.rank))
        arguments = f"{self.name}, {self.stage.k}, {self.pointers(results)}, {stride}"
        self.code(f"{self.order}_write_ranks({arguments});")


class Leaders(Search):
    @property
    def type(self) -> str:
        return f"{self.order}_leaders"

    def start(self, state: State) -> None:
        self.name = self.code.name("state")
        self.code(f"{self.type} {self.name}; {self.type}_clear(&{self.name}, {self.stage.k});")

    def update(self, update: Update) -> None:
        vector = self.vector(update.operands[0])
        self.code(f"{self.type}_insert(&{self.name}, {self.stage.k}, {vector});")

    def finish(self, *results: Window) -> None:
        stride = c_size(results[0].address.stride(self.stage.rank))
        place = f"{self.pointers(results[:1])}, {stride}"
        self.code(f"{self.type}_write(&{self.name}, {self.stage.k}, {place});")


class PackedNetwork(Search):
    """Collects the rows, for a routine that reads them twice."""

    headers = ("select.h", "lanes.h")

    def start(self, state: State) -> None:
        count = volume(self.stage.over) * self.costs.lanes
        self.name = self.printer.reserve("lanes", NAMES[self.stage.dtype], count)

    def update(self, update: Update) -> None:
        assert update.positions
        self.length = c_size(product(span.length for span in update.positions.spans.values()))
        place = f"{self.name} + ({c_size(update.positions.access.offset)}) * LANES"
        vector = self.vector(update.operands[0])
        self.code(f"store_{NAMES[self.stage.dtype]}({place}, {vector}, LANES);")

    def finish(self, *results: Window) -> None:
        rows = f"{self.name}, {self.length}, {self.stage.k}"
        count = self.printer.lanes_in_use(results[0].mask)
        stride = c_size(results[0].address.stride(self.stage.rank))
        self.code(f"{self.order}_of_lanes({rows}, {count}, {self.pointers(results)}, {stride});")


class PoolSearch(Search):
    is_small = False

    @property
    def type(self) -> str:
        return f"{self.order}_{'pool' if self.folds else 'pools'}"

    def start(self, state: State) -> None:
        pools = 1 if self.folds else self.costs.lanes
        memory = self.candidates(pools * (state.slots.count if state.slots else 1))
        if state.slot != 0:
            memory += f" + ({c_size(state.slot * pools * self.pool_size)})"
        self.declare(f"{self.type}_start({memory}, {c_size(self.stage.k)})")

    def update(self, update: Update) -> None:
        count = self.printer.lanes_in_use((*update.padding, *update.rows))
        self.code(f"{self.type}_add(&{self.name}, {self.offered(update)}, {count});")

    def finish(self, *results: Window) -> None:
        arguments = self.pointers(results)
        if not self.folds:
            stride, count = (
                results[0].address.stride(self.lane),
                self.printer.lanes_in_use(results[0].mask),
            )
            arguments += f", {c_size(stride)}, {count}"
        self.code(f"{self.type}_finish(&{self.name}, {arguments});")


class RowSearch(Search):
    """One call does all, so there is no state."""

    def start(self, state: State) -> None:
        pass

    def update(self, update: Update) -> None:
        windows = [each for each in update.operands if isinstance(each, Window)]
        spans = windows[0].address.spans
        self.length = c_size(product(spans[axis].sequence.valid for axis in self.stage.over))
        self.rows = [*map(self.printer.pointer, windows)]

    def finish(self, *results: Window) -> None:
        arguments = f"{self.rows[0]}, {self.length}, {c_size(self.stage.k)}, {self.candidates(1)}"
        self.code(f"{self.order}_of_row({arguments}, {self.pointers(results)});")


class Sort(RowSearch):
    headers = ("sort.h",)

    def finish(self, *results: Window) -> None:
        memory = self.printer.reserve("words", "word", 2 * (self.stage.k + LARGEST_NETWORK))
        values, positions = map(self.printer.pointer, results)
        is_read = self.stage in self.printer.kernel.results_of(self.stage)
        arguments = f"{self.rows[0]}, {self.length}, {memory}, {values if is_read else 'NULL'}"
        self.code(f"{self.order}_sort({arguments}, {positions});")


class CutoffSearch(RowSearch):
    headers = ("cutoff.h",)

    def finish(self, *results: Window) -> None:
        (row, budget, *weights), (axis,) = self.rows, self.stage.over
        count = 2 * (axis.size + self.costs.lanes)
        memory = self.printer.reserve("left", NAMES[self.stage.dtype], count)
        arguments = ", ".join((row, *weights, self.length, f"*({budget})", memory))
        routine = "at_weight" if weights else "at_rank"
        self.code(f"{self.order}_{routine}({arguments}, {self.pointers(results)});")


SEARCHES: dict[Method, type[Search]] = {
    Method.BEST: Best,
    Method.NETWORK: Network,
    Method.LEADERS: Leaders,
    Method.PACKED: PackedNetwork,
    Method.POOL: PoolSearch,
    Method.ROW: RowSearch,
    Method.SORT: Sort,
    Method.CUTOFF: CutoffSearch,
}


def headers_for(accumulators: Iterable[Accumulator]) -> Iterator[tuple[str, dict[str, object]]]:
    """In the order to include them, each with the macros to define before it."""
    searches = [each for each in accumulators if isinstance(each, Search)]
    needs = list(
        dict.fromkeys((Order.of(x.stage), header) for x in searches for header in x.headers)
    )
    for key in dict.fromkeys(order.key for order, header in needs if header == "select.h"):
        yield "keys.h", {"KEY": key}
    for order in dict.fromkeys(order for order, _ in needs):
        yield "order.h", order.macros
        yield from ((header, {}) for its, header in needs if its == order)
        yield "order_end.h", {}
