"""The bookkeeping of recorded calls, with a stand-in for CUDA."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel_backend.runtime import cuda_graphs
from accel_backend.runtime.cuda_graphs import Replayer


class Graph(TorchDispatchMode):
    """Records operators with their very tensors, and holds back writes, as a capture does."""

    replays = 0

    def capture_begin(self, pool, capture_error_mode):
        self.steps = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = args[0] if func._schema.is_mutable else func(*args)
        if not func.is_view:
            self.steps.append((func, args, result))
        return result

    def replay(self):
        Graph.replays += 1
        for func, args, result in self.steps:
            result.copy_(func(*args))

    def pool(self):
        return 0


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(cuda_stream=0, capturing=False)
    for name, stand_in in {
        "CUDAGraph": Graph,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "current_stream": lambda: state,
        "is_current_stream_capturing": lambda: state.capturing,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graphs, "_capture_stream", lambda _: None)
    monkeypatch.setattr(Graph, "replays", 0)
    return state


def step(args):
    x, count = args
    count.add_(1)
    doubled = x * 2
    return doubled, doubled[1:].T, x[2], None


def test_replays_give_fresh_results_with_eagers_aliasing(cuda):
    replayer, x, count = Replayer(step, "cuda"), torch.zeros(3, 4), torch.zeros(())
    results = [replayer([x.fill_(n), count]) for n in range(4)]
    assert (Graph.replays, count) == (3, 4)
    for n, (doubled, turned, row, nothing) in enumerate(results):
        assert (doubled == 2 * n).all() and nothing is None
        assert (turned.data_ptr(), turned.stride()) == (doubled[1].data_ptr(), (1, 4))
        assert row.data_ptr() == x[2].data_ptr()


def test_a_recording_is_only_for_its_own_addresses_and_stream(cuda):
    replayer, x, count = Replayer(step, "cuda"), torch.zeros(3, 4), torch.zeros(())
    for _ in range(2):
        replayer([x, count])
    assert (replayer([torch.ones(3, 4), count])[0] == 2).all()
    cuda.cuda_stream = 1
    replayer([x, count])
    cuda.cuda_stream, cuda.capturing = 0, True
    replayer([x, count])
    assert (Graph.replays, count) == (1, 5)


def test_a_call_that_cannot_be_captured_still_runs(cuda, caplog):
    replayer, x = Replayer(lambda args: [args[0].sum().item()], "cuda"), torch.ones(3)
    assert [replayer([x]) for _ in range(3)] == [[3.0]] * 3
    assert caplog.text.count("cannot be captured") == 1
