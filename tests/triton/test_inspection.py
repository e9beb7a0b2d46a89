"""What the compiler makes of the workloads at full size, with no GPU."""

from functools import cache

import pytest
import torch

from accel_backend.runtime.triton.inspection import SHARED_BYTES
from benchmarks import serving, workloads
from tests.harness import explain

WORKLOADS = workloads.WORKLOADS | serving.SERVING
QUICK = {("moe_router", arch) for arch in SHARED_BYTES} | {("topk_rows", "gfx942")}


@cache
def kernels(name, dtype=torch.float32):
    fn, inputs = WORKLOADS[name].build(1.0)
    inputs = [x.to(dtype) if x.dtype == torch.float32 else x for x in inputs]
    return explain(fn, *inputs, target="triton").kernels


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=() if (name, arch) in QUICK else pytest.mark.slow)
        for name in WORKLOADS
        for arch in SHARED_BYTES
    ],
)
def test_fits_without_spills(name, arch):
    assert kernels(name) or name == "matmul"
    for kernel in kernels(name):
        found = kernel.inspect(arch)
        assert found.registers > 0 and found.spill_bytes == 0
        assert found.shared_bytes <= SHARED_BYTES[arch]
        assert kernel.name in found.assembly


def test_rows_are_loaded_as_vectors_and_selected_within_a_warp():
    found = kernels("topk_rows")[0].inspect("sm_90")
    assert "ld.global.v4" in found.assembly and "ld.global.b32" not in found.assembly
    assert found.shared_bytes == 0


def test_half_products_use_tensor_cores_with_their_epilogue():
    (kernel,) = kernels("linear_gelu", torch.bfloat16)
    assert "aten.gelu" in kernel.ops and "swizzle2d" in kernel.source
    assert "wgmma" in kernel.inspect("sm_90").assembly


def test_deep_half_products_with_a_plain_epilogue_go_to_the_library():
    x, weight = (torch.zeros(rows, 1024, dtype=torch.bfloat16) for rows in (512, 1024))
    plain = explain(lambda x, w: (x @ w.T).relu(), x, weight, target="triton")
    quantised = explain(lambda x, w: x @ w.to(x.dtype).T * 2, x, weight.char(), target="triton")
    assert (len(plain.library_calls), len(quantised.library_calls)) == (1, 0)


@pytest.mark.parametrize(("precision", "rounds"), [("highest", False), ("high", True)])
def test_tf32_follows_torch(precision, rounds):
    x = torch.zeros(64, 32)
    torch.set_float32_matmul_precision(precision)
    try:
        (kernel,) = explain(lambda x: (x @ x.T).amax(1), x, target="triton").kernels
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (".tf32" in kernel.inspect("sm_80").assembly) == rounds


def test_arithmetic_is_not_fused_approximated_or_flushed():
    x = torch.zeros(64)
    (kernel,) = explain(lambda x, y: (x * y + x).sqrt() / y, x, x + 1, target="triton").kernels
    assembly = kernel.inspect("sm_90").assembly
    assert not any(word in assembly for word in ("fma.", ".approx", ".ftz", "div.full"))


def test_an_unknown_architecture_is_named_with_the_valid_ones():
    with pytest.raises(ValueError, match=r"'trn2'.*'sm_80', 'sm_90', 'sm_100', 'gfx942'"):
        kernels("topk_rows")[0].inspect("trn2")
