"""The CPU's own forms of product: for packed weights, for codes, and for frozen factors."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accel_backend.runtime import cpu
from accel_backend.runtime.cpu import compiler, processor
from lowering.targets.cpu.machine import Extension, Machine
from tests.cpu.regimes import run, whole
from tests.direct import capture, planned
from tests.quantised import (
    bytes_of,
    count_by_halves,
    int4_linear,
    levels_linear,
    nearest,
    nearest_by_table,
    scanned,
    words_product,
)

INT8, INT64 = torch.int8, torch.int64


def int4(rows, fn=int4_linear, last=(701, 9, 1)):
    return fn, whole((rows, 288)), bytes_of(701, 144), whole((701, 9, 1)), whole(last)


def int8(rows, depth):
    left, right = bytes_of(rows, depth, dtype=INT8), bytes_of(203, depth, dtype=INT8)
    left[0], right[0] = -128, -128
    return lambda a, b: torch._int_mm(a, b.T), left, right


def codes(rows, length, dtype=torch.uint8):
    return nearest, bytes_of(rows, length, dtype=dtype), bytes_of(3001, length, dtype=dtype)


def shared_bits(queries, codes):
    return count_by_halves(queries[:, None] & codes).float().sum(-1)


def experts(x, weights, keys):
    return torch.bmm(x[:, None], weights[keys].mT)


def runs(dtype):
    keys = torch.randint(5, (600,)).sort().values
    return experts, whole((600, 40)).to(dtype), whole((5, 70, 40)).to(dtype), keys


# Each with a mark of its form in the source.
FORMS = {
    "int4_one_row": ("thin_product.h", lambda: int4(1)),
    "int4_few_rows": ("thin_product.h", lambda: int4(3)),
    "int4_batch": ("scalars0", lambda: int4(40)),
    "levels": ("look_up_f32", lambda: int4(1, levels_linear, (16,))),
    "words": (
        "held1 = fma_f32",
        lambda: (
            words_product,
            whole((1, 240)),
            bytes_of(30, 301, dtype=torch.int32),
            whole((3, 1, 301)),
        ),
    ),
    "int8": ("multiply(", lambda: int8(70, 2500)),
    "int8_odd_depth": ("plain_i32", lambda: int8(70, 131)),
    "int8_one_row": ("fma_i32", lambda: int8(1, 131)),
    "hamming": ("xor_bits", lambda: codes(20, 48)),
    "hamming_long": ("xor_bits", lambda: codes(3, 260)),
    "hamming_signed": ("(const i32 *)", lambda: codes(20, 40, INT8)),
    "hamming_int64": ("(const i32 *)", lambda: codes(20, 12, INT64)),
    "hamming_odd_length": ("popcount_i32", lambda: codes(5, 33)),
    "hamming_one_query": ("thin_product.h", lambda: codes(1, 48)),
    "shared_bits": ("and_bits", lambda: (shared_bits, *codes(20, 48)[1:])),
    "table": ("tables_of_256", lambda: (nearest_by_table, *codes(9, 20)[1:], bytes_of(256))),
    "scan": ("tables_of_256", lambda: (scanned, whole((20, 12, 256)), bytes_of(3001, 12))),
    "scan_checked": ("tables_of_16", lambda: (scanned, whole((5, 12, 16)), bytes_of(999, 12) % 16)),
    "runs": (".skew", lambda: runs(torch.float32)),
}
QUICK = ("int4_one_row", "hamming", "scan")


@pytest.mark.parametrize("name", QUICK)
def test_form(name):
    mark, build = FORMS[name]
    fn, *tensors = build()
    assert mark in run(fn, tensors)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_form_in_every_build(name, dynamic, instructions):
    mark, build = FORMS[name]
    fn, *tensors = build()
    assert mark in run(fn, tensors, dynamic=dynamic) or dynamic


def test_a_code_past_its_table_raises():
    tensors = [whole((5, 12, 16)), bytes_of(999, 12) % 16]
    compiled = planned(capture(scanned, tensors), tensors, "cpu")
    tensors[1][500, 3] = 16
    with pytest.raises(IndexError):
        compiled(*tensors)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (F.linear, [(16, 70), (301, 70)]),
        pytest.param(F.linear, [(16, 64), (8, 64)], marks=pytest.mark.slow),
        pytest.param(torch.mm, [(200, 1300), (1300, 512)], marks=pytest.mark.slow),
    ],
)
def test_frozen_weights_are_packed_by_a_launch_of_their_own(fn, shapes):
    tensors = list(map(whole, shapes))
    module = capture(lambda x, weight: [fn(x, weight)], tensors)
    module.graph.find_nodes(op="placeholder")[1].meta["is_frozen"] = True
    compiled = planned(module, tensors, "cpu")
    assert torch.equal(compiled(*tensors)[0], fn(*tensors))
    packing, product = (launch.program for launch in compiled.plan.launches)
    assert all(buffer.is_frozen for buffer in packing.kernel.inputs)
    assert ".panel = in" in product.source


@pytest.mark.parametrize(
    ("fn", "in_library"), [(lambda a, b: [a.T @ b], True), (lambda a, b: [a @ b.T], False)]
)
def test_only_a_weights_gradient_goes_to_a_float32_library(fn, in_library, monkeypatch):
    machine = Machine(32, 16, 2, library_types=frozenset([torch.float32]))
    monkeypatch.setattr(cpu, "host_machine", lambda _: machine)
    tensors = [torch.empty(512, 128), torch.empty(512, 128)]
    assert bool(planned(capture(fn, tensors), tensors, "cpu").plan.launches) != in_library


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mark", "build"),
    [
        ("i8_quads", lambda: int8(70, 2500)),
        ("i8_quads", lambda: int8(300, 36)),
        ("i8_quads", lambda: runs(INT8)),
        ("HAS_VPOPCNT", lambda: codes(20, 48)),
        ("HAS_VPOPCNT", lambda: codes(1, 48)),
        ("bf16_pairs", lambda: (F.linear, *whole((2, 150, 1300)).bfloat16())),
        ("bf16_pairs", lambda: runs(torch.bfloat16)),
    ],
)
def test_extensions_in_emulation(mark, build, monkeypatch):
    if processor.host_instructions() is not processor.AVX512 or "clang" in compiler.version(
        compiler.command()
    ):
        pytest.skip("it needs AVX-512 and GCC")
    macros = Path(__file__).with_name("extensions.h")
    fixed = (f"-ffixed-xmm{number}" for number in (28, 29, 30))
    monkeypatch.setenv("CC", shlex.join([*compiler.command(), "-include", str(macros), *fixed]))
    machine = replace(cpu.host_machine(processor.AVX512), extensions=~Extension.NONE)
    monkeypatch.setattr(cpu, "host_machine", lambda _: replace(machine, library_types=frozenset()))
    fn, *tensors = build()
    assert mark in run(fn, tensors)
