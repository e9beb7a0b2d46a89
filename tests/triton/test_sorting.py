"""The passes that sort a long row in several launches, with short runs in the IR interpreter."""

import pytest
import torch

from lowering.ir import Cutoff, TopK
from lowering.schedule.sorting import counting, cutoffs, long_sort, merging, sort_long_rows
from tests.harness import check, explain
from tests.interpreted import InterpretedTarget
from tests.test_samplers import ascending, both_per_row, kth_of_each_row, logits, settings
from tests.triton.regimes import hard_rows, ordered, whole


@pytest.fixture
def in_runs(monkeypatch):
    schedule = InterpretedTarget.schedule

    def sorted_in_runs(target, kernel, sizes):
        ranks = [stage.rank for stage in kernel.stages if isinstance(stage, TopK) and stage.rank]
        lists = sort_long_rows(kernel, ranks[0], sizes) if ranks else [[kernel]]
        if any(isinstance(stage, Cutoff) for stage in kernel.stages):
            first, weighing, search, rest = cutoffs.cut_off_in_runs(kernel, sizes)
            launches = [
                x for each in (*first, weighing, search) for x in schedule(target, each, sizes)
            ]
            return launches + sorted_in_runs(target, rest, sizes)
        return [x for kernels in lists for each in kernels for x in schedule(target, each, sizes)]

    monkeypatch.setattr(InterpretedTarget, "schedule", sorted_in_runs)
    for module, name in ((merging, "RUN"), (counting, "PART"), (long_sort, "PART")):
        monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr(merging, "FEW_SEARCHES", 0)


def of_softmax(x):
    return x.softmax(1).sort(descending=True, stable=True)


def of_two_dimensions(x):
    return x.mT.flatten(1).sort(stable=True)


def of_few_keys(descending):
    return lambda x: (x % 5).byte().sort(descending=descending, stable=True)


@pytest.mark.parametrize(
    ("fn", "inputs", "launches"),
    [
        (ordered(descending=True), lambda: hard_rows(203), 3),
        (ordered(descending=False), lambda: hard_rows(203), 3),
        (ordered(descending=False), lambda: hard_rows(144, torch.int64), 3),
        (lambda x: x.sort(0).values, lambda: hard_rows(531, torch.bfloat16).T, 4),
        (of_softmax, lambda: whole(3, 150), 4),
        (of_two_dimensions, lambda: whole(2, 13, 12), 3),
        (of_few_keys(descending=False), lambda: whole(2, 203, bound=9, dtype=torch.int64), 3),
        (of_few_keys(descending=True), lambda: whole(600, bound=9, dtype=torch.int64), 3),
    ],
)
def test_gives_the_stable_order(in_runs, fn, inputs, launches):
    trace = check(fn, (inputs(),), target="ir", exact=fn is not of_softmax)
    assert len(trace.ran) == launches


def test_a_row_that_outgrows_its_merges_gets_a_new_plan(in_runs):
    calls = [(hard_rows(length),) for length in (150, 250, 300)]
    trace = check(ordered(descending=True), *calls, target="ir", exact=True, dynamic=True)
    assert len(trace.plans) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fn", [ascending, both_per_row, kth_of_each_row])
def test_cutoffs_in_runs(in_runs, fn, monkeypatch):
    monkeypatch.setattr(merging, "RUN", 64)
    monkeypatch.setattr(cutoffs, "LONGEST_BLOCK", 8)
    trace = check(fn, (logits(), *settings()), target="ir", exact=True)
    assert any("candidates" in launch.source for launch in trace.ran)


def test_only_few_keys_are_sorted_at_any_length():
    x = torch.zeros(1 << 21, dtype=torch.int64)
    (fallback,) = explain(torch.sort, x, target="triton").fallbacks
    assert "is faster in eager" in fallback.reason
    assert not explain(of_few_keys(descending=False), x, target="triton").fallbacks
