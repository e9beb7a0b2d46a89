"""What whole graphs need beyond their operators: order, limits, gradients and bad input."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils.checkpoint import checkpoint

from lowering.ir.interpreter import _Run
from lowering.passes.inline import MOST_VALUES
from lowering.refusal import Refusal
from lowering.rules.builder import MOST_DIMENSIONS
from tests import architectures, interpreted, operators_page
from tests.casekit import difference, fresh
from tests.direct import capture, planned
from tests.harness import check, running_on, traced

aten = torch.ops.aten


def run_directly(fn, *tensors, target="ir"):
    compiled = planned(capture(fn, fresh(tensors)), tensors, target)
    ours, theirs = fresh(tensors), fresh(tensors)
    assert not difference([*compiled(*ours), *ours], [*fn(*theirs), *theirs]), compiled
    return compiled


def test_kernels_run_on_both_sides_of_a_write_in_place():
    def fn(x):
        before, doubled = x.amax(1), x * 2
        row = doubled[0]
        x.add_(1)
        doubled.neg_()
        return [before, (x + row).amax(1)]

    compiled = run_directly(fn, torch.randn(5, 7))
    assert set(compiled.fallbacks) == {"aten.add_.Tensor", "aten.neg_.default"}


def test_a_sort_stays_whole_if_eager_reads_it(monkeypatch):
    def lacks_float64(self, value):
        if value.dtype == torch.float64:
            raise Refusal("no float64")

    monkeypatch.setattr(interpreted.InterpretedTarget, "check", lacks_float64)
    compiled = run_directly(lambda x: [x.sort()[0].double()[:, -3:] + 1], torch.randn(4, 50))
    assert compiled.plan.launches


def test_a_topk_in_eager_breaks_ties_as_kernels_do():
    x = torch.randint(3, (17, 170)).to(torch.float32).view(17, 170, *[1] * MOST_DIMENSIONS)
    check(lambda x: x.topk(8, 1), (x,), target="ir", exact=True, eager=None)


def test_unused_results_are_not_stored():
    (launch,) = run_directly(lambda x: [x.topk(3).indices], torch.randn(4, 50)).plan.launches
    assert [buffer.dtype for buffer in launch.program.kernel.outputs] == [torch.int64]


def test_repeated_work_is_done_once_but_results_stay_apart():
    def fn(x):
        return [x.topk(3).values + 1, x.topk(3).values + 1.0, x.topk(3)[1] + 1, x.topk(3)[1] + 1]

    x = torch.randn(4, 50)
    compiled = run_directly(fn, x)
    assert sum(len(launch.program.kernel.stages) for launch in compiled.plan.launches) == 1
    assert len({y.data_ptr() for y in compiled(x)}) == 4


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def fn(x):
        for step in range(250):
            x = x.t() + step
        return [x]

    compiled = run_directly(fn, torch.randn(4, 5))
    assert not compiled.fallbacks
    assert len(compiled.plan.launches) > 1
    for launch in compiled.plan.launches:
        assert len(launch.program.kernel.values) < 2 * MOST_VALUES


def test_too_many_dimensions_go_to_eager_with_the_reason():
    compiled = run_directly(lambda x: [x.amax(0, True)], torch.randn(2, *[1] * MOST_DIMENSIONS))
    assert compiled.fallbacks == {"aten.amax.default": "tensors have at most 16 dimensions"}


@pytest.mark.parametrize("rows", [1, 11])
def test_grouped_product(rows, monkeypatch):
    monkeypatch.setattr(interpreted.InterpretedTarget, "grouped_products", True)
    x, experts = torch.randn(rows, 8).bfloat16(), torch.randn(4, 16, 8).bfloat16()
    ends = torch.tensor([0, rows // 2, rows // 2, rows], dtype=torch.int32)
    compiled = run_directly(lambda x, w, ends: [aten._grouped_mm(x, w.mT, ends)], x, experts, ends)
    assert not compiled.fallbacks
    assert compiled.plan.intermediate_bytes == rows * 8


@pytest.mark.parametrize("extreme", [lambda y: y.amax(1), lambda y: y.amin((0, 2)), torch.max])
def test_gradient_of_a_maximum_survives_recomputation(extreme, monkeypatch):
    """Here every product is off by a different rounding error."""

    def noisy(self, dot, exact=_Run.dot):
        return exact(self, dot) * (1 + 1e-6 * (1 + torch.rand(())))

    def fn(x, w):
        return extreme(checkpoint(lambda x, w: (x @ w).tanh() * 3, x / 9, w, use_reentrant=False))

    monkeypatch.setattr(_Run, "dot", noisy)
    x, w = torch.randn(4, 9, 8, requires_grad=True), torch.randn(8, 6, requires_grad=True)
    check(fn, (x, w), target="ir", grad=True)


def test_batch_norm_in_eval_mode_trains():
    norm = torch.nn.BatchNorm1d(4).eval()
    x = torch.randn(5, 4, 9, requires_grad=True)
    assert check(lambda x: norm(x).amax(-1), (x,), target="ir", grad=True, eager=None).ran


def test_sparse_decoding_reads_only_the_chosen_rows():
    """The one stated difference from eager, whose product turns all its results to NaN."""

    def fn(x, w):
        return [torch.zeros_like(x).scatter(1, *x.topk(2)[::-1]) @ w]

    x, w = torch.arange(300.0).repeat(2, 1), torch.ones(300, 3)
    w[0] = torch.nan
    (got,) = planned(capture(fn, (x, w)), (x, w), "ir")(x, w)
    assert got.eq(299 + 298).all()


def test_cosine_scores_of_zero_and_infinite_vectors():
    queries, corpus = torch.randn(3, 8), torch.randn(20, 8)
    corpus[0], corpus[1, 2] = 0, torch.inf
    run_directly(lambda q, c: [F.normalize(q) @ F.normalize(c).T], queries, corpus)
    run_directly(lambda q, c: [q @ (c / c.norm(dim=1, keepdim=True)).T], queries, corpus)
    run_directly(lambda q, c: [q @ F.normalize(c, dim=0).T], queries, corpus[2:10])


def test_numbers_that_change_between_calls_stay_in_kernels():
    def fn(x, temperature, k, floor):
        top, tokens = (x / temperature).clamp(min=floor).topk(k)
        return F.layer_norm(top, top.shape[-1:]).masked_fill(top < floor + 1, floor), tokens

    calls = [(torch.randn(3 + i, 40 + i), 0.7 + i / 10, 4 + i, -2.5 + i) for i in range(4)]
    check(fn, *calls, target="ir", dynamic=None)


def test_new_sizes_reuse_a_plan():
    def fn(x, w, bias):
        top, experts = F.linear(x, w, bias).softmax(-1).topk(2)
        return top / top.sum(-1, keepdim=True), experts.flatten()

    w, bias = torch.randn(8, 16), torch.randn(8)
    calls = [(torch.randn(rows, length, 16), w, bias) for rows, length in ((5, 7), (6, 9), (7, 30))]
    assert len(check(fn, *calls, target="ir", dynamic=True).plans) == 1


QUICK = ("llama",)
# Sums into rows that data picks have no fused form.
BACKWARD_IN_EAGER = {"aten.embedding_dense_backward", "aten.index_put"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in architectures.ARCHITECTURES
    ],
)
def test_architecture_trains_in_kernels(name):
    fn, inputs, model = architectures.build(name)

    def results(function):
        logits, loss = function(*inputs)
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return [logits, loss, torch.cat([g.flatten() for g in gradients if g is not None])]

    with running_on("ir") as options, traced() as trace:
        got = results(torch.compile(fn, backend="accel", options=options))
    assert not difference(got, results(fn))
    assert trace.ran
    assert set(trace.fallbacks) <= BACKWARD_IN_EAGER, trace.report


def test_the_page_of_operators_is_current():
    assert operators_page.PAGE.read_text() == operators_page.page(), (
        "python -m tests.operators_page"
    )


@pytest.mark.parametrize(("side", "in_library"), [(1, False), (3, True)])
def test_the_gradients_of_a_pointwise_convolution_are_products(side, in_library, target):
    shapes = (2, 5, 4, 6), (7, 5, side, side), (7,)
    call = tuple(torch.randn(shape, requires_grad=True) for shape in shapes)
    trace = check(lambda x, w, b: F.conv2d(x, w, b).relu(), call, target=target, grad=True)
    called = {each.op for each in trace.report.library_calls}
    assert ("aten.convolution_backward" in called) == in_library


def test_a_channels_last_weight_gives_channels_last_gradients():
    x, weight = (
        torch.randn(2, 5, 4, 6),
        torch.randn(7, 5, 1, 1).to(memory_format=torch.channels_last),
    )

    def fn(x, weight):
        return torch.autograd.grad(F.conv2d(x, weight).square().sum(), x)

    tensors = x.requires_grad_(), weight
    (traced_gradient,) = capture(fn, tensors)(*tensors)
    assert not difference([traced_gradient.detach()], fn(*tensors))


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sort().values[:, :3],
        lambda x: x.argsort(stable=True).int()[:, -3:].T,
    ],
)
def test_a_view_of_a_sort_has_zeros_behind_it(fn, target):
    x = torch.randn(4, 300)
    compiled = planned(capture(lambda x: [fn(x)], [x]), [x], target)
    (got,), want = compiled(x), fn(x)
    assert not compiled.fallbacks
    assert got.equal(want) and got.storage_offset() == want.storage_offset()
    assert got.as_strided((x.numel(),), (1,), 0).count_nonzero() == want.count_nonzero()


def test_a_sort_stays_whole_if_its_memory_is_read_past_a_slice():
    run_directly(lambda x: [x.sort()[0][:, :3].as_strided((4, 9), (50, 1)) + 1], torch.randn(4, 50))


@pytest.mark.parametrize(
    ("fn", "is_real"),
    [
        (lambda x, at: x.scatter_add(1, at[:, :8], x), False),
        (lambda x, at: x[:, :128].scatter_add(1, at, x), True),
        (lambda x, at: x[:, :128].scatter(1, at, x), True),
    ],
)
def test_only_few_indices_are_compared_with_every_place(fn, is_real):
    tensors = torch.empty(10_000, 1000), torch.empty(10_000, 64, dtype=torch.int64)
    compiled = planned(capture(lambda *args: [fn(*args)], tensors), tensors, "ir")
    assert not compiled.fallbacks
    assert any(launch.program.kernel.scatters for launch in compiled.plan.launches) == is_real


@pytest.mark.quick_on("cpu")
def test_padded_max_pooling(target):
    def fn(x):
        return F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (2, 3), ceil_mode=True)

    x = -torch.rand(2, 3, 7, 8)
    x[0, 0, 0, 0], x[1, 1, :2] = torch.nan, -torch.inf
    check(fn, (x,), target=target, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_rms_norm(dtype):
    """Only CUDA keeps this operator whole, so the graph is written out."""
    x, weight = torch.randn(3, 4, 8, dtype=dtype), torch.randn(4, 8, dtype=dtype)

    def fn(x, weight):
        results = aten._fused_rms_norm.default(x, [4, 8], weight, None)
        return [results[0], results[1]]

    module = torch.fx.symbolic_trace(fn)
    FakeTensorProp(module).propagate(x, weight)
    compiled = planned(module, [x, weight], "ir")
    assert not compiled.fallbacks
    assert not difference(compiled(x, weight), fn(x, weight))
