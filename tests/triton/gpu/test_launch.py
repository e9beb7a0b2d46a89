"""The launch path: devices, streams, builds and their failures."""

from unittest import mock

import pytest
import torch
import triton
import triton.testing

from accel_backend import UnsupportedError
from accel_backend.runtime.triton import autotune, launcher
from tests.harness import check, traced
from tests.parses import parses_interrupted
from tests.standin_gpu import device

DEVICE_ASSERTION = 710


def pool(x):
    return x.amax(1)


@pytest.fixture
def builds():
    with mock.patch.object(launcher, "compile_for", wraps=launcher.compile_for) as spy:
        yield spy


def test_launches_on_the_tensors_device_in_its_current_stream():
    compiled, x = torch.compile(pool, backend="accel"), torch.randn(8, 64, device="cuda:1")
    assert torch.equal(compiled(x), pool(x))
    stream, waits = torch.cuda.Stream(1), device.synchronisations()
    with torch.cuda.stream(stream), torch.cuda.device(0):
        compiled(x)
        assert torch.cuda.current_device() == 0
    assert device.synchronisations() == waits
    assert [(each.device, each.stream) for each in device.launches()] == [
        (1, 0),
        (1, stream.cuda_stream),
    ]


def test_a_profiler_of_tritons_sees_the_launch():
    seen, x = [], torch.randn(8, 64, device="cuda")
    with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [seen.append]):
        assert torch.equal(torch.compile(pool, backend="accel")(x), pool(x))
    assert [each.get()["name"] for each in seen] == ["fused_amax"]


def test_another_thread_may_parse_python_during_a_build():
    x = torch.randn(8, 64, device="cuda")
    with parses_interrupted():
        assert torch.equal(torch.compile(pool, backend="accel")(x), pool(x))
    assert [each.device for each in device.launches()] == [0]


def loads_vectors():
    return any("ld.global.v" in text for text, _ in device.profile())


def test_alignment_is_promised_only_where_it_holds():
    compiled, memory = torch.compile(pool, backend="accel"), torch.randn(513, device="cuda")
    for start in (0, 1, 0):
        x = memory[start : start + 512].view(8, 64).detach()
        assert torch.equal(compiled(x), pool(x))
        assert loads_vectors() == (start == 0)


def test_no_size_causes_a_build_and_aligned_ones_still_load_vectors(builds):
    compiled = torch.compile(lambda x: x.relu(), backend="accel", dynamic=True)
    for length in (4096, 4097, 5000, 4112):
        x = torch.randn(length, device="cuda")
        assert torch.equal(compiled(x), x.relu())
        assert (builds.call_count, loads_vectors()) == (2, length % 16 == 0)


def test_a_size_that_alignment_does_not_depend_on_has_one_build(builds):
    compiled = torch.compile(pool, backend="accel")
    for rows in (32, 33, 48, 17):
        x = torch.randn(rows, 64, device="cuda")
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x), pool(x))
    assert builds.call_count == 1


def test_an_index_out_of_range_is_an_assertion_on_the_device():
    def lookup(x, i):
        return x[i]

    x = torch.randn(9, 4)
    check(lookup, (x, torch.tensor([8, -9])), target="triton", device="cuda")
    torch.compile(lookup, backend="accel")(x.cuda(), torch.tensor([8, 9]).cuda())
    assert device.take_error() == DEVICE_ASSERTION


def test_a_kernel_that_does_not_load_leaves_the_graph_to_eager():
    x, refusal = torch.randn(8, 64, device="cuda"), RuntimeError("no kernel image")
    with mock.patch.object(triton.runtime.driver.active.utils, "load_binary", side_effect=refusal):
        with pytest.warns(UserWarning, match="Triton failed with RuntimeError"):
            assert torch.equal(torch.compile(pool, backend="accel")(x), pool(x))
        with pytest.raises(UnsupportedError, match="no kernel image"):
            torch.compile(pool, backend="accel", options={"strict": True})(x)


def test_a_later_build_that_fails_leaves_the_graph_to_eager(builds):
    memory = torch.randn(513, device="cuda")
    aligned, unaligned = (memory[start : start + 512].view(8, 64).detach() for start in (0, 1))
    lenient, strict = (
        torch.compile(pool, backend="accel", options={"strict": each}) for each in (False, True)
    )
    lenient(aligned), strict(aligned)
    builds.side_effect = ValueError("no layout")
    with pytest.warns(UserWarning, match="Triton failed with ValueError"):
        assert torch.equal(lenient(unaligned), pool(unaligned))
    with pytest.raises(UnsupportedError, match="no layout"):
        strict(unaligned)


def test_a_launch_that_the_driver_refuses_leaves_the_graph_to_eager():
    x, load = torch.randn(8, 64, device="cuda"), launcher.load

    def with_too_much_shared_memory(binary, index):
        warps, blocks, _, *rest = binary.packed_metadata
        binary.packed_metadata = (warps, blocks, 1 << 20, *rest)
        return load(binary, index)

    with (
        mock.patch.object(launcher, "load", with_too_much_shared_memory),
        pytest.raises(UnsupportedError, match="Triton failed with"),
    ):
        torch.compile(pool, backend="accel", options={"strict": True})(x)


def test_autotuning_keeps_the_fastest_tiling(monkeypatch, tmp_path):
    timed, x = [], torch.randn(32, 64, device="cuda")

    def fewer_warps_are_faster(call, *_, **__):
        call()
        timed.append(device.launches()[-1].warps)
        return timed[-1]

    def compiled():
        torch._dynamo.reset()
        return torch.compile(pool, backend="accel", mode="max-autotune-no-cudagraphs")

    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.testing, "do_bench", fewer_warps_are_faster)
    with traced() as trace, mock.patch.object(autotune, "torch") as capturing:
        capturing.cuda.is_current_stream_capturing.return_value = True
        compiled()(x)
    assert trace.ran and not timed, "timing would break a capture"
    default = device.launches()[-1].warps
    for _ in range(2):  # the second finds the winner in the cache
        assert torch.equal(compiled()(x), pool(x))
        assert 2 <= len(timed) <= 5 and device.launches()[-1].warps == min(timed) < default
        assert len(timed) == len(trace.ran[0].program.schedule.alternatives) + 1


def test_a_number_that_is_assigned_joins_the_kernel():
    def fn(x, at):
        y = x * 2
        y[..., -1:] = 1.5
        y[at] = -torch.inf
        return y.amax(0)

    check(fn, (torch.randn(9, 40), torch.tensor([2, 5])), target="triton", device="cuda")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_python_float_that_changes_is_an_argument(mode):
    def fn(x, temperature, floor):
        probs = (x.float() / temperature).softmax(-1)
        return ((probs > 1 - floor) * probs).amax(0).amax() + (x * temperature).amax(1).amin()

    x = torch.randn(8, 64, device="cuda").bfloat16()
    with traced() as trace:
        compiled = torch.compile(fn, backend="accel", mode=mode)
        for settings in ((0.5, 0.9), (0.7, 0.99), (1.3, 0.2), (0.1, 0.95), (0.3, 0.95)):
            torch.testing.assert_close(compiled(x, *settings), fn(x, *settings), atol=0.02, rtol=0)
    assert len(trace.plans) == 2 and not trace.fallbacks  # Dynamo takes the first as constants
    assert {launch.target for launch in trace.ran} == {"triton"}
