"""The pass that selects among the best groups of a row, in the IR interpreter."""

import pytest
import torch

from lowering.schedule import sieve
from tests.harness import check, explain
from tests.interpreted import InterpretedTarget
from tests.triton.regimes import INF, NAN, hard_rows, search, searched, top, whole


@pytest.fixture
def sieving(monkeypatch):
    schedule = InterpretedTarget.schedule

    def sieved(target, kernel, sizes):
        kernels = sieve.sieve(kernel, sizes) or [kernel]
        return [launch for each in kernels for launch in schedule(target, each, sizes)]

    monkeypatch.setattr(InterpretedTarget, "schedule", sieved)
    for name in ("SHORTEST_ROW", "SHORTEST_ROW_OF_PRODUCT", "LEAST_WORK"):
        monkeypatch.setattr(sieve, name, 100)


def harder_rows(length):
    """Also rows in which all ties with the padding, or only the last group has numbers."""
    rows = torch.tensor([NAN, NAN, -INF, INF])[:, None].repeat(1, length)
    rows[1, -2:] = INF
    return torch.cat([hard_rows(length), rows])


def penalised(x):
    return (x - torch.arange(x.shape[1]) % 7).topk(4)


def with_bias(x, bias):
    values, positions = (x + bias).flatten(1).topk(5)
    return values.softmax(1), positions


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (top(5), lambda: (harder_rows(512),)),
        (top(5), lambda: (harder_rows(515),)),
        (top(5, largest=False), lambda: (harder_rows(515),)),
        (top(2, largest=False), lambda: (hard_rows(301, torch.int32),)),
        (top(5, dim=0), lambda: (hard_rows(515, torch.bfloat16).T.contiguous(),)),
        (penalised, lambda: (whole(5, 403),)),
        (with_bias, lambda: (whole(5, 3, 203), whole(5, 3, 1).clamp(min=0).log())),
        (search, searched(701, 12)),
    ],
)
def test_gives_the_whole_rows_result(sieving, fn, inputs):
    trace = check(fn, inputs(), target="ir", exact=fn is not with_bias)
    assert len(trace.ran) == 2


def test_rows_of_any_length_share_a_plan(sieving):
    calls = [(harder_rows(length),) for length in (515, 512, 700)]
    trace = check(top(5), *calls, target="ir", exact=True, dynamic=True)
    assert (len(trace.plans), len(trace.ran)) == (1, 6)


def test_leaves_a_kernel_that_needs_its_row_again(sieving):
    trace = check(lambda x: x >= x.topk(5).values[:, -1:], (whole(5, 515),), target="ir")
    assert len(trace.ran) == 1


@pytest.mark.parametrize(
    ("length", "depth", "k", "is_fused"),
    [
        (100_000, 64, 100, True),
        (20_000, 256, 100, False),  # its candidates would be much to read again
        (20_000, 384, 32, False),  # and without a sieve, most scores of a part would be inserted
        (4096, 64, 32, True),  # written, the scores would not be sieved
    ],
)
def test_scores_are_written_only_where_that_is_cheaper(length, depth, k, is_fused):
    queries, corpus = (torch.zeros(rows, depth, dtype=torch.bfloat16) for rows in (128, length))
    report = explain(lambda a, b: (a @ b.T).topk(k), queries, corpus, target="triton")
    assert any({"aten.mm", "aten.topk"} <= set(each.ops) for each in report.kernels) == is_fused


def test_groups_narrow_for_a_large_k(sieving, monkeypatch):
    monkeypatch.setattr(sieve, "MOST_CANDIDATES", 32)
    assert len(check(top(7), (harder_rows(515),), target="ir", exact=True).ran) == 2
