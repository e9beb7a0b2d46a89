"""What each pattern makes of its spelling."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.lowering.kit import inlined, named


def test_a_prefix_of_a_sort_is_a_topk():
    assert_expected_inline(
        named(inlined(lambda x: -x.sort().values[:, :3], (2, 500))),
        """\
kernel(r0=2, c0=500, k0=3) rows[r0]
  %0: f32[r0, c0] = in0[500*r0 + c0]
  %1: f32[r0, k0] = topk(%0, smallest, nan last) over c0
  %2: f32[r0, k0] = neg(%1)
  out0[3*r0 + k0] = %2""",
    )


def test_a_suffix_of_a_stable_sort_prefers_late_ties():
    assert_expected_inline(
        named(inlined(lambda x: -x.argsort()[-2:], (500,))),
        """\
kernel(k0=2, c0=500, c1=2) rows[]
  %0: f32[c0] = in0[-1*c0 + 499]
  %1: f32[k0] = topk(%0, largest) over c0
  %2: i64[k0] = positions(%1)
  %3: i64[c1] = gather(%2, -1*c1 + 1) over k0
  %4: i64[c1] = neg(%3)
  %5: i64[] = 499
  %6: i64[c1] = add(%4, %5)
  %7: i64[c1] = neg(%6)
  out0[c1] = %7""",
    )


def test_a_maximum_without_positions_is_a_reduction():
    assert_expected_inline(
        named(inlined(lambda x: x.max(1).values, (2, 5))),
        """\
kernel(r0=2, c0=5) rows[r0]
  %0: f32[r0, c0] = in0[5*r0 + c0]
  %1: f32[r0] = max(%0) over c0
  out0[r0] = %1""",
    )


def test_pooling_is_a_maximum_over_windows():
    assert_expected_inline(
        named(inlined(lambda x: F.max_pool2d(x, 2), (1, 1, 4, 6))),
        """\
kernel(r0=2, r1=3, c0=2, c1=2) rows[r0, r1]
  %0: f32[r0, r1, c0, c1] = in0[12*r0 + 2*r1 + 6*c0 + c1]
  %1: f32[r0, r1] = max(%0) over c0, c1
  out0[3*r0 + r1] = %1""",
    )


def test_vectors_are_scaled_by_their_norms_as_a_product_reads_them():
    kernel = inlined(lambda q, c: q @ (c / c.norm(dim=1, keepdim=True)).T, (3, 8), (5, 8))
    assert_expected_inline(
        named(kernel),
        """\
kernel(r0=5, c0=3, d0=8, c1=8) rows[r0]
  %0: f32[c0, d0] = in0[8*c0 + d0]
  %1: f32[r0, d0] = in1[8*r0 + d0]
  %2: f32[] = 1.0
  %3: f32[r0, c1] = in1[8*r0 + c1]
  %4: f32[r0, c1] = mul(%3, %3)
  %5: f32[r0] = sum(%4) over c1
  %6: f32[r0] = sqrt(%5)
  %7: f32[r0] = div(%2, %6)
  %8: f32[r0, d0] = mul(%1, %7)
  %9: f32[r0, c0] = dot(%0, %8) over d0
  out0[r0 + 5*c0] = %9""",
    )


def test_a_scattered_topk_times_a_matrix_sums_k_rows():
    def decode(x, w):
        return torch.zeros_like(x).scatter(1, *x.topk(2)[::-1]) @ w

    assert_expected_inline(
        named(inlined(decode, (3, 256), (256, 5))),
        """\
kernel(r0=3, k0=2, c0=256, c1=5) rows[r0]
  %0: f32[r0, c0] = in0[256*r0 + c0]
  %1: f32[r0, k0] = topk(%0, largest) over c0
  %2: i64[r0, k0] = positions(%1)
  %3: f32[r0, k0, c1] = in1[c1 + 5*%2]
  %4: f32[r0, k0, c1] = mul(%1, %3)
  %5: f32[r0, c1] = sum(%4) over k0
  out0[5*r0 + c1] = %5""",
    )
