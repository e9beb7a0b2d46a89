"""Generated kernels against eager: on each chip, on two cores, and with every kind of loop."""

from dataclasses import replace

import pytest
import torch

from lowering.targets.nki import planning
from tests.nki.kernels import CONDITIONS, INF, NAN, awkward, check, conditions, whole, wide


def coin(*shape):
    return torch.rand(shape) < 0.5


def select_with_broadcasts():
    def fn(mask, x, per_row, per_column):
        return torch.where(mask, x * per_row, per_column) + torch.arange(x.shape[-1])

    return fn, coin(3, 1, 50), awkward(3, 140, 50), whole(140, 1), whole(3, 1, 1)


def long_vector():
    return (lambda x: x * torch.arange(len(x)) - x.flip(0)), whole(40_001)


def mixed_layouts():
    return (lambda x, y: (x + y.T, (x.half() - y.T.half()).amin(0))), whole(270, 70), whole(70, 270)


def down_the_columns():
    return (lambda x: (x - x.amax(0)) * 2), awkward(300, 130)


def every_third_element():
    return (
        (lambda x, y: x[..., 1::3] * y[:, 2]),
        awkward(530, 3, 120),
        wide(40, 5, dtype=torch.int32),
    )


def reductions():
    def fn(x):
        return x.amax((0, 2)), x.amin(1), (x > 0).sum(-1), x.argmin(2)

    return fn, awkward(5, 133, 53)


def reduction_broadcast_back():
    return (lambda x: (x - x.amax(-1, keepdim=True)) * x.sum(-1, keepdim=True)), whole(260, 77)


def topk_from_both_ends():
    return (lambda x: (x.topk(11), x.topk(3, largest=False), x.max(1))), awkward(130, 103)


def topk_over_two_axes():
    return (lambda x, bias: (x + bias).flatten(1).topk(5)), awkward(9, 7, 31), whole(9, 7, 1)


def topk_of_groups():
    def fn(x):
        values, indices = x.view(-1, 4, 40).topk(2)
        return values.sum(-1).topk(2), indices[:, 1:, 1]

    return fn, whole(131, 160)


def expanded_input():
    return (lambda x: (x.topk(5), x.sum(1), x.amax(0))), whole(300, 1).expand(300, 70)


def few_long_rows():
    return (lambda x: (x.topk(4), x.topk(3, largest=False), x.argmin(1), x.sum(1))), awkward(
        2, 6001
    )


def whole_tensor():
    return (lambda x: (x.amax(), x.argmax(), x.sum())), whole(257, 129)


def lookups():
    def fn(table, rows, columns):
        return table[rows] + 1, table.gather(1, columns).amax(1)

    return (
        fn,
        whole(270, 30),
        torch.randint(-270, 270, (400,)),
        torch.randint(30, (270, 29)).int().long(),
    )


def product_into_topk():
    def fn(queries, corpus, allowed):
        return torch.where(allowed, queries @ corpus.T, -INF).topk(9)

    return fn, whole(130, 140), whole(75, 140), coin(75)


def batched_product_into_max():
    return (lambda a, b: (a @ b).relu().amax(1)), whole(3, 50, 20), whole(3, 20, 135)


def product_reduced_on_both_sides():
    def fn(query, documents, mask):
        scores = torch.einsum("qd,ntd->nqt", query, documents)
        return scores.masked_fill(mask[:, None], -INF).amax(-1).sum(-1), (
            query @ documents[0].T
        ).amax()

    return fn, whole(7, 130), whole(131, 41, 130), coin(131, 41)


def deep_product():
    return (lambda a, b: a.T @ b), whole(2200, 20, dtype=torch.bfloat16), whole(2200, 30).bfloat16()


PROGRAMS = [
    *(down_the_columns, every_third_element),
    *(select_with_broadcasts, long_vector, mixed_layouts, reductions, reduction_broadcast_back),
    *(topk_from_both_ends, topk_over_two_axes, topk_of_groups, few_long_rows, whole_tensor),
    *(lookups, product_into_topk, batched_product_into_max, deep_product),
    *(product_reduced_on_both_sides, expanded_input),
]


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_equals_eager(program, condition):
    with conditions(**CONDITIONS[condition]):
        report = check(*program(), exact=True)
    if "rolled" in condition and program is not deep_product:
        assert any("fori_loop" in kernel.source for kernel in report.kernels)


def softmax_of_awkward_rows():
    return (lambda x: (x.softmax(1), x.logsumexp(1))), awkward(130, 103)


def variance_of_half_floats():
    return (lambda x: torch.var_mean(x, (0, 2))), whole(3, 130, 53, dtype=torch.bfloat16)


def product_into_logsumexp():
    return (lambda a, b: (a @ b.T).logsumexp(1)), whole(130, 20), whole(75, 20)


@pytest.mark.parametrize("condition", ["tiled-trn1", "rolled-two-cores"])
@pytest.mark.parametrize(
    "program", [softmax_of_awkward_rows, variance_of_half_floats, product_into_logsumexp]
)
def test_online_folds(program, condition, monkeypatch):
    monkeypatch.setattr(planning, "LIMITS", replace(planning.LIMITS, on_chip=32, longest_row=32))
    with conditions(**CONDITIONS[condition]):
        report = check(*program())
    assert all("an online fold" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(("rows", "columns"), [(300, 600), (5 * 128, 100), (1500, 20)])
def test_cores_share_an_odd_number_of_tiles(rows, columns):
    """The simulator refuses cores whose rolled loops differ."""
    with conditions(**CONDITIONS["rolled-two-cores"]):
        (kernel,) = check(lambda x: x.amax(1), awkward(rows, columns), exact=True).kernels
    assert "fori_loop" in kernel.source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nan_is_made_from_bits(dtype):
    def fn(x):
        low = x.topk(3, largest=False).values
        return x.masked_fill(x > 1, NAN), x + NAN, torch.full_like(x, NAN), low

    with conditions(width=24):
        check(fn, whole(130, 60, dtype=dtype), exact=True)


@pytest.mark.parametrize("columns", [512, 2048])
def test_add(columns):
    x, y = torch.randn(2, 128, columns)
    (kernel,) = check(lambda x, y: x + y, x, y, exact=True).kernels
    assert ("in range(" in kernel.source) == (columns == 2048)
    assert kernel.inspect("trn1").hbm_bytes == 3 * x.nbytes


def test_float16_matmul_with_a_transposed_left_operand():
    lhs_t, rhs = whole(1024, 4096, dtype=torch.float16), whole(1024, 2048, dtype=torch.float16)
    compiled = torch.compile(
        lambda a, b: a.T @ b, backend="accel", options={"target": "nki", "strict": True}
    )
    assert torch.equal(compiled(lhs_t, rhs), (lhs_t.T.float() @ rhs.float()).half())


def test_a_product_too_deep_for_sbuf_is_summed_in_pieces():
    report = check(lambda a, b: a.T @ b, whole(50_001, 128), whole(50_001, 128), exact=True)
    assert "for d0_tile in" in report.kernels[0].source


@pytest.mark.parametrize(("width", "k"), [(3, 3), (16_385, 20), (4000, 4000), (9001, 4096)])
def test_topk_of_any_length(width, k):
    check(lambda x: x.topk(k), awkward(3, width), exact=True)


@pytest.mark.parametrize("cores", [1, 2])
def test_an_index_out_of_range_raises(cores):
    compiled = torch.compile(
        lambda x, i: x[i] + 1, backend="accel", options={"target": "nki", "strict": True}
    )
    index = torch.zeros(300, dtype=torch.int64)
    with conditions(cores=cores):
        assert compiled(whole(5, 4), index).shape == (300, 4)
        for bad in (5, -6, 2**32):
            index[200] = bad
            with pytest.raises(IndexError):
                compiled(whole(5, 4), index)


def test_tf32_follows_the_matmul_precision():
    def product(precision):
        torch._dynamo.reset()
        torch.set_float32_matmul_precision(precision)
        compiled = torch.compile(lambda a, b: a @ b, backend="accel", options={"target": "nki"})
        return compiled(torch.full((4, 4), 1 + 2**-15), torch.eye(4))[0, 0].item()

    try:
        assert product("high") == 1
    finally:
        assert product("highest") == 1 + 2**-15


def test_a_result_with_gaps():
    def fn(x):
        least = x.sort(dim=2)[0][:, :, 0]
        return least @ least.T

    check(fn, whole(5, 17, 9), exact=True)


def test_a_result_in_another_layout_can_be_written_to():
    compiled = torch.compile(lambda x: x * 2, backend="accel", options={"target": "nki"})
    x = whole(4, 6).T.requires_grad_()
    compiled(x).mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full((6, 4), 6.0))


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [
        (lambda x: x.amax(1), torch.float64, "no float64"),
        (lambda x: x * x, torch.int64, "no int64"),
        (lambda x: x.cumprod(1, dtype=x.dtype), torch.int32, "exact only up to"),
        (lambda x: x @ x, torch.int32, "integer matrices only of 8 bits"),
        (lambda x: x.sin(), torch.float32, "between -pi and pi"),
    ],
)
def test_what_the_chip_lacks_runs_in_eager_with_a_reason(fn, dtype, reason):
    (fallback,) = check(fn, whole(6, 6, dtype=dtype), eager=None).fallbacks
    assert reason in fallback.reason
