"""A cutoff of few long rows, on the whole GPU instead of one processor for each.

The first kernel sorts each run, and adds up its weights. The second finds, for the last element of
each block of a run, whether the whole row's sum has exceeded the budget by then. That leaves one
block of each run in which the cutoff may lie, and the third kernel searches those.
"""

import math
from dataclasses import replace

import torch

from lowering.ir import (
    SUM,
    Axis,
    Buffer,
    Cutoff,
    Gather,
    Index,
    Kernel,
    Load,
    Positions,
    Reduce,
    Scan,
    TopK,
    Value,
    walk,
)
from lowering.ir.dtypes import HALVES
from lowering.ir.rewrite import Rewriter
from lowering.ir.values import cast
from lowering.passes.broadcast import insert_broadcasts, without_broadcasts
from lowering.refusal import Refusal
from lowering.schedule.candidates import at_positions
from lowering.schedule.sorting import merging
from lowering.schedule.sorting.long_sort import LongSort, apply, counter, lookup, passes_apart
from lowering.schedule.split import store_densely
from lowering.sizes import Sizes, ceil_div, power_of_two

MOST_CANDIDATES = 8192  # which one program holds
LONGEST_BLOCK = 128


def cut_off_in_runs(kernel: Kernel, sizes: Sizes) -> tuple[list[Kernel], Kernel, Kernel, Kernel]:
    """For the kernel's first cutoff: those up to its sorted runs, the two after, and the rest."""
    kernel = without_broadcasts(kernel)
    cutoff = next(stage for stage in kernel.stages if isinstance(stage, Cutoff))
    if cutoff.budget.dtype in HALVES:
        raise Refusal("sums that are rounded to half precision cannot be taken apart")
    (column,) = cutoff.over
    early = _found_without_cutoffs(kernel, column)
    statistics, found = passes_apart(kernel, [*early, *cutoff.operands], cutoff.over, sizes)
    known, operands = dict(zip(early, found)), found[len(early) :]
    order = TopK(cutoff.over, cutoff.value, Axis(column.size), cutoff.largest, cutoff.nan_first)
    sort = LongSort(kernel, order, cutoff.axes, operands[0])
    budget = operands[1]
    runs = _weighed_runs(sort, next(iter(operands[2:]), None))
    count = power_of_two(sizes.hint(ceil_div(column.size, merging.RUN)))
    block = min(LONGEST_BLOCK, MOST_CANDIDATES // count)
    within = _within_budget(sort, runs.outputs, budget, block)
    search = _search(sort, runs.outputs, within.outputs[0], budget, block)
    value, position = (Load(buffer, Index.flat(sort.rows)) for buffer in search.outputs)
    known |= dict.fromkeys(kernel.results_of(cutoff), position) | {cutoff: value}
    rest = replace(kernel, stores=tuple(map(Rewriter(change=known.get), kernel.stores)))
    runs, within, search, rest = map(insert_broadcasts, (runs, within, search, rest))
    return [*statistics, runs], within, search, rest


def _found_without_cutoffs(kernel: Kernel, column: Axis) -> list[Value]:
    """One number of each row, such as its maximum. They share the launches of the first passes."""
    stages = (s for s in kernel.stages if s.over == (column,) and set(s.axes) <= set(kernel.rows))
    early = (s for s in stages if not any(isinstance(x, Cutoff | Scan) for x in walk([s])))
    return [result for stage in early for result in kernel.results_of(stage)]


def _weighed_runs(sort: LongSort, weight: Value | None) -> Kernel:
    """Each run's values in order, their positions, their weights, and running sums of those."""
    number, values, positions = merging.sorted_runs(sort)
    assert values.rank
    exists = apply("lt", positions, sort.length)
    if weight:
        at = {sort.topk.over[0]: lookup(apply("minimum", positions, sort.length - 1))}
        weight = at_positions(weight, at)
    weights = apply("where", exists, weight, 0) if weight else cast(exists, torch.int32)
    columns = values, positions, weights, Scan((values.rank,), weights, "add")
    return sort.launch(
        [store_densely(x, (*sort.rows, number, values.rank)) for x in columns], number
    )


def _within_budget(sort: LongSort, runs: tuple[Buffer, ...], budget: Value, block: int) -> Kernel:
    """For each block, whether the row's sum up to its last element is no more than the budget."""
    values, *_, sums = runs
    count = ceil_div(sort.length, merging.RUN)
    blocks, other = Axis(count * (merging.RUN // block), "blocks"), Axis(count, "others")
    end, start = (
        apply("mul", apply("add", counter(blocks), 1), block),
        apply("mul", counter(other), merging.RUN),
    )
    last = apply("sub", end, 1)
    is_earlier, key = apply("le", start, last), sort.load(values, lookup(last))
    is_own = apply("and", is_earlier, apply("lt", last, apply("add", start, merging.RUN)))
    before = merging.count_before(sort, values, merging.RUN, start, key, is_earlier)
    reached = apply("where", is_own, end, apply("add", start, before))
    total = Reduce((other,), _sum_before(sort, sums, start, reached), SUM)
    is_within = cast(apply("not", apply("gt", total, budget)), torch.int32)
    return sort.launch([store_densely(is_within, (*sort.rows, blocks))], blocks)


def _search(
    sort: LongSort, runs: tuple[Buffer, ...], within: Buffer, budget: Value, block: int
) -> Kernel:
    values, positions, weights, sums = runs
    run, blocks = (
        Axis(ceil_div(sort.length, merging.RUN), "runs"),
        Axis(merging.RUN // block, "blocks"),
    )
    passed = Reduce((blocks,), sort.load(within, Index.flat((run, blocks))), SUM)

    def first_of(number: Value, passed: Value) -> Value:
        skipped = apply("mul", apply("minimum", passed, blocks.size - 1), block)
        return apply("add", apply("mul", number, merging.RUN), skipped)

    def locate(candidate: Value) -> tuple[Index, Value]:
        """Its place in the runs, and whether it ends a block that was found beyond the budget."""
        number, offset = apply("floordiv", candidate, block), apply("mod", candidate, block)
        own = Gather(passed, (run,), lookup(number))
        is_beyond = apply("and", apply("eq", offset, block - 1), apply("lt", own, blocks.size))
        return lookup(apply("add", first_of(number, own), offset)), is_beyond

    start = apply("mul", counter(run), merging.RUN)
    above = Reduce((run,), _sum_before(sort, sums, start, first_of(counter(run), passed)), SUM)
    left = apply("maximum", apply("sub", budget, above), 0)
    candidates = Axis(run.size * block, "candidates")
    place, is_beyond = locate(counter(candidates))
    # Sums round differently here, and must still be beyond the budget wherever they were before.
    decisive = math.inf if left.dtype.is_floating_point else apply("add", left, 1)
    weight = apply("where", is_beyond, decisive, sort.load(weights, place))
    cutoff = Cutoff((candidates,), sort.load(values, place), left, weight, sort.topk.largest)
    chosen = cast(Positions(cutoff), torch.int32)
    found = sort.load(positions, locate(apply("minimum", chosen, candidates.size - 1))[0])
    position = apply("where", apply("lt", chosen, candidates.size), found, sort.length)
    results = cutoff, cast(apply("minimum", position, sort.length), torch.int64)
    return sort.launch([store_densely(each, sort.rows) for each in results])


def _sum_before(sort: LongSort, sums: Buffer, start: Value, end: Value) -> Value:
    """Of the weights of the run at `start`."""
    last = sort.load(sums, lookup(apply("maximum", apply("sub", end, 1), start)))
    return apply("where", apply("gt", end, start), last, 0)
