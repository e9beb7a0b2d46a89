"""The workloads' kinds at random sizes, large enough for tiles, splits and their ragged ends.

Most data are small whole numbers, so that sums are exact and rows are full of ties.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.casekit import StableTopk, difference
from tests.cpu.regimes import ascending, awkward, whole
from tests.direct import capture, planned

INF = torch.inf
KINDS = []
SEEDS = range(420)


@dataclass
class Case:
    fn: Callable
    tensors: list
    exact: bool = True


class Dice(random.Random):
    def __init__(self, seed, elements):
        super().__init__(seed)
        self.elements = elements * self.choice([0.03, 0.2, 1]) * self.uniform(0.5, 1)

    def flip(self, chance=0.5):
        return self.random() < chance

    def size(self, most):
        """As likely in one octave as in another, and often a round number."""
        size = int(2 ** self.uniform(1, math.log2(max(most, 3))))
        unit = self.choice([1, 1, 1, 8, 16, 64, 128, 1024])
        return size // unit * unit or size

    def rest(self, *sizes):
        """The size that with these makes up the elements."""
        size, unit = int(self.elements / math.prod(sizes)), self.choice([1, 1, 64, 1024])
        return max(size // unit * unit or size, 4)

    def matrix(self):
        rows = 1 if self.flip(0.15) else self.size(self.choice([4, 40, self.elements / 8]))
        return rows, self.rest(rows)

    def k(self, most):
        return min(self.size(self.choice([16, 16, 300, 3000])), most)

    def laid_out(self, x):
        """Dense, transposed, or with a gap after each row."""
        return self.choice([x, x, x, x.mT.contiguous().mT, F.pad(x, (1, 0))[..., 1:]])

    def scores(self, shape):
        dtype = self.choice([*[torch.float32] * 4, torch.bfloat16, torch.int32, torch.int8])
        makers = [whole, awkward, ascending, torch.randn] if dtype.is_floating_point else [whole]
        return self.laid_out(self.choice(makers)(shape).to(dtype))

    def factors(self):
        """Rows, depth and columns."""
        rows = self.choice([1, 1, 2, 3, 4, 8, 9, 17, self.size(300), self.size(300)])
        depth = self.size(self.elements / max(rows, 100))
        return rows, depth, self.rest(max(depth, rows))


def kind(build):
    KINDS.append(build)
    return build


def draw(seed, elements):
    """Each kind takes its turn. `elements` bounds the largest tensor, roughly.

    Also says whether to trace it with dynamic sizes.
    """
    torch.manual_seed(seed)
    dice = Dice(seed, elements)
    return KINDS[seed % len(KINDS)](dice), dice.flip(0.25)


def compare(seed, target, elements, device="cpu"):
    case, is_dynamic = draw(seed, elements)

    def fn(*tensors):
        return tree_leaves(case.fn(*tensors))

    tensors = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
        for x in case.tensors
    ]
    compiled = planned(capture(fn, tensors, is_dynamic), tensors, target)
    # A GPU leaves bare products to the vendor's library.
    assert compiled.plan.launches or device == "cuda", str(compiled)
    with StableTopk():
        want = fn(*case.tensors)
    fault = difference([x.cpu() for x in compiled(*tensors)], want, case.exact)
    assert not fault, f"{fault}, with {[x.shape for x in tensors]}\n{compiled}"


@kind
def topk(dice):
    x, largest = dice.scores(dice.matrix()), dice.flip(0.7)
    k = dice.k(x.shape[1])
    return Case(lambda x: x.topk(k, 1, largest), [x])


@kind
def biased_topk(dice):
    """All scores lie on one side of zero, so that padding or stale memory would win."""
    (rows, columns), largest = dice.matrix(), dice.flip(0.7)
    k, shift = dice.k(columns), -200 if largest else 200
    tensors = [dice.laid_out(whole((rows, columns))), whole((columns,))]
    return Case(lambda x, bias: (x * 2 + bias + shift).topk(k, 1, largest), tensors)


@kind
def sampling(dice):
    x = torch.randn(dice.matrix())
    k = dice.k(x.shape[1])
    return Case(lambda x: (x / 0.7).log_softmax(1).topk(k).values, [dice.laid_out(x)], False)


@kind
def search(dice):
    rows, depth, columns = dice.factors()
    k, dtype = dice.k(columns), dice.choice([torch.float32, torch.bfloat16, torch.int8])

    def fn(queries, corpus, allowed):
        return torch.where(allowed > 0, queries @ corpus.float().T - 9000, -INF).topk(k)

    corpus = dice.laid_out(whole((columns, depth)).to(dtype))
    return Case(fn, [whole((rows, depth)), corpus, whole((columns,))])


@kind
def hidden_items(dice):
    rows, depth, columns = dice.factors()
    k, count = dice.k(columns), dice.size(min(rows * columns, 5000))

    def fn(users, items, seen_by, seen):
        return (users @ items.T).index_put((seen_by, seen), users.new_full((), -INF)).topk(k)

    pairs = [torch.randint(size, (count,)) for size in (rows, columns)]
    return Case(fn, [whole((rows, depth)), whole((columns, depth)), *pairs])


@kind
def sort(dice):
    descending = dice.flip()
    return Case(lambda x: x.sort(descending=descending, stable=True), [dice.scores(dice.matrix())])


@kind
def nucleus(dice):
    rows, columns = dice.matrix()
    budget = columns * dice.random() + 0.5

    def fn(x):
        ordered, order = x.sort(descending=True, stable=True)
        beyond = ordered.abs().cumsum(1) > budget
        return x.masked_fill(torch.zeros_like(beyond).scatter(1, order, beyond), -INF)

    return Case(fn, [whole((rows, columns))])


@kind
def extremes(dice):
    return Case(lambda x: (*x.max(1), x.argmin(0)), [dice.scores(dice.matrix())])


@kind
def reductions(dice):
    shape = []
    for _ in range(dice.choice([0, 1, 2, 2, 3])):
        shape.append(dice.size((dice.elements / math.prod(shape)) ** 0.7))
    shape.append(dice.rest(*shape))
    dice.shuffle(shape)
    dims = dice.sample(range(len(shape)), dice.randint(1, len(shape)))
    forms = [
        lambda x, other: (x * other).amax(dims),
        lambda x, other: torch.where(other > 0, x, 0).sum(dims),
        lambda x, other: (x.amin(dims), (x + other).sum(dims)),
        lambda x, other: x - (x + other).amax(dims, keepdim=True),
    ]
    return Case(dice.choice(forms), [whole(shape), whole([dice.choice([n, 1]) for n in shape])])


@kind
def scans(dice):
    x = dice.laid_out(whole(dice.matrix()))
    return Case(lambda x: (x.cumsum(1), x.cummax(1).values), [x])


@kind
def folds(dice):
    forms = [lambda x: x.softmax(1), lambda x: (x.var(1), F.layer_norm(x, x.shape[1:]))]
    return Case(dice.choice(forms), [dice.laid_out(torch.randn(dice.matrix()))], False)


@kind
def product(dice):
    rows, depth, columns = dice.factors()
    weights = whole((columns, depth)).to(dice.choice([torch.float32, torch.bfloat16, torch.int8]))
    tensors = [dice.laid_out(whole((rows, depth))), dice.laid_out(weights), whole((columns,))]
    return Case(lambda x, weights, steps: (x @ weights.float().T * steps).relu(), tensors)


@kind
def gated_product(dice):
    rows, depth, columns = dice.factors()
    tensors = [whole((rows, depth)), whole((columns, depth)), whole((columns, depth))]
    return Case(lambda x, gate, up: (x @ gate.T).relu() - x @ up.T, tensors)


@kind
def four_bit_product(dice):
    (rows, depth, columns), group = dice.factors(), dice.choice([32, 64, 128])
    groups = max(depth // group, 1)

    def fn(x, packed, steps):
        codes = torch.stack((packed & 15, packed >> 4), -1).view(columns, groups, group)
        return x @ ((codes.float() - 8) * steps[..., None]).flatten(1).T

    packed = torch.randint(256, (columns, groups * group // 2), dtype=torch.uint8)
    return Case(fn, [whole((rows, groups * group)), packed, whole((columns, groups))])


@kind
def hamming_search(dice):
    rows, depth = dice.choice([1, 2, 7]), dice.size(600)
    columns = dice.rest(rows, depth)
    k = dice.k(columns)

    def fn(queries, codes):
        x = queries[:, None] ^ codes
        x = x - ((x >> 1) & 0x55)
        x = (x & 0x33) + ((x >> 2) & 0x33)
        return ((x + (x >> 4)) & 15).sum(-1).topk(k, largest=False)

    return Case(fn, [torch.randint(256, (n, depth), dtype=torch.uint8) for n in (rows, columns)])


@kind
def experts(dice):
    count, tokens, depth = dice.size(20), dice.size(400), dice.size(300)
    chosen = torch.randint(count, (tokens,))
    weights = whole((count, min(dice.rest(count, depth), 300), depth))
    tensors = [whole((tokens, depth)), weights, chosen.sort().values if dice.flip() else chosen]
    return Case(lambda x, weights, chosen: torch.bmm(x[:, None], weights[chosen].mT), tensors)


@kind
def maxsim(dice):
    queries, tokens, depth = dice.size(70), dice.size(200), dice.size(130)
    documents = dice.rest(tokens, max(depth, queries))

    def fn(q, c, kept):
        scores = torch.einsum("qd,ntd->nqt", q, c)
        return scores.masked_fill(kept[:, None] < 0, -999).amax(-1).sum(-1)

    shapes = (queries, depth), (documents, tokens, depth), (documents, tokens)
    return Case(fn, [*map(whole, shapes)])


@kind
def cross_entropy(dice):
    rows, depth, columns = dice.factors()
    x, weights = torch.randn(rows, depth), torch.randn(columns, depth) / math.sqrt(depth)
    tensors = [x, weights, torch.randint(columns, (rows,))]
    return Case(lambda x, weights, labels: F.cross_entropy(x @ weights.T, labels), tensors, False)


@kind
def window_attention(dice):
    heads, depth, queries = dice.choice([1, 2, 6]), dice.size(130), dice.size(500)
    queries = dice.choice([1, queries])
    keys = queries + dice.rest(heads, max(queries, depth))
    window = dice.size(keys)

    def fn(q, k, v):
        at = torch.arange(keys, device=q.device)
        behind = at[keys - queries :, None] - at
        return (q @ k.mT / 8).masked_fill((behind < 0) | (behind > window), -INF).softmax(-1) @ v

    return Case(fn, [torch.randn(heads, n, depth) for n in (queries, keys, keys)], False)


@kind
def scatter(dice):
    (width, count), places = dice.matrix(), dice.size(3000)
    forms = [
        lambda x, index: x.new_zeros(places, width).index_add(0, index, x),
        lambda x, index: x.new_zeros(places, width).index_reduce(0, index, x, "amax"),
    ]
    return Case(dice.choice(forms), [whole((count, width)), torch.randint(places, (count,))])


@kind
def lookups(dice):
    rows, columns = dice.matrix()
    x, index = dice.laid_out(whole((rows, columns))), torch.randint(columns, (rows, columns // 3))
    return Case(lambda x, index: x.gather(1, index).amax(1), [x, index])
