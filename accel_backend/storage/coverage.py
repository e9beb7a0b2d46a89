"""Plans ahead, so that a saved function has kernels for sizes that it has not seen."""

import itertools
import logging
import math
import random
from collections.abc import Iterator, Sequence

from accel_backend.frontend.supply import Supply
from accel_backend.planning.fx import TracedRange
from accel_backend.planning.plan import Domain
from accel_backend.runtime import Runtimes

log = logging.getLogger(__name__)

MOST_PLANS = 16
MOST_OPERATIONS = 20_000  # over all the plans of one graph
LARGEST = 1 << 20
MOST_ELEMENTS = 1 << 32  # in the sizes of one trial together
MOST_TRIALS = 4096

Sizes = tuple[int, ...]


def plan_ahead(supply: Supply, traced: Sequence[TracedRange]) -> None:
    """Nearest first: sizes that no plan admits, and then those that none suits."""
    example = tuple(size.example for size in traced)
    if not any(each.plan.domain.suits(example) for each in supply.built):
        supply.prepare(example)
    if any(each.target.static_shapes for each in Runtimes(supply.options).of(supply.graph.devices)):
        return
    room = min(MOST_PLANS, max(2, MOST_OPERATIONS // len(supply.graph.operations)))
    room -= len(supply.built)
    trials = sorted(dict.fromkeys(_trials(example, traced)), key=Domain(example).distance)
    for holds in (Domain.admits, Domain.suits):
        for sizes in trials:
            if room <= 0:
                return
            if not any(holds(each.plan.domain, sizes) for each in supply.built):
                room -= 1
                try:
                    supply.prepare(sizes)
                except Exception as error:  # Dynamo's guards may rule these sizes out anyway
                    log.info("no plan is saved for the sizes %s: %s", sizes, error)


def _trials(example: Sizes, traced: Sequence[TracedRange]) -> Iterator[Sizes]:
    ladders = [_ladder(size) for size in traced]
    for place, ladder in enumerate(ladders):
        yield from ((*example[:place], size, *example[place + 1 :]) for size in ladder)
    if math.prod(map(len, ladders)) <= MOST_TRIALS:
        together: Iterator[Sizes] = itertools.product(*ladders)
    else:
        pick = random.Random(0).choice
        together = (tuple(map(pick, ladders)) for _ in range(MOST_TRIALS))
    yield from (sizes for sizes in together if math.prod(sizes) <= MOST_ELEMENTS)


def _ladder(size: TracedRange) -> list[int]:
    """Powers of two and the sizes halfway between them, within what Dynamo's guards allow."""
    steps = {n for power in range(1, LARGEST.bit_length()) for n in (1 << power, 3 << power - 1)}
    steps |= {int(end) for end in (size.least, size.most) if abs(end) <= LARGEST}
    return sorted({size.example, *(n for n in steps if size.least <= n <= size.most)})
