"""An update of part of a large input writes only that part, and reads see what eager's do."""

import pytest
import torch
import torch.nn.functional as F

from accel_backend.frontend import complaints
from tests.casekit import fresh
from tests.harness import check, running_on

ROWS, WIDTH = 300, 64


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
    trace = check(fn, arguments(), arguments(), target=target)
    written = (each for launch in trace.ran for each in launch.allocated)
    assert any(launch.written for launch in trace.ran)
    assert not [each for each in written if each.shape == (2, ROWS, WIDTH)]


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
    trace = check(append, *calls, target="cpu", dynamic=True)
    assert any(launch.written for launch in trace.ran)


@pytest.mark.quick_on("cpu")
def test_an_index_out_of_range_raises_and_spoils_nothing(target):
    cache, _, new = arguments()
    before = cache.clone()
    with running_on(target) as options, torch.no_grad(), pytest.raises(IndexError):
        torch.compile(append, backend="accel", options=options)(cache, torch.tensor([5, ROWS]), new)
    before[:, 5] = cache[:, 5]
    assert torch.equal(cache, before)


def test_verifying_adds_nothing_twice():
    got, want = (fresh(given := arguments()), fresh(given))
    with torch.no_grad():
        torch.compile(through_a_flat_view, backend="accel", options={"verify": True})(*got)
    through_a_flat_view(*want)
    torch.testing.assert_close(got[0], want[0])


def test_a_write_is_seen_by_autograd_and_through_an_alias():
    def fn(cache, view, at, new):
        cache.index_copy_(1, at, new)
        return view.amax(-1)

    cache, at, new = arguments()
    for view in (cache[0].clone(), cache[0]):
        torch._dynamo.reset()
        saved = (cache * torch.ones(1, requires_grad=True)).sum()
        with torch.no_grad():
            assert torch.equal(
                torch.compile(fn, backend="accel")(cache, view, at, new), view.amax(-1)
            )
        assert torch.equal(cache[:, at], new)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            saved.backward()
        new = new + 1


def shifted(new, old):
    new.copy_(old * 2)
    return old + 1


def shifted_and_returned(new, old):
    new[:200] = old[:200] * 2
    return new


@pytest.mark.parametrize("fn", [shifted, shifted_and_returned])
def test_inputs_that_overlap_only_in_a_later_call(fn, monkeypatch):
    monkeypatch.setattr(complaints, "_warned", set())
    memory = torch.randn(2 * ROWS, WIDTH)
    apart, overlapping = ((memory[start:][:ROWS], memory[:ROWS]) for start in (ROWS, 1))
    calls = (torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)), apart, overlapping, apart
    with pytest.warns(UserWarning, match="overlaps another"):
        trace = check(fn, *calls, target="ir", exact=True)
    assert len(trace.ran) == 3 * len(trace.plans[0].launches)


def test_a_write_records_no_gradient_and_leaves_grad_mode_as_it_was():
    def fn(cache, at, new):
        cache.index_copy_(1, at, new)
        return cache.amax(-1)

    cache, at, new = arguments()
    compiled = torch.compile(fn, backend="accel", options={"strict": True})
    result = compiled(cache, at, new)
    assert torch.equal(result, cache.amax(-1)) and torch.equal(cache[:, at], new)
    assert torch.is_grad_enabled() and not result.requires_grad
    with pytest.raises(IndexError):
        compiled(cache, at + cache.shape[1], new)
    assert torch.is_grad_enabled()
