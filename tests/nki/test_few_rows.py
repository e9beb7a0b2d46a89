"""Kernels with few rows, which are split so that both cores have work."""

import pytest
import torch

from lowering.targets.nki import planning
from lowering.targets.nki.text import nki_type
from tests.nki.kernels import awkward, check, conditions, explain, whole


def scaled_topk(x, scale, banned):
    return (x * scale[:, None]).masked_fill(banned, -torch.inf).topk(5)


def beams(x):
    return (x + 1).flatten(1).topk(4)


def latest_tokens(scores, values):
    behind = 384 - torch.arange(385)
    return scores.masked_fill(behind > 96, -torch.inf).softmax(-1) @ values


PROGRAMS = {
    "even parts": (lambda x: x.topk(5), lambda: [awkward(40, 120)]),
    "uneven parts": (scaled_topk, lambda: [awkward(40, 127), whole(40), whole(127) > 2]),
    "positions": (lambda x: x.min(-1), lambda: [awkward(5, 3, 127)]),
    "an inner axis": (lambda x: beams(x[..., :99]), lambda: [awkward(9, 3, 100)]),
    "a store along the row": (lambda x: x.softmax(-1), lambda: [awkward(40, 301)]),
    "no stage": (lambda x, y: x * y + 1, lambda: [awkward(32, 1600), whole(32, 1)]),
    "overlapping parts": (lambda x, y: x * y + 1, lambda: [awkward(32, 1601), whole(32, 1)]),
    "a window": (latest_tokens, lambda: [whole(6, 1, 385), whole(6, 385, 18)]),
    "a running maximum": (lambda x: x.cummax(1).values, lambda: [whole(40, 131).abs().cumsum(1)]),
    "a scan": (lambda x: x.abs().cumsum(-1), lambda: [whole(40, 120)]),
}


@pytest.mark.parametrize(("fn", "inputs"), PROGRAMS.values(), ids=PROGRAMS)
def test_rows_and_parts_share_the_partitions(fn, inputs, monkeypatch):
    def fewest_outside_lanes(steps):
        partitions = [step.schedule.layout.partition for step in steps]
        return 1 if any(axis and axis.name.startswith("lane") for axis in partitions) else 2

    monkeypatch.setattr(planning, "_seconds", fewest_outside_lanes)
    with conditions(cores=2):
        (kernel,) = check(fn, *inputs()).kernels
    assert "axis lane" in kernel.source


@pytest.mark.parametrize("rows", [1, 24, 128])
def test_the_second_core_does_not_repeat_the_first(rows):
    x = torch.zeros(rows, 2**22 // rows)
    launches = [kernel.inspect("trn2") for kernel in explain(lambda x: x.topk(8), x).kernels]
    assert sum(launch.hbm_bytes for launch in launches) < 1.1 * x.nbytes


def test_the_cores_share_a_whole_tile_of_lanes_and_a_ragged_one():
    x = whole(3, 40_000)
    with conditions(cores=2, width=24, most_unrolled=20):
        (kernel,) = check(lambda x: x.amax(1), x, exact=True).kernels
        assert "axis lane: 255" in kernel.source and "fori_loop" in kernel.source
        assert kernel.inspect("trn2").hbm_bytes < 1.3 * x.nbytes


def test_the_steps_of_a_launch_agree_on_a_quotient(monkeypatch):
    """The k-th largest is found in one step, and compared with in another."""

    def count_kept(x):
        x = x / 0.7
        return (x >= x.topk(3).values[:, -1:]).sum(1), x > 1.5

    monkeypatch.setattr(planning, "_seconds", lambda steps: 1 / len(steps))
    with conditions(cores=2):
        (kernel,) = check(count_kept, torch.randn(40, 64), exact=True).kernels
    assert "step2(" in kernel.source and "core_barrier" in kernel.source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_few_scores_of_a_product_are_spread_out_through_memory(dtype, monkeypatch):
    monkeypatch.setattr(planning, "_seconds", lambda steps: 1 / len(steps))
    operands = whole(3, 40, dtype=dtype), whole(300, 40, dtype=dtype), whole(300) > 0
    with conditions(cores=2):
        report = check(lambda q, c, m: (q @ c.T).masked_fill(m, -99).max(1), *operands, exact=True)
    assert f"between0 = nl.ndarray((3, 300), {nki_type(dtype)}" in report.kernels[0].source


def test_a_scan_of_few_rows_is_scattered_from_all_the_partitions():
    def fn(x):
        ordered, order = x.sort(stable=True)
        return torch.empty_like(x).scatter(1, order, ordered.abs().cumsum(1))

    with conditions(cores=2):
        (kernel,) = check(fn, whole(2, 3000), exact=True).kernels
    assert "axis r0: 2, across" not in kernel.source.rpartition("\ndef step")[2]


def test_the_short_side_of_a_product_is_split_whole(monkeypatch):
    def maxsim(query, docs, mask):
        scores = torch.einsum("qd,ntd->nqt", query, docs)
        return scores.masked_fill(~mask[:, None], -torch.inf).amax(-1).sum(-1)

    monkeypatch.setattr(planning, "_seconds", lambda steps: 1 / len(steps))
    with conditions(cores=2):
        kernels = check(maxsim, whole(32, 8), whole(130, 5, 8), whole(130, 5) > -3).kernels
    assert "axis part: 32" in kernels[0].source
