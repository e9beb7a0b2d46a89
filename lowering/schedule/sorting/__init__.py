"""Stable sorts of rows that are too long for one program: for GPUs."""

from lowering.ir import Axis, Kernel
from lowering.passes.broadcast import insert_broadcasts
from lowering.schedule.sorting.counting import MOST_KEYS, by_counting
from lowering.schedule.sorting.long_sort import LongSort
from lowering.schedule.sorting.merging import by_merging, is_small
from lowering.sizes import Sizes


def sort_long_rows(kernel: Kernel, rank: Axis, sizes: Sizes) -> tuple[list[Kernel], list[Kernel]]:
    """For the sort with this `rank`: ordinary kernels, and after them any that merge runs."""
    statistics, sort = LongSort.of(kernel, rank, sizes)
    if sort.topk.bound and sort.topk.bound <= MOST_KEYS and not is_small(sort, sizes):
        first, merges = by_counting(sort), []
    else:
        runs, *merges = by_merging(sort, sizes)
        first = [runs]
    return [*statistics, *map(insert_broadcasts, first)], [*map(insert_broadcasts, merges)]
