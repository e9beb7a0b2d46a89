"""Offsets, sizes, limits and errors, and random graphs in blocks small enough to be streamed."""

import ast
import runpy

import pytest
import torch

from lowering.targets.triton import tiling
from tests.casekit import StableTopk, difference
from tests.harness import check, explain, traced
from tests.test_properties import explore
from tests.triton.regimes import REGIMES, described, hard_rows, top, whole


def test_offsets_past_two_to_the_31():
    memory = torch.empty(3 << 30, dtype=torch.int8)  # only the pages that are written exist
    x = memory.as_strided((3, 50), ((3 << 29) - 50, 1))
    x.copy_(torch.randint(-99, 99, x.shape))
    with traced() as trace:
        got = torch.compile(top(4), backend="accel", options={"target": "triton"})(x)
    with StableTopk():
        assert not difference(got, top(4)(x), exact=True)
    assert all(launch.program.schedule.wide_offsets for launch in trace.ran) and trace.ran


def test_offsets_are_32_bits_otherwise():
    assert "int64" not in explain(torch.amax, torch.zeros(9, 9), target="triton").kernels[0].source


@pytest.mark.parametrize("name", ["long_rows", "search", "argmax", "large_k"])
def test_64_bit_offsets_and_tags(name, monkeypatch):
    monkeypatch.setattr(tiling, "NARROW", 10)
    if name == "large_k":
        schedules = [
            each.program.schedule
            for each in check(top(260), (hard_rows(300),), target="triton").ran
        ]
    else:
        schedules = REGIMES[name].check("cpu")
    assert all(schedule.wide_offsets and schedule.wide_tags for schedule in schedules)


def test_one_plan_serves_nearby_sizes_and_a_longer_row_gets_another():
    calls = [(hard_rows(n)[:rows],) for rows, n in ((5, 100), (3, 77), (4, 128), (5, 900))]
    trace = check(top(6), *calls, target="triton", dynamic=True, exact=True)
    plans = [described(each.program.schedule for each in plan.launches) for plan in trace.plans]
    assert plans == ["resident rounds", "resident merge"]


@pytest.mark.parametrize(
    "name", ["long_rows", "beam_search", pytest.param("long_softmax", marks=pytest.mark.slow)]
)
def test_a_split_plan_serves_other_lengths(name):
    regime = REGIMES[name]
    x, *rest = regime.inputs()
    calls = [(x[..., : x.shape[-1] - cut].contiguous(), *rest) for cut in (0, 44)]
    trace = check(regime.fn, *calls, target="triton", dynamic=True, exact=regime.exact)
    assert [plan.launches[0].program.schedule.kind for plan in trace.plans] == ["split"]


@pytest.mark.parametrize("bad", [-1, 6])
def test_an_index_out_of_range_raises(bad):
    compiled = torch.compile(torch.gather, backend="accel", options={"target": "triton"})
    with traced() as trace, pytest.raises(IndexError, match="index out of range"):
        compiled(torch.zeros(3, 6), 1, torch.tensor([[0], [5], [bad]]))
    assert trace.ran


def test_a_sum_of_int32_wraps():
    check(lambda x: x @ x, (torch.full([33], 1 << 14, dtype=torch.int32),), target="triton")


def test_a_factor_that_is_repeated_along_the_depth():
    a, b = whole(5, 12, dtype=torch.int64), whole(24, 7, dtype=torch.int64)
    check(lambda a, b: a.repeat(1, 2) @ b, (a, b), target="triton")


def test_a_fusion_that_would_idle_the_gpu_is_refused():
    report = explain(lambda x: x.amax(1).sum(), torch.zeros(512, 4000), target="triton")
    assert len(report.kernels) == 2 and "too few programs" in str(report)


def test_a_huge_k_goes_to_eager_with_the_reason():
    report = explain(lambda x: x.topk(9000), torch.zeros(9999), target="triton")
    assert [(each.op, each.reason) for each in report.fallbacks] == [
        ("aten.topk", "k is at most 8192")
    ]


def test_a_standalone_module_needs_no_accel(tmp_path):
    x = hard_rows(100, torch.bfloat16)
    (launch,) = check(lambda x: x.tanh().topk(3).values, (x,), target="triton").ran
    source = launch.runtime.standalone(launch.program)
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not any(word in ast.unparse(n) for n in imports for word in ("accel", "lowering"))
    (tmp_path / "kernel.py").write_text(source)
    namespace = runpy.run_path(str(tmp_path / "kernel.py"))
    assert not difference(namespace["launch"](x), [x.tanh().topk(3).values], exact=True)


@pytest.fixture
def small_blocks(monkeypatch):
    tile = tiling._tile
    monkeypatch.setattr(tiling, "_tile", lambda b, gpu, scale=1, **kw: tile(b, gpu, 1 / 128, **kw))
    for module in ("methods", "reductions"):
        monkeypatch.setattr(f"lowering.targets.triton.{module}.LONGEST_RESIDENT_ROW", 512)
    monkeypatch.setattr("lowering.targets.triton.reductions.LONGEST_REVISITED_ROW", 512)


def test_random_graphs_in_small_blocks(small_blocks):
    explore("triton", 8, 1)


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(2, 6))
def test_many_random_graphs_in_small_blocks(small_blocks, first_seed):
    explore("triton", 100, first_seed)
