"""Sorts, a large k and cutoffs: the library's routines, and the kernels that are cut at them."""

import ml_dtypes
import numpy as np
import pytest
import torch

from lowering.printing.library import definitions
from lowering.sizes import Sizes
from lowering.targets.nki import estimate, library, planning
from lowering.targets.nki.chips import Engine
from tests.direct import capture, planned
from tests.nki.kernels import awkward, check, conditions, whole
from tests.nki.subset import check_subset
from tests.nki.test_topk import IMPORTS, awkward_rows, either_end, stable_order

KERNELS = """

@nki.jit
def best(x, rows, n, k, words, largest, parts, width, group, is_network):
    values = nl.ndarray((rows * k * words,), x.dtype, nl.shared_hbm)
    positions = nl.ndarray((rows * k,), nl.int32, nl.shared_hbm)
    for first in range(0, rows, max(1, 128 // parts)):
        results, places = (values, k, k, words), (positions, k, k, 1)
        data = (x, n, n, words)
        if is_network:
            start = new_counter(first)
            best_of_rows(results, places, data, start, rows, largest, parts, width, group)
        else:
            best_of_parts(results, places, data, first, rows, largest, parts, width, group)
    return values, positions

@nki.jit
def cutoff(x, budget, weight, rows, n, is_weighted, largest, parts, width):
    values = nl.ndarray((rows,), x.dtype, nl.shared_hbm)
    positions = nl.ndarray((rows,), nl.int32, nl.shared_hbm)
    results, places, budgets = (values, 1, 1, 1), (positions, 1, 1, 1), (budget, 1, 1, 1)
    data, weights = (x, n, n, 1), [(weight, n, n, 1)] if is_weighted else []
    first = new_counter(0)
    cutoff_of_rows(results, places, data, budgets, weights, first, rows, largest, parts, width)
    return values, positions
"""
SOURCE = (
    IMPORTS
    + definitions(library.__name__, "best_of_rows, best_of_parts, cutoff_of_rows, new_counter")
    + KERNELS
)


def assert_sorts(runtime, x, k, largest, parts, width, group=1, is_network=True):
    rows, n = x.shape
    flat = x.view(np.int32).ravel() if x.dtype == np.int64 else x.ravel()
    sizes = (rows, n, k, flat.size // x.size, largest, parts, width, group, is_network)
    kernel = runtime.load(SOURCE).best
    values, positions = runtime.run(kernel[2] if parts > 128 else kernel, flat, *sizes)
    keys = torch.from_numpy(x.astype(np.int64 if x.dtype.kind in "iu" else np.float64))
    order = keys.argsort(dim=1, descending=largest, stable=True)[:, :k].numpy()
    np.testing.assert_array_equal(positions.reshape(rows, k), order)
    got, want = values.view(x.dtype).reshape(rows, k), np.take_along_axis(x, order, axis=1)
    is_number = want == want
    assert got[is_number].tobytes() == want[is_number].tobytes()
    assert (got != got)[~is_number].all()


def test_it_is_in_nkis_subset():
    check_subset(SOURCE)


@either_end
@pytest.mark.parametrize(
    ("rows", "n", "k", "parts", "width", "group"),
    [
        pytest.param(20, 13, 13, 1, 16, 1, id="a row in a partition"),
        pytest.param(2, 250, 250, 128, 2, 1, id="a row over all partitions"),
        pytest.param(35, 70, 5, 4, 8, 1, id="several chunks and tiles"),
        pytest.param(9, 50, 41, 2, 8, 1, id="longer than a chunk"),
        pytest.param(9, 203, 8, 2, 8, 4, id="groups, the last one short"),
        pytest.param(1, 1000, 20, 256, 2, 1, id="a row on both cores"),
        pytest.param(1, 4099, 9, 256, 4, 4, id="groups on both cores", marks=pytest.mark.slow),
        pytest.param(1, 900, 900, 256, 2, 1, id="runs on both cores", marks=pytest.mark.slow),
    ],
)
def test_equals_a_stable_sort(nki_runtime, rows, n, k, parts, width, group, largest):
    x = awkward_rows(rows, n)
    x[0, -1], x[1:2] = np.inf if largest else -np.inf, -np.inf if largest else np.nan
    assert_sorts(nki_runtime, x, k, largest, parts, width, group)


@either_end
@pytest.mark.parametrize(
    ("rows", "n", "k", "parts", "group", "dtype", "chip"),
    [
        pytest.param(70, 46, 11, 2, 1, np.float32, "trn2", id="two parts"),
        pytest.param(9, 150, 41, 16, 1, np.float32, "trn1", id="parts shorter than k"),
        pytest.param(3, 1100, 5, 128, 1, ml_dtypes.bfloat16, "trn2", id="across quadrants"),
        pytest.param(17, 803, 20, 8, 4, np.float32, "trn3", id="groups"),
    ],
)
def test_tournament(nki_runtime, rows, n, k, parts, group, dtype, largest):
    x = awkward_rows(rows, n, dtype)
    x[0, -1], x[1] = np.inf if largest else -np.inf, -np.inf if largest else np.nan
    assert_sorts(nki_runtime, x, k, largest, parts, -(-n // parts), group, is_network=False)


@either_end
@pytest.mark.parametrize("chip", ["trn1"])
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int16, np.int32, np.int64]
)
def test_types(nki_runtime, dtype, largest):
    if np.issubdtype(dtype, np.integer):
        limits, rng = np.iinfo(dtype), np.random.default_rng(0)
        pool = [limits.min, limits.max, 0, 1, *rng.integers(limits.min, limits.max, 5, dtype)]
        x = rng.choice(np.array(pool, dtype), (9, 15))
    else:
        x = awkward_rows(9, 15, dtype)
    assert_sorts(nki_runtime, x, 15, largest, 2, 8)


@either_end
@pytest.mark.parametrize("is_weighted", [True, False], ids=["weights", "ranks"])
def test_cutoff(nki_runtime, is_weighted, largest):
    rows, n, rng = 30, 75, np.random.default_rng(0)
    x = awkward_rows(rows, n)
    weight = rng.integers(0, 3, x.shape).astype(np.float32) if is_weighted else np.ones_like(x)
    budget = rng.integers(0, 90, rows).astype(np.float32 if is_weighted else np.int32)
    weight[-1] = np.nan  # which must not reach the other rows
    arguments = (x.ravel(), budget, weight.ravel(), rows, n, is_weighted, largest, 4, 8)
    values, positions = nki_runtime.run(nki_runtime.load(SOURCE).cutoff, *arguments)
    for row, order in enumerate(stable_order(x, n, largest)[:-1]):
        beyond = order[weight[row, order].cumsum() > budget[row]]
        assert positions[row] == (beyond[0] if len(beyond) else n)
        last = -np.inf if largest else np.nan
        np.testing.assert_array_equal(values[row], x[row, beyond[0]] if len(beyond) else last)


def sorted_softmax(x):
    weights, order = (x * 2).sort(descending=True, stable=True)
    return weights.softmax(-1), order + 1


def median_and_place(x, places):
    ordered, order = x.sort(stable=True)
    return ordered[:, 10], order.gather(1, places)


PROGRAMS = {
    "alone": (lambda x: x.sort(stable=True), lambda: [awkward(5, 21)]),
    "a slice": (lambda x: x[:, :18].topk(9), lambda: [awkward(5, 21).bfloat16()]),
    "work around it": (sorted_softmax, lambda: [whole(2, 3, 21)]),
    "down columns": (lambda x: x.sort(dim=0, stable=True), lambda: [awkward(21, 5)]),
    "gathered": (median_and_place, lambda: [awkward(5, 21), torch.randint(21, (5, 3))]),
    "int64": (lambda x: x.sort(stable=True), lambda: [whole(21).long() << 40]),
    "flags": (lambda x: (x > 0).argsort(stable=True), lambda: [whole(5, 21)]),
    "a rolled loop": (lambda x: x.argsort(stable=True), lambda: [whole(600, 4)]),
}


@pytest.mark.parametrize(("fn", "inputs"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_kernel_is_cut_at_its_routine(fn, inputs, monkeypatch):
    monkeypatch.setattr(planning, "LARGE_K", 1)
    monkeypatch.setattr(
        estimate.Estimate, "_search", lambda self, _: self._work(Engine.vector, 1e9)
    )
    with conditions(cores=2):
        (kernel,) = check(fn, *inputs()).kernels
    assert "first_row" in kernel.source


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((1, 40_000), 9000, torch.float32),
        ((64, 65_536), 1024, torch.float32),
        ((256, 4096), 4096, torch.float32),
        ((256, 4096), 4096, torch.int64),
        ((1, 600_000), 600_000, torch.float32),
    ],
)
def test_long_rows_fit_the_smallest_chip(shape, k, dtype):
    x = [torch.empty(shape, dtype=dtype)]
    (launch,) = planned(capture(lambda x: x.topk(k), x), x, "nki").plan.launches
    assert "best_of_rows" in launch.program.source
    assert launch.runtime.inspect(launch.program, "trn1", Sizes()).sbuf_bytes
