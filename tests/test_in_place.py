"""An update of part of a large input writes only that part, and reads see what eager's do."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check

ROWS, WIDTH = 300, 64
WRITES = {f"aten.{op}_" for op in ("index_copy", "index_put", "index_add", "scatter", "copy")}


def arguments():
    return torch.randn(2, ROWS, WIDTH), torch.tensor([17, 3]), torch.randn(2, 2, WIDTH)


def append(cache, at, new):
    cache.index_copy_(1, at, new * 0.5)
    return cache[:, :20].amax(1), cache[1], cache


def through_a_flat_view(cache, at, new):
    cache.view(-1, WIDTH).index_add_(0, at, new[0] * 2)
    return cache.amax(1)


def into_slices(cache, at, new):
    before = cache[:, 5].amax(-1)
    cache[:, 4:6] = new
    cache[1, at] = new[0] + before[0]
    cache[0, 1:9] = cache[0, :8] * 2
    return before, cache[:, :20].max(1).values


def with_patterns_on_both_sides(cache, at, new):
    normalised = F.normalize(cache[0])
    cache[0, 3] = new[0, 0]
    return (new[1] @ normalised.T).sort().indices[:, :3] + 0, cache[0, :9].sum(0)


@pytest.mark.quick_on("cpu", "triton")
@pytest.mark.parametrize(
    "fn", [append, through_a_flat_view, into_slices, with_patterns_on_both_sides]
)
def test_only_the_update_is_written(fn, target):
    trace = check(fn, arguments(), arguments(), target=target, eager=WRITES)
    written = (each for launch in trace.ran for each in launch.outputs)
    assert trace.fallbacks and not [each for each in written if each.shape == (2, ROWS, WIDTH)]


def old_value_read_later(cache, at, new):
    updated = cache.index_copy(1, at, new)
    change = (updated - cache).amax(1)
    cache.copy_(updated)
    return change


def result_is_a_copy(cache, at, new):
    updated = cache.index_copy(1, at, new)
    cache.copy_(updated)
    return updated[1], updated


def source_is_the_cache(cache, at, new):
    cache.copy_(cache.index_copy(1, at, cache[:, 2:4]))
    return new + 1


@pytest.mark.parametrize("fn", [old_value_read_later, result_is_a_copy, source_is_the_cache])
def test_a_write_that_would_show_stays_a_copy(fn):
    check(fn, arguments(), target="cpu")
    given = arguments()
    results = torch.compile(fn, backend="accel")(*given)
    assert all(each.untyped_storage().data_ptr() != given[0].data_ptr() for each in results)


def test_dynamic_sizes():
    calls = [(torch.randn(2, rows, WIDTH), *arguments()[1:]) for rows in (200, 300)]
    trace = check(append, *calls, target="cpu", dynamic=True, eager=WRITES)
    assert trace.fallbacks == ["aten.index_copy_"]


def test_an_index_out_of_range_raises():
    cache, _, new = arguments()
    with torch.no_grad(), pytest.raises(IndexError):
        torch.compile(append, backend="accel")(cache, torch.tensor([0, ROWS]), new)
