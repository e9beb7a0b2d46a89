"""Folds: a new one on every target, and the digits and the range of those that are built in."""

import pytest
import torch
import torch.nn.functional as F

from lowering.ir import Carry
from lowering.ir.folds import Folder
from lowering.rules import RULES
from lowering.schedule import legality
from tests.harness import check, running_on, traced

INF = torch.inf


class ScaledSquares(Folder):
    """The 2-norm as LAPACK keeps it from overflowing: a scale, and the squares below that."""

    name = "scaled_squares"

    def init(self, dtype):
        return 1e-30, 0.0

    def summarise(self, x, count):
        return self.merge(x.apply("abs"), x.lifted(1))

    def merge(self, scales, squares):
        scale = scales.max().apply("maximum", 1e-30)
        ratios = scales / scale
        return scale, (squares * ratios * ratios).sum()

    def finish(self, scale, squares):
        return (scale * squares.apply("sqrt"),)


@torch.library.custom_op("accel_tests::safe_norm", mutates_args=())
def safe_norm(x: torch.Tensor) -> torch.Tensor:
    return x.double().norm(dim=-1).float()


safe_norm.register_fake(lambda x: x.sum(-1))
SCALED_SQUARES = ScaledSquares()
RULES_OF_TESTS = {
    torch.ops.accel_tests.safe_norm.default: lambda b, x: b.fold(SCALED_SQUARES, x, [1], False)[0]
}


@pytest.fixture
def online(monkeypatch):
    """Folds go online however short their rows are."""
    kernels, lower = [], legality.lower_folds

    def lower_online(kernel, *_):
        kernels.append(lower(kernel, lambda fold: True))
        return kernels[-1]

    monkeypatch.setattr(legality, "lower_folds", lower_online)
    yield
    assert any(isinstance(stage, Carry) for kernel in kernels for stage in kernel.stages)


@pytest.mark.parametrize("shape", [(33, 77), (1, 300_001)], ids=["whole", "split"])
def test_a_new_fold(target, shape, monkeypatch):
    for op, rule in RULES_OF_TESTS.items():
        monkeypatch.setitem(RULES, op, rule)
    check(lambda x: safe_norm(x * 1e30) * 1e-30, (torch.randn(shape),), target=target)


@pytest.mark.quick_on("cpu", "triton", "nki")
def test_a_new_fold_online(target, online, monkeypatch):
    test_a_new_fold(target, (3, 20_001), monkeypatch)


def masked_rows():
    x = torch.randn(6, 20_001) * 5
    x[0], x[1, :19_000], x[2, 5:] = -INF, -INF, -INF
    x[3, 18_000], x[4, 7] = INF, torch.nan
    return x


@pytest.mark.quick_on("cpu", "triton", "nki")
def test_an_online_softmax_with_infinities(target, online):
    check(lambda x: (x.logsumexp(1), x.log_softmax(1)[:, -9:] + 0), (masked_rows(),), target=target)


@pytest.mark.quick_on("cpu")
def test_online_folds_one_after_another(target, online):
    def fn(x):
        twice = F.layer_norm(F.layer_norm(x, x.shape[1:]).tanh(), x.shape[1:])
        return twice.softmax(1).amax(1)

    check(fn, (torch.randn(4, 9001),), target=target)


def test_a_deep_product_streams_into_logsumexp():
    inputs = torch.randn(64, 200) / 9, torch.randn(9001, 200)
    trace = check(lambda x, w: (x @ w.T).logsumexp(1), inputs, target="cpu")
    assert trace.report.intermediate_bytes < 64 * 9001


@pytest.mark.quick_on("loops", "cpu", "triton", "nki")
@pytest.mark.parametrize("length", [765, 40_001])
def test_norms_are_exact_on_constant_rows(target, length):
    def fn(x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-12), *torch.var_mean(x, -1)

    rows = torch.tensor([[0.1], [-100.7], [3e37], [torch.finfo().max]]).repeat(1, length)
    with running_on(target) as options, traced() as trace:
        normed, variance, mean = torch.compile(fn, backend="accel", options=options)(rows)
    assert trace.ran and not trace.fallbacks
    assert not normed.any() and not variance.any() and mean.equal(rows[:, 0])


@pytest.mark.quick_on("loops", "cpu", "triton", "nki")
def test_variance_far_from_zero(target):
    x = 1.7e9 + 1000 * torch.randn(50_000, 2)
    check(lambda x: (x.std(0), x.view(-1, 50).var(1)), (x,), target=target)


def test_std_keeps_eagers_range_on_the_cpu():
    x = torch.randn(2, 50) * torch.tensor([[1e22], [1e-26]])
    check(lambda x: x.std(1).log(), (x,), target="cpu")


def test_a_fold_of_one_element_that_is_read_at_other_places():
    def fn(x, at):
        return x.logsumexp(1, keepdim=True).flip(2) + x.softmax(1).gather(2, at)

    check(fn, (torch.randn(3, 1, 8), torch.randint(8, (3, 1, 8))), target="loops")
