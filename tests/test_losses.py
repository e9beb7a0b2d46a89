"""A head with its loss writes no logits, going forward or back."""

import math

import pytest
import torch
import torch.nn.functional as F

from accel_backend.frontend import blocks
from accel_backend.frontend.blocks import unrolling
from tests.harness import check, explain

ROWS, DEPTH, CLASSES = 24, 160, 4500


def head(rows=ROWS, classes=CLASSES):
    labels = torch.randint(classes, (rows,))
    return torch.randn(rows, DEPTH), torch.randn(classes, DEPTH) / 4, labels


def label_and_entropy(x, weight, labels):
    logprobs = F.linear(x, weight).log_softmax(-1)
    return logprobs.gather(-1, labels[:, None]), -(logprobs.exp() * logprobs).sum(-1)


def by_logsumexp(x, weight, labels):
    logits = x @ weight.T / 0.7
    total = logits.logsumexp(-1)
    picked = logits.gather(-1, labels[:, None])[:, 0]
    return picked - total, total - (logits.softmax(-1) * logits).sum(-1)


def categorical(x, weight, labels):
    logits = (x @ weight.T).masked_fill(weight[:, 0] > 0.3, -torch.inf)
    return torch.distributions.Categorical(logits=logits, validate_args=False).entropy()


FORWARD = {
    "label and entropy": label_and_entropy,
    "by logsumexp": by_logsumexp,
    "categorical": categorical,
    "cross entropy": lambda x, weight, y: F.cross_entropy(x @ weight.T, y.where(y > 900, -100)),
}
if hasattr(F, "linear_cross_entropy"):
    FORWARD["fused"] = lambda *args: F.linear_cross_entropy(*args, reduction="none")


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", FORWARD)
def test_forward(name, target):
    assert check(FORWARD[name], head(), target=target).report.intermediate_bytes < ROWS * CLASSES


@pytest.mark.parametrize("target", ["cpu", "triton", "nki"])
@pytest.mark.parametrize("name", ["label and entropy", "cross entropy"])
def test_forward_writes_no_logits(name, target):
    report = explain(FORWARD[name], *head(256, 30_000), target=target)
    assert not report.fallbacks and not report.library_calls, report
    assert report.intermediate_bytes < 256 * 30_000 * 4 / 20, report


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (blocks, unrolling):
        monkeypatch.setattr(module, "BLOCK_BYTES", 64 << 10)
    monkeypatch.setattr(unrolling, "FEWEST_ROWS", 4)


def batches(count=3, length=40, dtype=torch.float32):
    x, weight, bias = (torch.randn(s).to(dtype) for s in [(count, length, 16), (300, 16), (300,)])
    labels = torch.randint(300, (count, length))
    labels[0, :3] = -100
    return x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), labels


def in_blocks(plan):
    return any(each.target is torch.ops.aten.narrow.default for each in plan.graph)


def mean_loss(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias).float().flatten(0, 1), labels.flatten()).log()


def shifted_loss(x, weight, bias, labels):
    logits = 9 * torch.tanh(F.linear(x, weight) / 9)[:, :-1]
    classes = bias.detach().abs()
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), classes, reduction="sum")


def each_token(x, weight, bias, labels):
    return label_and_entropy(x.flatten(0, 1), weight, labels.flatten().abs())


def attention(x, weight, bias, labels):
    keys = weight.expand(len(x), -1, -1)
    return (x @ keys.mT / 4 + bias).softmax(-1) @ keys


@pytest.mark.quick_on("ir")
@pytest.mark.parametrize("fn", [mean_loss, shifted_loss, each_token, attention])
def test_gradients_are_found_a_block_at_a_time(fn, target, small_blocks):
    trace = check(fn, batches(), target=target, grad=True)
    last = next(filter(in_blocks, trace.plans))
    shapes = (x.shape for each in last.graph for x in each.tensors)
    assert max(map(math.prod, shapes)) < 3 * 40 * 300 / 2
    assert (last is trace.plans[0]) == (fn in (mean_loss, shifted_loss))


@pytest.mark.slow
def test_blocks_at_dynamic_sizes(small_blocks):
    trace = check(mean_loss, batches(), batches(5, 33), target="cpu", grad=True, dynamic=True)
    assert len(trace.plans) == 2 and in_blocks(trace.plans[0])


def test_a_batch_without_labels_has_no_gradient(small_blocks):
    def fn(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), labels.flatten())

    *tensors, labels = batches()
    assert in_blocks(check(fn, (*tensors, labels.fill_(-100)), target="ir", grad=True).plans[0])


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def test_a_backward_that_is_not_linear_waits_for_its_tangent(small_blocks):
    def fn(x, weight, bias, labels):
        logits = Clipped.apply(F.linear(x, weight, bias).flatten(0, 1))
        return F.cross_entropy(logits, labels.flatten()) * 3

    assert in_blocks(check(fn, batches(), target="ir", grad=True).plans[1])


def test_a_scatter_between_a_softmax_and_a_product_stays_in_memory(small_blocks):
    def fn(x, weight, bias, labels):
        logits = F.linear(x, weight)[:, :-1]  # whose gradient is written into zeros
        return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())

    assert in_blocks(check(fn, batches(2, 270), target="ir", grad=True).plans[0])


def test_logits_that_are_returned_stay_whole(small_blocks):
    def fn(x, weight, bias, labels):
        logits = F.linear(x, weight, bias).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten()), logits

    assert not any(map(in_blocks, check(fn, batches(), target="ir", grad=True).plans))
