"""Two products in one kernel: a softmax between them, in the ways that people write it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from lowering.ir import Carry
from lowering.loops import build_loops
from lowering.loops.interpreter import _Run, interpret_loops
from lowering.passes.folds import lower_folds
from lowering.schedule import Grid, Tiling
from tests.harness import check, running_on, traced
from tests.interpreted import tiled
from tests.lowering.kit import built

INF = torch.inf


def slow(*cases):
    return [pytest.param(each, marks=pytest.mark.slow) for each in cases]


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


def with_a_joined_sink(q, k, v):
    logits = torch.cat([q @ k.mT, q[:, :1, :1].expand(-1, q.shape[1], 1) + 3], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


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
    with_a_joined_sink, with_gains, grouped_einsum, keys_first, repeated_keys,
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


@pytest.mark.quick_on("cpu")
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


@pytest.mark.quick_on("cpu")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(target):
    slopes, documents = torch.rand(4), torch.arange(150) // 40

    def score_mod(score, batch, head, query, key):
        return score.tanh() - slopes[head] * (query - key)

    def mask_mod(batch, head, query, key):
        return (query > key) & (query - key < 30) & (documents[query] == documents[key])

    def fn(q, k, v):
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        result, others = flex_attention(q, k, v, score_mod, mask, **options)
        return result, others.lse

    mask = create_block_mask(mask_mod, None, None, 150, 150, "cpu")
    inputs = torch.randn(2, 150, 4, 16).transpose(1, 2), *torch.randn(2, 2, 2, 150, 16)
    with running_on(target) as options, traced() as trace:
        got = torch.compile(fn, backend="accel", options=options)(*inputs)
    torch.testing.assert_close(got, fn(*inputs), check_stride=True)
    assert launches(trace) == 1 and not trace.fallbacks


def chosen(relevance, inside, outside):
    return torch.full(relevance.shape, outside).scatter(-1, relevance.topk(12).indices, inside)


def under_a_sum(relevance, q, k, v):
    scores = torch.einsum("thd,sd->ths", q, k) / 4 + chosen(relevance, 0.0, -INF)[:, None]
    return scores.softmax(-1) @ v


def under_a_fill(relevance, q, k, v):
    scores = (q.transpose(0, 1) @ k.T).tanh() - 0.01 * behind(relevance, k)
    scores = scores.masked_fill(~chosen(relevance, True, False), -INF)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def under_torchs_operator(relevance, q, k, v):
    mask = chosen(relevance, True, False) & (behind(relevance, k) < 150)
    q, k, v = q.transpose(0, 1)[None], k[None, None], v[None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("fn", [under_a_sum, *slow(under_a_fill, under_torchs_operator)])
def test_only_the_chosen_keys_are_read(fn, target):
    inputs = torch.randn(9, 300), torch.randn(9, 12, 16), *torch.randn(2, 300, 16)
    trace = check(fn, inputs, target=target)
    kernels = [launch.program.kernel for launch in trace.ran]
    assert all(300 not in [axis.size for axis in each.axes] for each in kernels if each.dots)
    assert launches(trace) == 2


def summed_over_heads(q, k, weights):
    return (torch.einsum("thd,sd->ths", q, k).relu() * weights[..., None]).sum(1).topk(9)


def multiplied_over_heads(q, k, weights):
    relevance = (weights[:, None] @ (q @ k.T).relu()).squeeze(1)
    return relevance.masked_fill(behind(relevance, k) > -20, -INF).topk(9)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("fn", [multiplied_over_heads, *slow(summed_over_heads)])
def test_an_indexer_streams_into_its_topk(fn, target):
    inputs = torch.randn(20, 4, 16), torch.randn(20_001, 16), torch.rand(20, 4)
    trace = check(fn, inputs, target=target)
    assert target != "cpu" or trace.report.intermediate_bytes < 20 * 20_001


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("rows", [40, *slow(1)])
def test_gate_and_up_share_a_kernel(rows, target):
    def fn(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    trace = check(fn, (torch.randn(rows, 64) / 8, *torch.randn(2, 150, 64)), target=target)
    assert target != "cpu" or launches(trace) == 1


def tiles_visited(fn, *inputs):
    """By the loop interpreter, with tiles of 8 queries and 8 keys."""
    kernel = lower_folds(built(fn, *inputs), tests_tiles=True)
    (carry,) = (stage for stage in kernel.stages if isinstance(stage, Carry))
    cuts = Grid(kernel.rows[-1], 8), Tiling(carry.over[0], 8)
    loops = build_loops(replace(tiled(kernel), constraints=cuts))
    loaded = [next(x for x in inputs if x.shape == each.shape) for each in kernel.inputs]
    with mock.patch.object(_Run, "multiply", autospec=True, side_effect=_Run.multiply) as multiply:
        torch.testing.assert_close(interpret_loops(loops, loaded)[0], fn(*inputs), equal_nan=True)
    return multiply.call_count // 2


@pytest.mark.parametrize(
    ("is_masked", "tiles"),
    [
        (lambda gap, lengths: gap < 0, 10),
        (lambda gap, lengths: ~((gap >= 0) & (gap <= 8)), 7),
        (lambda gap, lengths: gap.abs() > 1, 10),
        (lambda gap, lengths: gap < 9, 6),
        (lambda gap, lengths: torch.ones(gap.shape).tril() == 0, 10),
        (lambda gap, lengths: torch.arange(32) >= lengths, 8),
    ],
    ids=["causal", "window", "band", "empty rows", "tril", "filled length"],
)
def test_masked_tiles_are_skipped(is_masked, tiles):
    def fn(q, k, v, lengths):
        return (q @ k.T).masked_fill(is_masked(behind(q, k), lengths), -INF).softmax(-1) @ v

    inputs = torch.randn(31, 4), torch.randn(32, 4), torch.randn(32, 3), torch.tensor([9])
    assert tiles_visited(fn, *inputs) == tiles


def decode(q, k, v, filled):
    mask = torch.arange(k.shape[2]) < filled
    return F.scaled_dot_product_attention(q, k, v, mask[None], enable_gqa=True)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("queries", [3, *slow(1)], ids=["grouped", "lone"])
def test_a_decoding_step_is_split_along_a_growing_cache(queries, target):
    def step(length):
        return (
            torch.randn(1, queries, 1, 32),
            *torch.randn(2, 1, 1, length, 32),
            torch.tensor(12_345),
        )

    trace = check(decode, step(20_001), step(23_000), target=target, dynamic=target == "cpu")
    assert trace.report.intermediate_bytes < 20_001 or target not in ("cpu", "loops")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("queries", [1, 3, 70])
def test_other_types(queries, dtype):
    inputs = (x[None] for x in heads(queries, 150, dtype))
    check(lambda q, k, _: F.scaled_dot_product_attention(q, k, k), tuple(inputs), target="cpu")


@pytest.mark.quick_on("loops")
def test_infinities_and_scores_far_apart(target):
    q, k, v = heads(21, 150)
    bias = 60 * torch.randn(21, 150)
    bias[0], bias[1, :140], bias[2, 70], bias[3, 149] = -INF, -INF, INF, torch.nan
    bias[4] = torch.finfo().min
    check(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, (q, k, v, bias), target=target)


def test_weights_that_are_returned_are_written():
    def fn(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert launches(check(fn, heads(), target="ir")) > 1
