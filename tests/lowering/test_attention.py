"""Two products in one kernel: a softmax between them, in the ways that people write it."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check

INF = torch.inf


def behind(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def capped_window(q, k, v):
    gap = behind(q, k)
    return (9 * (q @ k.mT / 9).tanh()).masked_fill((gap < 0) | (gap >= 9), -INF).softmax(-1) @ v


def by_hand(q, k, v):
    scores = q @ k.mT - 0.1 * behind(q, k).abs()
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def divided_last(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def by_logsumexp(q, k, v):
    scores = q @ k.mT
    total = scores.logsumexp(-1, keepdim=True)
    return (scores - total).exp() @ v, total


def shifted_twice(q, k, v):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True)).log_softmax(-1).exp() @ v


def with_a_sink(q, k, v):
    scores, sink = q @ k.mT, q[:, :1, :1] + 3
    peak = torch.maximum(scores.amax(-1, keepdim=True), sink)
    weights = (scores - peak).exp()
    return weights / (weights.sum(-1, keepdim=True) + (sink - peak).exp()) @ v


def with_gains(q, k, v):
    return ((q @ k.mT).softmax(-1) * (behind(q, k) > 3) * 2) @ v


def grouped_einsum(q, k, v):
    weights = torch.einsum("htd,sd->ths", q, k[0]).softmax(-1)
    return torch.einsum("ths,se->the", weights, v[0]).flatten(1)


def keys_first(q, k, v):
    return v.mT @ (k @ q.mT).softmax(-2)


def repeated_keys(q, k, v):
    return plain(q, *(x[:2].repeat_interleave(2, 0) for x in (k, v)))


SPELLINGS = [
    plain, capped_window, by_hand, divided_last, by_logsumexp, shifted_twice, with_a_sink,
    with_gains, grouped_einsum, keys_first, repeated_keys,
]  # fmt: skip


def heads(queries=21, keys=37, dtype=torch.float32):
    shapes = (4, queries, 16), (4, keys, 16), (4, keys, 24)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def launches(trace):
    """Those that are not the merge of a split."""
    kinds = [launch.kind for launch in trace.ran]
    return len(kinds) - kinds.count("split")


@pytest.mark.quick_on("loops")
@pytest.mark.parametrize("fn", SPELLINGS)
def test_any_spelling_is_one_kernel(fn, target):
    assert launches(check(fn, heads(), target=target)) == 1


def holes(queries, keys):
    """Whole rows and whole tiles are masked."""
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[:, :, 3], mask[0, ..., keys // 4 :], mask[1, ..., : keys // 2] = False, False, False
    return mask


@pytest.mark.quick_on("loops", "cpu")
@pytest.mark.parametrize("masking", ["causal", "holes"])
def test_torchs_operator(masking, target):
    def fn(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        result = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        return result.transpose(1, 2).flatten(2)

    mask = holes(70, 150) if masking == "holes" else None
    inputs = torch.randn(2, 70, 4, 16), *torch.randn(2, 2, 150, 2, 16), mask
    trace = check(fn, inputs, target=target)
    assert launches(trace) == 1 and not trace.report.library_calls
