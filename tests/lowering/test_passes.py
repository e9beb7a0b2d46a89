"""The passes between inlining and scheduling."""

from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline

from lowering.ir.printer import format_kernel
from lowering.ir.verifier import InvalidKernel, verify
from lowering.passes.broadcast import insert_broadcasts
from lowering.passes.products import settle_products
from lowering.passes.tidy_axes import coalesce, name_axes
from lowering.refusal import Refusal
from lowering.schedule.legality import FusionLimits, check_fusion, check_structure
from lowering.sizes import Sizes
from tests.lowering.kit import built, inlined, named


def broadcast(fn, *shapes):
    return insert_broadcasts(name_axes(inlined(fn, *shapes), Sizes()))


def test_each_operand_of_a_select_is_broadcast_by_itself():
    kernel = broadcast(torch.where, torch.empty(3, 1, dtype=torch.bool), (5,), ())
    assert_expected_inline(
        format_kernel(kernel),
        """\
kernel(r0=3, r1=5) rows[r0, r1]
  %0: bool[r0] = in0[r0]
  %1: bool[r0, r1] = broadcast(%0)
  %2: f32[r1] = in1[r1]
  %3: f32[r0, r1] = broadcast(%2)
  %4: f32[] = in2[0]
  %5: f32[r0, r1] = broadcast(%4)
  %6: f32[r0, r1] = where(%1, %3, %5)
  out0[5*r0 + r1] = %6""",
    )
    assert format_kernel(insert_broadcasts(kernel)) == format_kernel(kernel)


def test_the_operands_of_a_product_keep_their_own_axes():
    assert_expected_inline(
        format_kernel(broadcast(torch.mm, (3, 4), (4, 5))),
        """\
kernel(r0=3, r1=5, d0=4) rows[r0, r1]
  %0: f32[r0, d0] = in0[4*r0 + d0]
  %1: f32[r1, d0] = in1[r1 + 5*d0]
  %2: f32[r0, r1] = dot(%0, %1) over d0
  out0[5*r0 + r1] = %2""",
    )


def test_a_reduction_along_a_repeated_axis_gets_it_back():
    kernel = broadcast(lambda x: x.expand(3, 7).sum(1), (3, 1))
    assert_expected_inline(
        format_kernel(kernel),
        """\
kernel(r0=3, c0=7) rows[r0]
  %0: f32[r0] = in0[r0]
  %1: f32[r0, c0] = broadcast(%0)
  %2: f32[r0] = sum(%1) over c0
  out0[r0] = %2""",
    )


def test_axes_that_step_together_are_merged():
    assert_expected_inline(
        named(coalesce(inlined(lambda x: x.amax((1, 2)), (2, 3, 4)))),
        """\
kernel(r0=2, c0=12) rows[r0]
  %0: f32[r0, c0] = in0[12*r0 + c0]
  %1: f32[r0] = max(%0) over c0
  out0[r0] = %1""",
    )


def test_a_maximum_merges_transposed_axes_but_an_argmax_cannot():
    assert len(coalesce(inlined(lambda x: x.T.amax(), (3, 4))).axes) == 1
    assert_expected_inline(
        named(coalesce(inlined(lambda x: x.T.argmax(), (3, 4)))),
        """\
kernel(c0=3, c1=4) rows[]
  %0: f32[c0, c1] = in0[4*c0 + c1]
  %1: f32[] = topk(%0, largest) over c1, c0
  %2: i64[] = positions(%1)
  out0[0] = %2""",
    )


def test_a_product_with_a_vector_is_a_sum():
    assert_expected_inline(
        named(settle_products(inlined(torch.mv, (3, 4), (4,)), Sizes(), may_group=True)),
        """\
kernel(r0=3, c0=4) rows[r0]
  %0: f32[r0, c0] = in0[4*r0 + c0]
  %1: f32[c0] = in1[c0]
  %2: f32[r0, c0] = mul(%0, %1)
  %3: f32[r0] = sum(%2) over c0
  out0[r0] = %3""",
    )


def test_rows_that_each_look_up_a_matrix_make_a_grouped_product():
    kernel = inlined(lambda x, w, e: x[:, None] @ w[e], (9, 4), (3, 4, 5), torch.zeros(9).long())
    assert not settle_products(kernel, Sizes(), may_group=False).dots
    assert_expected_inline(
        named(settle_products(kernel, Sizes(), may_group=True)),
        """\
kernel(r0=9, r1=5, g0=3, d0=4) rows[r0, r1]
  %0: f32[r0, d0] = in0[4*r0 + d0]
  %1: f32[r1, g0, d0] = in1[r1 + 20*g0 + 5*d0]
  %2: i64[r0] = in2[r0]
  %3: i64[] = 0
  %4: bool[r0] = lt(%2, %3)
  %5: i64[] = 3
  %6: i64[r0] = add(%2, %5)
  %7: i64[r0] = where(%4, %6, %2)
  %8: i64[r0] = in_range(%7, 3)
  %9: f32[r0, r1] = dot(%0, %1) over d0, with g0 = %8
  out0[5*r0 + r1] = %9""",
    )


LIMITS = FusionLimits(on_chip=64, enough_rows=4, small_work=100)
ILLEGAL = {
    "only through a softmax": (lambda x: x @ x.T + (x + 1) @ x.T, (8, 9)),
    "must be ready": (lambda x: x.softmax(1) @ x.T, (8, 9)),
    "different shapes": (lambda x: (-x, -x[0]), (8, 9)),
    "written to memory anyway": (lambda x: (y := x @ x.T, y.amax(1)), (8, 9)),
    "not fit on chip": (lambda x: x.amax(2).sum(1), (8, 65, 3)),
    "too few rows": (lambda x: x - x.amax(), (20, 20)),
    "computed again": (lambda x: (x @ x.T).softmax(1).amin(1), (70, 200)),
}


@pytest.mark.parametrize("reason", ILLEGAL)
def test_refused_fusions(reason):
    with pytest.raises(Refusal, match=reason):
        kernel = inlined(*ILLEGAL[reason])
        check_structure(kernel)
        check_fusion(kernel, LIMITS, Sizes())


def test_the_verifier_finds_a_missing_broadcast():
    kernel = name_axes(inlined(torch.add, (3, 1), (5,)), Sizes())
    verify(kernel, broadcasts=False)
    with pytest.raises(InvalidKernel, match="differ in their axes"):
        verify(kernel)


def test_the_verifier_finds_a_reduction_over_a_row():
    kernel = built(lambda x: x.amax(1), (3, 5))
    with pytest.raises(InvalidKernel, match="over a row axis"):
        verify(replace(kernel, rows=kernel.axes))
