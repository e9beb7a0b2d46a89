"""The loop IR: what its builder makes, what its verifier finds, and what targets take from it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from accel_backend.options import Options
from accel_backend.runtime import Runtimes
from accel_backend.runtime.cpu import processor
from lowering.ir.interpreter import interpret
from lowering.loops import Fetch, Loop, Spread, build_loops, builder
from lowering.loops.interpreter import interpret_loops
from lowering.loops.printer import format_loops
from lowering.loops.verifier import InvalidLoops, verify_loops
from lowering.passes import broadcast
from lowering.passes.folds import lower_folds
from lowering.passes.tidy_axes import name_axes
from lowering.pipeline import build_kernel
from lowering.schedule import Indexing, Placement, indexing
from lowering.sizes import Sizes
from lowering.targets.cpu import CpuTarget
from tests.interpreted import tiled
from tests.lowering.kit import built, inlined, results

SMALL_CPU = replace(processor.host_machine(processor.AVX2), threads=2, cache_bytes=1 << 14)


def target_named(name):
    if name == "cpu":
        return CpuTarget(SMALL_CPU)
    return Runtimes(Options(name))[torch.device("cpu")].target


def search(queries, corpus, bias):
    return (queries @ corpus.T + bias[:, None]).topk(2).indices


def example_inputs(kernel):
    def example(buffer):
        made = torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype)
        return made.copy_(torch.randint(3, buffer.shape))

    return list(map(example, kernel.inputs))


def assert_runs_like_its_kernel(schedule):
    inputs = example_inputs(schedule.kernel)
    got = interpret_loops(build_loops(schedule), inputs)
    torch.testing.assert_close(got, interpret(schedule.kernel, inputs))


def test_a_product_feeds_a_topk_tile_by_tile():
    loops = build_loops(tiled(built(search, (6, 8), (9, 8), (6,))))
    assert_expected_inline(
        format_loops(loops),
        """\
program r0_grid in 0:6:4:
  # the largest 2 over c0
  start topk0
  r0 = r0_grid:4:1 valid min(4, 6 - r0_grid)
  %0: f32[r0=4] = in2[r0] where r0
  %1: f32[r0=4, c0=5] = spread(%0) along c0
  for c0_tile in 0:9:5:
    # a product over d0
    start dot1
    c0 = c0_tile:5:1 valid min(5, 9 - c0_tile)
    for d0_tile in 0:8:5:
      d0 = d0_tile:5:1 valid min(5, 8 - d0_tile)
      %2: f32[r0=4, d0=5] = in0[8*r0 + d0] where r0, d0 else 0
      %3: f32[c0=5, d0=5] = in1[8*c0 + d0] where c0, d0 else 0
      dot1 += %2 x %3, by [r0=1, c0=1]
    %4: f32[r0=4, c0=5] = finish dot1
    %5: f32[r0=4, c0=5] = add(%4, %1)
    update topk0 with %5 at c0 where c0
  %6: i64[r0=4, k0=2] = finish topk0
  # write out0
  k0 = 0:2:1
  out0[2*r0 + k0] where r0 = %6""",
    )


def test_an_online_fold_carries_its_state():
    kernel = lower_folds(built(lambda x: x.logsumexp(0), (9,)), is_online=lambda _: True)
    assert_expected_inline(
        format_loops(build_loops(tiled(kernel))),
        """\
# an online fold over c0
start carry0
%0: f32[] = -3.4028234663852886e+38
for c0_tile in 0:9:5:
  # max over c0
  start reduce1
  c0 = c0_tile:5:1 valid min(5, 9 - c0_tile)
  %1: f32[c0=5] = in0[c0] where c0
  %2: f32[c0=5] = piece(%1)
  update reduce1 with %2 where c0
  %3: f32[] = finish reduce1
  # sum over c0
  start reduce2
  %4: f32[] = maximum(%3, %0)
  %5: f32[c0=5] = spread(%4) along c0
  %6: f32[c0=5] = sub(%2, %5)
  %7: f32[c0=5] = exp(%6)
  update reduce2 with %7 where c0
  %8: f32[] = finish reduce2
  %9: f32[] = carry0.0
  %10: f32[] = carry0.1
  %11: f32[] = maximum(%9, %3)
  %12: f32[] = maximum(%11, %0)
  %13: f32[] = sub(%9, %12)
  %14: f32[] = exp(%13)
  %15: f32[] = mul(%10, %14)
  %16: f32[] = sub(%3, %12)
  %17: f32[] = exp(%16)
  %18: f32[] = mul(%8, %17)
  %19: f32[] = add(%15, %18)
  update carry0 with %11, %19
%20: f32[], %21: f32[] = finish carry0
# write out0
%22: f32[] = maximum(%20, %0)
%23: f32[] = inf
%24: bool[] = eq(%22, %23)
%25: f32[] = log(%21)
%26: f32[] = add(%25, %22)
%27: f32[] = where(%24, %22, %26)
out0[0] = %27""",
    )


@pytest.mark.parametrize(
    ("fn", "shapes", "is_tiled"),
    [
        (lambda q, k, v: (q @ k.T).softmax(1) @ v, [(5, 4), (9, 4), (9, 3)], [True, False]),
        (lambda q, k: (q @ k.T).relu().sum(1).topk(3), [(4, 3, 8), (9, 8)], [True, True]),
        (lambda q, k: (q @ k.T).relu().sum(1).topk(3), [(4, 3, 8), (9, 8)], [False, True]),
    ],
    ids=["attention", "indexer", "resident scores"],
)
def test_any_stage_can_be_resident_or_made_tile_by_tile(fn, shapes, is_tiled):
    """The flags are for the first and the last of the products and sums."""
    kernel = broadcast.insert_broadcasts(lower_folds(name_axes(inlined(fn, *shapes), Sizes())))
    ends = kernel.dots[0], kernel.dots[-1] if len(kernel.dots) > 1 else kernel.stages[1]
    placement = Placement(kernel, [stage for stage, flag in zip(ends, is_tiled) if flag])
    assert_runs_like_its_kernel(tiled(kernel, placement=placement))


@pytest.mark.parametrize("target", ["cpu", "triton"])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (search, [(20, 16), (300, 16), (20,)]),
        (lambda x, y: x.T + y, [(17, 19), (19, 17)]),
        (lambda x: x.softmax(1).amax(0), [(2, 4200)]),
        (lambda x: x.topk(3, 0).values.sum(0), [(21, 18)]),
        (F.linear, [(9, 700), (21, 700)]),
    ],
)
def test_a_targets_own_arrangement_runs_in_the_interpreter(target, fn, shapes):
    for schedule in target_named(target).schedule(built(fn, *shapes), Sizes())[:1]:
        assert_runs_like_its_kernel(schedule)


def test_a_grouped_product_runs_in_the_interpreter():
    grouped = results(lambda x, w, e: x[:, None] @ w[e], (9, 4), (3, 4, 5), torch.zeros(9).long())
    kernel = build_kernel(grouped, lambda _: False, Sizes(), may_group=True)
    (schedule,) = target_named("cpu").schedule(kernel, Sizes())
    assert " in runs(" in format_loops(build_loops(schedule))
    assert_runs_like_its_kernel(schedule)


def rebuilt(body, change):
    inner = (replace(x, body=rebuilt(x.body, change)) if isinstance(x, Loop) else x for x in body)
    return tuple(each for statement in inner for each in change(statement))


@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("not set here", lambda x: [] if isinstance(x, Spread) else [x]),
        ("outside a loop", lambda x: x.body if isinstance(x, Loop) else [x]),
        (
            "may not exist",
            lambda x: [
                replace(x, window=replace(x.window, mask=())) if isinstance(x, Fetch) else x
            ],
        ),
    ],
)
def test_the_verifier_finds_faults(fault, change):
    loops = build_loops(tiled(built(search, (6, 8), (9, 8), (6,))))
    with pytest.raises(InvalidLoops, match=fault):
        verify_loops(replace(loops, body=rebuilt(loops.body, change)))


def source(name):
    target = target_named(name)
    kernel = built(lambda x, scale: (x * scale[:, None]).amax(1), (300, 70), (300,))
    return "\n".join(target.emit(each, "kernel") for each in target.schedule(kernel, Sizes()))


@pytest.mark.parametrize("target", ["cpu", "triton", "nki"])
class TestWhatEveryTargetTakesFromThePasses:
    def test_broadcasts(self, target, monkeypatch):
        before = source(target)
        monkeypatch.setattr(broadcast, "ordered", lambda axes: ())  # so nothing is ever missing
        with pytest.raises(InvalidLoops, match="not spread"):
            source(target)
        monkeypatch.setattr(builder, "verify_loops", lambda loops: None)
        if target == "nki":  # whose operand then has no stride along the axis
            with pytest.raises(KeyError):
                source(target)
        else:
            assert source(target) != before

    def test_addresses(self, target, monkeypatch):
        before, access = source(target), Indexing.access
        monkeypatch.setattr(Indexing, "access", lambda self, index: access(self, index * 3))
        assert source(target) != before

    def test_masks(self, target, monkeypatch):
        before, level = source(target), indexing._level
        monkeypatch.setattr(indexing, "_level", lambda *x: replace(level(*x), valid=x[0].size))
        assert source(target) != before
