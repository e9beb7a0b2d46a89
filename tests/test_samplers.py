"""Samplers that sort their vocabulary, in the spellings of several libraries."""

import pytest
import torch

from tests.harness import check, explain

ROWS, WORDS = 7, 700


def logits():
    """Peaked, tied, flat, mostly masked, all masked, with a NaN, and with an infinity."""
    torch.manual_seed(0)
    x = 3 * torch.randn(ROWS, WORDS)
    x[1], x[2], x[4] = x[1].round(), 0.0, -torch.inf
    x[3, torch.rand(WORDS) < 0.97] = -torch.inf
    x[5, 77], x[6, 99] = torch.nan, torch.inf
    return x


def settings():
    k = torch.tensor([20, WORDS, 301, 50, 1, 9, 600])
    return k[:, None], torch.tensor([0.9, 0.77, 0.4321, 0.95, 0.5, 0.9, 0.1])[:, None]


def ascending(x, k, p, keep=1):
    """As transformers does it."""
    ordered, order = x.sort(stable=True)
    dropped = ordered.softmax(-1).cumsum(-1) <= 1 - p
    dropped[..., -keep:] = 0
    return x.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


def after_top_k(x, k, p):
    return ascending(x.masked_fill(x < x.topk(40).values[..., -1:], -torch.inf), k, p, keep=3)


def shifted(x, k, p):
    ordered, order = x.sort(descending=True, stable=True)
    dropped = ordered.softmax(-1).cumsum(-1) > p
    dropped[..., 1:] = dropped[..., :-1].clone()
    dropped[..., 0] = False
    return x.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)


def _masked_ascending(x, k, p):
    ordered, order = x.sort(stable=True)
    ordered.masked_fill_(ordered < ordered.gather(1, ordered.size(1) - k), -torch.inf)
    dropped = ordered.softmax(-1).cumsum(-1) <= 1 - p
    dropped[:, -1] = False
    return ordered.masked_fill_(dropped, -torch.inf), order


def both_per_row(x, k, p):
    """As vLLM does it."""
    ordered, order = _masked_ascending(x, k, p)
    return ordered.scatter(-1, order, ordered)


def by_inverse_order(x, k, p):
    ordered, order = _masked_ascending(x, k, p)
    ranks = torch.arange(x.shape[-1]).expand_as(order)
    return ordered.gather(-1, torch.empty_like(order).scatter_(-1, order, ranks))


def by_argsort(x, k, p):
    ordered, order = x.sort(descending=True, stable=True)
    probabilities = ordered.softmax(-1)
    kept = (probabilities.cumsum(-1) - probabilities < p) & (torch.arange(x.shape[-1]) < k)
    return torch.where(kept, ordered, -torch.inf).gather(-1, order.argsort(-1))


def typical(x, k, p):
    surprise = (x.nan_to_num(0, 0, -30).log_softmax(-1) + 5).abs()
    ordered, order = surprise.sort(stable=True)
    sums = x.gather(-1, order).softmax(-1).cumsum(-1)
    last = (sums < p).sum(1).clamp(max=x.shape[-1] - 1)
    dropped = ordered > ordered.gather(1, last.view(-1, 1))
    dropped[..., :1] = 0
    return x.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


def kth_of_each_row(x, k, p):
    ordered, order = x.sort(descending=True, stable=True)
    return ordered.gather(1, k - 1), order.gather(1, k - 1)


THRESHOLDS = [ascending, after_top_k, shifted, both_per_row, by_inverse_order, by_argsort, typical]


def sorts_whole_rows(fn, *args):
    return any(f"k0={WORDS}" in kernel.source for kernel in explain(fn, *args).kernels)


@pytest.mark.parametrize("fn", [*THRESHOLDS, kth_of_each_row])
def test_a_threshold_stands_for_the_sort(fn):
    args = logits(), *settings()
    assert not sorts_whole_rows(fn, *args)
    check(fn, args, target="ir", exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [ascending, both_per_row])
def test_thresholds_on_each_target(target, fn):
    check(fn, (logits(), *settings()), target=target, exact=True)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_sums_are_rounded_to_a_half_type_before_they_are_compared(dtype):
    def fn(*args):
        return ascending(*args), shifted(*args)

    args = logits().to(dtype), *settings()
    assert not sorts_whole_rows(fn, *args)
    check(fn, args, target="ir", exact=True)


@pytest.mark.slow
def test_budgets_beyond_every_sum():
    k, _ = settings()
    p = torch.tensor([0.0, 2.0, -1.0, torch.nan, 0.0, torch.inf, 0.5])[:, None]
    x = 3 * torch.randn(ROWS, WORDS)
    check(lambda *args: (ascending(*args), shifted(*args)), (x, k, p), target="cpu", exact=True)


def test_a_sort_that_is_needed_anyway_is_not_worked_round():
    def fn(x, k, p):
        ordered, order = _masked_ascending(x, k, p)
        return ordered.scatter(-1, order, ordered), order

    sources = [kernel.source for kernel in explain(fn, logits(), *settings()).kernels]
    assert not any("cutoff" in source for source in sources)


@pytest.mark.slow
def test_a_rank_out_of_range_raises():
    k, p = settings()
    with pytest.raises(IndexError):
        torch.compile(kth_of_each_row, backend="accel")(logits(), k + 1, p)


def drawn_among_ranks(probabilities, k, p, noise):
    """As SGLang does it, with the draw spelled out."""
    ordered, order = probabilities.sort(descending=True, stable=True)
    sums = ordered.cumsum(-1)
    ordered[torch.arange(ordered.shape[-1]).view(1, -1) >= k] = 0.0
    ordered[sums - ordered > p] = 0.0
    ordered[ordered < ordered[:, :1] * 0.01] = 0.0
    return ordered, order.int().gather(1, (ordered / noise).argmax(-1, keepdim=True))


def test_only_the_leading_ranks_are_sorted():
    probabilities, noise = logits().softmax(-1), torch.empty(ROWS, WORDS).exponential_()
    noise[0, 600] = 0  # so that a rank past the threshold wins
    not_probabilities = 5 * torch.randn(ROWS, WORDS)
    calls = [(each, *settings(), noise) for each in (probabilities, not_probabilities)]
    trace = check(drawn_among_ranks, *calls, target="cpu", exact=True)
    assert "at_weight" in trace.report.kernels[0].source


def largest_k_of_the_batch(x, k):
    """As vLLM does it when no row has a p."""
    kth = x.topk(k.max(), dim=1).values.gather(1, k - 1)
    return x.masked_fill_(x < kth, -torch.inf)


@pytest.mark.quick_on("ir")
def test_a_k_that_is_read_from_a_tensor(target):
    calls = [(logits(), torch.randint(1, most, (ROWS, 1))) for most in (30, 20)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        trace = check(largest_k_of_the_batch, *calls, target=target, exact=True, eager=None)
    assert not trace.fallbacks
    assert any("aten.topk" in kernel.ops for kernel in trace.report.kernels)
