"""Scans, long sorts and searches, against eager."""

import pytest
import torch

from tests.harness import check, explain

pytestmark = pytest.mark.quick_on("ir")


def awkward(*shape):
    """With ties, both zeros, both infinities and NaN."""
    x = (4 * torch.randn(*shape)).round() / 2
    rare = torch.rand(shape)
    x[rare < 0.01], x[rare > 0.99] = -torch.inf, torch.inf
    return x.masked_fill((rare - 0.5).abs() < 0.004, torch.nan)


def scans(x, dim):
    probabilities = x.softmax(dim)
    return probabilities.cumsum(dim), (1 + x / 64).cumprod(dim), (x > 0).cumsum(dim)


@pytest.mark.parametrize("shape, dim", [((3, 1031), 1), ((300, 37), 0), ((40, 5), 1)])
def test_sums_and_products(target, shape, dim):
    check(lambda x: scans(x, dim), (torch.randn(shape),), target=target)


@pytest.mark.parametrize("shape, dim", [((2, 301), 1), ((70, 33), 0)])
def test_extremes_keep_the_last_of_ties_and_nan(target, shape, dim):
    def fn(x):
        return *x.cummax(dim), *x.cummin(dim)

    check(fn, (awkward(*shape),), target=target, exact=True)


def test_logcumsumexp_keeps_small_beginnings(target):
    x = torch.randn(4, 200) * 30
    x[0, :3], x[1, :40], x[2, 50], x[3, 60] = -1e4, -torch.inf, torch.inf, torch.nan
    check(lambda x: x.logcumsumexp(1), (x,), target=target)


@pytest.mark.quick_on("loops")
def test_a_scan_fuses_with_what_is_around_it(target):
    def draw(logits, uniform):
        sums = logits.softmax(-1).cumsum(-1)
        return (sums < uniform * sums[:, -1:]).sum(-1)

    trace = check(draw, (torch.randn(64, 300), torch.rand(64, 1)), target=target)
    assert target == "loops" or len(trace.report.kernels) == 1


def test_a_long_sum_has_eagers_digits():
    x = torch.randn(1 << 20)
    x[5], x[-5] = 1e8, -1e8
    trace = check(lambda x: x.cumsum(0), (x,), target="cpu")
    assert len(trace.report.kernels) == 1 + (torch.get_num_threads() > 1)


@pytest.mark.slow
def test_scans_along_two_dimensions_take_two_kernels():
    check(lambda x: x.cumsum(0).cumsum(1), (torch.randn(50, 70),), target="cpu")


def sorted_both_ways(x):
    return *x.sort(stable=True), *x.sort(descending=True, stable=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.slow
def test_sorts_of_any_length(dtype):
    def rows(length):
        """Wide keys, keys that differ in their last bits, narrow ones, and mostly the last."""
        bits = torch.randint(-(2**62), 2**62, (4, length))
        x = bits if dtype == torch.int64 else awkward(4, length).to(dtype)
        x[1] = x[1, torch.randint(3, (length,))].nan_to_num() + torch.randn(length) * 2e-7
        x[2] = torch.randint(-3, 9, (length,))
        x[3, torch.rand(length) < 0.9] = x[3].nan_to_num().min()
        return (x,)

    calls = map(rows, (300, 129, 64, 1000, 2049))
    check(sorted_both_ways, *calls, target="cpu", exact=True, dynamic=True)


def test_one_long_row_is_sorted_by_all_threads():
    calls = [(torch.randint(most, (70_001,)),) for most in (64, 1 << 20, 1 << 62)]
    check(lambda x: x.sort(stable=True), *calls, target="cpu", exact=True)


def test_a_topks_positions_are_narrow_keys():
    def fn(logits):
        return logits.topk(2).indices.flatten().argsort(stable=True)

    source = explain(fn, torch.randn(40, 8)).kernels[-1].source
    assert "i32[k" in source


def test_any_rank(target):
    x = torch.randn(3, 700)
    check(lambda x: x.kthvalue(300), (x,), target=target, exact=True)


@pytest.mark.parametrize("length", [9, pytest.param(200, marks=pytest.mark.slow)])
def test_searchsorted(target, length):
    def fn(sequence, values):
        left = torch.searchsorted(sequence, values)
        return left, torch.bucketize(values, sequence[0], right=True, out_int32=True)

    sequence = awkward(3, length).nan_to_num().sort().values
    check(fn, (sequence, awkward(3, 50)), target=target, exact=True)


@pytest.mark.parametrize("count", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_isin(target, count):
    check(torch.isin, (awkward(3, 90), awkward(count) / 2), target=target, exact=True)
