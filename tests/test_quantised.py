"""Quantised weights and codes on every target. The data are whole numbers, so sums are exact."""

import pytest
import torch

from tests.harness import check, explain
from tests.quantised import (
    bytes_of,
    int4_linear,
    levels_linear,
    nearest,
    nearest_by_table,
    scanned,
    words_product,
)


def signed(*shape):
    return bytes_of(*shape, dtype=torch.int8)


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


CASES = {
    "int_mm": lambda rows: (torch._int_mm, signed(rows, 64), signed(64, 40)),
    "unsigned_int_mm": lambda rows: (torch._int_mm, bytes_of(rows, 64), signed(64, 40)),
    "int8pack": lambda rows: (torch._weight_int8pack_mm, whole(rows, 64), signed(9, 64), whole(9)),
    "int4": lambda rows: (int4_linear, whole(rows, 64), bytes_of(40, 32), *whole(2, 40, 2, 1)),
    "levels": lambda rows: (
        levels_linear, whole(rows, 64), bytes_of(40, 32), whole(40, 2, 1), whole(16)
    ),
    "words": lambda rows: (
        words_product, whole(rows, 64), bytes_of(8, 40, dtype=torch.int32), whole(2, 1, 40)
    ),
    "hamming": lambda rows: (nearest, bytes_of(rows, 24), bytes_of(90, 24)),
    "table": lambda rows: (nearest_by_table, bytes_of(rows, 24), bytes_of(90, 24), bytes_of(256)),
    "scan": lambda rows: (scanned, whole(rows, 12, 256), bytes_of(90, 12)),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("name", CASES)
def test_equals_eager(name, rows, target):
    fn, *tensors = CASES[name](rows)
    check(lambda *args: fn(*args), tensors, target=target, exact=True)


@pytest.mark.parametrize("name", ["int8pack", "int4", "levels", "words"])
def test_weights_are_never_unpacked_into_memory(name):
    fn, *tensors = CASES[name](3)
    report = explain(lambda *args: fn(*args), *tensors)
    assert len(report.kernels) == 1 and not report.fallbacks, str(report)


COUNTS = [byte.bit_count() for byte in range(256)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_table_is_a_population_count_for_as_long_as_it_holds_one(dynamic):
    codes, counts = (bytes_of(3, 24), bytes_of(90, 24)), torch.tensor(COUNTS, dtype=torch.uint8)
    other = counts.index_fill(0, torch.tensor(200), 0)
    calls = [(*codes, table) for table in (counts, other, counts)]
    trace = check(nearest_by_table, *calls, target="ir", exact=True, dynamic=dynamic)
    assert ["popcount" in launch.source for launch in trace.ran] == [True, False, True]


def test_a_literal_table_is_a_population_count(target):
    def search(queries, codes):
        return nearest_by_table(queries, codes, torch.tensor(COUNTS))

    inputs = bytes_of(5, 24), bytes_of(90, 24)
    check(search, inputs, target=target, exact=True)
    assert "popcount" in explain(search, *inputs).kernels[0].source


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("scheme", ["int8", "int8 activations", "int4"])
def test_torchao_layers(scheme, rows):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    }
    layer = torch.nn.Sequential(torch.nn.Linear(256, 300))
    ao.quantize_(layer, configs[scheme])
    trace = check(layer, (torch.randn(rows, 256),), target="cpu")
    assert trace.report.intermediate_bytes < 256 * 300, str(trace.report)
