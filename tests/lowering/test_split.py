"""The split schedule."""

import torch
from expecttest import assert_expected_inline

from lowering.ir.printer import format_kernel
from lowering.schedule.split import can_split, split
from lowering.sizes import Sizes
from tests.lowering.kit import built


def split_in(parts, fn, *shapes):
    kernel = built(fn, *shapes)
    axis = next(axis for axis in kernel.axes if can_split(kernel, axis))
    return split(kernel, axis, parts, Sizes())


def printed(kernels):
    return "\n".join(map(format_kernel, kernels))


def test_the_last_part_takes_what_is_left_over():
    assert_expected_inline(
        printed(split_in(4, torch.amax, (103,))),
        """\
kernel(part=4, c0=3*((part + 1) // 4) + 25) rows[part]
  %0: f32[part, c0] = in0[25*part + c0]
  %1: f32[part] = max(%0) over c0
  out0[part] = %1
kernel(p0=4) rows[]
  %0: f32[p0] = in0[p0]
  %1: f32[] = max(%0) over p0
  out0[0] = %1""",
    )


def test_a_topk_merges_candidates_and_looks_up_their_positions():
    assert_expected_inline(
        printed(split_in(2, lambda x: x.topk(3).indices, (100,))),
        """\
kernel(part=2, c0=50, k0=3) rows[part]
  %0: f32[part, c0] = in0[50*part + c0]
  %1: f32[part, k0] = topk(%0, largest) over c0
  out0[3*part + k0] = %1
  %2: i64[part, k0] = positions(%1)
  %3: i64[part] = iota(50*part)
  %4: i64[part, k0] = broadcast(%3)
  %5: i64[part, k0] = add(%2, %4)
  out1[3*part + k0] = %5
kernel(k0=3, p0=6) rows[]
  %0: f32[p0] = in0[p0]
  %1: f32[k0] = topk(%0, largest) over p0
  %2: i64[k0] = positions(%1)
  %3: i64[k0] = in1[%2]
  out0[k0] = %3""",
    )


def test_a_fold_stores_its_state_and_merges_by_its_own_formula():
    partial, merge = split_in(2, lambda x: x.logsumexp(0), (100,))
    assert_expected_inline(
        printed([partial, merge]),
        """\
kernel(part=2, c0=50) rows[part]
  %0: f32[part, c0] = in0[50*part + c0]
  %1: f32[part] = softmax(%0) over c0
  %2: f32[part] = %1.0
  out0[part] = %2
  %3: f32[part] = %1.1
  out1[part] = %3
kernel(p0=2) rows[]
  %0: f32[p0] = in0[p0]
  %1: f32[] = max(%0) over p0
  %2: f32[] = -3.4028234663852886e+38
  %3: f32[] = maximum(%1, %2)
  %4: f32[] = inf
  %5: bool[] = eq(%3, %4)
  %6: f32[p0] = in1[p0]
  %7: f32[p0] = broadcast(%3)
  %8: f32[p0] = sub(%0, %7)
  %9: f32[p0] = exp(%8)
  %10: f32[p0] = mul(%6, %9)
  %11: f32[] = sum(%10) over p0
  %12: f32[] = log(%11)
  %13: f32[] = add(%12, %3)
  %14: f32[] = where(%5, %3, %13)
  out0[0] = %14""",
    )


def test_no_part_is_shorter_than_k():
    assert len(split_in(4, lambda x: x.topk(60).values, (100,))) == 1


def test_a_topk_is_cut_only_along_its_outermost_axis():
    kernel = built(lambda x: x.T.argmax(), (3, 4))
    assert [axis.size for axis in kernel.axes if can_split(kernel, axis)] == [4]
