"""Random draws: eager's very numbers by default, and its distributions with `fuse_random`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

import accel_backend
from lowering.rules.draws import accel
from tests.casekit import difference
from tests.direct import capture, planned
from tests.harness import running_on, traced

COUNT = 1 << 17
# The Kolmogorov-Smirnov statistic times the root of the count passes this 1 time in 10,000.
FARTHEST = 2.23


def run(fn, *args, target="cpu", fuse_random=True, seed=0):
    """The result, and the report of what ran."""
    with running_on(target) as options, traced() as trace:
        compiled = torch.compile(
            fn, backend="accel", options=options | {"fuse_random": fuse_random}
        )
        torch.manual_seed(seed)
        result = compiled(*args)
    assert trace.ran
    return result, trace.report


def race(logits):
    probs = logits.softmax(-1)
    return probs.div_(torch.empty_like(probs).exponential_()).argmax(-1)


SAMPLERS = {
    "multinomial": lambda logits: torch.multinomial(logits.softmax(-1), 1)[:, 0],
    "Categorical": lambda logits: Categorical(logits=logits, validate_args=False).sample(),
    "race": race,
    "gumbel": lambda logits: (logits - (-torch.rand_like(logits).log()).log()).argmax(-1),
}


def test_by_default_every_draw_is_eagers():
    def fn(x):
        tokens = [sampler(x * 2) for sampler in SAMPLERS.values()]
        several = torch.multinomial(x.abs().bfloat16(), 3), F.gumbel_softmax(x, hard=True)
        return *tokens, *several, F.dropout(x.T + 1, 0.3) * 2, torch.rand(3)

    x = torch.randn(9, 50)
    got, report = run(fn, x, target="ir", fuse_random=False)
    torch.manual_seed(0)
    assert not difference(list(got), list(fn(x)))
    drawn = {"aten.exponential", "aten.rand_like", "aten.bernoulli", "aten.rand"}
    assert {each.op for each in report.fallbacks} == drawn


def test_what_only_lends_its_shape_to_a_draw_stays_out_of_memory():
    def fn(x):
        return ((y := x.exp() * 2) + torch.rand_like(y)).argmax(-1)

    assert len(accel_backend.explain(fn, torch.randn(9, 50)).kernels) == 1


@pytest.mark.parametrize("fuse_random", [False, True])
def test_weights_that_eager_rejects_raise(fuse_random):
    with running_on("ir") as options:
        options |= {"fuse_random": fuse_random}
        draw = torch.compile(lambda x: x.multinomial(1), backend="accel", options=options)
        assert draw(torch.tensor([[1.0, 0.0], [0.0, 3e30]])).tolist() == [[0], [1]]
        for row in ([1, -1], [1, math.nan], [1, math.inf], [0, 0]):
            with pytest.raises(RuntimeError, match="probability tensor"):
                draw(torch.tensor([[1.0, 1.0], row]))


@pytest.mark.quick_on("cpu", "triton", "nki")
def test_every_target_makes_the_same_bits(target):
    def fn(like, key):
        return [accel.random_bits(like, key)]

    tensors = torch.empty(300, 5).T, torch.tensor([-(2**31) + 5, 1234567891], dtype=torch.int32)
    compiled = planned(capture(fn, tensors), tensors, target)
    assert compiled.plan.launches and not compiled.fallbacks, compiled
    assert not difference(compiled(*tensors), fn(*tensors), exact=True)


def test_bits_are_independent_of_their_neighbours_and_of_like_keys():
    def signs(*key):
        bits = accel.random_bits(torch.empty(COUNT), torch.tensor(key, dtype=torch.int32))
        return (bits[:, None] >> torch.arange(31) & 1) * 2.0 - 1

    bits = signs(0, 0)
    others = signs(1, 0), signs(0, 1), signs(0, -(2**31)), *(bits.roll(n, 0) for n in (1, 2, 4096))
    for other in (torch.ones_like(bits), *others):
        assert (bits.T @ other).abs().max() < 5.5 * math.sqrt(COUNT)
    assert (bits.T @ bits).triu(1).abs().max() < 5.5 * math.sqrt(COUNT)


def normal_cdf(x):
    return (1 + torch.erf(x / math.sqrt(2))) / 2


# Each draws, and then applies its distribution function, which leaves uniform numbers.
CONTINUOUS = [
    (torch.rand_like, lambda x: x),
    (lambda x: torch.rand(x.shape), lambda x: x),
    (lambda x: x.clone().uniform_(-3, 5), lambda x: (x + 3) / 8),
    (lambda x: x.clone().exponential_(2), lambda x: 1 - (-2 * x).exp()),
    (torch.randn_like, normal_cdf),
    (lambda x: x.clone().normal_(1, 3), lambda x: normal_cdf((x - 1) / 3)),
    (lambda x: torch.normal(x + 2, x + 0.5), lambda x: normal_cdf((x - 2) * 2)),
    (lambda x: torch.randint(-5, 99_995, x.shape), lambda x: (x + 5) / 100_000),
]


@pytest.mark.quick_on("cpu")
def test_distributions(target):
    def fn(x):
        coins = x.clone().bernoulli_(0.3), (x + 0.3).bernoulli(), F.dropout(x + 0.3, 0.7)
        return [draw(x) for draw, _ in CONTINUOUS], coins, torch.rand_like(x, dtype=torch.bfloat16)

    (samples, coins, coarse), report = run(fn, torch.zeros(COUNT), target=target)
    assert not report.fallbacks
    uniform = torch.stack([cdf(x.double()) for x, (_, cdf) in zip(samples, CONTINUOUS)])
    distances = (uniform.sort().values - torch.arange(COUNT) / COUNT).abs().amax(1)
    assert (distances * math.sqrt(COUNT) < FARTHEST).all(), distances
    for coin in coins:
        assert abs(coin.mean() - 0.3) < 4 * math.sqrt(0.21 / COUNT)
    assert torch.cat([uniform, torch.stack(coins)]).corrcoef().triu(1).abs().max() < 0.012
    assert coarse.unique().tolist() == [n / 256 for n in range(256)]


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_head_and_its_draw_are_one_pass(name, target):
    def fn(hidden, head):
        return SAMPLERS[name](F.linear(hidden, head).masked_fill(head[:, 0] > 0.2, -math.inf) / 0.7)

    rows, hidden, head = 4000, torch.randn(1, 16), torch.randn(24, 16) / 6
    tokens, report = run(fn, hidden.repeat(rows, 1), head, target=target)
    assert not report.fallbacks
    chances = (hidden @ head.T / 0.7).masked_fill(head[:, 0] > 0.2, -math.inf).softmax(-1)[0]
    counts, allowed = tokens.bincount(minlength=24), chances > 0
    assert not counts[~allowed].any()
    assert ((counts - rows * chances) ** 2 / (rows * chances))[allowed].sum() < 57  # chi-squared
    with running_on(target) as options:
        full_size = torch.empty(64, 256), torch.empty(50_000, 256)
        report = accel_backend.explain(
            fn, *(x.zero_() for x in full_size), options=options | {"fuse_random": True}
        )
    assert not report.library_calls and report.intermediate_bytes < 64 * 50_000 / 4


def test_draws_follow_the_seed_and_never_repeat():
    def fn(x):
        return torch.rand_like(x), torch.rand_like(x)

    with running_on("ir") as options:
        compiled = torch.compile(fn, backend="accel", options=options | {"fuse_random": True})
        calls = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            calls.append(torch.cat([*compiled(x := torch.empty(4)), *compiled(x)]))
    assert torch.equal(calls[0], calls[1])
    assert len(torch.cat(calls[1:]).unique()) == 32


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_gradient_of_dropout_has_its_mask(recomputes):
    def layer(x):
        return F.dropout(x * 3, 0.25).square()

    def fn(x):
        return checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)

    x = torch.rand(40, 50).add(1).requires_grad_()
    y, report = run(fn, x, target="ir")
    assert 0.7 < (y != 0).float().mean() < 0.8
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y / x)
    assert recomputes or not report.fallbacks
