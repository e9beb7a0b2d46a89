"""`mode="reduce-overhead"`: what is replayed, and in how much memory."""

import gc
from unittest import mock

import pytest
import torch

from accel_backend.runtime.cuda_graphs import Replayer
from benchmarks.gpu_checks import check_mode, check_no_synchronisation

GPU = torch.device("cuda", 0)
MB = 1 << 20


@pytest.fixture
def replays():
    gc.collect()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as spy:
        yield spy


def zeros(*shape):
    return torch.zeros(shape, device=GPU)


def step(args):
    x, count = args
    count.add_(1)
    doubled = x * 2
    return doubled, doubled[1:].T, x[2], x[:0] + 1, None


def test_a_compiled_function_is_replayed():
    check_mode("reduce-overhead")


def test_a_compiled_function_can_be_captured_by_its_caller():
    check_no_synchronisation()


def test_replays_give_fresh_results_with_eagers_aliasing(replays):
    replayer, x, count = Replayer(step, GPU, steps=3), zeros(3, 4), zeros()
    results = [replayer([x.fill_(n), count]) for n in range(4)]
    assert (replays.call_count, count) == (3, 4)
    for n, (doubled, turned, row, empty, nothing) in enumerate(results):
        assert (doubled == 2 * n).all() and empty.shape == (0, 4) and nothing is None
        assert (turned.data_ptr(), turned.stride()) == (doubled[1].data_ptr(), (1, 4))
        assert row.data_ptr() == x[2].data_ptr()


def test_a_recording_is_only_for_its_own_addresses_and_stream(replays):
    replayer, x, count = Replayer(step, GPU, steps=3), zeros(3, 4), zeros()
    for _ in range(2):
        replayer([x, count])
    assert (replayer([x + 1, count])[0] == 2).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        replayer([x, count])
    assert (replays.call_count, count) == (1, 4)


def test_all_recordings_share_the_memory_of_one(replays):
    replayers = [Replayer(lambda args, n=n: [args[0] + n], GPU, steps=9) for n in range(3)]
    inputs = [zeros(3 * MB) + n for n in range(4)]  # 12 MB each
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(3):
        for n, replayer in enumerate(replayers):
            assert [replayer([x])[0][-1].item() for x in inputs] == [n, n + 1, n + 2, n + 3]
    assert replays.call_count == 2 * len(replayers) * len(inputs)
    assert torch.cuda.memory_allocated() < allocated + MB
    assert torch.cuda.memory_reserved() < reserved + 3 * 12 * MB


def test_ever_larger_calls_stop_being_recorded(replays):
    replayer, x = Replayer(lambda args: [(args[0] + 1).sum()], GPU, steps=3), zeros(8 * MB)
    for length in range(4 * MB, 8 * MB, MB // 2):
        assert replayer([x[:length]]) == replayer([x[:length]])
    assert 1 <= replays.call_count <= 3


def test_results_that_cost_more_to_copy_than_to_launch_are_not_recorded(replays):
    replayer, x = Replayer(lambda args: [args[0] + 1], GPU, steps=3), zeros(2 * MB)
    assert all(replayer([x])[0][0] == 1 for _ in range(3))
    assert replays.call_count == 0


def test_an_operator_that_waits_leaves_later_captures_and_the_allocator_sound(replays, caplog):
    x, count = zeros(3, 4), zeros()
    earlier, later = (Replayer(step, GPU, steps=3) for _ in range(2))
    waiting = Replayer(lambda args: [(args[0] + 1).sum().item()], GPU, steps=3)
    for _ in range(3):
        earlier([x, count])
        assert waiting([x]) == [12]
    assert caplog.text.count("cannot be captured") == 1
    assert [later([x, count])[0].sum() for _ in range(3)] == [0] * 3
    assert count == 6 and replays.call_count == 4

    large = zeros(16 * MB)
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()  # which frees nothing while torch takes a capture to be under way
    assert torch.cuda.memory_reserved() <= reserved - 64 * MB
