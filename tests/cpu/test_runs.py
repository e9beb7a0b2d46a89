"""Several kernels in one native call, with their intermediates in memory that is reused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from accel_backend.runtime import runs
from accel_backend.runtime.buffers import shared_buffers
from tests.harness import check


def layers(x, weight):
    states = [x]
    for _ in range(6):
        states.append(F.linear(states[-1], weight).relu())
    return states[-1], states[3][1:].T


def inputs(rows):
    return torch.randn(rows, 24), torch.randn(24, 24) / 4


def test_layers_are_one_call_and_take_turns_in_two_buffers():
    trace = check(layers, *map(inputs, (20, 31, 17)), target="cpu", dynamic=True)
    run = trace.runs[0]
    assert len(trace.runs) == 3 and len(run.launches) == 6
    assert len(run.results) == 2 and len(shared_buffers(run)[0]) == 2


def test_a_run_ends_where_it_would_hold_too_much(monkeypatch):
    monkeypatch.setattr(runs, "MOST_BYTES", 1000)
    assert len(check(layers, inputs(20), target="cpu").runs) == 6


def test_calls_from_several_threads_share_no_buffer():
    function, calls = torch.compile(layers, backend="accel"), [inputs(20) for _ in range(200)]
    function(*calls[0])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda each: function(*each), calls))
    torch.testing.assert_close(results, [layers(*each) for each in calls])


def test_the_kernel_that_fails_is_named_and_the_next_call_is_sound():
    def fn(x, weight, rows):
        return F.embedding(rows, F.linear(F.linear(x, weight), weight))

    function, given = torch.compile(fn, backend="accel"), inputs(20)
    with pytest.raises(IndexError, match="fused_embedding"):
        function(*given, torch.arange(30))
    rows = torch.arange(30) % 20
    torch.testing.assert_close(function(*given, rows), fn(*given, rows))


def test_views_across_a_write_in_place_do_not_cut_the_run():
    def step(cache, at, x, weight):
        _, keys, values = F.linear(x, weight).split(8, -1)
        cache.index_copy_(0, at, keys)
        window = cache[3:]
        return values @ window[::2].T, window[1:, 2:] * 2, values[1:]

    calls = [(torch.randn(4096, 8), torch.tensor([5, 9]), *inputs(2)) for _ in range(2)]
    assert len(check(step, *calls, target="cpu").runs) == 2


@pytest.mark.parametrize("threads", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_a_team_stays_together_but_for_kernels_that_start_threads(threads):
    def fn(x, weight, at):
        for _ in range(2):
            x = F.linear(F.linear(x, weight).relu(), weight)
            x = x.new_zeros(2 * len(x), 24).index_add(0, at, x)[::2]
        return x, F.linear(x, weight).flatten().sort().values

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        trace = check(fn, (*inputs(2000), torch.randint(4000, (2000,))), target="cpu")
    finally:
        torch.set_num_threads(before)
    assert "NEEDS_THE_THREADS" in "".join(launch.source for launch in trace.runs[0].launches)
