"""The groups that a partition starts from, and the order in which it tries to merge them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import count

from accel_backend.planning.translate import Translation
from accel_backend.planning.units import Units, is_total
from lowering.ir import Const, Dot, Reduce, Tensor
from lowering.sizes import Sizes

MOST_COUNTERS = 32  # in one kernel

Edge = tuple[Tensor, Tensor]  # a unit, and one that reads it


class Kind(Enum):
    ORDINARY = auto()
    FROM_PRODUCT = auto()
    INTO_TOTAL = auto()


# A kind's second turn asks again about groups that have grown. A product waits until its readers
# are one group, and a total, which leaves its kernel no rows, waits for all else.
TURNS = (Kind.ORDINARY, Kind.ORDINARY, Kind.FROM_PRODUCT, Kind.INTO_TOTAL, Kind.INTO_TOTAL)


def in_turn(
    edges: Iterable[Edge], sizes: Sizes, is_with_product: Callable[[Tensor], bool]
) -> Iterator[Edge]:
    """Within a turn, the most traffic first. It is lazy, since the last turn follows the merges."""
    by_traffic = sorted(edges, key=lambda edge: -sizes.hint(edge[0].numel))
    after_products = {unit for source, unit in by_traffic if isinstance(source.stage, Dot)}
    by_kind: dict[Kind, list[Edge]] = defaultdict(list)
    for edge in by_traffic:
        by_kind[_kind(*edge, after_products)].append(edge)
    for kind in TURNS:
        yield from by_kind[kind]
    # A long result of a reduction can stream into its reader only once its product has joined.
    for source, unit in by_kind[Kind.ORDINARY]:
        if isinstance(source.stage, Reduce) and is_with_product(source):
            yield source, unit


def _kind(source: Tensor, unit: Tensor, after_products: Collection[Tensor]) -> Kind:
    if isinstance(source.stage, Dot):
        return Kind.FROM_PRODUCT
    return Kind.INTO_TOTAL if is_total(unit) and unit not in after_products else Kind.ORDINARY


def first_groups(
    units: Units, roots: Collection[Tensor], translation: Translation
) -> list[tuple[Tensor, ...]]:
    """Each unit is alone, but for the results of one stage, and for counters."""
    together: dict[object, list[Tensor]] = defaultdict(list)
    counters = count()
    for unit in filter(units.__contains__, units.order):
        key: object = unit.stage or unit
        if not unit.stage and unit in roots and _is_counter(unit, translation):
            epoch = translation.epoch[translation.node_of[unit.origin]]
            key = translation.device_of(unit.origin), epoch, next(counters) // MOST_COUNTERS
        together[key].append(unit)
    return [*map(tuple, together.values())]


def _is_counter(unit: Tensor, translation: Translation) -> bool:
    """An optimiser counts steps for each parameter, which is not worth a launch for each."""
    node_of = translation.node_of
    if unit.shape or not node_of[unit.origin].meta["operation"].copied_to:
        return False
    sources = (read.tensor for read in unit.reads)
    return all(isinstance(x.body, Const) or node_of[x.origin].op == "placeholder" for x in sources)
