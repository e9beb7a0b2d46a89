"""The GPU's launch path, through Triton's own launcher and compiler, with a stand-in driver."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget

from accel_backend import UnsupportedError
from accel_backend.runtime import triton as runtime
from accel_backend.runtime.triton.triton_compat import Interpreter
from lowering.targets.triton import Gpu, TritonTarget
from tests.harness import check


class Driver:
    """Two GPUs, whose kernels run in the interpreter. Tensors are taken to be on the second."""

    def __init__(self):
        self.device, self.streams, self.capturing = 0, [10, 11], False
        self.launches = []
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (None, "function", 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 227 << 10},
        )

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.streams[device]

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *args):
            self.launches.append(
                SimpleNamespace(device=self.device, stream=stream, source=source, options=metadata)
            )
            Interpreter(source.fn)[(x * y * z,)](*args)

        return launch

    @contextlib.contextmanager
    def on(self, device):
        before, self.device = self.device, device if isinstance(device, int) else device.index
        yield
        self.device = before


@pytest.fixture
def driver(monkeypatch, tmp_path):
    driver = Driver()

    def open_runtime(_, options):
        target = TritonTarget(Gpu(), "cpu", options.autotune)
        return runtime.GpuRuntime(target, torch.device("cuda", 1))

    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(runtime, "open_runtime", open_runtime)
    monkeypatch.setattr("accel_backend.runtime._NATIVE_TARGETS", {"cpu": "triton"})
    monkeypatch.setattr(torch.cuda, "device", driver.on)
    monkeypatch.setattr(torch.cuda, "current_device", driver.get_current_device)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "stand-in")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: driver.capturing)
    return driver


def pool(x):
    return x.amax(1)


def test_launches_on_the_tensors_device_in_its_current_stream(driver):
    compiled, x = torch.compile(pool, backend="accel"), torch.randn(8, 64)
    assert torch.equal(compiled(x), pool(x))
    driver.streams[1] = 21
    compiled(x)
    assert [(each.device, each.stream) for each in driver.launches] == [(1, 11), (1, 21)]
    assert driver.device == 0


def test_alignment_is_promised_only_where_it_holds(driver):
    compiled, memory = torch.compile(pool, backend="accel"), torch.randn(513)
    for start in (0, 1):
        x = memory[start : start + 512].view(8, 64).detach()
        assert torch.equal(compiled(x), pool(x))
    assert [bool(each.source.attrs.get((0,))) for each in driver.launches] == [True, False]


def test_sizes_are_arguments(driver):
    """Triton makes a constant of an argument that is 1, as the number of slices is at last."""
    calls = [(torch.randn(5, n),) for n in (48, 37, 17)]
    check(
        lambda x: x[:, : x.shape[1] // 16].exp() + x.amax(1, True),
        *calls,
        target="triton",
        dynamic=True,
    )
    assert len(driver.launches) >= len(calls)


def test_indices_are_asserted_on_the_device(driver):
    check(lambda x, i: x[i], (torch.randn(9, 4), torch.tensor([8, -9])), target="triton")
    (launch,) = driver.launches
    assert launch.options.debug and not launch.options.sanitize_overflow


def test_a_kernel_that_does_not_load_leaves_the_graph_to_eager(driver):
    def refuse(*_):
        raise RuntimeError("no kernel image")

    driver.utils.load_binary, x = refuse, torch.randn(8, 64)
    with pytest.warns(UserWarning, match="Triton failed with RuntimeError"):
        assert torch.equal(torch.compile(pool, backend="accel")(x), pool(x))
    with pytest.raises(UnsupportedError, match="no kernel image"):
        torch.compile(pool, backend="accel", options={"strict": True})(x)


def test_autotuning_keeps_the_fastest_tiling(driver, monkeypatch):
    timed = []

    def fewer_warps_are_faster(call, *_, **__):
        call()
        timed.append(driver.launches[-1].options.num_warps)
        return timed[-1]

    def run():
        torch._dynamo.reset()
        compiled = torch.compile(pool, backend="accel", mode="max-autotune-no-cudagraphs")
        assert torch.equal(compiled(x), pool(x))
        return driver.launches[-1].options.num_warps, len(timed)

    monkeypatch.setattr(triton.testing, "do_bench", fewer_warps_are_faster)
    x, driver.capturing = torch.randn(32, 64), True
    default, count = run()
    assert count == 0, "timing would break a capture"
    driver.capturing = False
    winner, count = run()
    assert 2 <= count <= 5 and winner == min(timed) < default
    assert run() == (winner, count), "the winner is cached"
