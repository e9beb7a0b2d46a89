"""Inlining, and the unification of axes that drives it."""

import pytest
import torch
from expecttest import assert_expected_inline

from lowering.ir import Axis, Index
from lowering.passes.unify import AxisClasses
from lowering.refusal import Refusal
from lowering.sizes import Sizes
from tests.lowering.kit import inlined, named


def test_views_become_index_maps():
    kernel = inlined(lambda x: -x.permute(2, 0, 1)[1:, 1, ::2], (2, 6, 4))
    assert_expected_inline(
        named(kernel),
        """\
kernel(r0=3, r1=3) rows[r0, r1]
  %0: f32[r0, r1] = in0[8*r0 + r1 + 25]
  %1: f32[r0, r1] = neg(%0)
  out0[3*r0 + r1] = %1""",
    )


def test_equal_sizes_do_not_make_one_axis():
    assert_expected_inline(
        named(inlined(lambda x: x + x.T, (4, 4))),
        """\
kernel(r0=4, r1=4) rows[r0, r1]
  %0: f32[r0, r1] = in0[4*r0 + r1]
  %1: f32[r0, r1] = in0[r0 + 4*r1]
  %2: f32[r0, r1] = add(%0, %1)
  out0[4*r0 + r1] = %2""",
    )


def test_a_reshape_splits_an_axis():
    kernel = inlined(lambda x, y: (x + y).flatten().topk(2).values, (3, 1), (4,))
    assert_expected_inline(
        named(kernel),
        """\
kernel(c0=4, c1=3, k0=2) rows[]
  %0: f32[c1] = in0[c1]
  %1: f32[c0] = in1[c0]
  %2: f32[c0, c1] = add(%0, %1)
  %3: f32[k0] = topk(%2, largest) over c1, c0
  out0[k0] = %3""",
    )


def test_a_reshape_that_splits_no_axis_divides():
    assert_expected_inline(
        named(inlined(lambda x: -x.T.reshape(3, 2)[1:], (3, 2))),
        """\
kernel(r0=2, r1=2) rows[r0, r1]
  %0: i64[r0, r1] = iota(2*r0 + r1 + 2)
  %1: i64[] = 3
  %2: i64[r0, r1] = mod(%0, %1)
  %3: i64[r0, r1] = floordiv(%0, %1)
  %4: f32[r0, r1] = in0[2*%2 + %3]
  %5: f32[r0, r1] = neg(%4)
  out0[2*r0 + r1] = %5""",
    )


def test_a_stage_that_is_broadcast_back_is_computed_once():
    assert_expected_inline(
        named(inlined(lambda x: x - x.amax(1, True), (3, 5))),
        """\
kernel(r0=3, c0=5) rows[r0]
  %0: f32[r0, c0] = in0[5*r0 + c0]
  %1: f32[r0] = max(%0) over c0
  %2: f32[r0, c0] = sub(%0, %1)
  out0[5*r0 + c0] = %2""",
    )


def test_one_rank_of_a_topk_is_a_gather():
    assert_expected_inline(
        named(inlined(lambda x: -x.topk(4).values[:, -1], (3, 9))),
        """\
kernel(r0=3, k0=4, c0=9) rows[r0]
  %0: f32[r0, c0] = in0[9*r0 + c0]
  %1: f32[r0, k0] = topk(%0, largest) over c0
  %2: f32[r0] = gather(%1, 3) over k0
  %3: f32[r0] = neg(%2)
  out0[r0] = %3""",
    )


def test_found_indices_need_no_range_check():
    kernel = inlined(lambda x, y: y[torch.arange(3)[:, None], x.topk(2).indices], (3, 9), (3, 9))
    assert_expected_inline(
        named(kernel),
        """\
kernel(r0=3, c0=9, k0=2) rows[r0]
  %0: f32[r0, c0] = in0[9*r0 + c0]
  %1: f32[r0, k0] = topk(%0, largest) over c0
  %2: i64[r0, k0] = positions(%1)
  %3: f32[r0, k0] = in1[9*r0 + %2]
  out0[2*r0 + k0] = %3""",
    )


def test_a_users_indices_are_checked():
    kernel = inlined(lambda x, i: x.index_select(0, i), (9,), torch.zeros(2, dtype=torch.int64))
    assert_expected_inline(
        named(kernel),
        """\
kernel(r0=2) rows[r0]
  %0: i64[r0] = in0[r0]
  %1: i64[r0] = in_range(%0, 9)
  %2: f32[r0] = in1[%1]
  out0[r0] = %2""",
    )


def test_one_piece_of_a_cat_is_read_alone():
    kernel = inlined(lambda x, y: -torch.cat([x, y], 1)[:, 4:], (3, 4), (3, 4))
    assert_expected_inline(
        named(kernel),
        """\
kernel(r0=3, r1=4) rows[r0, r1]
  %0: f32[r0, r1] = in0[4*r0 + r1]
  %1: f32[r0, r1] = neg(%0)
  out0[4*r0 + r1] = %1""",
    )


def test_only_casts_that_lose_nothing_are_folded():
    halves = torch.empty(3, dtype=torch.float16)
    kernel = inlined(lambda x, y: (x.float().half(), y.half().float()), halves, (3,))
    assert_expected_inline(
        named(kernel),
        """\
kernel(c0=3, c1=3) rows[]
  %0: f16[c0] = in0[c0]
  out0[c0] = %0
  %1: f32[c1] = in1[c1]
  %2: f16[c1] = cast(%1)
  %3: f32[c1] = cast(%2)
  out1[c1] = %3""",
    )


def test_a_kernel_has_a_bounded_size():
    def chain(x):
        for step in range(250):
            x = x + step
        return x, x.flip(0)

    with pytest.raises(Refusal, match="at most 400 operations"):
        inlined(chain, (3,))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_order_of_unions_does_not_matter(order):
    flat, outer, inner, other = Axis(12), Axis(3), Axis(4), Axis(12)
    pairs = [(Index.of(flat), Index.flat((outer, inner))), (Index.of(other), Index.of(flat))]
    classes = AxisClasses(Sizes())
    for number in order:
        classes.unite(*pairs[number])
    assert classes.find([flat]) == classes.find([other]) == classes.find([outer, inner])
