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


def test_a_softmaxs_maximum_and_sum_share_a_launch():
    partial, merge = split_in(2, lambda x: x.softmax(0), (100,))
    assert_expected_inline(
        printed([partial, merge]),
        """\
kernel(part=2, c0=50) rows[part]
  %0: f32[part, c0] = in0[50*part + c0]
  %1: f32[part] = max(%0) over c0
  out0[part] = %1
  %2: f32[] = -inf
  %3: f32[part] = broadcast(%2)
  %4: bool[part] = eq(%1, %3)
  %5: f32[] = 0.0
  %6: f32[part] = broadcast(%5)
  %7: f32[part] = where(%4, %6, %1)
  %8: f32[part, c0] = broadcast(%7)
  %9: f32[part, c0] = sub(%0, %8)
  %10: f32[part, c0] = exp(%9)
  %11: f32[part] = sum(%10) over c0
  out1[part] = %11
kernel(c0=100, p0=2, p1=2) rows[]
  %0: f32[c0] = in0[c0]
  %1: f32[p0] = in1[p0]
  %2: f32[] = max(%1) over p0
  %3: f32[c0] = broadcast(%2)
  %4: f32[c0] = sub(%0, %3)
  %5: f32[c0] = exp(%4)
  %6: f32[] = 1.0
  %7: f32[p1] = in2[p1]
  %8: f32[p1] = in1[p1]
  %9: f32[p1] = broadcast(%2)
  %10: f32[p1] = sub(%8, %9)
  %11: f32[p1] = exp(%10)
  %12: f32[p1] = mul(%7, %11)
  %13: f32[] = sum(%12) over p1
  %14: f32[] = div(%6, %13)
  %15: f32[c0] = broadcast(%14)
  %16: f32[c0] = mul(%5, %15)
  out0[c0] = %16""",
    )


def test_no_part_is_shorter_than_k():
    assert len(split_in(4, lambda x: x.topk(60).values, (100,))) == 1


def test_a_topk_is_cut_only_along_its_outermost_axis():
    kernel = built(lambda x: x.T.argmax(), (3, 4))
    assert [axis.size for axis in kernel.axes if can_split(kernel, axis)] == [4]
