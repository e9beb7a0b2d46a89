"""Scatters in each of their forms: real ones, masks, and selects."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, explain

ROWS, WIDTH, COUNT = 150, 40, 400


def arguments(dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    x, new = (torch.randint(-4, 5, (n, WIDTH)).to(dtype) for n in (ROWS, COUNT))
    return x, torch.randint(ROWS - 20, (COUNT,)), new


def spread(at, like):
    return at[:, None].expand_as(like)


REAL = {
    "index_add": lambda x, at, new: x.index_add(0, at, new * 2, alpha=3),
    "into zeros": lambda x, at, new: torch.zeros_like(x).index_add(0, at, new) * 2,
    "counts": lambda x, at, new: at.new_zeros(ROWS).scatter_add(0, at, torch.ones_like(at)),
    "along rows": lambda x, at, new: x.T.scatter_add(1, (at + new.T.long()).abs(), new.T),
    "last wins": lambda x, at, new: x.scatter(0, spread(at, new), new),
    "two lookups": lambda x, at, new: x.index_put((at, -at % WIDTH), new[:, 0], accumulate=True),
    "one after another": lambda x, at, new: x.index_add(0, at, new).index_add(0, at + 1, new),
    "maximum": lambda x, at, new: x.scatter_reduce(
        0, spread(at, new), new / 0, "amax", include_self=False
    ),
    "histogram": lambda x, at, new: (new / new[0]).histc(50, -3, 3),
    "minimum": lambda x, at, new: x[:, 0].scatter_reduce(0, at, new[:, 0], "amin"),
    "mean": lambda x, at, new: x.scatter_reduce(0, spread(at, new), new, "mean"),
}


def scatters_in(trace):
    return [each for launch in trace.ran for each in launch.program.kernel.scatters]


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", REAL)
def test_a_real_scatter(name, target):
    assert scatters_in(check(REAL[name], arguments(), target=target))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool], ids=str)
def test_other_types(dtype):
    def fn(x, at, new):
        return x.index_add(0, at, new), x.T.scatter(1, (at + new.T.long()).abs(), new.T)

    assert scatters_in(check(fn, arguments(dtype), target="cpu", exact=True))


def test_dynamic_sizes():
    x, at, new = arguments()
    trace = check(
        REAL["mean"], (x, at, new), (x[:140], at[9:], new[9:]), target="cpu", dynamic=True
    )
    assert len(trace.plans) == 1


@pytest.mark.quick_on("cpu")
def test_gradients_of_lookups(target):
    def fn(x, at, new):
        return F.embedding(at, x, padding_idx=3) * new + x[at] + x.gather(0, spread(at, new))

    x, at, new = arguments()
    assert scatters_in(check(fn, (x.requires_grad_(), at, new), target=target, grad=True))


@pytest.mark.quick_on("loops")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode, target):
    def fn(table, at, offsets, weights):
        rest = {"sum": {"per_sample_weights": weights}, "mean": {"padding_idx": 3}}.get(mode, {})
        ragged = F.embedding_bag(at, table, offsets, mode=mode, include_last_offset=True, **rest)
        return ragged, F.embedding_bag(at.view(-1, 8), table, mode=mode)

    table, at, new = arguments()
    table[at[5]] = table[at[8]] = torch.nan
    offsets = torch.tensor([0, 0, 5, 90, 90, 300, COUNT, COUNT])
    assert scatters_in(check(fn, (table, at, offsets, new[:, 0]), target=target))


def test_a_count_whose_length_is_asserted():
    def fn(at):
        counts = at.bincount(minlength=ROWS)
        torch._check(counts.shape[0] == ROWS)
        return counts * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert scatters_in(check(fn, arguments()[1:2], target="ir"))


def test_sums_are_repeatable():
    x, at, new = torch.randn(50, 256), torch.randint(50, (4000,)), torch.randn(4000, 256)
    function = torch.compile(lambda: x.index_add(0, at, new), backend="accel")
    assert all(torch.equal(function(), function()) for _ in range(5))


def hide_pairs(queries, items, seen):
    scores = queries @ items.T
    scores[seen[:, 0] % len(queries), seen[:, 1]] = -torch.inf
    return scores.topk(5)


def hide_for_each_row(queries, items, seen):
    return (queries @ items.T).scatter(1, seen, -torch.inf).topk(5)


def hide_for_all(queries, items, seen):
    return (queries @ items.T).index_fill(1, seen[0], -torch.inf).topk(5)


def penalise(queries, items, seen):
    scores = queries @ items.T
    old = scores.gather(1, seen)
    return scores.scatter(1, seen, torch.where(old < 0, old * 1.5, old / queries[:, :1])).topk(5)


HIDING = [hide_pairs, hide_for_each_row, hide_for_all, penalise]


def search(rows, items):
    queries, corpus = (torch.randint(1, 9, (n, 16)).float() for n in (rows, items))
    return queries, corpus - 4, torch.randint(items, (rows, 70))


@pytest.mark.quick_on("loops")
@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("fn", HIDING)
def test_a_mask_stands_for_a_scatter(fn, rows, target):
    check(fn, search(rows, 700), target=target)


@pytest.mark.parametrize("fn", HIDING)
def test_scores_stay_out_of_memory(fn):
    report = explain(fn, *search(64, 50_000), target="cpu")
    assert not report.fallbacks and report.intermediate_bytes < 64 * 50_000 * 4 / 16


@pytest.mark.parametrize("name", ["index_add", "counts", "along rows"])
def test_an_index_out_of_range_raises(name):
    x, at, new = arguments()
    at[7] = 10**9
    with pytest.raises(IndexError):
        torch.compile(REAL[name], backend="accel")(x, at, new)
