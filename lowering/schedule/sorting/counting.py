"""Integers of a short range: count each key in each part, add the counts up, and place each."""

import torch

from lowering.ir import SUM, Axis, Cast, Index, Iota, Kernel, Reduce, Scan, Value, volume
from lowering.schedule.sorting.long_sort import LongSort, apply, counter, lookup
from lowering.schedule.split import store_densely
from lowering.sizes import ceil_div, exact_quotient, least

MOST_KEYS = 256
PART = 128  # elements, each of which looks at all the others


def by_counting(sort: LongSort) -> list[Kernel]:
    part, bins = Axis.of_parts(ceil_div(sort.length, PART)), Axis(sort.topk.bound, "bins")
    is_even = exact_quotient(sort.length, PART) is not None
    limit = None if is_even else least(PART, sort.length - PART * part.symbol)
    own, other = Axis(PART, "element", limit), Axis(PART, "other", limit)

    def bin_of(element: Axis) -> Value:
        key = sort.key_at(Index({part: PART, element: 1}))
        return apply("sub", bins.size - 1, key) if sort.topk.largest else key

    def count(condition: Value) -> Value:
        return Reduce((other,), Cast(condition, torch.int32), SUM)

    counts = store_densely(
        count(apply("eq", bin_of(other), counter(bins))), (*sort.rows, bins, part)
    )

    cell = Axis(volume((bins, part)), "cells")
    counted = sort.load(counts.buffer, Index.of(cell))
    starts = store_densely(apply("sub", Scan((cell,), counted, "add"), counted), (*sort.rows, cell))

    start = sort.load(starts.buffer, lookup(bin_of(own)) * part.size + Index.of(part))
    is_earlier = apply("lt", counter(other), counter(own))
    before = count(apply("and", apply("eq", bin_of(other), bin_of(own)), is_earlier))
    position = Index({part: PART, own: 1})
    results = sort.results(sort.key_at(position), Iota(position), apply("add", start, before))
    return [sort.launch([counts], part), sort.launch([starts]), sort.launch(results, part)]
