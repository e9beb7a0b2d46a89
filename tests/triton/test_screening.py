"""The pass that reads a long softmax once, in the IR interpreter."""

import pytest
import torch

from lowering.schedule import sieve
from lowering.schedule.screening import screen
from tests.harness import check
from tests.interpreted import InterpretedTarget
from tests.triton.regimes import INF, beams, hard_beams, whole


def banned(x):
    odd = torch.arange(x.shape[1]) % 3 == 1
    return x.masked_fill(odd, -INF).log_softmax(1).topk(3)


def negated(x):
    """Its best scores come from the lowest logits."""
    return (1 - x.log_softmax(1)).topk(3)


def in_two_steps(x):
    return x.log_softmax(-1).topk(3).values.flatten(1).topk(4)


def logits(*shape):
    return whole(*shape, bound=40) / 4


@pytest.fixture(autouse=True)
def screening(monkeypatch):
    schedule = InterpretedTarget.schedule

    def screened(target, kernel, sizes):
        kernels = screen(kernel, sizes) or [kernel]
        return [launch for each in kernels for launch in schedule(target, each, sizes)]

    monkeypatch.setattr(InterpretedTarget, "schedule", screened)
    monkeypatch.setattr(sieve, "SHORTEST_ROW", 100)


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (beams, hard_beams),
        (banned, lambda: (logits(5, 1001),)),
        (in_two_steps, lambda: (torch.randn(5, 3, 900),)),
        (lambda x: x.log_softmax(1).topk(25), lambda: (logits(5, 1001),)),  # narrower groups
        (negated, lambda: (logits(5, 1024),)),
        (lambda x: x.softmax(1).topk(3), lambda: (logits(5, 700).bfloat16(),)),
    ],
)
def test_gives_the_whole_rows_result(fn, inputs):
    trace = check(fn, inputs(), target="ir")
    assert [launch.program.schedule.kind for launch in trace.ran] == ["split", "resident"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.log_softmax(-1) + x).topk(3),  # a score that uses its logit twice
        lambda x: x.log_softmax(-1).topk(3, largest=False),
        lambda x: x.log_softmax(-1).topk(300),  # the groups to read again would be most of a row
        lambda x: x.view(5, 100, 10).log_softmax(-1).flatten(1).topk(3),  # shorter than a group
    ],
)
def test_leaves_other_kernels_whole(fn):
    trace = check(fn, (torch.randn(5, 1000),), target="ir")
    assert all(launch.program.schedule.kind != "split" for launch in trace.ran)
