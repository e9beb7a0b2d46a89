"""The method for each selection."""

import torch

from lowering.ir import Cast, Cutoff, Kernel, Positions, TopK, ordered, walk, without
from lowering.refusal import Refusal
from lowering.targets.triton.blocks import Blocks
from lowering.targets.triton.schedule import WARP, Method, Selection

LONGEST_RESIDENT_ROW = 8192
SHORT_ROW = 1024  # which one warp holds
MOST_ROUND_WORK = 4096  # k times the length of the row
# Of k. Beyond these, it costs less to find the k-th key first and to sort only the winners.
LONGEST_MERGE, LONGEST_MERGE_OF_SHORT_ROW, LONGEST_MERGE_OF_RESIDENT_ROW = 128, 256, 32
LONGEST_INSERTION = 64


def selections(blocks: Blocks) -> list[TopK]:
    return [stage for stage in blocks.kernel.stages if isinstance(stage, TopK) and stage.rank]


def cutoffs(blocks: Blocks) -> list[Cutoff]:
    return [stage for stage in blocks.kernel.stages if isinstance(stage, Cutoff)]


def slots(topk: TopK, blocks: Blocks) -> int:
    return blocks[topk.rank] if topk.rank else 1


def row_length(topk: Selection, blocks: Blocks) -> int:
    return blocks.padded_volume(topk.over)


def finds_kth_first(topk: TopK, blocks: Blocks) -> bool:
    """Whether it wants a threshold or a radix select, each of which takes one row at a time."""
    length = row_length(topk, blocks)
    if not _is_narrow(topk):
        longest = LONGEST_INSERTION
    elif length <= SHORT_ROW:
        longest = LONGEST_MERGE_OF_SHORT_ROW
    else:
        longest = LONGEST_MERGE if length > LONGEST_RESIDENT_ROW else LONGEST_MERGE_OF_RESIDENT_ROW
    return slots(topk, blocks) > longest


def choose_methods(blocks: Blocks, warps: int, wide_tags: bool) -> dict[Selection, Method]:
    """It may widen a block of ranks, to give each thread of a warp a slot."""
    topks = [stage for stage in blocks.kernel.stages if isinstance(stage, TopK)]
    methods: dict[Selection, Method] = {t: _choose(t, blocks, warps, wide_tags) for t in topks}
    methods |= {cutoff: _for_cutoff(cutoff, blocks, wide_tags) for cutoff in cutoffs(blocks)}
    for later in topks:
        first = _winners_sorted_by(later, blocks.kernel)
        if first and (methods[first], methods[later]) == (Method.THRESHOLD, Method.SORT):
            methods |= {first: Method.WINNERS, later: Method.GIVEN}
    return methods


def _choose(topk: TopK, blocks: Blocks, warps: int, wide_tags: bool) -> Method:
    if not topk.rank:
        return Method.ARGMAX
    width, k = blocks.volume(topk.over), slots(topk, blocks)
    is_resident = all(map(blocks.covers, topk.over))
    may_sort = not blocks.kernel.dots and not wide_tags
    is_alone = may_sort and blocks.volume(without(topk.value.axes, topk.over)) == 1
    if is_resident and is_alone and width == k > 8:
        return Method.SORT
    if is_resident and (k <= 4 or k * width <= MOST_ROUND_WORK):
        return Method.ROUNDS
    # With fewer slots than threads, each step of a merge is repeated by several warps.
    is_merged_in_vain = is_resident and LONGEST_MERGE_OF_RESIDENT_ROW < k <= WARP * warps
    if is_alone and (is_merged_in_vain or finds_kth_first(topk, blocks)):
        # Both keep the first of the pairs that tie, so they must meet them in order.
        if is_resident and topk.over == ordered(topk.over):
            return Method.THRESHOLD
        if len(topk.over) == 1:
            return Method.RADIX
    is_mergeable = _is_narrow(topk) and k <= LONGEST_MERGE_OF_SHORT_ROW
    if may_sort and is_mergeable and width >= max(k, 4 * WARP):
        blocks[topk.rank] = max(k, WARP)
        return Method.MERGE
    return Method.ROUNDS if is_resident else Method.INSERTION


def _for_cutoff(cutoff: Cutoff, blocks: Blocks, wide_tags: bool) -> Method:
    if all(map(blocks.covers, cutoff.over)):
        return Method.BISECTION
    if blocks.volume(cutoff.axes) > 1 or blocks.kernel.dots or wide_tags:
        raise Refusal("a cutoff takes one long row at a time, of fewer than 2**30 values in memory")
    return Method.BUCKETS


def _winners_sorted_by(later: TopK, kernel: Kernel) -> TopK | None:
    """A topk whose one use is that `later` puts its positions in rising order, as in a sieve."""
    match later:
        case TopK((ranks,), Cast(Positions(first), torch.int32), largest=False) if (
            ranks is first.rank
        ):
            is_whole = later.k == first.k and kernel.results_of(later) == [later]
            others = walk(kernel.stores, stop=lambda value: value is later)
            return first if is_whole and first not in others else None
    return None


def _is_narrow(topk: TopK) -> bool:
    """Whether a key and its tag fit in one int64."""
    return topk.dtype.itemsize == 4
