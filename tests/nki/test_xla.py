"""The launch path on real torch-xla with its CPU plugin. The simulator stands in for the chip."""

import os

import ml_dtypes
import pytest
import torch
from torch.utils._pytree import tree_leaves

from accel_backend.nki import sdk, simulated
from accel_backend.nki.simulator.launch import Kernel
from tests.nki.kernels import whole

pytestmark = pytest.mark.slow


@pytest.fixture
def xla():
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    pytest.importorskip("torch_xla.debug.metrics")
    return pytest.importorskip("torch_xla")


class Chip:
    """Simulating goes through the host, so a second call is given the results of the first."""

    def __init__(self):
        self.results, self.replayed = {}, 0
        self._simulate = Kernel.__call__

    def launch(self, kernel, *args):
        tensors = [x for x in args if torch.is_tensor(x)]
        assert all(x.device.type == "xla" and x.dtype != torch.int64 for x in tensors)
        if kernel.function in self.results:
            self.replayed += 1
        else:
            arrays = self._simulate(kernel, *map(as_array, tensors), *args[len(tensors) :])
            results = [as_tensor(x).to(tensors[0].device) for x in tree_leaves(arrays)]
            self.results[kernel.function] = results if isinstance(arrays, tuple) else results[0]
        return self.results[kernel.function]


def as_array(x):
    x = x.cpu().contiguous()
    is_bfloat16 = x.dtype == torch.bfloat16
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else x.numpy()


def as_tensor(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(x)


@pytest.fixture
def chip(monkeypatch):
    chip = Chip()
    monkeypatch.setattr(Kernel, "__call__", lambda *args: chip.launch(*args))
    monkeypatch.setattr(sdk, "what_to_install", lambda device_type: None)
    with simulated():
        yield chip


def distinct(*shape):
    return torch.randperm(torch.Size(shape).numel()).view(shape).float()


def search():
    return (
        (lambda q, c, m: (q @ c.T).masked_fill(m, -99).amax(1)),
        whole(9, 8),
        whole(40, 8),
        whole(40) > 0,
    )


def transposed_topk():
    return (lambda x: (x.T * 2).topk(3)), distinct(20, 300)


def few_long_rows():
    return (lambda x: x.topk(4)), distinct(2, 40_000)


def bfloat16_in_another_layout():
    return (lambda x: x.T * 2 + 1), whole(30, 20, dtype=torch.bfloat16)


def slice_of_an_eager_result():
    return (lambda x: x.T.sin()[1:, :5].amax(1)), whole(12, 10)


def int64_in_and_out():
    return (lambda x, y: torch.where(x > 0, x, y)), whole(5, 7).long() << 40, whole(7).long()


def lookup():
    return (lambda table, rows: table[rows].amax(1)), whole(50, 16), torch.randint(50, (9,)).int()


PROGRAMS = [
    *(search, transposed_topk, few_long_rows, bfloat16_in_another_layout, slice_of_an_eager_result),
    *(int64_in_and_out, lookup),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_launch_stays_on_the_device_and_never_waits(xla, chip, program):
    fn, *inputs = program()
    compiled = torch.compile(fn, backend="accel", options={"strict": True})
    moved = [x.to(xla.device()) for x in inputs]
    results = [x.cpu() for x in tree_leaves(compiled(*moved))]
    torch.testing.assert_close(results, tree_leaves(fn(*inputs)))

    metrics = xla.debug.metrics
    metrics.clear_all()
    compiled(*moved)
    assert chip.replayed
    assert not metrics.executed_fallback_ops()
    assert not {"ExecuteTime", "TransferFromDeviceTime"} & set(metrics.metric_names())
