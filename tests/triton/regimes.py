"""A program for each of the Triton target's algorithms, on the inputs that are hardest for it.

It needs no pytest, because `python -m benchmarks.gpu` runs it too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.harness import check

INF, NAN = math.inf, math.nan


@dataclass(frozen=True)
class Regime:
    plan: str  # of each launch: its schedule, and the methods of its selections
    fn: Callable
    inputs: Callable[[], tuple]
    exact: bool = True
    quick: bool = True

    def check(self, device):
        torch.manual_seed(0)
        trace = check(self.fn, self.inputs(), target="triton", device=device, exact=self.exact)
        return [launch.program.schedule for launch in trace.ran]


def described(schedules):
    return ", ".join(" ".join([s.kind, *(m.value for m in s.methods.values())]) for s in schedules)


def whole(*shape, bound=3, dtype=torch.float32):
    """Sums and products of these are exact in any order, and often tie."""
    return torch.randint(-bound, bound + 1, shape).to(dtype)


def hard_rows(length, dtype=torch.float32):
    """Random, rising, and tied; then special values; then nearly all of the lowest value."""
    rows = torch.stack([torch.randn(length) * 99, torch.arange(length) / 8, whole(length)]).to(
        dtype
    )
    if dtype.is_floating_point:
        lowest, special = -INF, [NAN, -NAN, INF, -INF, torch.finfo(dtype).smallest_normal / 2]
    else:
        lowest, special = torch.iinfo(dtype).min, [torch.iinfo(dtype).max, torch.iinfo(dtype).min]
    zeros = torch.zeros(length).copysign(torch.randn(length)).to(dtype)
    zeros[torch.randperm(length)[: len(special)]] = torch.tensor(special, dtype=dtype)
    masked = torch.full([length], lowest, dtype=dtype)
    masked[-2] = 1
    return torch.cat([rows, zeros[None], masked[None]])


def top(k, largest=True, dim=-1):
    def fn(x):
        values, indices = x.topk(k, dim, largest)
        return values, indices, 1 / values.double()  # which shows the sign of a zero

    return fn


def ordered(descending):
    def fn(x):
        values, indices = x.sort(descending=descending, stable=True)
        return values, indices, 1 / values.double() + torch.arange(x.shape[1], device=x.device)

    return fn


def below_kth(x):
    """It needs the row again, so it is not sieved."""
    return x < x.topk(512, largest=False).values[:, -1:]


def rows(length, dtype=torch.float32):
    return lambda: (hard_rows(length, dtype),)


def beams(logits, running):
    best, flat = (logits.log_softmax(-1) + running[..., None]).flatten(1).topk(5)
    return best, flat // logits.shape[-1], flat % logits.shape[-1]


def hard_beams():
    logits, running = whole(6, 2, 8300, bound=2000) / 64, whole(6, 2)
    logits[0, 1, -1] = 40  # in the last group, which is ragged
    running[1] = -1e12  # every score rounds to the same value
    logits[2, :, 3:], running[2, 0] = -INF, -INF
    logits[3, 1, 77] = NAN
    logits[4, 1, 5000], running[4, 1] = -INF, INF  # the lowest logit gives the one NaN
    logits[5, 0, 9] = INF
    return logits, running


def search(queries, corpus, allowed):
    return torch.where(allowed, queries @ corpus.T, -INF).topk(5)


def searched(count, depth, dtype=torch.float32, queries=19):
    return lambda: (
        whole(queries, depth, dtype=dtype),
        whole(count, depth, dtype=dtype),
        torch.rand(count) < 0.7,
    )


def grouped_router(x, w):
    scores = F.linear(x, w).view(-1, 6, 10)
    return scores.topk(2).values.sum(-1).topk(3)


def flat_topk(k):
    """The bias keeps two dimensions apart, so that they are reshaped into the row."""

    def fn(x, bias):
        values, indices = (x + bias).flatten(1).topk(k)
        return values, indices, values.sum(1)

    return fn


def biased(*shape):
    return lambda: (whole(*shape, bound=99), whole(*shape[:2], 1, bound=99))


def maxsim(query, docs):
    return torch.einsum("qd,ntd->nqt", query, docs).amax(-1).sum(-1)


def factors(m, k, n, dtype=torch.float32):
    return lambda: (whole(m, k, dtype=dtype), whole(n, k, dtype=dtype))


def fused_product(a, b):
    return ((a + 1) @ b.T).relu()


def experts(x, weights, bias, tokens, chosen):
    return (x[tokens, None] @ weights[chosen].mT)[:, 0] + bias[chosen]


def weighted_experts(x, weights, bias, tokens, chosen):
    rows = experts(x, weights, bias, tokens, chosen)
    return x.new_zeros(len(x), rows.shape[1]).index_add(0, tokens, rows * x[tokens, :1])


def gated_experts(*inputs):
    both = experts(*inputs)
    return both[:, :18].relu() * both[:, 19:]


def routed(dtype, is_sorted):
    def inputs():
        chosen = torch.randint(-3, 3, (150,)) * 2 % 7 - 7 * (not is_sorted)  # one is never chosen
        weights = whole(7, 37, 40, dtype=dtype)
        weights[0, 0, 0] = INF  # which must not reach the other rows of its tile
        tables = whole(50, 40, dtype=dtype), weights, whole(7, 37, dtype=dtype)
        return *tables, torch.randint(50, (150,)), chosen.sort().values if is_sorted else chosen

    return inputs


def windowed(q, k, v):
    behind = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(
        k.shape[-2], device=q.device
    )
    return (q @ k.mT / 4).masked_fill((behind < 0) | (behind >= 40), -INF).softmax(-1) @ v


def heads(queries, keys, dtype=torch.float32):
    shapes = (2, queries, 24), (2, keys, 24), (2, keys, 20)
    return [whole(*shape, bound=2, dtype=dtype) for shape in shapes]


def decoding_step(q, k, lengths):
    is_filled = torch.arange(k.shape[-2], device=k.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q[:, None], k[:, None], k.flip(-1)[:, None], is_filled)


def hamming(queries, codes):
    x = queries[:, None] ^ codes
    x = x - ((x >> 1) & 0x55)
    x = (x & 0x33) + ((x >> 2) & 0x33)
    return ((x + (x >> 4)) & 0x0F).sum(-1).topk(5, largest=False)


def nibbles(x, packed, steps):
    weights = torch.stack((packed & 15, packed >> 4), -1).view(*steps.shape, 32)
    return F.linear(x, ((weights.to(x.dtype) - 8) * steps[..., None]).flatten(1))


def codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def scans(x):
    return x.cumsum(1).cummax(1).values


def neighbours(x, at, new):
    into = at[:, None].expand_as(new)
    return x.index_add(0, at, new), x.scatter_reduce(0, into, new / new.abs().clamp(max=1), "amin")


def nucleus(logits):
    ordered, order = logits.sort(descending=True, stable=True)
    dropped = ordered.softmax(-1).cumsum(-1) > 0.7654
    return logits.masked_fill(dropped.scatter(1, order, dropped), -INF)


def peaked_and_flat(length):
    return torch.stack([3 * torch.randn(length), whole(length), torch.zeros(length)])


def ranked(rank):
    return lambda x: x.kthvalue(rank).values


REGIMES = {
    "attention": Regime("streamed", windowed, lambda: heads(150, 150), exact=False),
    "attention_in_bfloat16": Regime(
        "streamed", windowed, lambda: heads(150, 150, torch.bfloat16), exact=False, quick=False
    ),
    "decoding": Regime(
        "split, resident",
        decoding_step,
        lambda: (*heads(4, 2056)[:2], torch.tensor([700, 0])),
        exact=False,
        quick=False,
    ),
    "bits": Regime(
        "streamed insertion", hamming, lambda: (codes(5, 11), codes(300, 11)), quick=False
    ),
    "nibbles": Regime(
        "resident", nibbles, lambda: (whole(1, 1280), codes(9, 640), whole(9, 40)), quick=False
    ),
    "decoding_one_query": Regime(
        "streamed",
        decoding_step,
        lambda: (*heads(1, 704)[:2], torch.tensor([300, 0])),
        exact=False,
        quick=False,
    ),
    "scans": Regime("streamed", scans, lambda: (whole(2, 9001),), quick=False),
    "scans_of_columns": Regime("streamed", scans, lambda: (whole(1, 150, 70),), quick=False),
    "atomics": Regime(
        "resident, resident, resident, resident",
        neighbours,
        lambda: (whole(300, 20), torch.randint(300, (400,)), whole(400, 20, bound=99)),
    ),
    "cutoff": Regime("resident bisection", ranked(300), rows(700), quick=False),
    "nucleus": Regime("streamed buckets", nucleus, lambda: (peaked_and_flat(9001),), quick=False),
    "nucleus_of_few_rows": Regime(
        "split, resident sort, resident, resident bisection, resident",
        nucleus,
        lambda: (peaked_and_flat(33001)[::2],),
        quick=False,
    ),
    "cutoff_of_long_rows": Regime("streamed buckets", ranked(4000), rows(9001), quick=False),
    "short_rows": Regime("resident rounds", top(6), rows(100)),
    "short_rows_of_int64": Regime("resident rounds", top(6, False), rows(100, torch.int64)),
    "row_in_registers": Regime("resident merge", top(20, False), rows(1000)),
    "row_of_int32": Regime("resident merge", top(40), rows(700, torch.int32), quick=False),
    "row_of_bfloat16": Regime("resident merge", top(20), rows(600, torch.bfloat16), quick=False),
    "long_rows": Regime("split merge, resident rounds", top(12), rows(9001)),
    "long_rows_with_k_100": Regime(
        "split threshold, resident merge", top(100), rows(8300), quick=False
    ),
    "long_rows_of_float64": Regime(
        "split rounds, resident rounds", top(3, False), rows(9001, torch.float64), quick=False
    ),
    "columns": Regime(
        "streamed insertion", top(7, dim=0), lambda: (hard_rows(150).T.repeat(1, 8),)
    ),
    "large_k": Regime("streamed radix", top(300), rows(9001)),
    "large_k_in_registers": Regime("resident threshold", top(300), rows(2000), quick=False),
    "large_k_of_int64": Regime("resident threshold", top(128, False), rows(500, torch.int64)),
    "large_k_split": Regime("split radix, streamed threshold", below_kth, rows(33001), quick=False),
    "whole_row_sorted": Regime("resident sort", top(700), rows(700), quick=False),
    "long_sort": Regime(
        "resident sort, resident", ordered(True), lambda: (hard_rows(8201)[2:],), quick=False
    ),
    "long_sort_of_int64": Regime(
        "resident sort, resident", ordered(False), rows(8201, torch.int64), quick=False
    ),
    "long_sort_of_softmax": Regime(
        "split, resident sort, resident",
        lambda x: x.softmax(1).sort(stable=True),
        lambda: (whole(1, 12288, bound=900) / 128,),
        exact=False,
        quick=False,
    ),
    "sieve": Regime("resident, resident winners given threshold", top(100, False), rows(32771)),
    "sieve_of_int64": Regime(
        "resident, resident rounds rounds rounds", top(3), rows(16384, torch.int64), quick=False
    ),
    "sieved_search": Regime(
        "resident, streamed rounds rounds rounds",
        search,
        searched(1101, 24, torch.bfloat16, queries=70),
    ),
    "argmax": Regime("streamed argmax", lambda x: x.max(1), rows(9001)),
    "argmin_split": Regime("split argmax, resident argmax", lambda x: x.min(1), rows(33001)),
    "flat_argmax_of_transpose": Regime(
        "streamed argmax", lambda x: x.T.argmax(), lambda: (whole(90, 130),)
    ),
    "amax_of_everything": Regime("split, resident", lambda x: x.amax(), lambda: (whole(70001),)),
    "amin": Regime("streamed", lambda x: x.amin(1), rows(17001)),
    "pooling": Regime("streamed", lambda x: x.amax(1), lambda: (whole(2, 150, 70),)),
    "long_softmax": Regime(
        "split, resident", lambda x: x.softmax(1), lambda: (torch.randn(2, 40001),), False
    ),
    "beam_search": Regime("split, resident rounds rounds rounds", beams, hard_beams, exact=False),
    "sampler": Regime(
        "split, resident rounds rounds rounds",
        lambda x: (x / 2).softmax(-1).topk(4),
        lambda: (whole(3, 17000, bound=900) / 8,),
        exact=False,
        quick=False,
    ),
    "beam_search_in_two_steps": Regime(
        "split, resident rounds rounds rounds rounds",
        lambda x: x.log_softmax(-1).topk(3).values.flatten(1).topk(4),
        lambda: (torch.randn(2, 3, 17000),),
        exact=False,
        quick=False,
    ),
    "search": Regime("split insertion, resident rounds", search, searched(700, 24)),
    "search_in_bfloat16": Regime("streamed insertion", search, searched(300, 70, torch.bfloat16)),
    "nearest": Regime("streamed argmax", lambda a, b: (a @ b.T).min(1), factors(9, 7, 300)),
    "grouped_router": Regime("resident rounds rounds", grouped_router, factors(21, 40, 60)),
    "maxsim": Regime("streamed", maxsim, lambda: (whole(20, 12), whole(3, 150, 12))),
    "product": Regime("resident", fused_product, factors(300, 20, 37)),
    "product_of_float16": Regime("resident", fused_product, factors(33, 70, 37, torch.float16)),
    "product_of_float64": Regime("resident", fused_product, factors(33, 21, 37, torch.float64)),
    "product_of_int32": Regime("resident", fused_product, factors(20, 21, 9, torch.int32)),
    "product_of_int8": Regime(
        "resident", lambda a, b: a @ b.T, factors(70, 21, 37, torch.int8), quick=False
    ),
    "grouped_product": Regime("resident", experts, routed(torch.bfloat16, is_sorted=True)),
    "groups_added_up": Regime(
        "resident", weighted_experts, routed(torch.float32, is_sorted=True), quick=False
    ),
    "unsorted_groups": Regime(
        "resident", experts, routed(torch.float32, is_sorted=False), quick=False
    ),
    "gate_and_up": Regime(
        "resident",
        lambda x, both: torch.mul(*(x @ both.T).unflatten(1, (-1, 2)).unbind(2)),
        factors(40, 72, 74),
        quick=False,
    ),
    "gate_and_up_of_experts": Regime(
        "resident", gated_experts, routed(torch.bfloat16, is_sorted=True), quick=False
    ),
    "thin_product": Regime("split, resident", fused_product, factors(5, 1100, 20)),
    "two_dimensions_in_a_row": Regime("resident rounds", flat_topk(8), biased(9, 8, 32)),
    "two_dimensions_merged": Regime("resident merge", flat_topk(40), biased(9, 8, 32)),
    "two_dimensions_inserted": Regime(
        "streamed insertion", flat_topk(7), lambda: [x.double() for x in biased(9, 300, 16)()]
    ),
    "reversed_ranks": Regime(
        "resident rounds", lambda x: x.topk(6).values.flip(-1) * 2, lambda: (whole(5, 40),)
    ),
}
